/* Session tokens for the metadata service. A token is its time of expiry and a signature over that, so none is stored
 * and a guest may ask for any number. They are good only with the key that made them. */
#pragma once

#include "base/error.h"

#define MMDS_TOKEN_LENGTH 48

struct mmds_token_key {
	uint64_t halves[2][2]; /* one SipHash key for each half of the signature */
};

struct mmds_token {
	char text[MMDS_TOKEN_LENGTH + 1];
};

int mmds_token_make_key(struct mmds_token_key *key, struct vmm_error *error);
struct mmds_token mmds_token_issue(const struct mmds_token_key *key, uint64_t expiry);
bool mmds_token_is_valid(const struct mmds_token_key *key, const char *text, uint64_t now);
