/* The metadata server on its own thread and under its seccomp filter, with its store and tokens. The VM is faked. */
#include <poll.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cmocka.h>

#include "api/mmds_server.h"
#include "api/mmds_token.h"
#include "base/clock.h"
#include "jail/seccomp.h"

#define DOCUMENT "{\"z\":\"last\",\"a\":{\"empty\":\"\",\"b/~\":\"odd\",\"n\":1,\"list\":[\"x\",\"y\"],\"%20\":{}}}"
#define JSON "Accept: application/json\r\n"
#define TOKEN_PUT "PUT /latest/api/token"

static struct vmm_mmds mmds;
static struct mmds_store store;
static struct mmds_server *server;
static int offers[2]; /* a pipe that carries the guest's end of each socket */
static char reply[128 * KIB];

const struct vmm_config *__wrap_vmm_get_config(struct vmm *vm);
int __wrap_vmm_mmds_open(struct vmm *vm, struct vmm_error *error);

const struct vmm_config *__wrap_vmm_get_config(UNUSED struct vmm *vm)
{
	static const struct vmm_config config = { .mmds = &mmds };

	return &config;
}

int __wrap_vmm_mmds_open(UNUSED struct vmm *vm, UNUSED struct vmm_error *error)
{
	int ends[2];

	if (socketpair(AF_UNIX, SOCK_STREAM, 0, ends) < 0 || write(offers[1], &ends[0], sizeof(int)) < 0)
		return -errno;
	return ends[1];
}

static int confine(void)
{
	return seccomp_confine(ROLE_METADATA, NULL);
}

static int change(int (*how)(struct mmds_store *, const json_t *, struct vmm_error *), const char *text)
{
	json_t *value = json_loads(text, JSON_DECODE_ANY, NULL);
	int result = how(&store, value, NULL);

	json_decref(value);
	return result;
}

static void start(uint32_t version, bool imds_compat)
{
	const struct mmds_server_options options = { .store = &store, .thread_start = confine };

	mmds = (struct vmm_mmds){ .version = version, .imds_compat = imds_compat };
	mmds_store_init(&store, 100 * KIB);
	assert_int_equal(change(mmds_store_put, DOCUMENT), 0);
	assert_int_equal(pipe(offers), 0);
	assert_int_equal(mmds_server_start(&options, &server, NULL), 0);
}

static int finish(UNUSED void **state)
{
	int unused;

	mmds_server_stop(server);
	mmds_store_destroy(&store);
	close(offers[1]);
	while (read(offers[0], &unused, sizeof(unused)) > 0)
		close(unused);
	return close(offers[0]);
}

/* Sends bytes on a new connection, closes that direction at once, and reads to the end. */
static void exchange(const char *bytes)
{
	size_t length = 0;
	int connection;
	ssize_t got;

	assert_int_equal(read(offers[0], &connection, sizeof(connection)), sizeof(connection));
	assert_int_equal(write(connection, bytes, strlen(bytes)), strlen(bytes));
	shutdown(connection, SHUT_WR);
	while ((got = read(connection, reply + length, sizeof(reply) - 1 - length)) > 0)
		length += (size_t)got;
	reply[length] = '\0';
	close(connection);
}

/* Returns the body. */
static const char *ask(int status, const char *line, const char *headers)
{
	char request[512];

	(void)snprintf(request, sizeof(request), "%s HTTP/1.1\r\nHost: x\r\n%s\r\n", line, headers);
	exchange(request);
	assert_int_equal(strtol(reply + strlen("HTTP/1.1"), NULL, 10), status);
	return strstr(reply, "\r\n\r\n") + 4;
}

static void note_counter(void *context, const struct vmm_counter *counter)
{
	((uint64_t *)context)[!strcmp(counter->name, "rx_no_token")] = counter->value;
}

static void assert_counters(uint64_t invalid, uint64_t absent)
{
	uint64_t values[2] = { 0 };

	mmds_server_read_counters(server, note_counter, values);
	assert_int_equal(values[0], invalid);
	assert_int_equal(values[1], absent);
}

static void paths_lead_into_the_document(UNUSED void **state)
{
	start(1, false);
	assert_string_equal(ask(200, "GET /", ""), "a/\nz");
	assert_non_null(strstr(reply, "Content-Type: text/plain\r\n"));
	assert_string_equal(ask(200, "GET //a///", "Accept: */*\r\n"), "%20/\nb/~\nempty\nlist\nn");
	assert_string_equal(ask(200, "GET /a/b~1~0", ""), "odd");
	assert_string_equal(ask(200, "GET /a/list/1", ""), "y");
	assert_string_equal(ask(200, "GET /a/%20", ""), "");
	assert_string_equal(ask(200, "GET http://169.254.77.77/z?query", ""), "last");
	assert_string_equal(ask(200, "GET /a/empty", ""), "");
	assert_non_null(strstr(reply, "Content-Length: 0\r\n"));
	ask(501, "GET /a/n", "");
	ask(501, "GET /a/list", "");
	ask(404, "GET /a/list/01", "");
	ask(404, "GET /a/list/2", "");
	ask(404, "GET /a/list/x", "");
	assert_non_null(strstr(ask(404, "GET /z/deeper", ""), "/z/deeper"));
	ask(400, "GET z", "");
	ask(405, "PATCH /z", "");
	assert_non_null(strstr(reply, "Allow: GET, PUT\r\n"));
}

