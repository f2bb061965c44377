#include "cli/options.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/number.h"

#define LINE_COLUMNS 80
#define HELP_COLUMN 32

struct parser {
	const struct syntax *syntax;
	struct arguments *arguments;
	void *target;
	char **next;
};

static const struct option_row help_row = { "help", "", "print this text", .letter = 'h' };

/* The command's row after this one, or its first for NULL. The last is help_row. */
static const struct option_row *next_row(const struct syntax *syntax, const struct option_row *row)
{
	if (row == &help_row)
		return NULL;
	for (row = row ? row + 1 : syntax->rows; row && *row->name; row++)
		if (!syntax->use || (row->use & syntax->use))
			return row;
	return &help_row;
}

static const struct option_row *find_name(const struct syntax *syntax, const char *name, size_t length)
{
	const struct option_row *abbreviated = NULL;
	bool abbreviates = false; /* where any option does, so does --help */

	for (const struct option_row *row = next_row(syntax, NULL); row; row = next_row(syntax, row)) {
		abbreviates |= (row->flags & OPTION_ABBREVIATES) != 0;
		if (!length || strncmp(row->name, name, length) != 0)
			continue;
		if (!row->name[length])
			return row;
		if ((row->flags & OPTION_ABBREVIATES) || (row == &help_row && abbreviates))
			abbreviated = row;
	}
	return abbreviated;
}

static const struct option_row *find_letter(const struct syntax *syntax, char letter)
{
	const struct option_row *row = next_row(syntax, NULL);

	while (row && row->letter != letter)
		row = next_row(syntax, row);
	return row;
}

/* A long name may have been typed with one dash, too. */
static const char *closest_name(const struct syntax *syntax, const char *word, size_t length)
{
	size_t dashes = strspn(word, "-");
	struct suggestion suggestion = { .word = word + dashes, .length = length - dashes };

	for (const struct option_row *row = next_row(syntax, NULL); row; row = next_row(syntax, row))
		if (*row->help)
			suggestion_offer(&suggestion, row->name);
	return suggestion.best;
}

static int refuse_unknown(const struct syntax *syntax, const char *word, size_t length, struct vmm_error *error)
{
	const char *advice = advice_for(syntax->foreign, word, length);
	const char *closest = closest_name(syntax, word, length);
	char cure[sizeof(syntax->foreign->text)];

	if (!advice && closest)
		snprintf(cure, sizeof(cure), "did you mean --%s?", closest);
	else if (advice || syntax->hint)
		snprintf(cure, sizeof(cure), "%s", advice ?: syntax->hint);
	else
		snprintf(cure, sizeof(cure), "see `%s --help`", syntax->command);
	return error_set(error, EINVAL, "%s has no option %.*s; %s", syntax->command, (int)length, word, cure);
}

int options_number(const char *text, uint64_t min, uint64_t max, uint64_t *number, struct vmm_error *error)
{
	if (!number_parse(text, 10, max, number) || *number < min)
		return error_set(error, EINVAL, "\"%s\" is not a number from %" PRIu64 " to %" PRIu64, text, min, max);
	return 0;
}

static int store_number(const struct option_row *row, const char *value, void *member, struct vmm_error *error)
{
	uint64_t type_max = row->type == OPTION_U32 ? UINT32_MAX : UINT64_MAX;
	uint64_t number;
	int result = options_number(value, row->min, row->max ? row->max : type_max, &number, error);

	if (result < 0)
		return result;
	if (row->type == OPTION_U32)
		*(uint32_t *)member = (uint32_t)number;
	else
		*(uint64_t *)member = number;
	return 0;
}

static int store(const struct option_row *row, const char *value, void *target, struct vmm_error *error)
{
	void *member = (char *)target + row->offset;

	if (row->type == OPTION_SWITCH)
		*(bool *)member = true;
	if (!value)
		return 0;
	if (!*value && (row->flags & OPTION_NOT_EMPTY))
		return error_set(error, EINVAL, "the value is empty");
	if (row->type == OPTION_TEXT)
		*(const char **)member = value;
	return row->type == OPTION_U32 || row->type == OPTION_U64 ? store_number(row, value, member, error) : 0;
}

/* The next word, unless it cannot be a value. */
static const char *take_word(struct parser *parser)
{
	const char *word = *parser->next;

	if (!word || (parser->syntax->no_dashed_values && strncmp(word, "--", 2) == 0))
		return NULL;
	parser->next++;
	return word;
}

/* value is what the option's own word holds, or NULL. */
static int take_option(struct parser *parser, const struct option_row *row, const char *value, struct vmm_error *error)
{
	const struct syntax *syntax = parser->syntax;
	uint64_t bit;
	int result;

	if (value && !*row->value)
		return error_set(error, EINVAL, "--%s takes no value", row->name);
	if (row == &help_row) {
		parser->arguments->help = true;
		return 0;
	}
	if (!value && *row->value)
		value = take_word(parser);
	if (!value && *row->value)
		return error_set(error, EINVAL, "--%s needs a value: --%s %s", row->name, row->name, row->value);
	bit = BIT(row - syntax->rows);
	if ((parser->arguments->given & bit) && syntax->once && !(row->flags & OPTION_REPEATS))
		return error_set(error, EINVAL, "--%s is given twice", row->name);
	parser->arguments->given |= bit;

	result = store(row, value, parser->target, error);
	if (!result && row->key)
		result = syntax->take(parser->target, row, value, error);
	return result < 0 ? error_prefix(error, result, "--%s", row->name) : 0;
}

