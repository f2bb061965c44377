/*
 * The sandbox's routes, through the real HTTP server, before a stand-in for vmm_sandbox_*. The input chooses a request,
 * what the guest sends, how its job ends, and when the client goes away.
 *
 * Whatever the guest sends, a reply is valid JSON that holds exactly its output, or exactly its file. Every job is
 * released, and a put never sees the end of a file that is not whole.
 */
#include <sys/socket.h>
#include <unistd.h>

#include "api/base64.h"
#include "api/encoder.h"
#include "api/logger.h"
#include "api/server.h"
#include "base/fd.h"
#include "tests/fuzz/support/input.h"

#define PAYLOAD_LIMIT 512
#define TURNS 64 /* in which a job ends, and its reply is sent */
#define REPLY_BYTES (256 * KIB)

struct vmm_job {
	int event;
	int fds[3]; /* our ends of its input and its two outputs */
	bool ended;
	bool is_put;
	int result;
};

struct text {
	char bytes[REPLY_BYTES];
	size_t length;
};

static struct input input;
static struct vmm_job *running;
static int job_result;
static struct text sent[2], stored, reply;
static size_t upload_length;

/* ---- The stand-in, to which the linker sends the routes' calls ---- */

__typeof__(vmm_sandbox_spawn) __wrap_vmm_sandbox_spawn;
__typeof__(vmm_sandbox_put) __wrap_vmm_sandbox_put;
__typeof__(vmm_sandbox_get) __wrap_vmm_sandbox_get;
__typeof__(vmm_sandbox_sync) __wrap_vmm_sandbox_sync;
__typeof__(vmm_sandbox_job_fd) __wrap_vmm_sandbox_job_fd;
__typeof__(vmm_sandbox_wait) __wrap_vmm_sandbox_wait;
__typeof__(vmm_sandbox_release) __wrap_vmm_sandbox_release;
__typeof__(vmm_sandbox_save) __wrap_vmm_sandbox_save;
__typeof__(vmm_sandbox_check_network) __wrap_vmm_sandbox_check_network;

int __wrap_vmm_sandbox_check_network(UNUSED const struct vmm_sandbox *sandbox, UNUSED struct vmm_error *error)
{
	return 0;
}

int __wrap_vmm_sandbox_save(UNUSED struct vmm_sandbox *sandbox, UNUSED const char *template_dir,
			    UNUSED struct vmm_error *error)
{
	return 0;
}

static int start_job(int in, int out, int err, struct vmm_job **job, struct vmm_error *error)
{
	if (input_one_in(&input, 32))
		return error_set(error, EAGAIN, "too many jobs");
	FUZZ_CHECK(!running);
	*job = running = malloc(sizeof(*running));
	*running = (struct vmm_job){ fd_event(NULL), { dup(in), dup(out), dup(err) } };
	return 0;
}

int __wrap_vmm_sandbox_spawn(UNUSED struct vmm_sandbox *sandbox, const struct vmm_command *command,
			     struct vmm_job **job, struct vmm_error *error)
{
	FUZZ_CHECK(command->argv[0]);
	return start_job(command->stdin_fd, command->stdout_fd, command->stderr_fd, job, error);
}

int __wrap_vmm_sandbox_put(UNUSED struct vmm_sandbox *sandbox, const struct vmm_copy *copy, struct vmm_job **job,
			   struct vmm_error *error)
{
	int result = start_job(copy->fd, -1, -1, job, error);

	if (!result)
		running->is_put = true;
	return result;
}

int __wrap_vmm_sandbox_get(UNUSED struct vmm_sandbox *sandbox, const struct vmm_copy *copy, struct vmm_job **job,
			   struct vmm_error *error)
{
	return start_job(-1, copy->fd, -1, job, error);
}

int __wrap_vmm_sandbox_sync(UNUSED struct vmm_sandbox *sandbox, struct vmm_job **job, struct vmm_error *error)
{
	return start_job(-1, -1, -1, job, error);
}

int __wrap_vmm_sandbox_job_fd(const struct vmm_job *job)
{
	return job->event;
}

int __wrap_vmm_sandbox_wait(struct vmm_job *job, UNUSED int timeout_ms, struct vmm_outcome *outcome,
			    struct vmm_error *error)
{
	if (!job->ended)
		return -ETIMEDOUT;
	*outcome = (struct vmm_outcome){ .size = sizeof(*outcome), .status = 7, .refused = input_one_in(&input, 2) };
	*error = (struct vmm_error){ 0 };
	input_fill(&input, error->message, 16);
	return job->result;
}

