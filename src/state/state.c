/* A record is a byte for the name's length, the name, 32 little-endian bits for the body's length, and the body. */
#include "state/state.h"

#include <string.h>

struct record {
	const char *name; /* not terminated */
	uint8_t name_length;
	struct state_reader body;
};

static void append(struct state_writer *writer, const void *bytes, size_t length)
{
	if (writer->failed || !length)
		return;
	if (length > writer->capacity - writer->length) {
		size_t capacity = 2 * (writer->length + length);
		uint8_t *grown = realloc(writer->bytes, capacity);

		if (!grown) {
			writer->failed = true;
			return;
		}
		writer->bytes = grown;
		writer->capacity = capacity;
	}
	memcpy(writer->bytes + writer->length, bytes, length);
	writer->length += length;
}

size_t state_begin(struct state_writer *writer, const char *name)
{
	uint8_t name_length = (uint8_t)strlen(name);
	uint32_t length = 0;

	append(writer, &name_length, sizeof(name_length));
	append(writer, name, name_length);
	append(writer, &length, sizeof(length));
	return writer->length;
}

void state_end(struct state_writer *writer, size_t begun)
{
	uint32_t length = (uint32_t)(writer->length - begun);

	if (!writer->failed)
		memcpy(writer->bytes + begun - sizeof(length), &length, sizeof(length));
}

static const char *get_string(const struct state_field *field, const void *object)
{
	const char *string;

	memcpy(&string, (const char *)object + field->offset, sizeof(string));
	return string;
}

static void set_string(const struct state_field *field, void *object, const char *string)
{
	memcpy((char *)object + field->offset, &string, sizeof(string));
}

/* The bytes that stand for a field: for a string, none if it is NULL, else its text and NUL. */
static struct state_reader field_bytes(const struct state_field *field, const void *object)
{
	const uint8_t *base = object;
	const char *string;
	uint32_t count;

	switch (field->type) {
	case STATE_TYPE_STRING:
		string = get_string(field, object);
		return (struct state_reader){ (const uint8_t *)string, string ? strlen(string) + 1 : 0 };
	case STATE_TYPE_ARRAY:
		memcpy(&count, base + field->count_offset, sizeof(count));
		return (struct state_reader){ base + field->offset, count * field->element_size };
	default:
		return (struct state_reader){ base + field->offset, field->size };
	}
}

void state_save(struct state_writer *writer, const char *name, const struct state_table *table, const void *object)
{
	size_t section = state_begin(writer, name);

	for (const struct state_field *field = table->fields; *field->name; field++) {
		struct state_reader value = field_bytes(field, object);
		size_t record = state_begin(writer, field->name);

		append(writer, value.bytes, value.length);
		state_end(writer, record);
	}
	state_end(writer, section);
}

/* Returns false, leaving the reader as it is, at its end or at a record that does not fit in it. */
static bool next_record(struct state_reader *reader, struct record *record)
{
	size_t header;
	uint32_t length;

	if (!reader->length)
		return false;
	record->name_length = reader->bytes[0];
	record->name = (const char *)reader->bytes + 1;
	header = 1 + (size_t)record->name_length + sizeof(length);
	if (header > reader->length)
		return false;
	memcpy(&length, reader->bytes + header - sizeof(length), sizeof(length));
	if (!range_fits(header, length, reader->length))
		return false;
	record->body = (struct state_reader){ reader->bytes + header, length };
	reader->bytes += header + length;
	reader->length -= header + length;
	return true;
}

static bool is_named(const struct record *record, const char *name)
{
	return strlen(name) == record->name_length && !memcmp(name, record->name, record->name_length);
}

bool state_find(struct state_reader reader, const char *name, uint32_t index, struct state_reader *found)
{
	struct record record;

	while (next_record(&reader, &record)) {
		if (is_named(&record, name) && !index--) {
			*found = record.body;
			return true;
		}
	}
	return false;
}

