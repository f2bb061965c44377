#include "api/mmds_http.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "api/http.h"
#include "base/clock.h"
#include "base/number.h"

#define MAX_TOKEN_SECONDS 21600
#define TOKEN_PATH "/latest/api/token"
#define TOKEN_HEADER "X-metadata-token"
#define EC2_TOKEN_HEADER "X-aws-ec2-metadata-token"
#define TTL_SUFFIX "-ttl-seconds"

struct answer {
	unsigned int status;
	char *body; /* for free(); NULL if there was no memory */
	size_t length;
	bool json;
	const char *header; /* one more, or NULL */
	const char *header_value;
};

static PRINTF(2, 3) struct answer say(unsigned int status, const char *format, ...)
{
	va_list arguments;
	char *body;
	int length;

	va_start(arguments, format);
	length = vasprintf(&body, format, arguments);
	va_end(arguments);
	return length < 0 ? (struct answer){ 0 } : (struct answer){ status, body, .length = (size_t)length };
}

static struct answer not_found(const char *url)
{
	return say(MHD_HTTP_NOT_FOUND, "There is nothing at %s.", url);
}

static const char *header(struct MHD_Connection *connection, const char *name)
{
	return MHD_lookup_connection_value(connection, MHD_HEADER_KIND, name);
}

/* The URL's path for free(), without repeated slashes. */
static char *clean_path(const char *url)
{
	char *path = strdup(http_path(url));
	size_t length = 0;

	if (!path)
		return NULL;
	for (const char *from = path; *from; from++)
		if (from[0] != '/' || from[1] != '/')
			path[length++] = *from;
	path[length] = '\0';
	return path;
}

/* One step of a JSON pointer (RFC 6901), in which ~0 stands for ~ and ~1 for /. Unescapes name in place. */
static json_t *child(json_t *parent, char *name)
{
	size_t length = 0;
	uint64_t index;

	if (json_is_array(parent)) {
		if ((name[0] == '0' && name[1]) || !number_parse(name, 10, SIZE_MAX, &index))
			return NULL;
		return json_array_get(parent, index);
	}
	for (const char *from = name; *from; from++) {
		if (from[0] == '~' && (from[1] == '0' || from[1] == '1'))
			name[length++] = *++from == '0' ? (char)'~' : (char)'/';
		else
			name[length++] = *from;
	}
	name[length] = '\0';
	return json_object_get(parent, name);
}

static json_t *follow(json_t *value, char *path)
{
	char *rest = NULL;

	for (char *name = strtok_r(path, "/", &rest); name && value; name = strtok_r(NULL, "/", &rest))
		value = child(value, name);
	return value;
}

static int compare_keys(const void *a, const void *b)
{
	return strcmp(*(const char *const *)a, *(const char *const *)b);
}

/* The keys in order, one a line, with a slash after those of objects. */
static struct answer list_keys(json_t *object)
{
	AUTO_FREE const char **keys = calloc(json_object_size(object) + 1, sizeof(*keys));
	struct answer answer = { .status = MHD_HTTP_OK };
	size_t capacity = 1;
	size_t count = 0;
	const char *key;
	json_t *value;
	char *end;

	if (!keys)
		return answer;
	json_object_foreach(object, key, value) {
		keys[count++] = key;
		capacity += strlen(key) + strlen("/\n");
	}
	qsort(keys, count, sizeof(*keys), compare_keys);
	answer.body = end = malloc(capacity);
	for (size_t i = 0; end && i < count; i++) {
		end = stpcpy(stpcpy(end, i ? "\n" : ""), keys[i]);
		end = stpcpy(end, json_is_object(json_object_get(object, keys[i])) ? "/" : "");
		answer.length = (size_t)(end - answer.body);
	}
	return answer;
}

static struct answer as_text(json_t *value)
{
	struct answer answer = { .status = MHD_HTTP_OK, .length = json_string_length(value) };

	if (json_is_object(value))
		return list_keys(value);
	if (!json_is_string(value))
		return say(MHD_HTTP_NOT_IMPLEMENTED, "Only strings and objects can be read as plain text.");
	answer.body = malloc(answer.length + 1);
	if (answer.body)
		memcpy(answer.body, json_string_value(value), answer.length);
	return answer;
}

static struct answer as_json(const json_t *value)
{
	char *body = json_dumps(value, JSON_COMPACT | JSON_ENCODE_ANY | JSON_SORT_KEYS);

	return (struct answer){ MHD_HTTP_OK, body, body ? strlen(body) : 0, .json = true };
}

