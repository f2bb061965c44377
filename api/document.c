#include "api/document.h"

#include <ctype.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/fd.h"

#define INT64_DIGITS 19

struct text {
	const char *name;
	const char *bytes;
	size_t length;
};

static bool starts_with(const struct text *text, const char *prefix)
{
	return text->length >= strlen(prefix) && memcmp(text->bytes, prefix, strlen(prefix)) == 0;
}

/* Puts the name, line and column of a byte before the error that is set. */
static int locate(const struct text *text, size_t offset, int result, struct vmm_error *error)
{
	size_t line = 1;
	size_t column = 1;

	for (size_t i = 0; i < offset; i++) {
		if (text->bytes[i] == '\n') {
			line++;
			column = 1;
		} else if ((text->bytes[i] & 0xc0) != 0x80) {
			column++;
		}
	}
	return error_prefix(error, result, "%s:%zu:%zu", text->name, line, column);
}

/* The offset of the first bracket that nests too deeply, or the text's length. jansson's own limit is fixed, and
 * costs a great deal of stack. */
static size_t find_excess_depth(const struct text *text)
{
	bool in_string = false;
	size_t depth = 0;

	for (size_t i = 0; i < text->length; i++) {
		char c = text->bytes[i];

		if (in_string && c == '\\')
			i++;
		else if (c == '"')
			in_string = !in_string;
		else if (!in_string && (c == '{' || c == '[') && ++depth > DOCUMENT_MAX_DEPTH)
			return i;
		else if (!in_string && (c == '}' || c == ']') && depth)
			depth--;
	}
	return text->length;
}

/* Steps back from end over any of the characters in set. */
static size_t skip_back(const struct text *text, size_t end, const char *set)
{
	while (end && text->bytes[end - 1] && strchr(set, text->bytes[end - 1]))
		end--;
	return end;
}

/* The number that ends at end never reaches a document, so its key is found in the text. */
static int explain_overflow(const struct text *text, size_t end, struct vmm_error *error)
{
	size_t key_end = skip_back(text, end, "0123456789+-.eE: \t\r\n");
	int result = error_set(error, EINVAL, "the number is beyond 9223372036854775807, the largest that can be held");
	const char *quote;

	if (!key_end || text->bytes[--key_end] != '"')
		return result;
	quote = memrchr(text->bytes, '"', key_end);
	return quote ? error_prefix(error, result, "%.*s", (int)(text->bytes + key_end - quote - 1), quote + 1)
		     : result;
}

/* jansson has stopped at end, just after the token that it could not take. */
static int explain(const struct text *text, size_t end, const json_error_t *cause, struct vmm_error *error)
{
	size_t before = end ? skip_back(text, end - 1, " \t\r\n") : 0;
	char last = *(end ? &text->bytes[end - 1] : "");

	if (json_error_code(cause) == json_error_numeric_overflow)
		return explain_overflow(text, end, error);
	if (json_error_code(cause) == json_error_null_character)
		return error_set(error, EINVAL, "a string cannot hold \\u0000");
	if (json_error_code(cause) == json_error_invalid_utf8)
		return error_set(error, EINVAL, "this is not UTF-8; save it as that");
	if (json_error_code(cause) == json_error_premature_end_of_input)
		return error_set(error, EINVAL, "the text ends too soon: %s", cause->text);
	if (strstr(cause->text, "invalid escape"))
		return error_set(error, EINVAL, "%s; write a backslash as two", cause->text);
	if ((last == '}' || last == ']') && before && text->bytes[before - 1] == ',')
		return error_set(error, EINVAL, "a comma cannot come before '%c'", last);
	if (last == '/' || last == '#')
		return error_set(error, EINVAL, "JSON has no comments");
	if (last == '\'')
		return error_set(error, EINVAL, "a string takes double quotes");
	return error_set(error, EINVAL, "%s", cause->text);
}

