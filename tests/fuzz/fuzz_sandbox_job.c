/*
 * A sandbox's jobs, through the public functions, against an agent that says anything. The input chooses one or two
 * jobs on one connection, and composes the answers: mostly frames that fit, in any order. Each job must end, keep the
 * promises of vmm_sandbox.h about its result, stay within its limit, and leave no descriptor behind.
 */
#include <signal.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include "agent/protocol.h"
#include "base/fd.h"
#include "tests/fuzz/support/input.h"
#include "tests/unit/support/descriptors.h"

#define LIMIT (40 * KIB)
#define PAYLOAD_BYTES (20 * KIB)

enum kind { SPAWN, GET, PUT, SYNC, STOP, KIND_COUNT };

static char script[512 * KIB];
static size_t script_length;

static void say(uint16_t type, uint16_t value, const void *payload, size_t length)
{
	struct frame_header header = { type, value, (uint32_t)length };

	if (!range_fits(script_length, sizeof(header) + length, sizeof(script)))
		return;
	memcpy(mempcpy(script + script_length, &header, sizeof(header)), payload, length);
	script_length += sizeof(header) + length;
}

static void say_failure(struct input *input)
{
	static const char *const starts[] = { "", "--user: ", "--: ", "--workdir", ": ", "in the guest: ", "%s%n" };
	uint32_t value = (VMM_STATUS_FAILED + input_below(input, 3)) | input_below(input, 256) << 8;
	char message[KIB] = "";
	char *end = stpcpy(message, starts[input_below(input, ARRAY_SIZE(starts))]);

	memset(end, 'm', input_one_in(input, 4) ? 900 : 3);
	say(FRAME_FAILURE, (uint16_t)input_mostly(input, value), message, strlen(message) + !input_one_in(input, 16));
}

static void say_anything(struct input *input)
{
	static const uint16_t usual[] = { FRAME_EXIT,    FRAME_STARTED, FRAME_DATA,      FRAME_END_OF_DATA,
					  FRAME_CREDIT,  FRAME_FILE,    FRAME_CONTENTS,  FRAME_HOLE,
					  FRAME_FAILURE, FRAME_END,     FRAME_NO_READER, FRAME_DIRECTORY };
	static char payload[PAYLOAD_BYTES];
	uint16_t type = (uint16_t)input_mostly(input, usual[input_below(input, ARRAY_SIZE(usual))]);
	uint16_t value = (uint16_t)input_mostly(input, input_below(input, STREAM_COUNT));
	uint64_t number = input_edge(input);
	size_t length = 0;

	if (type == FRAME_FAILURE) {
		say_failure(input);
		return;
	}
	if (type == FRAME_EXIT || type == FRAME_CREDIT)
		length = sizeof(uint32_t);
	else if (type == FRAME_HOLE)
		length = sizeof(uint64_t);
	else if (type == FRAME_DATA || type == FRAME_CONTENTS)
		length = input_below(input, PAYLOAD_BYTES);
	memcpy(payload, &number, sizeof(number));
	say(type, value, payload, input_mostly(input, length) % PAYLOAD_BYTES);
}

static void ignore_start(UNUSED void *context)
{
}

static int spawn(struct input *input, struct vmm_sandbox *sandbox, int file, struct vmm_job **job)
{
	struct vmm_command command = {
		.size = sizeof(command),
		.argv = (const char *[]){ input_one_in(input, 16) ? NULL : "true", NULL },
		.stdin_fd = input_one_in(input, 2) ? file : -1,
		.stdout_fd = file,
		.stderr_fd = -1,
	};

	command.started = input_one_in(input, 2) ? ignore_start : NULL;
	command.tty = input_one_in(input, 4);
	command.background = input_one_in(input, 8);
	return vmm_sandbox_spawn(sandbox, &command, job, NULL);
}

static int start(struct input *input, struct vmm_sandbox *sandbox, enum kind kind, int file, struct vmm_job **job)
{
	struct vmm_copy copy = { .size = sizeof(copy), .guest_path = "f", .kind = VMM_COPY_STREAM, .fd = file };

	copy.limit = LIMIT;
	copy.mirror = input_one_in(input, 4);
	switch (kind) {
	case GET:
		return vmm_sandbox_get(sandbox, &copy, job, NULL);
	case PUT:
		return vmm_sandbox_put(sandbox, &copy, job, NULL);
	case SYNC:
		return vmm_sandbox_sync(sandbox, job, NULL);
	case STOP:
		return vmm_sandbox_stop(sandbox, 0, job, NULL);
	default:
		return spawn(input, sandbox, file, job);
	}
}