/* Returns NULL, or what is wrong. Version 1 only counts, which shows whether its guests are ready for version 2. */
static const char *check_token(struct mmds_http *http, struct MHD_Connection *connection)
{
	const char *token = header(connection, TOKEN_HEADER);

	if (!token)
		token = header(connection, EC2_TOKEN_HEADER);
	if (!token) {
		counter_add(&http->rx_no_token, 1);
		return "A token is needed: PUT " TOKEN_PATH ", then send the result as " TOKEN_HEADER ".";
	}
	if (!mmds_token_is_valid(&http->key, token, clock_now() - http->epoch)) {
		counter_add(&http->rx_invalid_token, 1);
		return "The token is wrong or has expired: PUT " TOKEN_PATH " for a new one.";
	}
	return NULL;
}

static struct answer get(struct mmds_http *http, struct MHD_Connection *connection, const char *url, char *path)
{
	const char *accept = header(connection, MHD_HTTP_HEADER_ACCEPT);
	const char *fault = check_token(http, connection);
	struct answer answer;
	json_t *value;

	if (fault && http->needs_token)
		return say(MHD_HTTP_UNAUTHORIZED, "%s", fault);
	value = follow(mmds_store_borrow(http->store), path);
	if (!value)
		answer = not_found(url);
	else if (!http->imds_compat && accept && !strcasecmp(accept, "application/json"))
		answer = as_json(value);
	else
		answer = as_text(value);
	mmds_store_return(http->store);
	return answer;
}

static struct answer put(struct mmds_http *http, struct MHD_Connection *connection, const char *url, const char *path)
{
	const char *name =
		header(connection, TOKEN_HEADER TTL_SUFFIX) ? TOKEN_HEADER TTL_SUFFIX : EC2_TOKEN_HEADER TTL_SUFFIX;
	const char *lifetime = header(connection, name);
	uint64_t seconds;
	struct mmds_token token;
	struct answer answer;

	/* A proxy in the guest must not fetch tokens for its own clients. */
	if (header(connection, "X-Forwarded-For"))
		return say(MHD_HTTP_BAD_REQUEST, "A request with X-Forwarded-For gets no token.");
	if (strcmp(path, TOKEN_PATH) != 0)
		return not_found(url);
	if (!lifetime || !number_parse(lifetime, 10, MAX_TOKEN_SECONDS, &seconds) || !seconds)
		return say(MHD_HTTP_BAD_REQUEST, "Give the token's lifetime in " TOKEN_HEADER TTL_SUFFIX ": 1 to %d.",
			   MAX_TOKEN_SECONDS);
	token = mmds_token_issue(&http->key, clock_now() - http->epoch + seconds * NS_PER_S);
	answer = say(MHD_HTTP_OK, "%s", token.text);
	answer.header = name;
	answer.header_value = lifetime;
	return answer;
}

static struct answer decide(struct mmds_http *http, struct MHD_Connection *connection, const char *method,
			    const char *url)
{
	AUTO_FREE char *path = clean_path(url);
	struct answer answer;

	if (!path)
		return (struct answer){ 0 };
	if (*path != '/')
		return say(MHD_HTTP_BAD_REQUEST, "The path must start with a slash.");
	if (!strcmp(method, MHD_HTTP_METHOD_GET))
		return get(http, connection, url, path);
	if (!strcmp(method, MHD_HTTP_METHOD_PUT))
		return put(http, connection, url, path);
	answer = say(MHD_HTTP_METHOD_NOT_ALLOWED, "Use GET or PUT.");
	answer.header = MHD_HTTP_HEADER_ALLOW;
	answer.header_value = "GET, PUT";
	return answer;
}

enum MHD_Result mmds_http_answer(struct mmds_http *http, struct MHD_Connection *connection, const char *method,
				 const char *url)
{
	struct answer answer = decide(http, connection, method, url);
	struct MHD_Response *response =
		answer.body ? MHD_create_response_from_buffer(answer.length, answer.body, MHD_RESPMEM_MUST_FREE) : NULL;
	enum MHD_Result result;

	if (!response) {
		free(answer.body);
		return MHD_NO;
	}
	result = MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE,
					 answer.json ? "application/json" : "text/plain");
	if (result == MHD_YES && answer.header)
		result = MHD_add_response_header(response, answer.header, answer.header_value);
	if (result == MHD_YES)
		result = MHD_queue_response(connection, answer.status, response);
	MHD_destroy_response(response);
	return result;
}
