#include "api/schema.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "api/logger.h"
#include "api/retired.h"
#include "base/token_bucket.h"

#define MAX_KEY_SHOWN 64

/* In vmm_error.field, says that the message already starts with a key's path. */
static const char in_message[] = "";

static const struct field bucket_fields[] = {
	FIELD(vmm_token_bucket, size, .flags = REQUIRED),
	FIELD(vmm_token_bucket, one_time_burst, .flags = ZERO_IS_NULL),
	FIELD(vmm_token_bucket, refill_time, .flags = REQUIRED),
	{ .flags = OTHERS_IGNORED },
};

static const struct field limiter_fields[] = {
	FIELD(vmm_rate_limiter, bandwidth),
	FIELD(vmm_rate_limiter, ops),
	{ 0 },
};

/* A message that grows too long loses its middle: its end holds the cause. */
static void prepend(struct vmm_error *error, const char *key, const char *separator)
{
	char whole[sizeof(error->message) + 2 * MAX_KEY_SHOWN];
	size_t size =
		1 + (size_t)snprintf(whole, sizeof(whole), "%.*s%s%s", MAX_KEY_SHOWN, key, separator, error->message);
	size_t half = sizeof(error->message) / 2;

	memcpy(error->message, whole, min_u64(size, sizeof(error->message)));
	if (size > sizeof(error->message)) {
		memcpy(error->message + half, whole + size - half, half);
		memset(error->message + half, '.', 3);
	}
	error->field = in_message;
}

int schema_name_field(int result, struct vmm_error *error)
{
	if (result < 0 && error->field && error->field != in_message)
		prepend(error, error->field, ": ");
	return result;
}

int schema_within(const char *key, int result, struct vmm_error *error)
{
	if (schema_name_field(result, error) < 0)
		prepend(error, key, error->field ? "." : ": ");
	return result;
}

int schema_within_item(const char *key, size_t index, int result, struct vmm_error *error)
{
	char place[MAX_KEY_SHOWN];

	snprintf(place, sizeof(place), "%s[%zu]", key, index);
	return schema_within(place, result, error);
}

int schema_mismatch(const char *expected, const json_t *found, struct vmm_error *error)
{
	static const char kinds[][40] = {
		[JSON_OBJECT] = "an object",
		[JSON_ARRAY] = "a list",
		[JSON_STRING] = "a string",
		[JSON_INTEGER] = "a number",
		[JSON_REAL] = "a number with a point or an exponent",
		[JSON_TRUE] = "true",
		[JSON_FALSE] = "false",
		[JSON_NULL] = "null",
	};

	return error_set(error, EINVAL, "expected %s, found %s", expected, kinds[json_typeof(found)]);
}

/* Adds one more name to a message that lists them. */
static void list_name(struct vmm_error *error, bool first, const char *name)
{
	size_t length = strlen(error->message);

	snprintf(error->message + length, sizeof(error->message) - length, "%s %s", first ? "" : ",", name);
}

static int decode_name(const struct field *field, const json_t *value, uint32_t *member, struct vmm_error *error)
{
	const char *cure;
	int result;

	if (!json_is_string(value))
		return schema_mismatch("a string", value, error);
	for (uint32_t i = 0; field->names[i]; i++) {
		if (strcmp(field->names[i], json_string_value(value)) == 0) {
			*member = i;
			return 0;
		}
	}
	cure = retired_advice(field, json_string_value(value));
	if (cure)
		return error_set(error, EINVAL, "\"%s\" is not supported; %s", json_string_value(value), cure);
	result = error_set(error, EINVAL, "\"%.*s\" is not one of", MAX_KEY_SHOWN, json_string_value(value));
	for (size_t i = 0; field->names[i]; i++)
		list_name(error, i == 0, field->names[i]);
	return result;
}

static int decode_number(const struct field *field, const json_t *value, void *member, struct vmm_error *error)
{
	int64_t type_max = field->type == FIELD_U32 ? UINT32_MAX : INT64_MAX;
	int64_t max = field->max ? field->max : type_max;
	int64_t number = json_integer_value(value);

	if (!json_is_integer(value))
		return schema_mismatch("a whole number", value, error);
	if (number < field->min || number > max)
		return error_set(error, ERANGE, "%" PRId64 " is not from %u to %" PRId64, number, field->min, max);
	if (field->type == FIELD_U32)
		*(uint32_t *)member = (uint32_t)number;
	else
		*(uint64_t *)member = (uint64_t)number;
	return 0;
}

static int decode_value(const struct field *field, json_t *value, void *member, struct vmm_error *error)
{
	switch ((enum field_type)field->type) {
	case FIELD_BOOL:
		*(bool *)member = json_is_true(value);
		return json_is_boolean(value) ? 0 : schema_mismatch("true or false", value, error);
	case FIELD_U32:
	case FIELD_U64:
		return field->names ? decode_name(field, value, member, error)
				    : decode_number(field, value, member, error);
	case FIELD_STRING:
		*(const char **)member = json_string_value(value);
		__attribute__((fallthrough));
	case FIELD_OBSOLETE:
		return json_is_string(value) ? 0 : schema_mismatch("a string", value, error);
	case FIELD_BUCKET:
		*(struct vmm_token_bucket *)member = (struct vmm_token_bucket){ 0 };
		return schema_decode(bucket_fields, value, member, error);
	case FIELD_LIMITER:
		return schema_decode(limiter_fields, value, member, error);
	case FIELD_OBJECT:
		return schema_decode(field->fields, value, member, error);
	case FIELD_TRISTATE:
		*(uint32_t *)member = json_is_true(value) ? 1 : 2;
		return json_is_boolean(value) ? 0 : schema_mismatch("true or false", value, error);
	case FIELD_JSON:
		*(json_t **)member = value;
		return json_is_null(value) ? error_set(error, EINVAL, "cannot be null") : 0;
	case FIELD_UNSUPPORTED:
		break;
	}
	return error_set(error, ENOTSUP, "%s", field->reason);
}

