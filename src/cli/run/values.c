#include "cli/run/values.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "api/document.h"
#include "base/clock.h"

#define DURATION_MAX_S 1e9
#define VARIABLE_FILE_MAX_BYTES MIB
#define SIZE_KEY "size="

static bool is_digit(char character)
{
	return isdigit((unsigned char)character);
}

int value_size(const char *text, uint64_t least, uint64_t most, uint64_t *bytes, struct vmm_error *error)
{
	static const char units[] = "MGT";
	char *end;
	unsigned long long value = strtoull(text, &end, 10);
	const char *unit = *end ? strchr(units, toupper((unsigned char)*end)) : NULL;

	if (!is_digit(*text) || !unit || (end[1] && strcasecmp(end + 1, "B") != 0 && strcasecmp(end + 1, "iB") != 0))
		return error_set(error, EINVAL, "\"%s\" is not a size such as 512M or 4G", text);
	if (__builtin_mul_overflow(value, MIB << (10 * (unit - units)), bytes) || *bytes < least || *bytes > most)
		return error_set(error, ERANGE, "%s is not between %luM and %luG", text, least / MIB, most / GIB);
	return 0;
}

int value_duration(const char *text, uint64_t *ns, struct vmm_error *error)
{
	char *end;
	double seconds = strtod(text, &end);

	seconds *= *end == 'h' ? 3600 : *end == 'm' ? 60 : 1;
	if (!is_digit(*text) || (*end && (!strchr("smh", *end) || end[1])) || seconds > DURATION_MAX_S)
		return error_set(error, EINVAL, "\"%s\" is not a time such as 90, 1.5s, 10m or 2h", text);
	*ns = (uint64_t)(seconds * (double)NS_PER_S);
	return 0;
}

int value_variable(const char *text, struct strings *environment, struct vmm_error *error)
{
	size_t name_length = strcspn(text, "= \t");
	const char *inherited = getenv(text);

	if (!name_length || (text[name_length] && text[name_length] != '='))
		return error_set(error, EINVAL, "\"%s\" is neither NAME=VALUE nor NAME", text);
	if (text[name_length])
		return strings_add(environment, error, "%s", text);
	return inherited ? strings_add(environment, error, "%s=%s", text, inherited) : 0;
}

/* The file may be a pipe. text has room for one byte more than the limit, and a NUL. */
static int read_text(const char *path, char *text, struct vmm_error *error)
{
	FILE *file = fopen(path, "re");
	json_auto_t *as_utf8 = NULL;
	size_t length;
	int result;

	if (!file)
		return error_errno(error, "cannot open \"%s\"", path);
	length = fread(text, 1, VARIABLE_FILE_MAX_BYTES + 1, file);
	result = ferror(file) ? error_errno(error, "cannot read \"%s\"", path) : 0;
	fclose(file);
	if (result < 0)
		return result;
	if (length > VARIABLE_FILE_MAX_BYTES)
		return error_set(error, EFBIG, "\"%s\" is larger than %lu MiB", path, VARIABLE_FILE_MAX_BYTES / MIB);
	text[length] = '\0';
	as_utf8 = json_string(text);
	if (!as_utf8 || strlen(text) != length)
		return error_set(error, EILSEQ, "\"%s\" is not UTF-8 text; save it in that encoding", path);
	return 0;
}

int value_variable_file(const char *path, struct strings *environment, struct vmm_error *error)
{
	AUTO_FREE char *text = malloc(VARIABLE_FILE_MAX_BYTES + 2);
	int result = text ? read_text(path, text, error) : error_no_memory(error);
	char *next = text;

	for (size_t number = 1; !result && *next; number++) {
		char *line = next + strspn(next, " \t");
		char *end = line + strcspn(line, "\r\n");

		next = end + (end[0] == '\r' && end[1] == '\n' ? 2 : *end != '\0');
		*end = '\0';
		/* Files that were joined have one further down too. */
		if (!strncmp(line, UTF8_BOM, strlen(UTF8_BOM)))
			line += strlen(UTF8_BOM) + strspn(line + strlen(UTF8_BOM), " \t");
		if (*line && *line != '#')
			result = error_prefix(error, value_variable(line, environment, error), "%s:%zu", path, number);
	}
	return result;
}

static bool stays_below(const char *path)
{
	for (const char *dots = path; (dots = strstr(dots, "..")); dots++)
		if ((dots == path || dots[-1] == '/') && (!dots[2] || dots[2] == '/'))
			return false;
	return *path != '/';
}

const char *path_last_part(char *path)
{
	char *last;

	for (size_t length = strlen(path); length > 1 && path[length - 1] == '/';)
		path[--length] = '\0';
	last = basename(path);
	return *last && strcmp(last, "..") != 0 ? last : ".";
}

int value_copy(const char *text, struct strings *copies, struct vmm_error *error)
{
	AUTO_FREE char *from = strdup(text);
	const char *last;
	char *to;
	int result;

	if (!from)
		return error_no_memory(error);
	to = strrchr(from, ':');
	if (to)
		*to++ = '\0';
	if (!*from || (to && !*to))
		return error_set(error, EINVAL, "\"%s\" is neither FROM nor FROM:TO", text);
	result = strings_add(copies, error, "%s", from);
	last = path_last_part(from);
	if (!to)
		return result ?: strings_add(copies, error, "%s", stays_below(from) ? from : last);
	return result ?: strings_add(copies, error, "%s%s", to, to[strlen(to) - 1] == '/' ? last : "");
}

static int take_mount_options(char *options, struct vmm_mount *mount, struct vmm_error *error)
{
	uint64_t bytes = 0;
	int result = 0;

	for (const char *word; !result && (word = strsep(&options, ","));) {
		if (!strcmp(word, "ro"))
			mount->read_only = true;
		else if (!strcmp(word, "nodirsync"))
			mount->no_dirsync = true;
		else if (!strncmp(word, SIZE_KEY, strlen(SIZE_KEY)))
			result = value_size(word + strlen(SIZE_KEY), 16 * MIB, 4096 * GIB, &bytes, error);
		else if (strcmp(word, "rw") != 0)
			result = error_set(
				error, EINVAL,
				"\"%s\" is neither an absolute path nor an option: ro, rw, size=SIZE or nodirsync",
				word);
	}
	mount->size_mib = bytes / MIB;
	return result;
}

/* It is read from its end, so the host's path may hold colons. */
static int split_mount(char *copy, const char *text, struct vmm_mount *mount, struct vmm_error *error)
{
	char *colon = strrchr(copy, ':');
	int result = 0;

	if (colon && colon[1] != '/') {
		*colon = '\0';
		result = take_mount_options(colon + 1, mount, error);
		colon = strrchr(copy, ':');
	}
	if (result < 0)
		return result;
	if (!colon || colon == copy)
		return error_set(error, EINVAL, "\"%s\" is not HOST:GUEST or HOST:GUEST:ro", text);
	*colon = '\0';
	mount->guest_path = colon + 1;
	return 0;
}

int value_mount(const char *text, struct mount_list *mounts, struct vmm_error *error)
{
	char *copy = strdup(text);
	struct vmm_mount mount = { .size = sizeof(mount), .host_path = copy };
	int result = copy ? split_mount(copy, text, &mount, error) : error_no_memory(error);

	if (!result)
		result = mount_list_add(mounts, &mount, error);
	if (result < 0)
		free(copy);
	return result;
}
