/*
 * POST /sandbox/exec. The command's output is gathered in two buffers, and the encoder makes a JSON object of them.
 * A plain reply is one such object, made at the command's end. A streamed reply has one on a line whenever there is
 * output, and the last one holds the status.
 */
#include <string.h>
#include <sys/socket.h>

#include "api/base64.h"
#include "api/sandbox.h"
#include "api/sandbox_lists.h"
#include "base/fd.h"

#define OUTPUT_LIMIT MIB       /* of each stream, in a plain reply */
#define PIECE_BYTES (32 * KIB) /* read from a stream in one turn, so that other clients get theirs */
#define TERMINAL_ROWS 24
#define TERMINAL_COLUMNS 80

enum encoding { TEXT, BASE64 };

struct body {
	json_t *argv;
	json_t *env;
	const char *workdir;
	const char *user;
	const char *input;
	uint64_t timeout_ms;
	uint32_t grace_ms;
	enum encoding encoding;
	bool stream;
	bool tty;
	bool background;
	bool run_image;
	bool init;
	const char *entrypoint;
};

struct buffer {
	char *bytes;
	size_t length;
	size_t sent;
};

struct output {
	int fd; /* -1 after its end */
	char *bytes;
	size_t length;
	size_t capacity;
};

struct exec {
	struct exchange exchange;
	struct encoder *encoder;
	struct followed_job job;
	enum encoding encoding;
	bool streams;

	int input_fd; /* -1 once all is sent */
	struct buffer input;
	struct output outputs[2];
	bool truncated;
	bool finished;      /* the job has ended, and all its output has been read */
	struct buffer json; /* from the encoder; its bytes are NULL if there was no memory */
};

static const char *const encoding_names[] = { [TEXT] = "text", [BASE64] = "base64", NULL };
static const char output_keys[][8] = { "stdout", "stderr" };

static const struct field exec_fields[] = {
	FIELD(body, argv, .flags = REQUIRED),
	FIELD(body, env),
	FIELD(body, workdir),
	FIELD(body, user),
	{ .name = "stdin", .offset = offsetof(struct body, input), .type = FIELD_STRING },
	FIELD(body, timeout_ms),
	FIELD(body, grace_ms),
	FIELD(body, encoding, .names = encoding_names),
	FIELD(body, stream),
	FIELD(body, tty),
	FIELD(body, background),
	FIELD(body, run_image),
	FIELD(body, entrypoint),
	FIELD(body, init),
	{ 0 },
};

static struct exec *exec_of(struct exchange *exchange)
{
	return CONTAINER_OF(exchange, struct exec, exchange);
}

/* ---- On the encoder's thread ---- */

/* Leaves in the buffer what belongs to the next line. */
static int add_output(json_t *object, const char *key, struct output *output, enum encoding encoding, bool is_last)
{
	size_t used = output->length;
	json_t *text =
		encoding == BASE64 ? encode_base64(output->bytes, used) : encode_text(output->bytes, &used, !is_last);

	output->length -= used;
	if (output->length)
		memmove(output->bytes, output->bytes + used, output->length);
	return json_object_set_new(object, key, text);
}

static int add_flag(json_t *object, const char *key, bool is_set)
{
	return is_set ? json_object_set_new(object, key, json_true()) : 0;
}

static int add_outcome(json_t *object, const struct exec *exec)
{
	const struct followed_job *job = &exec->job;
	int failed = json_object_set_new(object, "status", document_number(job->outcome.status));

	failed |= add_flag(object, "timed_out", job->outcome.timed_out);
	failed |= add_flag(object, "out_of_memory", job->outcome.out_of_memory);
	failed |= add_flag(object, "truncated", exec->truncated);
	if (job->result < 0)
		failed |= json_object_set_new(object, "error", document_string(job->error.message));
	return failed;
}

static void encode(void *argument)
{
	struct exec *exec = argument;
	json_auto_t *object = json_object();
	int failed = exec->finished ? add_outcome(object, exec) : 0;

	for (size_t i = 0; i < ARRAY_SIZE(exec->outputs); i++)
		if (exec->outputs[i].length || !exec->streams)
			failed |= add_output(object, output_keys[i], &exec->outputs[i], exec->encoding, exec->finished);
	free(exec->json.bytes);
	exec->json = (struct buffer){ .bytes = failed ? NULL : json_dumps(object, JSON_COMPACT) };
	if (exec->json.bytes && exec->streams) {
		exec->json.length = strlen(exec->json.bytes) + 1;
		exec->json.bytes[exec->json.length - 1] = '\n';
	}
}

