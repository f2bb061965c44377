/*
 * Fuzzes a virtio device through its transport. Random bytes would rarely get past the ring, so the input instead
 * steers a driver that mostly keeps the rules: it posts requests that the target composes, cut into descriptors at
 * any point. Now and then it spoils a descriptor, a ring or a register, resets, pauses, lets time pass, or moves the
 * device through a snapshot that it may have damaged.
 *
 * Beside what the sanitizers find, it checks that no descriptor leaks and, unless it has scribbled on the rings, that
 * the device comes to rest and gives back only chains that were posted, with no more bytes than they had room for.
 */
#pragma once

#include "tests/fuzz/support/input.h"
#include "tests/unit/support/driver.h"

/* A chain, as its two streams. The readable one starts with bytes, and is arbitrary beyond them. */
struct fuzz_request {
	uint8_t bytes[2048];
	uint32_t readable;
	uint32_t writable;
};

struct fuzz {
	struct input input;
	struct driver *driver;
	uint8_t variant; /* from the input: for create to choose a configuration by */
};

struct fuzz_target {
	/* Creates the device on fuzz->driver->host. Called again for each snapshot, before the old one is destroyed. */
	struct virtio_device *(*create)(struct fuzz *fuzz);

	/* Fills in a zeroed request for that queue. */
	void (*compose)(struct fuzz *fuzz, uint32_t queue, struct fuzz_request *request);

	/* Optional. Sees the start of what the device wrote to a chain. */
	void (*used)(struct fuzz *fuzz, uint32_t queue, const void *bytes, size_t length);

	/* Optional. Does one thing on the host's side. */
	void (*act)(struct fuzz *fuzz);

	/* Optional. Releases what the others opened, once the device is gone. */
	void (*finish)(struct fuzz *fuzz);
};

/* The whole of a target's LLVMFuzzerTestOneInput. */
int fuzz_device(const struct fuzz_target *target, const uint8_t *data, size_t size);

/* Either no limits, or one bucket with any settings. */
struct vmm_rate_limiter fuzz_rate_limiter(struct input *input);

/* A file in memory, full of zeros. */
int fuzz_image(uint64_t size);
