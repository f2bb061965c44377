/*
 * Field tables: one description of a struct, from which it is saved, loaded and copied.
 *
 * Saved state is a tree of named records (docs/snapshots.md). A section holds one record for each field of a table.
 * The names in the tables are that file format, so they never change. A later release adds a field as STATE_OPTIONAL,
 * and it then keeps its value when an older file lacks it.
 *
 * A file is hostile. Loading checks every length against the table, and then calls the table's validator, which must
 * check whatever the code relies on.
 */
#pragma once

#include "base/error.h"

enum state_type {
	STATE_TYPE_BYTES,  /* integers, enums, and arrays and kernel structs of them */
	STATE_TYPE_BOOL,   /* 0 or 1 */
	STATE_TYPE_STRING, /* a const char *, perhaps NULL; once loaded, it points into the file's bytes */
	STATE_TYPE_ARRAY,  /* an array in the struct, of which a uint32_t member counts the elements in use */
};

/* It holds no pointer, so that tables need no relocation and all processes share their pages. */
struct state_field {
	enum state_type type;
	char name[44]; /* an empty one ends the table */
	size_t offset;
	size_t size;
	size_t element_size;
	size_t count_offset;
	bool optional;
};

#define STATE_MEMBER(key, kind, owner, member)                                                                         \
	.name = "" key, .type = (kind), .offset = offsetof(owner, member),                                             \
	.size = sizeof(__typeof__(((owner *)0)->member))

/* Each goes between braces: { STATE_BYTES("mtu", struct vmm_net, mtu) }. */
#define STATE_BYTES(key, owner, member) STATE_MEMBER(key, STATE_TYPE_BYTES, owner, member)
#define STATE_BOOL(key, owner, member) STATE_MEMBER(key, STATE_TYPE_BOOL, owner, member)
#define STATE_STRING(key, owner, member) STATE_MEMBER(key, STATE_TYPE_STRING, owner, member)
#define STATE_ARRAY(key, owner, member, count)                                                                         \
	STATE_MEMBER(key, STATE_TYPE_ARRAY, owner, member), .element_size = sizeof(((owner *)0)->member[0]),           \
							    .count_offset = offsetof(owner, count)
#define STATE_OPTIONAL .optional = true

struct state_table {
	const struct state_field *fields;
	/* Returns NULL, or what is wrong with the loaded object. May be NULL. */
	const char *(*validate)(const void *object);
};

/* Starts zeroed. A failure to allocate is remembered in failed. The caller frees bytes. */
struct state_writer {
	uint8_t *bytes;
	size_t length;
	size_t capacity;
	bool failed;
};

/* Some records, within a file's bytes. */
struct state_reader {
	const uint8_t *bytes;
	size_t length;
};

/* Writes object as a section. */
void state_save(struct state_writer *writer, const char *name, const struct state_table *table, const void *object);

/* A record that holds further records: all that are written until state_end gets state_begin's result. */
size_t state_begin(struct state_writer *writer, const char *name);
void state_end(struct state_writer *writer, size_t begun);

/* Finds the index-th record of that name. */
bool state_find(struct state_reader reader, const char *name, uint32_t index, struct state_reader *found);

/* Refuses a record whose name is not among known, which ends with NULL. */
int state_check_names(struct state_reader reader, const char *const *known, struct vmm_error *error);

/* The same within every record of that name. */
int state_check_sections(struct state_reader reader, const char *name, const char *const *known,
			 struct vmm_error *error);

/* Fills object from the section of that name. After a failure the object is only fit to be destroyed. */
int state_load(struct state_reader reader, const char *name, const struct state_table *table, void *object,
	       struct vmm_error *error);

/* A copy of the object and its strings, in one block for free(); NULL if there is no memory. */
void *state_clone(const struct state_table *table, const void *object, size_t size);