static int take_long(struct parser *parser, const char *word, struct vmm_error *error)
{
	size_t length = strcspn(word, "=");
	const struct option_row *row = find_name(parser->syntax, word + 2, length - 2);

	if (!row)
		return refuse_unknown(parser->syntax, word, length, error);
	return take_option(parser, row, word[length] ? word + length + 1 : NULL, error);
}

/* Where another program's -h takes a value, ours refuses one: the help and status 0 would pass for the work done. rest
 * is what follows the letter in its word. */
static int take_help_letter(struct parser *parser, const char *rest, struct vmm_error *error)
{
	const char *advice = advice_for(parser->syntax->foreign, "-h", strlen("-h"));
	const char *next = *parser->next;

	if (advice && (*rest || (next && *next != '-')))
		return error_set(error, EINVAL, "-h is short for --help, and takes no value; %s", advice);
	return take_option(parser, &help_row, NULL, error);
}

/* The first letter that takes a value gets the rest of the word. */
static int take_letters(struct parser *parser, const char *word, struct vmm_error *error)
{
	size_t length = strcspn(word, "=");
	int result = 0;

	for (const char *letter = word + 1; *letter && !result; letter++) {
		const struct option_row *row = find_letter(parser->syntax, *letter);

		if (!row)
			return refuse_unknown(parser->syntax, word, length, error);
		if (*row->value)
			return take_option(parser, row, letter[1] ? letter + 1 : NULL, error);
		if (row == &help_row)
			result = take_help_letter(parser, letter + 1, error);
		else
			result = take_option(parser, row, NULL, error);
	}
	return result;
}

int options_parse(const struct syntax *syntax, char **argv, void *target, struct arguments *arguments,
		  struct vmm_error *error)
{
	struct parser parser = { syntax, arguments, target, *argv ? argv + 1 : argv };
	bool any_operands = syntax->operands == ANY_OPERANDS;
	int result = 0;

	*arguments = (struct arguments){ .operands = parser.next };
	while (*parser.next && !result && !arguments->help && !arguments->after_dashes) {
		char *word = *parser.next;
		bool is_operand = word[0] != '-' || !word[1];

		if (is_operand && !any_operands && arguments->operand_count == syntax->operands)
			break;
		parser.next++;
		if (is_operand)
			arguments->operands[arguments->operand_count++] = word;
		else if (strcmp(word, "--") == 0)
			arguments->after_dashes = true;
		else if (word[1] == '-')
			result = take_long(&parser, word, error);
		else
			result = take_letters(&parser, word, error);
	}
	while (any_operands && arguments->after_dashes && *parser.next)
		arguments->operands[arguments->operand_count++] = *parser.next++;
	if (any_operands && !*parser.next)
		arguments->operands[arguments->operand_count] = NULL;
	arguments->rest = parser.next;
	return result;
}

bool options_given(const struct syntax *syntax, const struct arguments *arguments, const char *name)
{
	const struct option_row *row = find_name(syntax, name, strlen(name));

	return row && row != &help_row && (arguments->given & BIT(row - syntax->rows));
}

/* Breaks lines between words. A line never starts with a dash, which would look like an option. */
static void print_wrapped(const char *text)
{
	while (strlen(text) > LINE_COLUMNS - HELP_COLUMN) {
		int length = LINE_COLUMNS - HELP_COLUMN;

		while (length && (text[length] != ' ' || text[length + 1] == '-'))
			length--;
		if (!length)
			break;
		printf("%.*s\n%*s", length, text, HELP_COLUMN, "");
		text += length + 1;
	}
	puts(text);
}

static void print_row(const struct option_row *row, bool leave_room_for_letter)
{
	const char letter[] = { '-', row->letter, ',', ' ', '\0' };
	int column = printf("  %*s--%s%s%s", leave_room_for_letter ? 4 : 0, row->letter ? letter : "", row->name,
			    *row->value ? " " : "", row->value);

	if (column > HELP_COLUMN - 2) {
		putchar('\n');
		column = 0;
	}
	printf("%*s", HELP_COLUMN - column, "");
	print_wrapped(row->help);
}

void options_print_help(const struct syntax *syntax)
{
	bool has_letters = false;

	for (const struct option_row *row = next_row(syntax, NULL); row != &help_row; row = next_row(syntax, row))
		has_letters |= row->letter != 0;
	printf("%s\nOptions:\n", syntax->usage);
	for (const struct option_row *row = next_row(syntax, NULL); row; row = next_row(syntax, row))
		if (*row->help)
			print_row(row, has_letters);
}
