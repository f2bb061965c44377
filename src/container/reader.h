/*
 * Reading the JSON of the runtime's callers. The first mistake is kept, with the path of its value, and from then on
 * every value reads as absent. So code reads straight through, and looks at reader.result once.
 *
 * JSON's null counts as absent, as it does for the engines. Keys that nobody asks for are ignored, as the specification
 * demands. All that is read stays valid until reader_close.
 */
#pragma once

#include <jansson.h>

#include "base/error.h"

struct allocation;

struct reader {
	const char *name; /* of the file */
	struct vmm_error *error;
	int result;
	json_t *document;
	struct allocation *allocations;
};

struct node {
	struct reader *reader;
	json_t *json; /* NULL if it is absent */
	char path[112];
};

/* Each returns the top of the document, which must be an object. The second takes over the reference. */
struct node reader_load(struct reader *reader, const char *path, struct vmm_error *error);
struct node reader_adopt(struct reader *reader, const char *name, json_t *document, struct vmm_error *error);

void reader_close(struct reader *reader);
#define AUTO_READER __attribute__((cleanup(reader_close)))

/* Returns zeroed memory, or NULL after a failure. There is room for one more item, to end a list. */
void *reader_allocate(struct reader *reader, size_t count, size_t size);
const char *reader_format(struct reader *reader, const char *format, ...) PRINTF(2, 3);

void node_refuse(struct node node, const char *format, ...) PRINTF(2, 3);

struct node node_get(struct node object, const char *key);
struct node node_at(struct node array, size_t index);
size_t node_length(struct node array);

/* Whether it says nothing: it is absent, false, 0 or "", or holds only such values. */
bool node_is_blank(struct node node);
void node_refuse_unless_blank(struct node node, const char *why);

/* Each gives NULL, false or fallback for what is absent. */
const char *node_text(struct node node);
bool node_flag(struct node node);
int64_t node_integer(struct node node, int64_t min, int64_t max, int64_t fallback);
uint64_t node_u64(struct node node, uint64_t fallback);
uint32_t node_u32(struct node node, uint32_t fallback);

/* Gives NULL for what is blank too. */
const char *node_optional_text(struct node node);

/* These refuse what is absent, and then give "". */
const char *node_required_text(struct node node);
const char *node_absolute_path(struct node node);

/* An array of strings, and an object of strings as "KEY=VALUE". Each list ends with NULL, or is NULL. */
const char **node_texts(struct node array);
const char **node_pairs(struct node object);

/* A table of words for node_choose. { "" } ends it. */
struct word {
	char text[24];
	uint32_t value;
};

/* The row for a constant that goes by its own name. */
/* clang-format off */
#define WORD(name) { #name, name }
/* clang-format on */

/* Returns NULL if the table lacks it. */
const struct word *word_find(const struct word *table, const char *text);

/* Refuses a word that the table lacks, and then gives 0. what completes "is not ...". */
uint32_t node_choose(struct node node, const struct word *table, const char *what);