int state_check_names(struct state_reader reader, const char *const *known, struct vmm_error *error)
{
	struct record record;

	while (next_record(&reader, &record)) {
		const char *const *name = known;

		while (*name && !is_named(&record, *name))
			name++;
		if (!*name)
			return error_set(error, EBADMSG,
					 "the record \"%.*s\" is unknown; did a later release write it?",
					 record.name_length, record.name);
	}
	return reader.length ? error_set(error, EBADMSG, "a record is cut short") : 0;
}

int state_check_sections(struct state_reader reader, const char *name, const char *const *known,
			 struct vmm_error *error)
{
	struct record record;
	int result = 0;

	while (!result && next_record(&reader, &record))
		if (is_named(&record, name))
			result = state_check_names(record.body, known, error);
	return error_prefix(error, result, "saved %s", name);
}

static bool load_field(const struct state_field *field, struct state_reader value, void *object)
{
	uint32_t count;

	switch (field->type) {
	case STATE_TYPE_STRING:
		if (value.length && memchr(value.bytes, 0, value.length) != value.bytes + value.length - 1)
			return false;
		set_string(field, object, value.length ? (const char *)value.bytes : NULL);
		return true;
	case STATE_TYPE_ARRAY:
		if (value.length > field->size || value.length % field->element_size)
			return false;
		count = (uint32_t)(value.length / field->element_size);
		memcpy((char *)object + field->count_offset, &count, sizeof(count));
		break;
	default:
		if (value.length != field->size || (field->type == STATE_TYPE_BOOL && value.bytes[0] > 1))
			return false;
	}
	memcpy((char *)object + field->offset, value.bytes, value.length);
	return true;
}

/* A field that we do not know may matter, so a file that has one is not ours to run. */
static int check_all_known(struct state_reader section, const struct state_table *table, struct vmm_error *error)
{
	struct record record;

	while (next_record(&section, &record)) {
		const struct state_field *field = table->fields;

		while (*field->name && !is_named(&record, field->name))
			field++;
		if (!*field->name)
			return error_set(error, EBADMSG, "the field \"%.*s\" is unknown; did a later release write it?",
					 record.name_length, record.name);
	}
	return section.length ? error_set(error, EBADMSG, "a record is cut short") : 0;
}

static int load_section(struct state_reader section, const struct state_table *table, void *object,
			struct vmm_error *error)
{
	const char *problem;
	int result = check_all_known(section, table, error);

	if (result < 0)
		return result;
	for (const struct state_field *field = table->fields; *field->name; field++) {
		struct state_reader value;

		if (!state_find(section, field->name, 0, &value)) {
			if (!field->optional)
				return error_set(error, EBADMSG, "the field \"%s\" is missing", field->name);
		} else if (!load_field(field, value, object)) {
			return error_set(error, EBADMSG, "the field \"%s\" is malformed", field->name);
		}
	}
	problem = table->validate ? table->validate(object) : NULL;
	return problem ? error_set(error, EBADMSG, "%s", problem) : 0;
}

int state_load(struct state_reader reader, const char *name, const struct state_table *table, void *object,
	       struct vmm_error *error)
{
	struct state_reader section;

	if (!state_find(reader, name, 0, &section))
		return error_set(error, EBADMSG, "the saved state has no \"%s\"", name);
	return error_prefix(error, load_section(section, table, object, error), "saved %s", name);
}

void *state_clone(const struct state_table *table, const void *object, size_t size)
{
	size_t total = size;
	char *copy, *next;

	for (const struct state_field *field = table->fields; *field->name; field++)
		if (field->type == STATE_TYPE_STRING)
			total += field_bytes(field, object).length;
	copy = malloc(total);
	if (!copy)
		return NULL;
	next = mempcpy(copy, object, size);
	for (const struct state_field *field = table->fields; *field->name; field++) {
		if (field->type == STATE_TYPE_STRING && get_string(field, object)) {
			set_string(field, copy, next);
			next = stpcpy(next, get_string(field, object)) + 1;
		}
	}
	return copy;
}
