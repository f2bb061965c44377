#include "image/reference.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <string.h>

#include "image/digest.h"

#define LOWER_AND_DIGITS "abcdefghijklmnopqrstuvwxyz0123456789"
#define UPPER "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
#define MOST_NAME_BYTES 512

static const char file_transports[][16] = { "docker-archive:", "oci-archive:", "oci:", "dir:" };
static const char engine_transports[][20] = { "docker-daemon:", "containers-storage:", "ostree:", "sif:", "tarball:" };

static const char *after(const char *text, const char *prefix)
{
	return strncmp(text, prefix, strlen(prefix)) ? NULL : text + strlen(prefix);
}

static bool consists_of(const char *text, const char *allowed)
{
	return *text && !text[strspn(text, allowed)];
}

/* Cuts text at the mark, and returns what followed it or NULL. */
static char *cut(char *mark)
{
	if (!mark)
		return NULL;
	*mark = '\0';
	return mark + 1;
}

/* [HOST[:PORT]/]PATH[:TAG][@DIGEST]. The first part is a host if it has a dot or a port, or is localhost. */
static bool expand_name(const char *text, char name[REFERENCE_SIZE])
{
	char copy[MOST_NAME_BYTES], *path = copy, *tag, *digest;
	const char *host = "docker.io";
	size_t first;

	if ((size_t)snprintf(copy, sizeof(copy), "%s", text) >= sizeof(copy))
		return false;
	digest = cut(strchr(copy, '@'));
	first = strcspn(copy, "/");
	if (copy[first] && (strcspn(copy, ".:") < first || after(copy, "localhost/"))) {
		path = cut(copy + first);
		host = strcmp(copy, "index.docker.io") ? copy : host;
	}
	tag = cut(strchr(path, ':'));
	if (!consists_of(host, LOWER_AND_DIGITS UPPER ".-:[]") || !consists_of(path, LOWER_AND_DIGITS "._-/") ||
	    !strchr(LOWER_AND_DIGITS, *path) || !strchr(LOWER_AND_DIGITS, *host == '[' ? 'a' : *host | ' ') ||
	    (tag && !consists_of(tag, LOWER_AND_DIGITS UPPER "._-")) || (digest && !digest_is_valid(digest)))
		return false;
	snprintf(name, REFERENCE_SIZE, "%s/%s%s%c%s", host,
		 strcmp(host, "docker.io") || strchr(path, '/') ? "" : "library/", path, digest ? '@' : ':',
		 digest ?: tag ?: "latest");
	return true;
}

bool reference_same(const char *a, const char *b)
{
	char first[REFERENCE_SIZE], second[REFERENCE_SIZE];

	return !strcmp(a, b) || (expand_name(a, first) && expand_name(b, second) && !strcmp(first, second));
}

/* PATH[:TAG]. Either may hold colons, so the path is the longest one that exists. */
static int parse_file(const char *transport, const char *text, struct reference *reference, struct vmm_error *error)
{
	char path[PATH_MAX];
	const char *tag;

	snprintf(path, sizeof(path), "%s", text);
	while (!realpath(path, reference->path))
		if (!cut(strrchr(path, ':')))
			return error_errno(error, "cannot open \"%s\"", text);
	tag = text + strlen(path);
	if (strlen(tag) > sizeof(reference->tag))
		return error_set(error, EINVAL, "the tag in \"%s\" is too long", text);
	strcpy(reference->tag, tag + !!*tag);
	snprintf(reference->name, sizeof(reference->name), "%s%s%s", transport, reference->path, tag);
	reference->kind = REFERENCE_FILE;
	return 0;
}

int reference_parse(const char *text, struct reference *reference, struct vmm_error *error)
{
	*reference = (struct reference){ .kind = REFERENCE_REGISTRY };
	if (strlen(text) >= PATH_MAX)
		return error_set(error, ENAMETOOLONG, "the image's name is longer than %d bytes", PATH_MAX - 1);
	for (size_t i = 0; i < ARRAY_SIZE(file_transports); i++)
		if (after(text, file_transports[i]))
			return parse_file(file_transports[i], after(text, file_transports[i]), reference, error);
	for (size_t i = 0; i < ARRAY_SIZE(engine_transports); i++) {
		if (after(text, engine_transports[i])) {
			reference->kind = REFERENCE_ENGINE;
			strcpy(reference->name, text);
			return 0;
		}
	}
	if (expand_name(after(text, "docker://") ?: text, reference->name))
		return 0;
	return error_set(
		error, EINVAL,
		"\"%.200s\" is not an image's name, such as debian:12 or docker-archive:FILE; names are in lower case",
		text);
}

bool reference_is_on_loopback(const struct reference *reference)
{
	char host[INET_ADDRSTRLEN + 1];
	struct in_addr address;

	if (after(reference->name, "[::1]"))
		return true;
	snprintf(host, sizeof(host), "%.*s", (int)strcspn(reference->name, ":/"), reference->name);
	if (inet_pton(AF_INET, host, &address) == 1)
		return ntohl(address.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
	return !strcmp(host, "localhost");
}
