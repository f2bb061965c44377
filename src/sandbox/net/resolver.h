/* The guest's name server: an address of its subnet that stands for the host's resolver. */
#pragma once

#include "sandbox/net/allow.h"
#include "sandbox/net/packet.h"

#define RESOLVER_STREAMS 64
#define RESOLVER_QUERY_BYTES (16 * KIB) /* on one connection, under an allow-list */

/* One for each version of IP. */
struct name_server {
	struct in6_addr inside;  /* the address that the guest uses */
	struct in6_addr outside; /* the host's resolver, or zeros */
};

/* A TCP connection to the name server. */
struct dns_stream {
	uint64_t used; /* larger is later; 0 if the slot is free */
	struct in6_addr guest;
	uint16_t guest_port;
	bool is_open;         /* passt has accepted it */
	uint32_t start;       /* the guest's sequence number for its first byte */
	uint32_t shift;       /* what is added to the guest's sequence numbers for passt */
	uint32_t next_answer; /* the sequence number that passt's next new byte has */
	size_t sent, checked, received;
	uint8_t queries[RESOLVER_QUERY_BYTES];
	uint8_t answer[2 + UINT16_MAX];
};

struct resolver {
	struct allow_list *allow;
	struct name_server servers[2]; /* IPv4, IPv6 */
	bool passt_is_old;             /* it takes loopback addresses from us, as it did until 2024 */
	uint64_t uses;
	struct dns_stream streams[RESOLVER_STREAMS];
};

enum verdict {
	VERDICT_PASS,
	VERDICT_DROP,   /* with whatever reply has been set */
	VERDICT_REFUSE, /* the caller makes the reply */
};

/* Whether a packet from the guest is for port 53 of its name server. */
bool resolver_is_asked(const struct resolver *resolver, const struct packet *packet);

/* Takes such a packet, and may change its frame. */
enum verdict resolver_ask(struct resolver *resolver, const struct packet *packet, struct vmm_frame *frame);

/* Takes any packet that is about to reach the guest, and may change its frame. Returns whether it goes on. */
bool resolver_deliver(struct resolver *resolver, const struct packet *packet, struct vmm_frame *frame);
