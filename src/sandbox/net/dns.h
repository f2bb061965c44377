/* As much of DNS messages (RFC 1035 4.1) as an allow-list needs. */
#pragma once

#include "sandbox/net/address.h"

#define DNS_PORT 53
#define DNS_MAX_LABEL 63
#define DNS_MAX_NAME 255                            /* on the wire */
#define DNS_MAX_DENIAL (12 + DNS_MAX_NAME + 4 + 11) /* the header, the question and an OPT record */

struct dns_message {
	/* The question's, in lower case with no dot at the end. A byte of a label that is no letter, digit, - or _ is
	 * written as a backslash and three decimal digits. */
	char name[4 * DNS_MAX_NAME];
	bool is_answer;

	const uint8_t *bytes;
	size_t length;
	size_t next; /* record */
	uint16_t answers_left;
};

/* Accepts only a standard query, or the answer to one, with a single question in the class IN. The message borrows the
 * bytes. */
bool dns_parse(const uint8_t *bytes, size_t length, struct dns_message *message);

/* Gives the address of the answer section's next A or AAAA record. Returns false if there is no more. */
bool dns_next_address(struct dns_message *answer, struct in6_addr *address);

/* Writes the answer that the query's name does not exist, and returns its length. */
size_t dns_deny(const struct dns_message *query, uint8_t denial[DNS_MAX_DENIAL]);