static void json_is_given_on_request(UNUSED void **state)
{
	start(1, false);
	assert_string_equal(ask(200, "GET /a", JSON),
			    "{\"%20\":{},\"b/~\":\"odd\",\"empty\":\"\",\"list\":[\"x\",\"y\"],\"n\":1}");
	assert_non_null(strstr(reply, "Content-Type: application/json\r\n"));
	assert_string_equal(ask(200, "GET /z", JSON), "\"last\"");
	ask(200, "GET /z", "X-metadata-token: wrong\r\n");
	assert_counters(1, 2);
}

static void imds_compat_always_gives_text(UNUSED void **state)
{
	start(1, true);
	assert_string_equal(ask(200, "GET /z", JSON), "last");
	ask(501, "GET /a/n", JSON);
}

static void version_2_needs_a_token(UNUSED void **state)
{
	static const char *const names[] = { "X-metadata-token", "X-aws-ec2-metadata-token" };
	char header[200];

	start(2, false);
	ask(401, "GET /z", "");
	for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
		const char *token;

		(void)snprintf(header, sizeof(header), "%s-ttl-seconds: 21600\r\n", names[i]);
		token = ask(200, TOKEN_PUT, header);
		assert_non_null(strstr(reply, header));
		(void)snprintf(header, sizeof(header), "%s: %s\r\n", names[i], token);
		assert_string_equal(ask(200, "GET /z", header), "last");
		header[strlen(names[i]) + 2] = '1'; /* a later expiry */
		ask(401, "GET /z", header);
	}
	(void)snprintf(header, sizeof(header), "x-METADATA-token: %s\r\n",
		       ask(200, TOKEN_PUT, "x-metadata-token-ttl-seconds: 1\r\n"));
	sleep(1);
	ask(401, "GET /z", header);
	assert_counters(3, 1);

	ask(400, TOKEN_PUT, "");
	ask(400, TOKEN_PUT, "X-metadata-token-ttl-seconds: 0\r\n");
	ask(400, TOKEN_PUT, "X-metadata-token-ttl-seconds: 21601\r\n");
	ask(400, TOKEN_PUT, "X-metadata-token-ttl-seconds: 5s\r\n");
	ask(400, TOKEN_PUT, "X-metadata-token-ttl-seconds: 5\r\nX-Forwarded-For: 192.0.2.9\r\n");
	ask(404, "PUT /z", "X-metadata-token-ttl-seconds: 5\r\n");
}

static void bodies_pipelines_and_rubbish_do_no_harm(UNUSED void **state)
{
	static char rubbish[64 * KIB];

	start(1, false);
	exchange("PUT /z HTTP/1.1\r\nContent-Length: 4\r\n\r\nbodyGET /z HTTP/1.0\r\n\r\n");
	assert_non_null(strstr(reply, " 404 "));
	assert_non_null(strstr(reply, "\r\n\r\nlast"));
	for (size_t length = 1; length < sizeof(rubbish); length += 1500) {
		memset(rubbish, 'x', length);
		exchange(rubbish);
	}
	assert_string_equal(ask(200, "GET /z", ""), "last");
}

static void a_large_document_is_served_under_the_filter(UNUSED void **state)
{
	json_t *document = json_object();

	start(1, false);
	for (int i = 0; i < 8000; i++) {
		char key[8];

		(void)snprintf(key, sizeof(key), "%04d", i * 7 % 8000);
		json_object_set_new(document, key, json_real(0.5));
	}
	assert_int_equal(mmds_store_put(&store, document, NULL), 0);
	json_decref(document);
	assert_int_equal(strlen(ask(200, "GET /", "")), 8000 * 5 - 1);
	assert_int_equal(strlen(ask(200, "GET /", JSON)), 8000 * 11 + 1);
	assert_int_equal(change(mmds_store_put, "null"), 0);
	assert_string_equal(ask(200, "GET /", JSON), "null");
}