/* ---- On the main thread ---- */

/* A command need not read its input. */
static void send_input(struct exec *exec)
{
	struct buffer *input = &exec->input;
	ssize_t count;

	if (exec->input_fd < 0)
		return;
	count = send(exec->input_fd, input->bytes + input->sent, input->length - input->sent,
		     MSG_DONTWAIT | MSG_NOSIGNAL);
	if (count > 0)
		input->sent += (size_t)count;
	if (input->sent == input->length || (count < 0 && errno != EAGAIN))
		fd_close(&exec->input_fd);
}

/* Returns how many of the bytes it kept. */
static size_t keep(struct output *output, const char *bytes, size_t length)
{
	length = min_u64(length, OUTPUT_LIMIT - output->length);
	if (output->length + length > output->capacity) {
		size_t capacity = min_u64(2 * (output->length + length), OUTPUT_LIMIT);
		char *larger = realloc(output->bytes, capacity);

		if (!larger)
			return 0;
		output->bytes = larger;
		output->capacity = capacity;
	}
	if (length)
		memcpy(output->bytes + output->length, bytes, length);
	output->length += length;
	return length;
}

/* Returns whether there was any. Past the limit it is dropped, so that the command can go on. */
static bool read_output(struct exec *exec, struct output *output)
{
	char piece[PIECE_BYTES];
	ssize_t count = output->fd < 0 ? 0 : recv(output->fd, piece, sizeof(piece), MSG_DONTWAIT);

	if (count > 0)
		exec->truncated |= keep(output, piece, (size_t)count) < (size_t)count;
	else if (!count || errno != EAGAIN)
		fd_close(&output->fd);
	return count > 0;
}

/* Does what can be done now, and returns whether there was output. */
static bool advance(struct exec *exec)
{
	struct pollfd *waits = exec->exchange.waits;
	bool ended = job_has_ended(&exec->job); /* first, since output comes before the end */
	bool had_output = false;

	send_input(exec);
	for (size_t i = 0; i < ARRAY_SIZE(exec->outputs); i++) {
		had_output |= read_output(exec, &exec->outputs[i]);
		waits[i] = (struct pollfd){ .fd = exec->outputs[i].fd, .events = POLLIN };
	}
	waits[2] = (struct pollfd){ .fd = exec->input_fd, .events = POLLOUT };
	waits[3] = job_end_event(&exec->job);
	exec->finished = ended && !had_output;
	return had_output;
}

static bool answer(struct exchange *exchange, struct api_reply *reply)
{
	struct exec *exec = exec_of(exchange);

	if (exec->streams) {
		*reply = (struct api_reply){ .status = 200, .content_type = "application/x-ndjson", .streams = true };
		return true;
	}
	do
		advance(exec);
	while (exec->job.ended && !exec->finished);
	if (!exec->finished)
		return false;
	encoder_call(exec->encoder, encode, exec);
	*reply = (struct api_reply){ .status = exec->json.bytes ? 200 : 500,
				     .content_type = "application/json",
				     .body = exec->json.bytes };
	exec->json.bytes = NULL;
	return true;
}

static ssize_t read_lines(struct exchange *exchange, char *buffer, size_t size)
{
	struct exec *exec = exec_of(exchange);
	struct buffer *line = &exec->json;

	if (line->sent == line->length) {
		if (exec->finished)
			return 0;
		if (!advance(exec) && !exec->finished)
			return -EAGAIN;
		encoder_call(exec->encoder, encode, exec);
		if (!line->bytes)
			return -ENOMEM;
	}
	size = min_u64(size, line->length - line->sent);
	memcpy(buffer, line->bytes + line->sent, size);
	line->sent += size;
	return (ssize_t)size;
}

/* A command that still runs is killed, with all that it started. */
static void destroy(struct exchange *exchange)
{
	struct exec *exec = exec_of(exchange);

	vmm_sandbox_release(exec->job.job);
	for (size_t i = 0; i < ARRAY_SIZE(exec->outputs); i++) {
		fd_close(&exec->outputs[i].fd);
		free(exec->outputs[i].bytes);
	}
	fd_close(&exec->input_fd);
	free(exec->input.bytes);
	free(exec->json.bytes);
	free(exec);
}

