#include "boot/cmdline.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static const char *skip_spaces(const char *text)
{
	while (isspace((unsigned char)*text))
		text++;
	return text;
}

/* As in Linux, spaces between double quotes belong to the word. */
static size_t word_length(const char *word)
{
	bool quoted = false;
	size_t length = 0;

	for (; word[length] && (quoted || !isspace((unsigned char)word[length])); length++)
		quoted ^= word[length] == '"';
	return length;
}

static const char *next_word(const char *word)
{
	return skip_spaces(word + word_length(word));
}

int cmdline_init(struct cmdline *line, const char *user, struct vmm_error *error)
{
	size_t length = strlen(user);
	const char *word = skip_spaces(user);

	if (length >= CMDLINE_BYTES)
		return error_field(error, "boot_args", E2BIG,
				   "the kernel command line is too long: it has %zu bytes and the limit is %d", length,
				   CMDLINE_BYTES - 1);
	while (*word && !(word_length(word) == 2 && !strncmp(word, "--", 2)))
		word = next_word(word);
	memcpy(line->text, user, length + 1);
	line->insert_at = (size_t)(word - user);
	return 0;
}

int cmdline_add(struct cmdline *line, struct vmm_error *error, const char *format, ...)
{
	char *at = line->text + line->insert_at;
	size_t before = line->insert_at && !isspace((unsigned char)at[-1]);
	size_t after = *at != '\0';
	char argument[CMDLINE_BYTES];
	va_list values;
	size_t length;
	size_t added;

	va_start(values, format);
	length = (size_t)vsnprintf(argument, sizeof(argument), format, values);
	va_end(values);
	added = before + length + after;
	if (length >= CMDLINE_BYTES || strlen(line->text) + added >= CMDLINE_BYTES)
		return error_field(error, "boot_args", E2BIG,
				   "the kernel command line is too long: with the arguments that describe the machine "
				   "it passes the limit of %d bytes",
				   CMDLINE_BYTES - 1);
	memmove(at + added, at, strlen(at) + 1);
	memset(at, ' ', added);
	memcpy(at + before, argument, length);
	line->insert_at += added;
	return 0;
}

const char *cmdline_find(const struct cmdline *line, const char *name)
{
	size_t length = strlen(name);
	const char *value = NULL;

	for (const char *word = skip_spaces(line->text); word < line->text + line->insert_at; word = next_word(word)) {
		if (strncmp(word, name, length) != 0)
			continue;
		if (word[length] == '=')
			value = word + length + 1;
		else if (word_length(word) == length)
			value = word + length;
	}
	return value;
}
