#include "api/mmds_token.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>

#define WORD_DIGITS 16

static uint64_t rotate(uint64_t word, unsigned int bits)
{
	return word << bits | word >> (64 - bits);
}

static void sip_rounds(uint64_t v[4], int count)
{
	while (count--) {
		v[0] += v[1];
		v[2] += v[3];
		v[1] = rotate(v[1], 13) ^ v[0];
		v[3] = rotate(v[3], 16) ^ v[2];
		v[0] = rotate(v[0], 32) + v[3];
		v[2] += v[1];
		v[1] = rotate(v[1], 17) ^ v[2];
		v[3] = rotate(v[3], 21) ^ v[0];
		v[2] = rotate(v[2], 32);
	}
}

/* SipHash-2-4 (Aumasson and Bernstein, 2012) of a message of eight bytes. */
static uint64_t sip_hash(const uint64_t key[2], uint64_t message)
{
	const uint64_t blocks[] = { message, sizeof(message) << 56 };
	uint64_t v[4] = { key[0] ^ 0x736f6d6570736575, key[1] ^ 0x646f72616e646f6d, key[0] ^ 0x6c7967656e657261,
			  key[1] ^ 0x7465646279746573 };

	for (size_t i = 0; i < ARRAY_SIZE(blocks); i++) {
		v[3] ^= blocks[i];
		sip_rounds(v, 2);
		v[0] ^= blocks[i];
	}
	v[2] ^= 0xff;
	sip_rounds(v, 4);
	return v[0] ^ v[1] ^ v[2] ^ v[3];
}

int mmds_token_make_key(struct mmds_token_key *key, struct vmm_error *error)
{
	if (getrandom(key, sizeof(*key), 0) != sizeof(*key))
		return error_errno(error, "cannot make a key for metadata tokens");
	return 0;
}

struct mmds_token mmds_token_issue(const struct mmds_token_key *key, uint64_t expiry)
{
	struct mmds_token token;

	(void)snprintf(token.text, sizeof(token.text), "%016" PRIx64 "%016" PRIx64 "%016" PRIx64, expiry,
		       sip_hash(key->halves[0], expiry), sip_hash(key->halves[1], expiry));
	return token;
}

bool mmds_token_is_valid(const struct mmds_token_key *key, const char *text, uint64_t now)
{
	char digits[WORD_DIGITS + 1] = { 0 };
	struct mmds_token genuine;
	int difference = 0;
	uint64_t expiry;

	if (strlen(text) != MMDS_TOKEN_LENGTH)
		return false;
	memcpy(digits, text, WORD_DIGITS);
	expiry = strtoull(digits, NULL, 16);
	genuine = mmds_token_issue(key, expiry);
	/* In constant time, so that a signature cannot be guessed digit by digit. */
	for (size_t i = 0; i < MMDS_TOKEN_LENGTH; i++)
		difference |= genuine.text[i] ^ text[i];
	return !difference && now < expiry;
}
