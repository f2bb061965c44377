/* The allow-list: the names and ranges that the user gave, and the addresses that those names have resolved to. */
#pragma once

#include "base/error.h"
#include "base/log.h"
#include "sandbox/net/dns.h"
#include "sandbox/net/flows.h"

#define ALLOW_MAX_RULES 1024

struct allow_rule {
	struct address_range range;
	uint16_t port; /* 0 for all */
	bool is_name;
};

/* It starts zeroed, which is off. */
struct allow_list {
	bool is_on;
	size_t count;
	struct allow_rule rules[ALLOW_MAX_RULES];
	char names[ALLOW_MAX_RULES][DNS_MAX_NAME + 1]; /* of each rule, as in dns_message, or "*." and such a name */
	struct flows resolved;

	struct log log;
	struct log_limit log_limit;
	char last_logged[512];
};

/* Each text is "NAME[:PORT]" or "RANGE[:PORT]". NULL leaves the list off; with an empty one, nothing is allowed. */
int allow_parse(struct allow_list *list, const char *const *texts, struct vmm_error *error);

bool allow_has_name(const struct allow_list *list, const char *name);

/* Opens the addresses in the answer for a listed name, on the ports that it is listed with. */
void allow_learn(struct allow_list *list, const uint8_t *answer, size_t length);

/* Whether a range or a resolved name leads there. port is 0 for a packet that has none. */
bool allow_has_address(struct allow_list *list, const struct in6_addr *address, uint16_t port);

/* Whether a range leads there that is itself private, so that the user has plainly asked for a private network. */
bool allow_has_private(const struct allow_list *list, const struct in6_addr *address, uint16_t port);

/* Logs a refusal if the list is on, unless the same was the last one logged. */
void allow_log(struct allow_list *list, const char *format, ...) PRINTF(2, 3);