/* Under ThreadSanitizer this shows any use of a document that is not ordered before its end. */
static void the_document_changes_while_it_is_read(UNUSED void **state)
{
	static const char request[] = "GET /a HTTP/1.1\r\nHost: x\r\n" JSON "\r\n";
	struct pollfd connection = { .events = POLLIN };

	start(1, false);
	assert_int_equal(read(offers[0], &connection.fd, sizeof(connection.fd)), sizeof(connection.fd));
	for (int round = 0; round < 200; round++) {
		assert_int_equal(write(connection.fd, request, strlen(request)), strlen(request));
		do
			assert_int_equal(change(mmds_store_patch, "{\"a\": {\"n\": 2}}"), 0);
		while (!poll(&connection, 1, 0));
		memset(reply, 0, KIB);
		for (size_t length = 0; !strstr(reply, "\"n\":"); length = strlen(reply))
			assert_true(read(connection.fd, reply + length, KIB - length) > 0);
		assert_non_null(strstr(reply, "\"list\":[\"x\",\"y\"]"));
	}
	close(connection.fd);
}

static void assert_document(json_t *document, const char *text)
{
	json_t *expected = json_loads(text, JSON_DECODE_ANY, NULL);

	assert_true(json_equal(document, expected));
	json_decref(expected);
	json_decref(document);
}

static void the_store_merges_within_its_limit_and_spares_readers(UNUSED void **state)
{
	json_t *held;

	mmds_store_init(&store, 25);
	assert_int_equal(change(mmds_store_patch, "{}"), -ENOENT);
	assert_int_equal(change(mmds_store_put, "{\"a\": {\"b\": 1, \"c\": 2}}"), 0);
	held = mmds_store_get(&store);
	assert_int_equal(change(mmds_store_patch, "{\"a\": {\"b\": null}, \"dddd\": {\"e\": null}}"), 0);
	assert_int_equal(change(mmds_store_patch, "{\"a\": {\"c\": 2345}}"), -E2BIG);
	assert_int_equal(change(mmds_store_patch, "{\"a\": {\"c\": 234}}"), 0);
	assert_document(mmds_store_get(&store), "{\"a\":{\"c\":234},\"dddd\":{}}");
	assert_document(held, "{\"a\":{\"b\":1,\"c\":2}}");
	mmds_store_destroy(&store);
}

/* The key, the message and the result are those of SipHash's reference vectors. */
static void tokens_are_signed_with_siphash(UNUSED void **state)
{
	const uint64_t expiry = 0x0706050403020100;
	struct mmds_token_key key = { { { 0x0706050403020100, 0x0f0e0d0c0b0a0908 } } };
	struct mmds_token token = mmds_token_issue(&key, expiry);

	assert_memory_equal(token.text, "070605040302010093f5f5799a932462", 32);
	assert_true(mmds_token_is_valid(&key, token.text, expiry - 1));
	assert_false(mmds_token_is_valid(&key, token.text, expiry));
	for (size_t i = 0; i < MMDS_TOKEN_LENGTH; i++) {
		struct mmds_token forged = token;

		forged.text[i] ^= 1;
		assert_false(mmds_token_is_valid(&key, forged.text, 0));
	}
	assert_int_equal(mmds_token_make_key(&key, NULL), 0);
	assert_false(mmds_token_is_valid(&key, token.text, 0));
}

static bool server_rests(void)
{
	uint64_t before = clock_read(CLOCK_PROCESS_CPUTIME_ID);

	poll(NULL, 0, 200);
	return clock_read(CLOCK_PROCESS_CPUTIME_ID) - before < 2 * NS_PER_MS;
}

/* With a libmicrohttpd before 1.0, it is our own count of stalls that ends the spinning. */
static void an_endless_chunk_size_line_leaves_the_server_at_rest(UNUSED void **state)
{
	static const char head[] = "PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1;";
	static char request[40 * KIB];
	int connection;

	start(1, false);
	memset(request, 'x', sizeof(request));
	memcpy(request, head, sizeof(head) - 1);
	assert_int_equal(read(offers[0], &connection, sizeof(connection)), sizeof(connection));
	assert_int_equal(write(connection, request, sizeof(request)), sizeof(request));
	for (int tries = 0; !server_rests(); tries++)
		assert_true(tries < 50);
	close(connection);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test_teardown(paths_lead_into_the_document, finish),
		cmocka_unit_test_teardown(json_is_given_on_request, finish),
		cmocka_unit_test_teardown(imds_compat_always_gives_text, finish),
		cmocka_unit_test_teardown(version_2_needs_a_token, finish),
		cmocka_unit_test_teardown(bodies_pipelines_and_rubbish_do_no_harm, finish),
		cmocka_unit_test_teardown(an_endless_chunk_size_line_leaves_the_server_at_rest, finish),
		cmocka_unit_test_teardown(a_large_document_is_served_under_the_filter, finish),
		cmocka_unit_test_teardown(the_document_changes_while_it_is_read, finish),
		cmocka_unit_test(the_store_merges_within_its_limit_and_spares_readers),
		cmocka_unit_test(tokens_are_signed_with_siphash),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