static void close_streams(struct vmm_job *job)
{
	for (size_t i = 0; i < ARRAY_SIZE(job->fds); i++)
		fd_close(&job->fds[i]);
}

/* Returns whether the stream has ended. */
static bool take(int fd, struct text *text)
{
	for (;;) {
		ssize_t count =
			recv(fd, text->bytes + text->length, sizeof(text->bytes) - 1 - text->length, MSG_DONTWAIT);

		if (count <= 0)
			return !count;
		text->length += (size_t)count;
		text->bytes[text->length] = '\0';
	}
}

void __wrap_vmm_sandbox_release(struct vmm_job *job)
{
	if (!job)
		return;
	if (job->is_put && !job->ended && take(job->fds[0], &stored))
		FUZZ_CHECK(stored.length == upload_length);
	close_streams(job);
	fd_close(&job->event);
	free(job);
	running = NULL;
}

static void run_guest(bool must_end)
{
	size_t stream = input_below(&input, 2);
	size_t length = input_below(&input, 8);
	struct text *output = &sent[stream];
	bool input_ended;

	if (!running || running->ended)
		return;
	input_ended = running->fds[0] >= 0 && take(running->fds[0], &stored);
	if (running->fds[1 + stream] >= 0) {
		input_fill(&input, output->bytes + output->length, length);
		FUZZ_CHECK(send(running->fds[1 + stream], output->bytes + output->length, length, 0) ==
			   (ssize_t)length);
		output->length += length;
	}
	if (!must_end && !input_one_in(&input, 16))
		return;
	running->result = job_result = input_one_in(&input, 4) ? -ENOENT : 0;
	if (running->is_put && !job_result) {
		if (!input_ended)
			return;
		FUZZ_CHECK(stored.length == upload_length);
	}
	running->ended = true;
	close_streams(running);
	fd_signal(running->event);
}

/* ---- The client ---- */

static const struct {
	const char *start;
	const char *body; /* NULL: the input's */
} requests[] = {
	{ "POST /sandbox/exec", "{\"argv\":[\"a\"]}" },
	{ "POST /sandbox/exec", "{\"argv\":[\"a\"],\"stream\":true,\"stdin\":\"text\"}" },
	{ "POST /sandbox/exec", "{\"argv\":[\"a\"],\"encoding\":\"base64\",\"stdin\":\"AP8=\"}" },
	{ "POST /sandbox/exec", "{\"argv\":[\"a\"],\"encoding\":\"base64\",\"stream\":true}" },
	{ "GET /sandbox/files?path=a", "" },
	{ "PUT /sandbox/files?path=a", NULL },
	{ "PUT /sandbox/template", "{\"path\":\"a\"}" },
	{ "POST /sandbox/exec", NULL },
	{ "GET /sandbox/files?", "" },
	{ "PUT /sandbox/files?", NULL },
	{ "DELETE /sandbox?", "" },
};
enum { EXEC_TEXT, EXEC_TEXT_STREAM, EXEC_BASE64, EXEC_BASE64_STREAM, GET_FILE, FIRST_FREE_QUERY = 8 };

/* In HTTP/1.0, so that a streamed reply comes without chunks. Returns false if it leaves the body short. */
static bool send_request(int client, size_t which)
{
	char query[64] = "", body[256] = "";
	size_t length = input_below(&input, sizeof(body));

	if (which >= FIRST_FREE_QUERY)
		input_fill(&input, query, input_below(&input, sizeof(query)));
	query[strcspn(query, " \r\n")] = '\0';
	if (requests[which].body)
		length = (size_t)snprintf(body, sizeof(body), "%s", requests[which].body);
	else
		input_fill(&input, body, length);
	upload_length = length + input_one_in(&input, 16);
	dprintf(client, "%s%s HTTP/1.0\r\nContent-Length: %zu\r\n\r\n", requests[which].start, query, upload_length);
	FUZZ_CHECK(fd_write_all(client, body, length) == 0);
	return length == upload_length;
}

static void append_output(const json_t *value, bool is_base64, struct text *text)
{
	if (is_base64 && value) {
		ssize_t length = base64_decode(json_string_value(value), text->bytes + text->length, KIB);

		FUZZ_CHECK(length >= 0);
		text->length += (size_t)length;
	} else if (value) {
		memcpy(text->bytes + text->length, json_string_value(value), json_string_length(value));
		text->length += json_string_length(value);
	}
}

