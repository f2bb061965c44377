/*
 * JSON objects to structs and back, through one table for each.
 *
 * The members of the library's structs carry the names of the JSON keys, so a row is little more than a member's
 * name; its C type decides what the key may hold. Decoding leaves alone the members whose keys are absent or null,
 * so defaults, or for a PATCH the settings in force, are whatever the caller has put there. Decoded strings and
 * values belong to the document.
 */
#pragma once

#include "api/document.h"

enum field_type {
	FIELD_BOOL,
	FIELD_U32, /* or an enum, if the row has names */
	FIELD_U64,
	FIELD_STRING,
	FIELD_BUCKET,
	FIELD_LIMITER,
	FIELD_OBJECT,      /* a struct of numbers, with the row's fields */
	FIELD_TRISTATE,    /* an enum that is 0 if the key is absent, 1 for true and 2 for false */
	FIELD_JSON,        /* any value, for the caller to decode */
	FIELD_OBSOLETE,    /* a string that is accepted and dropped; it has no member */
	FIELD_UNSUPPORTED, /* refused for the row's reason unless it is null; it has no member */
};

enum field_flag {
	NOT_NULL = 1 << 0,
	REQUIRED = 1 << 1,
	ZERO_IS_NULL = 1 << 2,
	ZERO_IS_ABSENT = 1 << 3, /* keeps our additions out of replies to those who do not use them */
	OTHERS_IGNORED = 1 << 4, /* on the last row, which has no name: an unknown key is only warned of */
};

struct field {
	const char *name;
	union {
		const char *const *names; /* an enum's, by value; ends with NULL */
		const char *reason;
		const struct field *fields;
	};
	uint32_t min;
	uint32_t max; /* 0: the type's */
	uint16_t offset;
	uint8_t type;
	uint8_t flags;
};

/* clang-format off */
#define FIELD_TYPE(member) _Generic(member,							\
	bool: FIELD_BOOL, uint32_t: FIELD_U32, uint64_t: FIELD_U64, const char *: FIELD_STRING,	\
	struct vmm_token_bucket: FIELD_BUCKET, struct vmm_rate_limiter: FIELD_LIMITER, json_t *: FIELD_JSON)
#define FIELD(owner, member, ...) {								\
	.name = #member, .offset = offsetof(struct owner, member),				\
	.type = FIELD_TYPE(((struct owner *)NULL)->member), __VA_ARGS__ }
#define FIELD_AS(kind, owner, member, ...) {							\
	.name = #member, .offset = offsetof(struct owner, member), .type = (kind), __VA_ARGS__ }
/* clang-format on */

int schema_decode(const struct field *fields, json_t *object, void *target, struct vmm_error *error);

/* The same, but any key may be absent or null, as long as one has a value. */
int schema_decode_partial(const struct field *fields, json_t *object, void *target, struct vmm_error *error);

/* JSON's null if source is NULL. */
json_t *schema_encode(const struct field *fields, const void *source);

/* Calls visit for each item of the list under key, which may be NULL. An error's path gains "key[index]". */
int schema_each(const char *key, json_t *list, int (*visit)(void *context, json_t *item, struct vmm_error *error),
		void *context, struct vmm_error *error);

/* "expected a list, found a string". */
int schema_mismatch(const char *expected, const json_t *found, struct vmm_error *error);

/* If result is an error, puts key at the head of its path: "key.field: message". Returns result. */
int schema_within(const char *key, int result, struct vmm_error *error);

/* The same for an item of a list: "key[index].field: message". */
int schema_within_item(const char *key, size_t index, int result, struct vmm_error *error);

/* Makes the field at fault part of the message, if schema_within has not. Returns result. */
int schema_name_field(int result, struct vmm_error *error);
