/*
 * The metadata service's answers, to requests as libmicrohttpd hands them over. After a byte of settings the input is
 * lines: the method, the URL, and the values of the headers below. An empty value leaves its header out, and TOKEN
 * stands for one that we issued.
 */
#include "api/mmds_http.h"
#include "base/clock.h"
#include "tests/fuzz/support/input.h"

#define DOCUMENT                                                                                                       \
	"{\"latest\":{\"user-data\":\"text\",\"a/b~c\":\"odd\",\"\":{},\"n\":1,"                                       \
	"\"list\":[\"x\",{\"deep\":null},[]],\"nul\":\"a\\u0000b\"}}"

static const char *const header_names[] = {
	"Accept",
	"X-metadata-token",
	"X-aws-ec2-metadata-token",
	"X-metadata-token-ttl-seconds",
	"X-aws-ec2-metadata-token-ttl-seconds",
	"X-Forwarded-For",
};

/* Ours, in place of libmicrohttpd's. Each string has an allocation of its own, so that ASan sees an overrun. */
struct MHD_Connection {
	char *headers[ARRAY_SIZE(header_names)];
	unsigned int status;
};

const char *__wrap_MHD_lookup_connection_value(struct MHD_Connection *connection, enum MHD_ValueKind kind,
					       const char *name);
enum MHD_Result __wrap_MHD_queue_response(struct MHD_Connection *connection, unsigned int status,
					  struct MHD_Response *response);

const char *__wrap_MHD_lookup_connection_value(struct MHD_Connection *connection, UNUSED enum MHD_ValueKind kind,
					       const char *name)
{
	for (size_t i = 0; i < ARRAY_SIZE(header_names); i++)
		if (!strcmp(name, header_names[i]))
			return *connection->headers[i] ? connection->headers[i] : NULL;
	FUZZ_CHECK(!"a header that is missing from header_names");
	return NULL;
}

enum MHD_Result __wrap_MHD_queue_response(struct MHD_Connection *connection, unsigned int status,
					  UNUSED struct MHD_Response *response)
{
	connection->status = status;
	return MHD_YES;
}

static char *next_line(struct input *input)
{
	const uint8_t *end = memchr(input->bytes, '\n', input->length);
	size_t length = end ? (size_t)(end - input->bytes) : input->length;
	char *line = calloc(1, length + 1);

	FUZZ_CHECK(line);
	input_fill(input, line, length);
	input_number(input, 1);
	return line;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct input input = { data, size };
	uint64_t settings = input_number(&input, 1);
	AUTO_FREE char *method = next_line(&input);
	AUTO_FREE char *url = next_line(&input);
	struct MHD_Connection connection = { 0 };
	struct mmds_store store;
	struct mmds_http http = { &store, settings & BIT(0), settings & BIT(1), .epoch = clock_now() };
	json_auto_t *document = json_loads(DOCUMENT, JSON_ALLOW_NUL, NULL);
	bool has_token = false;

	mmds_store_init(&store, MIB);
	FUZZ_CHECK((settings & BIT(2)) || mmds_store_put(&store, document, NULL) == 0);
	FUZZ_CHECK(mmds_token_make_key(&http.key, NULL) == 0);
	for (size_t i = 0; i < ARRAY_SIZE(header_names); i++) {
		connection.headers[i] = next_line(&input);
		if (strcmp(connection.headers[i], "TOKEN") != 0)
			continue;
		bool expired = settings & BIT(3);

		free(connection.headers[i]);
		connection.headers[i] = strdup(mmds_token_issue(&http.key, expired ? 0 : UINT64_MAX).text);
		has_token |= !expired;
	}

	FUZZ_CHECK(mmds_http_answer(&http, &connection, method, url) == MHD_YES);
	if (connection.status == MHD_HTTP_OK && !strcmp(method, "PUT"))
		FUZZ_CHECK(!*connection.headers[ARRAY_SIZE(header_names) - 1]);
	else if (connection.status == MHD_HTTP_OK)
		FUZZ_CHECK(has_token || !http.needs_token);

	for (size_t i = 0; i < ARRAY_SIZE(header_names); i++)
		free(connection.headers[i]);
	mmds_store_destroy(&store);
	return 0;
}
