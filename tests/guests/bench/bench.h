/* The benchmark guest. It sets up one device, prints READY and waits for a byte. Then it makes count= requests of
 * size= bytes, prints DONE and sleeps. Wrong data fails a CHECK. */
#pragma once

#include "runtime/virtio.h"

enum { MAX_SIZE = 128 * 1024, PATTERN_PERIOD = 251 };

extern uint64_t count;
extern uint32_t size;

void bench_disk(void);
void bench_net(void);
void bench_vsock(void);

/* Starts the first device of a kind with that many queues. */
void attach(uint32_t id, uint64_t features, struct virtqueue *queues, uint16_t queue_count);
void await_go(void);
/* Returns once one of the queues has a used element. With wait=halt it sleeps, which suits a host with one CPU. */
void await_used(struct virtqueue *queues, size_t queue_count);
/* MAX_SIZE bytes of the endless stream that network and vsock tests send, from that offset on. */
const uint8_t *pattern_at(uint64_t offset);