static const struct exchange_ops exec_ops = { .answer = answer, .read = read_lines, .destroy = destroy };

static int decode_input(const struct body *body, struct buffer *input, struct vmm_error *error)
{
	ssize_t length;

	if (!body->input)
		return 0;
	if (body->background)
		return error_field(error, "stdin", EINVAL, "a command in the background has no input");
	*input = (struct buffer){ strdup(body->input), strlen(body->input), 0 };
	if (!input->bytes)
		return error_no_memory(error);
	if (body->encoding != BASE64)
		return 0;
	length = base64_decode(body->input, input->bytes, input->length);
	if (length < 0)
		return error_field(error, "stdin", EINVAL, "it is not base64");
	input->length = (size_t)length;
	return 0;
}

static int spawn(struct vmm_sandbox *sandbox, struct vmm_command *command, struct exec *exec, struct vmm_error *error)
{
	int result = exec->input.length ? open_stream(&exec->input_fd, &command->stdin_fd, error) : 0;

	if (!result && !command->background)
		result = open_stream(&exec->outputs[0].fd, &command->stdout_fd, error);
	if (!result && !command->background)
		result = open_stream(&exec->outputs[1].fd, &command->stderr_fd, error);
	if (!result)
		result = vmm_sandbox_spawn(sandbox, command, &exec->job.job, error);
	fd_close(&command->stdin_fd);
	fd_close(&command->stdout_fd);
	fd_close(&command->stderr_fd);
	return result;
}

static int begin(struct call *call, const struct body *body, struct exec *exec, struct vmm_error *error)
{
	AUTO_STRINGS struct strings argv = { 0 };
	AUTO_STRINGS struct strings env = { 0 };
	AUTO_FREE char **composed = NULL;
	struct vmm_command command = {
		.size = sizeof(command),
		.user = body->user,
		.workdir = body->workdir,
		.stdin_fd = -1,
		.stdout_fd = -1,
		.stderr_fd = -1,
		.grace_ms = body->grace_ms,
		.timeout_ms = body->timeout_ms,
		.rows = TERMINAL_ROWS,
		.columns = TERMINAL_COLUMNS,
		.tty = body->tty,
		.background = body->background,
	};
	int result = decode_strings("argv", body->argv, &argv, error);

	if (!result && body->background && body->timeout_ms)
		result = error_field(error, "timeout_ms", EINVAL, "a command in the background has no time limit");
	if (!result && body->run_image)
		result = vmm_sandbox_image_command(call->api->sandbox, body->entrypoint, strings_list(&argv), &composed,
						   error);
	else if (!result && (body->entrypoint || body->init))
		result = error_field(error, body->init ? "init" : "entrypoint", EINVAL, "it needs run_image");
	if (!result && (composed ? !*composed : !argv.count))
		result = error_field(error, "argv", EINVAL, "it needs at least the command's name");
	if (!result)
		result = decode_environment(body->env, &env, error);
	if (!result)
		result = decode_input(body, &exec->input, error);
	if (result < 0)
		return result;
	command.argv = composed ? (const char *const *)composed : strings_list(&argv);
	/* As for `vmm run`: in a clone, it is to see what the warm-up left running. */
	command.process_one =
		body->run_image && !body->init && json_is_string(json_object_get(call->api->sandbox_settings, "image"));
	command.env = strings_list(&env);
	return spawn(call->api->sandbox, &command, exec, error);
}

int exec_in_sandbox(struct call *call, struct vmm_error *error)
{
	struct body body = { .grace_ms = DEFAULT_GRACE_MS };
	struct exec *exec;
	int result = schema_decode(exec_fields, call->body, &body, error);

	if (result < 0)
		return result;
	exec = malloc(sizeof(*exec));
	if (!exec)
		return error_no_memory(error);
	*exec = (struct exec){
		.exchange.ops = &exec_ops,
		.encoder = call->api->encoder,
		.encoding = body.encoding,
		.streams = body.stream,
		.input_fd = -1,
		.outputs = { { .fd = -1 }, { .fd = -1 } },
	};
	result = begin(call, &body, exec, error);
	if (result < 0)
		destroy(&exec->exchange);
	else
		call->exchange = &exec->exchange;
	return result;
}
