#include "cli/run/values.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/clock.h"

#define DURATION_MAX_S 1e9

static bool is_digit(char character)
{
	return isdigit((unsigned char)character);
}

int value_number(const char *text, uint32_t least, uint32_t most, uint32_t *number, struct vmm_error *error)
{
	char *end;
	unsigned long long value = strtoull(text, &end, 10);

	if (!is_digit(*text) || *end || value < least || value > most)
		return error_set(error, EINVAL, "\"%s\" is not a number from %u to %u", text, least, most);
	*number = (uint32_t)value;
	return 0;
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

int value_name(const char *text, struct vmm_error *error)
{
	size_t length = 0;

	while (isalnum((unsigned char)text[length]) || (length && text[length] && strchr("-_.", text[length])))
		length++;
	if (!length || text[length] || length > RUN_NAME_MAX)
		return error_set(
			error, EINVAL,
			"\"%s\" is not a name: use up to %d letters and digits, and after the first also - _ .", text,
			RUN_NAME_MAX);
	return 0;
}

PRINTF(3, 4) static int append(struct strings *list, struct vmm_error *error, const char *format, ...)
{
	char **items = reallocarray(list->items, list->count + 1, sizeof(*items));
	va_list arguments;
	int length;

	if (!items)
		return error_no_memory(error);
	list->items = items;
	va_start(arguments, format);
	length = vasprintf(&items[list->count], format, arguments);
	va_end(arguments);
	if (length < 0)
		return error_no_memory(error);
	list->count++;
	return (size_t)length < FRAME_MAX_BYTES ? 0 : error_set(error, E2BIG, "the value is longer than Linux allows");
}

int value_variable(const char *text, struct strings *environment, struct vmm_error *error)
{
	size_t name_length = strcspn(text, "= \t");
	const char *inherited = getenv(text);

	if (!name_length || (text[name_length] && text[name_length] != '='))
		return error_set(error, EINVAL, "\"%s\" is neither NAME=VALUE nor NAME", text);
	if (text[name_length])
		return append(environment, error, "%s", text);
	return inherited ? append(environment, error, "%s=%s", text, inherited) : 0;
}

int value_variable_file(const char *path, struct strings *environment, struct vmm_error *error)
{
	FILE *file = fopen(path, "re");
	AUTO_FREE char *line = NULL;
	size_t size = 0;
	int result = 0;

	if (!file)
		return error_errno(error, "cannot open \"%s\"", path);
	for (size_t number = 1; !result && getline(&line, &size, file) > 0; number++) {
		char *text = line + strspn(line, " \t");

		text[strcspn(text, "\r\n")] = '\0';
		if (*text && *text != '#')
			result = error_prefix(error, value_variable(text, environment, error), "%s:%zu", path, number);
	}
	if (ferror(file))
		result = error_errno(error, "cannot read \"%s\"", path);
	fclose(file);
	return result;
}

static bool stays_below(const char *path)
{
	for (const char *dots = path; (dots = strstr(dots, "..")); dots++)
		if ((dots == path || dots[-1] == '/') && (!dots[2] || dots[2] == '/'))
			return false;
	return *path != '/';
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
	result = append(copies, error, "%s", from);
	for (size_t length = strlen(from); length > 1 && from[length - 1] == '/';)
		from[--length] = '\0';
	last = basename(from);
	if (!*last || !strcmp(last, ".."))
		last = ".";
	if (!to)
		return result ?: append(copies, error, "%s", stays_below(from) ? from : last);
	return result ?: append(copies, error, "%s%s", to, to[strlen(to) - 1] == '/' ? last : "");
}

int value_address(const char *text, struct in_addr *address, struct vmm_error *error)
{
	return inet_pton(AF_INET, text, address) == 1 ? 0
						      : error_set(error, EINVAL, "\"%s\" is not an IPv4 address", text);
}

int value_subnet(const char *text, struct agent_network *network, struct vmm_error *error)
{
	AUTO_FREE char *address = strndup(text, strcspn(text, "/"));
	const char *slash = strchr(text, '/');
	uint32_t bits = 32;
	int result;

	if (!address || !slash)
		return error_set(error, EINVAL, "\"%s\" is not an address with its prefix, such as 10.0.0.2/24", text);
	result = value_address(address, &network->address, error) ?: value_number(slash + 1, 1, 32, &bits, error);
	network->netmask.s_addr = htonl(UINT32_MAX << (32 - bits));
	return result;
}

int value_port(const char *text, struct net_options *net, struct vmm_error *error)
{
	AUTO_FREE char *copy = strdup(text);
	struct in_addr address = { htonl(INADDR_LOOPBACK) };
	char *guest = copy, *host, *protocol;
	uint32_t host_port = 0, guest_port = 0;
	int result = 0;

	if (!copy)
		return error_no_memory(error);
	protocol = strchr(copy, '/');
	if (protocol && strcmp(protocol, "/tcp") != 0)
		return error_set(error, EINVAL, "only TCP ports can be published, and \"%s\" is not one", text);
	copy[strcspn(copy, "/")] = '\0';
	host = strsep(&guest, ":");
	if (guest && strchr(guest, ':')) {
		result = value_address(host, &address, error);
		host = strsep(&guest, ":");
	}
	result = result ?: value_number(host, 1, UINT16_MAX, &host_port, error)
				?: value_number(guest ? guest : host, 1, UINT16_MAX, &guest_port, error);
	if (result < 0)
		return result;
	if (net->port_count == ARRAY_SIZE(net->ports))
		return error_set(error, E2BIG, "at most %zu ports can be published", ARRAY_SIZE(net->ports));
	net->ports[net->port_count++] = (struct published_port){ address, (uint16_t)host_port, (uint16_t)guest_port };
	return 0;
}
