#include "sandbox/net/dns.h"

#include <stdio.h>
#include <string.h>

enum { FLAGS = 2, QUESTIONS = 4, ANSWERS = 6, AUTHORITIES = 8, ADDITIONALS = 10, HEADER_BYTES = 12 };
enum { RECORD_CLASS = 2, QUESTION_BYTES = 4, RECORD_LENGTH = 8, RECORD_BYTES = 10 }; /* after a name */
enum { TYPE_A = 1, TYPE_AAAA = 28, TYPE_OPT = 41, CLASS_IN = 1 };

#define FLAG_ANSWER 0x8000
#define FLAG_OPCODE 0x7800
#define FLAG_RECURSION_DESIRED 0x0100
#define FLAG_RECURSION_AVAILABLE 0x0080
#define CODE_NO_SUCH_NAME 3
#define POINTER 0xc0

static uint16_t get16(const uint8_t *bytes)
{
	return (uint16_t)(bytes[0] << 8 | bytes[1]);
}

static char *put_letter(char *text, uint8_t byte)
{
	if (byte >= 'A' && byte <= 'Z')
		byte += 'a' - 'A';
	if ((byte < 'a' || byte > 'z') && (byte < '0' || byte > '9') && byte != '-' && byte != '_')
		return text + snprintf(text, sizeof("\\255"), "\\%03u", byte);
	*text = (char)byte;
	return text + 1;
}

/* The first name of a message has none before it to point to. */
static bool read_name(struct dns_message *message)
{
	size_t end = min_u64(message->length, HEADER_BYTES + DNS_MAX_NAME), at = HEADER_BYTES;
	const uint8_t *bytes = message->bytes;
	char *text = message->name;

	while (at < end && bytes[at]) {
		size_t count = bytes[at++];

		if (count > DNS_MAX_LABEL || at + count >= end)
			return false;
		if (text != message->name)
			*text++ = '.';
		while (count--)
			text = put_letter(text, bytes[at++]);
	}
	*text = '\0';
	message->next = at + 1;
	return at < end;
}

bool dns_parse(const uint8_t *bytes, size_t length, struct dns_message *message)
{
	message->bytes = bytes;
	message->length = length;
	if (length < HEADER_BYTES || (get16(bytes + FLAGS) & FLAG_OPCODE) || get16(bytes + QUESTIONS) != 1)
		return false;
	if (!read_name(message) || !range_fits(message->next, QUESTION_BYTES, length) ||
	    get16(bytes + message->next + RECORD_CLASS) != CLASS_IN)
		return false;
	message->next += QUESTION_BYTES;
	message->is_answer = get16(bytes + FLAGS) & FLAG_ANSWER;
	message->answers_left = get16(bytes + ANSWERS);
	return message->is_answer || (!message->answers_left && !get16(bytes + AUTHORITIES));
}

/* Moves past a record, and returns what follows its name; or NULL if it is broken. No pointer is followed. */
static const uint8_t *take_record(const struct dns_message *message, size_t *next)
{
	const uint8_t *bytes = message->bytes;
	size_t at = *next;

	while (at < message->length && bytes[at] && bytes[at] <= DNS_MAX_LABEL)
		at += 1 + (size_t)bytes[at];
	if (at >= message->length || (bytes[at] && bytes[at] < POINTER))
		return NULL;
	at += bytes[at] ? 2 : 1;
	if (!range_fits(at, RECORD_BYTES, message->length))
		return NULL;
	*next = at + RECORD_BYTES + get16(bytes + at + RECORD_LENGTH);
	return *next <= message->length ? bytes + at : NULL;
}

/* Whose record it is does not matter: it comes at the end of a chain of aliases, and whoever controls the question's
 * name could give any address anyway. */
bool dns_next_address(struct dns_message *answer, struct in6_addr *address)
{
	while (answer->answers_left) {
		const uint8_t *record = take_record(answer, &answer->next);

		answer->answers_left = record ? answer->answers_left - 1 : 0;
		if (!record || get16(record + RECORD_CLASS) != CLASS_IN)
			continue;
		if (get16(record) == TYPE_A && get16(record + RECORD_LENGTH) == sizeof(struct in_addr)) {
			*address = address_from_ipv4(record + RECORD_BYTES);
			return true;
		}
		if (get16(record) == TYPE_AAAA && get16(record + RECORD_LENGTH) == sizeof(*address)) {
			memcpy(address, record + RECORD_BYTES, sizeof(*address));
			return true;
		}
	}
	return false;
}

/* It is not REFUSED, which musl ignores until its time is up, and glibc reports as a passing fault. */
size_t dns_deny(const struct dns_message *query, uint8_t denial[DNS_MAX_DENIAL])
{
	/* A query with EDNS gets an answer with it (RFC 6891 7). Ours offers 1232 bytes, in version 0. */
	static const uint8_t edns[] = { 0, 0, TYPE_OPT, 1232 >> 8, 1232 & 0xff, 0, 0, 0, 0, 0, 0 };
	int flags = FLAG_ANSWER | FLAG_RECURSION_AVAILABLE | (get16(query->bytes + FLAGS) & FLAG_RECURSION_DESIRED);
	size_t length = query->next, next = query->next;
	const uint8_t *first = get16(query->bytes + ADDITIONALS) ? take_record(query, &next) : NULL;

	memcpy(denial, query->bytes, length);
	denial[FLAGS] = (uint8_t)(flags >> 8);
	denial[FLAGS + 1] = (uint8_t)(flags | CODE_NO_SUCH_NAME);
	memset(denial + ANSWERS, 0, HEADER_BYTES - ANSWERS);
	if (!first || get16(first) != TYPE_OPT)
		return length;
	denial[ADDITIONALS + 1] = 1;
	memcpy(denial + length, edns, sizeof(edns));
	return length + sizeof(edns);
}