/* jansson's integers are signed. Each number that it could not hold gets one more byte, for a minus sign. */
static char *wrap_unsigned(struct text *text)
{
	char *copy = malloc(text->length + text->length / INT64_DIGITS + 1), *end = copy;
	bool in_string = false;

	for (size_t i = 0; copy && i < text->length; i++) {
		char *digits;
		uint64_t number;

		*end++ = text->bytes[i];
		if (in_string && text->bytes[i] == '\\' && i + 1 < text->length)
			*end++ = text->bytes[++i];
		else if (text->bytes[i] == '"')
			in_string = !in_string;
		if (in_string || !isdigit((uint8_t)text->bytes[i]) ||
		    (i + 1 < text->length && isdigit((uint8_t)text->bytes[i + 1])))
			continue;
		*end = '\0';
		digits = end - (i + 1 - skip_back(text, i + 1, "0123456789"));
		errno = 0;
		number = strtoull(digits, NULL, 10);
		if (!errno && number > INT64_MAX && digits > copy && strchr(":,[ \t\r\n", digits[-1]))
			end = digits + sprintf(digits, "%" PRId64, (int64_t)number);
	}
	text->bytes = copy;
	text->length = (size_t)(end - copy);
	return copy;
}

int document_parse(const char *name, const char *text, size_t length, enum document_kind kind, json_t **document,
		   struct vmm_error *error)
{
	size_t flags = JSON_DECODE_ANY | (kind == DOCUMENT_DATA ? JSON_ALLOW_NUL : JSON_REJECT_DUPLICATES);
	struct text input = { name, text, length };
	AUTO_FREE char *copy = kind == DOCUMENT_UNSIGNED ? wrap_unsigned(&input) : NULL;
	json_error_t cause;
	size_t offset;

	if (kind == DOCUMENT_UNSIGNED && !copy)
		return error_no_memory(error);
	if (starts_with(&input, "\xff\xfe") || starts_with(&input, "\xfe\xff"))
		return error_set(error, EINVAL, "%s: this is UTF-16; save it as UTF-8", name);
	if (starts_with(&input, UTF8_BOM)) {
		input.bytes += strlen(UTF8_BOM);
		input.length -= strlen(UTF8_BOM);
	}
	offset = find_excess_depth(&input);
	if (offset < input.length)
		return locate(&input, offset,
			      error_set(error, EINVAL, "JSON can be nested at most %d deep", DOCUMENT_MAX_DEPTH),
			      error);

	*document = json_loadb(input.bytes, input.length, flags, &cause);
	if (*document)
		return 0;
	offset = min_u64((size_t)cause.position, input.length);
	return locate(&input, offset ? offset - 1 : 0, explain(&input, offset, &cause, error), error);
}

int document_load(const char *path, size_t limit, enum document_kind kind, json_t **document, struct vmm_error *error)
{
	AUTO_CLOSE int fd = open(path, O_RDONLY | O_NOCTTY | O_CLOEXEC);
	AUTO_FREE char *text = NULL;
	size_t capacity = 0;
	size_t length = 0;

	if (fd < 0)
		return error_errno(error, "cannot open \"%s\"", path);
	for (ssize_t got = 1; got;) {
		if (length == capacity) {
			char *larger = realloc(text, capacity = 2 * capacity + KIB);

			if (!larger)
				return error_no_memory(error);
			text = larger;
		}
		got = TEMP_FAILURE_RETRY(read(fd, text + length, capacity - length));
		if (got < 0)
			return error_errno(error, "cannot read \"%s\"", path);
		length += (size_t)got;
		if (length > limit)
			return error_set(error, EFBIG, "%s: the file is larger than the limit of %zu bytes", path,
					 limit);
	}
	return document_parse(path, text, length, kind, document, error);
}

json_t *document_string(const char *text)
{
	AUTO_FREE char *plain = NULL;
	json_t *string;

	if (!text)
		return json_null();
	string = json_string(text);
	plain = string ? NULL : strdup(text);
	if (!plain)
		return string;
	for (char *c = plain; *c; c++)
		if (!isascii(*c))
			*c = '?';
	return json_string(plain);
}

json_t *document_number(uint64_t value)
{
	return json_integer((json_int_t)min_u64(value, INT64_MAX));
}
