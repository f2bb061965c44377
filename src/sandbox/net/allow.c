#include "sandbox/net/allow.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/number.h"

#define DIGITS "0123456789"
#define MAX_NAME (DNS_MAX_NAME - 2) /* as text */

/* Cuts ":PORT" off the text, and returns the port or NULL. An IPv6 address has colons of its own, so its port follows a
 * prefix length or a bracket. */
static char *cut_port(char *text)
{
	char *after = text + strcspn(text, "]/");
	char *colon = strchr(*after ? after : text, ':');

	if (!colon || (!*after && strchr(colon + 1, ':')))
		return NULL;
	*colon = '\0';
	return colon + 1;
}

static bool starts_at_its_prefix(const struct address_range *range)
{
	for (size_t bit = range->bits; bit < 8 * sizeof(range->start); bit++)
		if (range->start.s6_addr[bit / 8] & (0x80 >> bit % 8))
			return false;
	return true;
}

static int parse_range(char *text, struct address_range *range, struct vmm_error *error)
{
	size_t length = strlen(text);
	uint64_t bits, most;
	const char *address;

	if (*text == '[' && text[length - 1] == ']') {
		text[length - 1] = '\0';
		text++;
	}
	address = strsep(&text, "/");
	if (!address_parse(address, &range->start))
		return error_set(error, EINVAL, "it is not an address, or a range such as 203.0.113.0/24");
	bits = most = address_is_ipv4(&range->start) ? 32 : 128;
	if (text && !number_parse(text, 10, most, &bits))
		return error_set(error, EINVAL, "the prefix length is not a number from 0 to %lu", most);
	range->bits = (uint8_t)(128 - most + bits);
	if (!starts_at_its_prefix(range))
		return error_set(error, EINVAL, "the address is not the first of its range; give that, or no /%lu",
				 bits);
	if (address_range_within(range, ADDRESS_SPECIAL))
		return error_set(error, EINVAL,
				 "a guest never reaches loopback, link-local or other special addresses");
	return 0;
}

static int check_labels(const char *name, struct vmm_error *error)
{
	do {
		size_t length = strspn(name, "abcdefghijklmnopqrstuvwxyz" DIGITS "-_");
		uint8_t next = (uint8_t)name[length];

		if (next == '*')
			return error_set(error, EINVAL, "a * can stand only at the start, as in *.example.org");
		if (next > 0x7f)
			return error_set(error, EINVAL, "write an international name in its ASCII form, with xn--");
		if (next && next != '.')
			return error_set(error, EINVAL, "a name has only letters, digits and - _ .");
		if (!length || length > DNS_MAX_LABEL)
			return error_set(error, EINVAL, "each part of a name has 1 to %d letters", DNS_MAX_LABEL);
		name += length;
	} while (*name++);
	return 0;
}

static int parse_name(char *text, char *name, struct vmm_error *error)
{
	size_t length = strlen(text);

	if (length && text[length - 1] == '.')
		text[--length] = '\0';
	if (length > MAX_NAME)
		return error_set(error, EINVAL, "a name has at most %d letters", MAX_NAME);
	for (size_t i = 0; i <= length; i++)
		name[i] = (char)(text[i] >= 'A' && text[i] <= 'Z' ? text[i] - 'A' + 'a' : text[i]);
	return check_labels(strncmp(name, "*.", 2) == 0 ? name + 2 : name, error);
}

/* No top-level domain is a number. */
static bool looks_like_range(const char *text)
{
	const char *dot = strrchr(text, '.');
	const char *last = dot ? dot + 1 : text;

	return strpbrk(text, ":/[") || (*last && !last[strspn(last, DIGITS)]);
}