static int refuse_key(const struct field *fields, const char *key, struct vmm_error *error)
{
	const char *cure = retired_advice(fields, key);
	int result;

	if (cure)
		return error_set(error, EINVAL, "this key is not supported; %s", cure);
	result = error_set(error, EINVAL, "unknown key; the keys here are");
	for (const struct field *known = fields; known->name; known++)
		if (known->type < FIELD_OBSOLETE)
			list_name(error, known == fields, known->name);
	return result;
}

static int check_key(const struct field *fields, const char *key, struct vmm_error *error)
{
	const struct field *field = fields;
	int result;

	for (; field->name; field++)
		if (strcmp(field->name, key) == 0)
			return 0;
	result = refuse_key(fields, key, error);
	if (!(field->flags & OTHERS_IGNORED))
		return schema_within(key, result, error);
	log_warn(&process_log, "ignoring \"%.*s\": %s", MAX_KEY_SHOWN, key, error->message);
	return 0;
}

/* rules holds those of NOT_NULL and REQUIRED that apply. Returns the number of keys with a value. */
static int decode_object(const struct field *fields, json_t *object, void *target, unsigned int rules,
			 struct vmm_error *error)
{
	const char *key;
	json_t *value;
	int count = 0;
	int result;

	if (!json_is_object(object))
		return schema_mismatch("an object", object, error);
	json_object_foreach(object, key, value) {
		result = check_key(fields, key, error);
		if (result < 0)
			return result;
	}
	for (const struct field *field = fields; field->name; field++) {
		value = json_object_get(object, field->name);
		if (!value && (field->flags & rules & REQUIRED))
			return error_field(error, field->name, EINVAL, "this key is required");
		if (!value || (json_is_null(value) && !(field->flags & rules)))
			continue;
		result = decode_value(field, value, (char *)target + field->offset, error);
		if (result < 0)
			return schema_within(field->name, result, error);
		count++;
	}
	return count;
}

int schema_decode(const struct field *fields, json_t *object, void *target, struct vmm_error *error)
{
	int count = decode_object(fields, object, target, NOT_NULL | REQUIRED, error);

	return count < 0 ? count : 0;
}

int schema_decode_partial(const struct field *fields, json_t *object, void *target, struct vmm_error *error)
{
	int count = decode_object(fields, object, target, 0, error);

	if (!count)
		return error_set(error, EINVAL, "the request names nothing to change");
	return count < 0 ? count : 0;
}

int schema_each(const char *key, json_t *list, int (*visit)(void *context, json_t *item, struct vmm_error *error),
		void *context, struct vmm_error *error)
{
	if (list && !json_is_array(list))
		return schema_within(key, schema_mismatch("a list", list, error), error);
	for (size_t i = 0; i < json_array_size(list); i++) {
		int result = visit(context, json_array_get(list, i), error);

		if (result < 0)
			return schema_within_item(key, i, result, error);
	}
	return 0;
}

/* A bucket that is off counts as zero, whatever it holds. */
static bool is_zero(const struct field *field, const void *member)
{
	const struct vmm_rate_limiter *limiter = member;

	switch (field->type) {
	case FIELD_BOOL:
		return !*(const bool *)member;
	case FIELD_U32:
	case FIELD_TRISTATE:
		return !*(const uint32_t *)member;
	case FIELD_U64:
		return !*(const uint64_t *)member;
	case FIELD_STRING:
		return !*(const char *const *)member;
	case FIELD_BUCKET:
		return !token_bucket_enabled(member);
	case FIELD_LIMITER:
		return !token_bucket_enabled(&limiter->bandwidth) && !token_bucket_enabled(&limiter->ops);
	case FIELD_OBJECT:
		for (const struct field *part = field->fields; part->name; part++)
			if (!is_zero(part, (const char *)member + part->offset))
				return false;
		return true;
	default:
		return true;
	}
}

static json_t *encode_value(const struct field *field, const void *member)
{
	if (is_zero(field, member) && (field->type > FIELD_U64 || (field->flags & ZERO_IS_NULL)))
		return json_null();
	switch (field->type) {
	case FIELD_BOOL:
		return json_boolean(*(const bool *)member);
	case FIELD_U32:
		return field->names ? json_string(field->names[*(const uint32_t *)member])
				    : document_number(*(const uint32_t *)member);
	case FIELD_U64:
		return document_number(*(const uint64_t *)member);
	case FIELD_STRING:
		return document_string(*(const char *const *)member);
	case FIELD_OBJECT:
		return schema_encode(field->fields, member);
	case FIELD_TRISTATE:
		return json_boolean(*(const uint32_t *)member == 1);
	default:
		return schema_encode(field->type == FIELD_BUCKET ? bucket_fields : limiter_fields, member);
	}
}

json_t *schema_encode(const struct field *fields, const void *source)
{
	json_t *object;

	if (!source)
		return json_null();
	object = json_object();
	for (const struct field *field = fields; field->name; field++) {
		const void *member = (const char *)source + field->offset;

		if (!(field->flags & ZERO_IS_ABSENT) || !is_zero(field, member))
			json_object_set_new(object, field->name, encode_value(field, member));
	}
	return object;
}