/* Text must not depend on where the stream was cut, and what is UTF-8 already must come through unchanged. */
static void check_output(const struct text *seen, const struct text *wanted, bool is_base64)
{
	size_t length = wanted->length;
	json_auto_t *expected =
		is_base64 ? json_stringn_nocheck(wanted->bytes, length) : json_stringn(wanted->bytes, length);

	if (!expected)
		expected = encode_text(wanted->bytes, &length, false);
	FUZZ_CHECK(seen->length == json_string_length(expected));
	FUZZ_CHECK(memcmp(seen->bytes, json_string_value(expected), seen->length) == 0);
}

static void check_exec(char *body, bool is_base64)
{
	static struct text seen[2];
	json_int_t status = 0;

	seen[0].length = seen[1].length = 0;
	while (body && *body) {
		json_auto_t *object = json_loads(strsep(&body, "\n"), JSON_ALLOW_NUL, NULL);

		FUZZ_CHECK(object && !status);
		append_output(json_object_get(object, "stdout"), is_base64, &seen[0]);
		append_output(json_object_get(object, "stderr"), is_base64, &seen[1]);
		status = json_integer_value(json_object_get(object, "status"));
	}
	FUZZ_CHECK(status == 7);
	check_output(&seen[0], &sent[0], is_base64);
	check_output(&seen[1], &sent[1], is_base64);
}

static void check_reply(size_t which)
{
	char *body = strstr(reply.bytes, "\r\n\r\n");
	long status = strtol(reply.bytes + strlen("HTTP/1.1"), NULL, 10);
	json_auto_t *refusal = NULL;

	FUZZ_CHECK(body);
	body += 4;
	if (status >= 400 && which < FIRST_FREE_QUERY) {
		refusal = json_loads(body, 0, NULL);
		FUZZ_CHECK(json_is_string(json_object_get(refusal, "fault_message")));
	} else if (which <= EXEC_BASE64_STREAM) {
		check_exec(body, which >= EXEC_BASE64);
	} else if (which == GET_FILE && !job_result) {
		FUZZ_CHECK(reply.bytes + reply.length == body + sent[0].length);
		FUZZ_CHECK(memcmp(body, sent[0].bytes, sent[0].length) == 0);
	}
}

/* ---- The server, which lasts for all inputs ---- */

static struct api api = { .options.size = sizeof(api.options), .console_input = -1, .console_output = -1 };
static struct server server = { .api = &api, .payload_limit = PAYLOAD_LIMIT, .refused = -1 };
static struct sockaddr_storage address;
static socklen_t address_length = sizeof(address);

static void set_up(void)
{
	struct vmm_error error;

	logger_adopt(&(struct logger_settings){ .fd = -1, .level = VMM_LOG_OFF });
	FUZZ_CHECK(api_open(&api, 0, &error) == 0);
	FUZZ_CHECK(encoder_start(NULL, &api.encoder, &error) == 0);
	api.sandbox = (struct vmm_sandbox *)&api;
	/* With no name given, the kernel picks an abstract one. */
	address.ss_family = AF_UNIX;
	server.listener = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0);
	FUZZ_CHECK(bind(server.listener, (struct sockaddr *)&address, sizeof(address.ss_family)) == 0);
	FUZZ_CHECK(listen(server.listener, 1) == 0);
	FUZZ_CHECK(getsockname(server.listener, (struct sockaddr *)&address, &address_length) == 0);
}

static void turn(void)
{
	struct vmm_error error;

	FUZZ_CHECK(server_turn(&server, NULL, 0, 0, &error) == 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	int client = socket(AF_UNIX, SOCK_STREAM, 0);
	size_t which, patience;
	bool answered = false;

	if (!api.vm)
		set_up();
	input = (struct input){ data, size };
	sent[0].length = sent[1].length = stored.length = reply.length = 0;
	job_result = 0;
	which = input_below(&input, ARRAY_SIZE(requests));
	patience = input_one_in(&input, 4) ? input_below(&input, 16) : TURNS;
	FUZZ_CHECK(connect(client, (struct sockaddr *)&address, address_length) == 0);
	if (!send_request(client, which))
		patience = min_u64(patience, 16);
	for (size_t i = 0; i < patience && !answered; i++) {
		turn();
		run_guest(i >= TURNS / 4);
		answered = take(client, &reply);
	}
	FUZZ_CHECK(answered || patience < TURNS);
	if (answered)
		check_reply(which);

	close(client);
	for (size_t i = 0; i < 8; i++)
		turn();
	FUZZ_CHECK(!running && !server.pendings.count);
	return 0;
}