static int parse_rule(const char *text, struct allow_rule *rule, char *name, struct vmm_error *error)
{
	AUTO_FREE char *copy = strdup(text);
	uint64_t number = 0;
	const char *port;

	if (!copy)
		return error_no_memory(error);
	if (strstr(text, "://"))
		return error_set(error, EINVAL, "give the name and port of a URL alone, as in example.org:443");
	if (strpbrk(text, ", "))
		return error_set(error, EINVAL, "give each destination by itself, with no comma or space");
	port = cut_port(copy);
	if (port && (!number_parse(port, 10, UINT16_MAX, &number) || !number))
		return error_set(error, EINVAL, "the port is not a number from 1 to %d", UINT16_MAX);
	*rule = (struct allow_rule){ .port = (uint16_t)number, .is_name = !looks_like_range(copy) };
	return rule->is_name ? parse_name(copy, name, error) : parse_range(copy, &rule->range, error);
}

int allow_parse(struct allow_list *list, const char *const *texts, struct vmm_error *error)
{
	for (; texts && *texts; texts++) {
		int result;

		if (list->count == ALLOW_MAX_RULES)
			return error_set(error, E2BIG, "at most %d destinations can be listed", ALLOW_MAX_RULES);
		result = parse_rule(*texts, &list->rules[list->count], list->names[list->count], error);
		if (result < 0)
			return error_prefix(error, result, "\"%.300s\"", *texts);
		list->count++;
	}
	list->is_on = texts;
	return 0;
}

/* Resolvers differ on what a label with a dot or a NUL in it means, so a name with any odd byte matches nothing. */
static bool name_matches(const struct allow_list *list, size_t rule, const char *name)
{
	const char *listed = list->names[rule];
	size_t length = strlen(name), suffix;

	if (!list->rules[rule].is_name)
		return false;
	if (*listed != '*')
		return strcmp(listed, name) == 0;
	suffix = strlen(++listed);
	return length > suffix && strcmp(name + length - suffix, listed) == 0 && !strchr(name, '\\');
}

bool allow_has_name(const struct allow_list *list, const char *name)
{
	for (size_t i = 0; i < list->count; i++)
		if (name_matches(list, i, name))
			return true;
	return false;
}

static void open_addresses(struct allow_list *list, struct dns_message answer, uint16_t port)
{
	struct in6_addr address;

	while (dns_next_address(&answer, &address))
		flows_add(&list->resolved, (struct flow){ address, port, 0 });
}

void allow_learn(struct allow_list *list, const uint8_t *answer, size_t length)
{
	struct dns_message message;

	if (!list->is_on || !dns_parse(answer, length, &message) || !message.is_answer)
		return;
	for (size_t i = 0; i < list->count; i++)
		if (name_matches(list, i, message.name))
			open_addresses(list, message, list->rules[i].port);
}

static bool range_matches(const struct allow_rule *rule, const struct in6_addr *address, uint16_t port)
{
	struct in6_addr behind;

	if (rule->is_name || (rule->port && rule->port != port))
		return false;
	behind = address_behind_nat64(address);
	return address_in(&rule->range, address) || address_in(&rule->range, &behind);
}

/* An address outlasts its time to live, since programs keep it for longer, and so do open connections. */
bool allow_has_address(struct allow_list *list, const struct in6_addr *address, uint16_t port)
{
	if (flows_find(&list->resolved, (struct flow){ *address, port, 0 }) ||
	    flows_find(&list->resolved, (struct flow){ *address, 0, 0 }))
		return true;
	for (size_t i = 0; i < list->count; i++)
		if (range_matches(&list->rules[i], address, port))
			return true;
	return false;
}

bool allow_has_private(const struct allow_list *list, const struct in6_addr *address, uint16_t port)
{
	for (size_t i = 0; i < list->count; i++)
		if (range_matches(&list->rules[i], address, port) &&
		    address_range_within(&list->rules[i].range, ADDRESS_PRIVATE))
			return true;
	return false;
}

/* A lookup asks for both kinds of address, and programs try again. */
void allow_log(struct allow_list *list, const char *format, ...)
{
	char text[sizeof(list->last_logged)];
	va_list arguments;

	if (!list->is_on)
		return;
	va_start(arguments, format);
	vsnprintf(text, sizeof(text), format, arguments);
	va_end(arguments);
	if (strcmp(text, list->last_logged) == 0)
		return;
	memcpy(list->last_logged, text, strlen(text) + 1);
	log_limited(&list->log, &list->log_limit, "%s", text);
}
