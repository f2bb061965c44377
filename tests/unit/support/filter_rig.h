/* The filter of user networking, with frames that are only ever judged, never sent. They are made and read by offset,
 * apart from packet.c. */
#pragma once

#include <arpa/inet.h>
#include <net/ethernet.h>
#include <netinet/icmp6.h>
#include <netinet/ip.h>
#include <netinet/ip_icmp.h>
#include <netinet/tcp.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "sandbox/net/filter.h"

#include <cmocka.h>

#define PUBLISHED 80
#define PUBLISHED_UDP 514
#define GUEST "192.0.0.2"
#define GUEST6 "fd76:6d6d::2"
#define DNS "192.0.0.3"
#define DNS6 "fd76:6d6d::3"
#define LIST(...) ((const char *const[]){ __VA_ARGS__, NULL })

enum { TCP = IPPROTO_TCP, UDP = IPPROTO_UDP };

struct bytes {
	size_t length;
	uint8_t at[4 * KIB];
};

/* A packet between the guest and a peer, in either direction. */
struct flight {
	const char *peer;
	uint8_t protocol, flags;
	uint16_t guest_port, peer_port;
	uint32_t sequence, acknowledged;
	const struct bytes *data;
};

struct filter_rig {
	struct net_settings settings;
	struct host_network host;
	struct agent_network guest;
	struct filter filter;
	struct bytes raw, reply;
	uint8_t *ip, *payload; /* in raw */
	int lines;
	char line[1024];
};

extern struct filter_rig *rig;

void put16(uint8_t *at, size_t value);
uint32_t get32(const uint8_t *at);
void append(struct bytes *bytes, const void *more, size_t length);
void put_address(uint8_t *at, const char *text);
void add_host(const char *text, uint8_t bits);
int set_up(void **state);
void build(struct flight flight, bool from_guest);

/* In allocations of the exact size, for the sanitizer's sake. */
bool judge(bool from_guest);

bool leaves(struct flight flight);
bool enters(struct flight flight);
bool allows(const char *peer, uint8_t protocol, uint16_t from, uint16_t to, uint8_t flags);
bool admits(const char *peer, uint8_t protocol, uint16_t from, uint16_t to);

/* Checks a frame's addresses, lengths and checksums, and returns what follows its IP header. */
const uint8_t *check_frame(const struct bytes *frame, const char *source, const char *destination, int protocol);

void expect(bool verdict, const char *const *addresses);
void answer_probe(void);

#define ALLOW(...) assert_int_equal(allow_parse(&rig->settings.allow, LIST(__VA_ARGS__), NULL), 0)
#define EXPECT(verdict, ...) expect(verdict, LIST(__VA_ARGS__))
#define TEST(name) cmocka_unit_test_setup(name, set_up)
