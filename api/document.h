/* JSON as text: reading it with errors that a person can act on, and making strings that are always valid. */
#pragma once

#include <jansson.h>

#include "base/error.h"

#define DOCUMENT_MAX_DEPTH 128
#define DOCUMENT_MAX_FILE_BYTES MIB
#define UTF8_BOM "\xef\xbb\xbf"

enum document_kind {
	DOCUMENT_SETTINGS, /* ours to interpret: a repeated key or a NUL is a mistake */
	DOCUMENT_DATA,     /* the user's own */
	DOCUMENT_UNSIGNED, /* settings with 64-bit unsigned numbers, of which the upper half is read as negative */
};

/* name stands before the line and column in a message. Any JSON value is a document. */
int document_parse(const char *name, const char *text, size_t length, enum document_kind kind, json_t **document,
		   struct vmm_error *error);

/* The same from a file or a pipe of at most limit bytes. */
int document_load(const char *path, size_t limit, enum document_kind kind, json_t **document, struct vmm_error *error);

/* A string, even if text is not UTF-8; JSON's null for NULL. */
json_t *document_string(const char *text);

/* A number, held to the largest that jansson has. */
json_t *document_number(uint64_t value);
