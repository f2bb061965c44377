#include "container/reader.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "api/document.h"
#include "base/fd.h"

#define MAX_FILE_BYTES (8 * MIB)

struct allocation {
	struct allocation *next;
	_Alignas(max_align_t) char bytes[];
};

struct node reader_adopt(struct reader *reader, const char *name, json_t *document, struct vmm_error *error)
{
	struct node top = { .reader = reader, .json = document };

	*reader = (struct reader){ .name = name, .error = error, .document = document };
	if (!json_is_object(document))
		node_refuse(top, "expected an object");
	return top;
}

struct node reader_load(struct reader *reader, const char *path, struct vmm_error *error)
{
	json_t *document = NULL;
	int result = document_load(path, MAX_FILE_BYTES, DOCUMENT_UNSIGNED, &document, error);

	if (!result)
		return reader_adopt(reader, path, document, error);
	*reader = (struct reader){ .name = path, .error = error, .result = result };
	return (struct node){ .reader = reader };
}

void reader_close(struct reader *reader)
{
	while (reader->allocations) {
		struct allocation *next = reader->allocations->next;

		free(reader->allocations);
		reader->allocations = next;
	}
	json_decref(reader->document);
	reader->document = NULL;
}

void *reader_allocate(struct reader *reader, size_t count, size_t size)
{
	struct allocation *allocation = reader->result ? NULL : calloc(1, sizeof(*allocation) + (count + 1) * size);

	if (!allocation) {
		reader->result = reader->result ?: error_no_memory(reader->error);
		return NULL;
	}
	allocation->next = reader->allocations;
	reader->allocations = allocation;
	return allocation->bytes;
}

const char *reader_format(struct reader *reader, const char *format, ...)
{
	va_list arguments;
	size_t length;
	char *text;

	va_start(arguments, format);
	length = (size_t)vsnprintf(NULL, 0, format, arguments);
	va_end(arguments);
	text = reader_allocate(reader, length, 1);
	if (!text)
		return "";
	va_start(arguments, format);
	vsnprintf(text, length + 1, format, arguments);
	va_end(arguments);
	return text;
}

void node_refuse(struct node node, const char *format, ...)
{
	struct reader *reader = node.reader;
	char why[sizeof(reader->error->message)];
	va_list arguments;

	if (reader->result)
		return;
	va_start(arguments, format);
	vsnprintf(why, sizeof(why), format, arguments);
	va_end(arguments);
	reader->result =
		error_set(reader->error, EINVAL, "%s: %s%s%s", reader->name, node.path, *node.path ? ": " : "", why);
}

/* Returns the value if it has that type. */
static json_t *expect(struct node node, json_type type, const char *what)
{
	if (!node.json || node.reader->result)
		return NULL;
	if (json_typeof(node.json) == type)
		return node.json;
	node_refuse(node, "expected %s", what);
	return NULL;
}

static struct node child(struct node parent, json_t *json)
{
	return (struct node){ .reader = parent.reader, .json = json_is_null(json) ? NULL : json };
}

struct node node_get(struct node object, const char *key)
{
	struct node member = child(object, json_object_get(expect(object, JSON_OBJECT, "an object"), key));

	snprintf(member.path, sizeof(member.path), "%.64s%s%.46s", object.path, *object.path ? "." : "", key);
	return member;
}

struct node node_at(struct node array, size_t index)
{
	struct node item = child(array, json_array_get(expect(array, JSON_ARRAY, "an array"), index));

	snprintf(item.path, sizeof(item.path), "%.80s[%zu]", array.path, index);
	return item;
}

size_t node_length(struct node array)
{
	return json_array_size(expect(array, JSON_ARRAY, "an array"));
}

static bool is_zero(json_t *json)
{
	return !json_is_true(json) && !json_string_length(json) && !json_array_size(json) && !json_object_size(json) &&
	       json_number_value(json) == 0;
}

bool node_is_blank(struct node node)
{
	const char *key;
	json_t *value;

	json_object_foreach(node.json, key, value) {
		if (!is_zero(value))
			return false;
	}
	return json_is_object(node.json) || is_zero(node.json);
}

void node_refuse_unless_blank(struct node node, const char *why)
{
	if (!node_is_blank(node))
		node_refuse(node, "%s", why);
}

const char *node_text(struct node node)
{
	return json_string_value(expect(node, JSON_STRING, "a string"));
}

bool node_flag(struct node node)
{
	return !json_is_false(node.json) && expect(node, JSON_TRUE, "true or false");
}

int64_t node_integer(struct node node, int64_t min, int64_t max, int64_t fallback)
{
	json_t *json = expect(node, JSON_INTEGER, "a whole number");
	int64_t value = json_integer_value(json);

	if (json && (value < min || value > max))
		node_refuse(node, "%" PRId64 " is not between %" PRId64 " and %" PRId64, value, min, max);
	return json && !node.reader->result ? value : fallback;
}

uint64_t node_u64(struct node node, uint64_t fallback)
{
	return (uint64_t)node_integer(node, INT64_MIN, INT64_MAX, (int64_t)fallback);
}

uint32_t node_u32(struct node node, uint32_t fallback)
{
	return (uint32_t)node_integer(node, 0, UINT32_MAX, fallback);
}

const char *node_optional_text(struct node node)
{
	return node_is_blank(node) ? NULL : node_text(node);
}

const char *node_required_text(struct node node)
{
	const char *text = node_text(node);

	if (!text || !*text)
		node_refuse(node, "the value is missing");
	return text ?: "";
}

const char *node_absolute_path(struct node node)
{
	const char *path = node_required_text(node);

	if (*path != '/')
		node_refuse(node, "\"%s\" is not an absolute path", path);
	return path;
}

const char **node_texts(struct node array)
{
	size_t count = node_length(array);
	const char **texts = reader_allocate(array.reader, count, sizeof(*texts));

	for (size_t i = 0; texts && i < count; i++)
		texts[i] = node_text(node_at(array, i)) ?: "";
	return texts;
}

const char **node_pairs(struct node object)
{
	json_t *json = expect(object, JSON_OBJECT, "an object");
	const char **pairs = reader_allocate(object.reader, json_object_size(json), sizeof(*pairs));
	size_t count = 0;
	const char *key;
	json_t *value;

	if (!pairs)
		return NULL;
	json_object_foreach(json, key, value) {
		if (!*key || *key == '/' || strchr(key, '=') || strstr(key, ".."))
			node_refuse(object, "\"%s\" is not a name", key);
		pairs[count++] = reader_format(object.reader, "%s=%s", key, node_text(node_get(object, key)) ?: "");
	}
	return pairs;
}

const struct word *word_find(const struct word *table, const char *text)
{
	for (; *table->text; table++)
		if (!strcmp(table->text, text))
			return table;
	return NULL;
}

uint32_t node_choose(struct node node, const struct word *table, const char *what)
{
	const char *text = node_required_text(node);
	const struct word *word = word_find(table, text);

	if (!word)
		node_refuse(node, "\"%s\" is not %s", text, what);
	return word ? word->value : 0;
}