/* Says the script, and drops what the job says, until the job ends. The last job also meets the connection's end. */
static void play(int guest, const struct vmm_job *job, bool is_last)
{
	struct pollfd fds[] = { { vmm_sandbox_job_fd(job), POLLIN, 0 }, { guest, POLLIN | POLLOUT, 0 } };
	char dropped[4 * KIB];
	size_t sent = 0;

	while (!fds[0].revents) {
		ssize_t count = send(guest, script + sent, script_length - sent, MSG_NOSIGNAL);

		sent += count > 0 ? (size_t)count : 0;
		if (sent == script_length && is_last)
			shutdown(guest, SHUT_WR);
		if (sent == script_length)
			fds[1].events = POLLIN;
		(void)!read(guest, dropped, sizeof(dropped));
		FUZZ_CHECK(TEMP_FAILURE_RETRY(poll(fds, ARRAY_SIZE(fds), -1)) > 0); /* libFuzzer has an alarm */
	}
	script_length = 0;
}

static void check_end(struct vmm_job *job, enum kind kind, int file)
{
	struct vmm_outcome outcome = { .size = sizeof(outcome) };
	struct vmm_error error = { 0 };
	int result = vmm_sandbox_wait(job, 0, &outcome, &error);

	FUZZ_CHECK(result <= 0 && result != -ETIMEDOUT && result != -EINTR && outcome.status <= UINT8_MAX);
	FUZZ_CHECK(strnlen(error.message, sizeof(error.message)) < sizeof(error.message));
	if (result == -ENOEXEC)
		FUZZ_CHECK(outcome.status == VMM_STATUS_CANNOT_EXECUTE || outcome.status == VMM_STATUS_NOT_FOUND);
	else if (result < 0)
		FUZZ_CHECK(outcome.status == VMM_STATUS_FAILED && *error.message);
	else
		FUZZ_CHECK(kind == SPAWN || !outcome.status);
	FUZZ_CHECK(!outcome.timed_out);
	if (kind == GET)
		FUZZ_CHECK((uint64_t)lseek(file, 0, SEEK_END) == outcome.bytes && outcome.bytes <= LIMIT);
}

static void run_job(struct input *input, struct vmm_sandbox *sandbox, int guest, bool is_last)
{
	AUTO_CLOSE int file = memfd_create("file", MFD_CLOEXEC);
	enum kind kind = is_last ? input_below(input, KIND_COUNT) : STOP;
	struct vmm_job *job;

	FUZZ_CHECK(!start(input, sandbox, kind, file, &job));
	if (kind == SPAWN && input_one_in(input, 4))
		FUZZ_CHECK(!vmm_sandbox_signal(job, SIGUSR1, NULL) &&
			   !vmm_sandbox_terminate(job, SIGTERM, 60000, NULL));
	if (!is_last)
		say(FRAME_EXIT, 0, &(uint32_t){ 0 }, sizeof(uint32_t));
	while (is_last && input->length)
		say_anything(input);
	play(guest, job, is_last);
	check_end(job, kind, file);
	vmm_sandbox_release(job);
}

static int refuse_connection(UNUSED void *context, struct vmm_error *error)
{
	return error_set(error, EAGAIN, "there is only one connection");
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct input input = { data, size };
	struct vmm_sandbox_link link = { .size = sizeof(link), .event_fd = -1, .connect = refuse_connection };
	bool reuses_connection = input_one_in(&input, 4);
	uint64_t features = FEATURES_KNOWN ^ (reuses_connection ? 0 : input_number(&input, 1));
	uint16_t version = reuses_connection ? AGENT_VERSION : (uint16_t)input_mostly(&input, AGENT_VERSION);
	int ends[2], descriptors = count_descriptors();
	struct vmm_sandbox *sandbox;

	FUZZ_CHECK(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends));
	link.connection = ends[1];
	FUZZ_CHECK(!vmm_sandbox_attach(&link, &sandbox, NULL));
	close(ends[1]);
	say(FRAME_HELLO, version, &features, sizeof(features));
	if (reuses_connection)
		run_job(&input, sandbox, ends[0], false);
	run_job(&input, sandbox, ends[0], true);
	vmm_sandbox_destroy(sandbox);
	close(ends[0]);
	FUZZ_CHECK(count_descriptors() == descriptors);
	return 0;
}
