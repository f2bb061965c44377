/* usage: test_sandbox KERNEL ROOT, in an empty directory. All tests share one boot. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#include <vmm_fork.h>

#include "base/util.h"
#include "process.h"
#include "tests/unit/support/expect.h"

#define PATIENCE_MS 120000
#define JOBS 12
#define CLONES 3
#define WORDS(...) ((const char *const[]){ __VA_ARGS__, NULL })

/* A command with a pipe at each end. */
struct child {
	struct vmm_job *job;
	int input, output;
};

static struct vmm_sandbox *first;
static struct vmm_error error;

static bool is_readable(int fd, int timeout_ms)
{
	return poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, timeout_ms) == 1;
}

static struct vmm_command describe(const char *const *argv)
{
	return (struct vmm_command){
		.size = sizeof(struct vmm_command), .argv = argv, .stdin_fd = -1, .stdout_fd = -1, .stderr_fd = -1
	};
}

static struct child start_command(struct vmm_sandbox *sandbox, struct vmm_command command)
{
	struct vmm_job *job;
	int in[2], out[2];

	assert_int_equal(pipe2(in, O_CLOEXEC), 0);
	assert_int_equal(pipe2(out, O_CLOEXEC), 0);
	command.stdin_fd = in[0];
	command.stdout_fd = command.stderr_fd = out[1];
	assert_done(vmm_sandbox_spawn(sandbox, &command, &job, &error), error);
	close(in[0]);
	close(out[1]);
	return (struct child){ job, in[1], out[0] };
}

static struct child start(struct vmm_sandbox *sandbox, const char *script)
{
	return start_command(sandbox, describe(WORDS("sh", "-c", script)));
}

static void expect_output(struct child child, const char *text)
{
	char seen[256] = "";

	for (size_t length = 0; length < strlen(text); length++)
		if (!is_readable(child.output, PATIENCE_MS) || read(child.output, seen + length, 1) != 1)
			break;
	assert_string_equal(seen, text);
}

static void echo_through(struct child child, const char *text)
{
	assert_int_equal(write(child.input, text, strlen(text)), strlen(text));
	expect_output(child, text);
}

static void release(struct child child)
{
	vmm_sandbox_release(child.job);
	close(child.input);
	close(child.output);
}

static struct vmm_outcome finish(struct child child)
{
	struct vmm_outcome outcome = { .size = sizeof(outcome) };

	assert_true(is_readable(vmm_sandbox_job_fd(child.job), PATIENCE_MS));
	assert_done(vmm_sandbox_wait(child.job, 0, &outcome, &error), error);
	release(child);
	return outcome;
}

static void expect_script(struct vmm_sandbox *sandbox, const char *script, const char *text)
{
	struct child child = start(sandbox, script);

	expect_output(child, text);
	assert_int_equal(finish(child).status, 0);
}

static struct vmm_sandbox *make_clone(const char *name, bool paused)
{
	struct vmm_sandbox_options options = {
		.size = sizeof(options), .template_dir = "template", .name = name, .scratch_dir = ".", .paused = paused
	};
	struct vmm_sandbox *sandbox;

	assert_done(vmm_sandbox_create(&options, &sandbox, &error), error);
	return sandbox;
}

static void write_file(const char *path, const char *text, off_t offset)
{
	int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0644);

	assert_int_equal(pwrite(fd, text, strlen(text), offset), strlen(text));
	close(fd);
}

static void jobs_wait_for_the_boot_and_give_their_status(UNUSED void **state)
{
	struct vmm_command command = describe(WORDS("sh", "-c", "exit $STATUS"));

	command.env = WORDS("STATUS=7");
	assert_int_equal(vmm_sandbox_spawn(first, &command, NULL, &error), 7);
	assert_true(is_readable(vmm_sandbox_ready_fd(first), 0));
	expect_script(first, "echo $HOSTNAME $KEPT ${STATUS-unset} $PWD", "first yes unset /work\n");

	command = describe(WORDS("absent"));
	assert_refused(vmm_sandbox_spawn(first, &command, NULL, &error), ENOEXEC, error, "absent: command not found");
	command.workdir = "relative";
	assert_refused(vmm_sandbox_spawn(first, &command, NULL, &error), EINVAL, error, "not an absolute path");
	assert_string_equal(error.field, "workdir");
}

static void many_jobs_run_at_once(UNUSED void **state)
{
	struct child children[JOBS];
	char line[16];

	for (size_t i = 0; i < JOBS; i++)
		children[i] = start_command(first, describe(WORDS("cat")));
	for (size_t i = JOBS; i--;) {
		snprintf(line, sizeof(line), "job %zu\n", i);
		echo_through(children[i], line);
	}
	for (size_t i = 0; i < JOBS; i++) {
		assert_false(is_readable(vmm_sandbox_job_fd(children[i].job), 0));
		assert_int_equal(vmm_sandbox_wait(children[i].job, 0, NULL, &error), -ETIMEDOUT);
		close(children[i].input);
		children[i].input = -1;
		assert_int_equal(finish(children[i]).status, 0);
	}
}

static void note_start(void *event)
{
	eventfd_write(*(int *)event, 1);
}

static void a_signal_reaches_the_command(UNUSED void **state)
{
	struct vmm_command command = describe(WORDS("sleep", "1000"));
	int started = eventfd(0, EFD_CLOEXEC);
	struct child child;

	command.started = note_start;
	command.context = &started;
	child = start_command(first, command);
	assert_true(is_readable(started, PATIENCE_MS));
	assert_refused(vmm_sandbox_signal(child.job, SIGRTMAX + 1, &error), EINVAL, error, "not a signal");
	assert_done(vmm_sandbox_signal(child.job, SIGRTMAX, &error), error);
	assert_int_equal(finish(child).status, VMM_STATUS_SIGNALLED + SIGRTMAX);
	close(started);
}

static void ending_a_command_ends_all_that_it_started(UNUSED void **state)
{
	static const char script[] = "trap 'exit 3' INT; setsid sh -c 'echo ready; exec sleep 1000' & wait";
	static const char wait_for_no_sleep[] = "while pidof sleep >/dev/null; do :; done";
	struct vmm_command command = describe(WORDS("sleep", "1000"));
	struct child child = start(first, script);
	struct vmm_outcome outcome;

	expect_output(child, "ready\n");
	assert_done(vmm_sandbox_terminate(child.job, SIGINT, PATIENCE_MS, &error), error);
	outcome = finish(child);
	assert_true(outcome.status == 3 && outcome.cut_short && !outcome.timed_out);
	/* This one gets the connection that the last one had. */
	expect_script(first, "pidof sleep || echo none", "none\n");

	child = start(first, script);
	expect_output(child, "ready\n");
	release(child);
	expect_script(first, wait_for_no_sleep, "");

	command.timeout_ms = 300;
	outcome = finish(start_command(first, command));
	assert_true(outcome.status == VMM_STATUS_TIMED_OUT && outcome.timed_out);
	expect_script(first, wait_for_no_sleep, "");
}

static void a_file_streams_in_and_out(UNUSED void **state)
{
	struct vmm_copy copy = { .size = sizeof(copy), .guest_path = "new/file", .kind = VMM_COPY_STREAM };
	char text[16] = "";

	write_file("source", "the end", 300 * KIB);
	copy.fd = open("source", O_RDONLY | O_CLOEXEC);
	copy.mode = 0750;
	copy.user = "1000";
	assert_done(vmm_sandbox_put(first, &copy, NULL, &error), error);
	close(copy.fd);
	expect_script(first, "stat -c '%u %a' new new/file", "1000 755\n1000 750\n");

	copy.fd = memfd_create("sink", MFD_CLOEXEC);
	assert_done(vmm_sandbox_get(first, &copy, NULL, &error), error);
	assert_int_equal(pread(copy.fd, text, sizeof(text), 300 * KIB), strlen("the end"));
	assert_string_equal(text, "the end");

	copy.limit = 300 * KIB;
	assert_refused(vmm_sandbox_get(first, &copy, NULL, &error), EMSGSIZE, error, "more than 307200 bytes");
	copy.guest_path = "new";
	assert_refused(vmm_sandbox_get(first, &copy, NULL, &error), EISDIR, error, "is a directory");
	copy.guest_path = "absent";
	assert_refused(vmm_sandbox_get(first, &copy, NULL, &error), ENOENT, error, "in the guest: cannot read");
	close(copy.fd);
}

static void a_tree_goes_in_and_is_mirrored_back(UNUSED void **state)
{
	struct vmm_copy copy = { .size = sizeof(copy), .guest_path = "/tree", .host_path = "tree" };
	struct stat status;

	assert_int_equal(mkdir("tree", 0755) | mkdir("tree/sub", 0755), 0);
	write_file("tree/sub/sparse", "x", GIB);
	write_file("tree/doomed", "x", 0);
	write_file("tree/sub/a.o", "x", 0);
	copy.exclude = WORDS("*.o");
	assert_done(vmm_sandbox_put(first, &copy, NULL, &error), error);
	expect_script(first, "cd /tree; echo * sub/*; rm doomed; echo >made", "doomed sub sub/sparse\n");

	copy.mirror = true;
	assert_done(vmm_sandbox_get(first, &copy, NULL, &error), error);
	assert_true(access("tree/doomed", F_OK) < 0 && !access("tree/made", F_OK) && !access("tree/sub/a.o", F_OK));
	assert_int_equal(stat("tree/sub/sparse", &status), 0);
	assert_int_equal(status.st_size, GIB + 1);
	assert_in_range(status.st_blocks, 1, 64);

	copy.host_path = "absent";
	assert_refused(vmm_sandbox_put(first, &copy, NULL, &error), ENOENT, error, "cannot read \"absent\"");
}

static void a_saved_sandbox_runs_on(UNUSED void **state)
{
	struct child child = start(first, "exec cat");

	expect_script(first, "echo saved >note; sleep 1000 & echo $! >daemon", "");
	echo_through(child, "before\n");
	assert_done(vmm_sandbox_sync(first, NULL, &error), error);
	assert_done(vmm_sandbox_save(first, "template", &error), error);
	echo_through(child, "after\n");
	release(child);
	expect_script(first, "echo later >note", "");
}

static void many_clones_live_apart_in_one_program(UNUSED void **state)
{
	static const char *const names[CLONES] = { "one", "two", "three" };
	static const char script[] = "while pidof cat >/dev/null; do :; done; kill -0 $(cat daemon) && cat note";
	struct vmm_sandbox *clones[CLONES];

	for (size_t i = 0; i < CLONES; i++)
		clones[i] = make_clone(names[i], false);
	expect_script(clones[0], script, "saved\n");
	for (size_t i = 0; i < CLONES; i++)
		expect_script(clones[i], "echo $HOSTNAME >note", "");
	for (size_t i = 0; i < CLONES; i++) {
		expect_script(clones[i], "cat note", names[i]);
		vmm_sandbox_destroy(clones[i]);
	}
	expect_script(first, "cat note", "later\n");
}

static struct vmm_sandbox *make_child(int fork, bool will_follow)
{
	const struct vmm_from from = { .size = sizeof(from), .fork = fork, .will_follow = will_follow };
	const struct vmm_sandbox_options options = { .size = sizeof(options), .scratch_dir = "." };
	struct vmm_sandbox *sandbox;

	assert_done(vmm_sandbox_create_from(&from, &options, &sandbox, &error), error);
	return sandbox;
}

static void a_fork_starts_children_after_its_parent_has_gone(UNUSED void **state)
{
	struct vmm_sandbox *parent = make_clone("parent", false), *followed, *left;
	struct child child = start(parent, "cat; echo $$ >pid; until [ -e go ]; do sleep .1; done; exit 7");
	const struct vmm_command silent = describe(NULL);
	struct vmm_outcome outcome = { .size = sizeof(outcome) };
	struct vmm_job *job;
	int fork;

	echo_through(child, "before\n");
	fork = vmm_sandbox_fork(parent, NULL, &error);
	assert_true(fork >= 0);
	echo_through(child, "after\n");
	release(child);
	vmm_sandbox_destroy(parent);
	followed = make_child(fork, true);
	left = make_child(fork, false);
	close(fork);

	assert_int_equal(vmm_sandbox_follow(left, &silent, &job, &error), -EINVAL);
	assert_done(vmm_sandbox_follow(followed, &silent, &job, &error), error);
	expect_script(followed, "touch go", "");
	assert_done(vmm_sandbox_wait(job, PATIENCE_MS, &outcome, &error), error);
	assert_int_equal(outcome.status, 7);
	expect_script(left, "until [ -s pid ]; do sleep .1; done; kill -0 $(cat pid) && [ ! -e go ]", "");
	vmm_sandbox_destroy(followed);
	vmm_sandbox_destroy(left);
}

static void a_panic_fails_every_job_of_one_sandbox(UNUSED void **state)
{
	struct vmm_command command = describe(WORDS("sh", "-c", "echo c >/proc/sysrq-trigger"));
	struct vmm_sandbox *clone = make_clone(NULL, false);
	struct child bystander = start(clone, "exec cat");
	char console[4 * KIB];

	echo_through(bystander, "alive\n");
	assert_false(is_readable(vmm_sandbox_event_fd(clone), 0));
	assert_refused(vmm_sandbox_spawn(clone, &command, NULL, &error), EIO, error, "panic");
	assert_true(is_readable(vmm_sandbox_event_fd(clone), 0));
	assert_refused(vmm_sandbox_wait(bystander.job, PATIENCE_MS, NULL, &error), EIO, error, "panic");
	assert_refused(vmm_sandbox_spawn(clone, &command, NULL, &error), EIO, error, "panic");
	assert_refused(vmm_sandbox_save(clone, "broken", &error), EIO, error, "panic");
	vmm_sandbox_console(clone, console, sizeof(console));
	assert_non_null(strstr(console, "Kernel panic"));
	release(bystander);
	vmm_sandbox_destroy(clone);
	assert_done(vmm_sandbox_check(first, &error), error);
}

/* The guest never runs, so all jobs are still waiting for it when the sandbox is destroyed. */
static void jobs_are_limited_and_destroyed_with_the_sandbox(UNUSED void **state)
{
	struct vmm_command command = describe(WORDS("true"));
	struct vmm_sandbox *clone = make_clone(NULL, true);
	struct vmm_job *job, *refused;

	command.stdout_fd = STDOUT_FILENO;
	for (size_t i = 0; i < VMM_SANDBOX_MAX_JOBS; i++)
		assert_done(vmm_sandbox_spawn(clone, &command, &job, &error), error);
	assert_refused(vmm_sandbox_spawn(clone, &command, &refused, &error), EAGAIN, error, "at most 256");
	vmm_sandbox_release(job);
	assert_done(vmm_sandbox_spawn(clone, &command, &job, &error), error);
	assert_done(vmm_sandbox_stop(clone, 0, &job, &error), error);
	assert_refused(vmm_sandbox_save(clone, "early", &error), EAGAIN, error, "not ready");
	vmm_sandbox_destroy(clone);
}

static int connect_again(void *sandbox, struct vmm_error *failure)
{
	return vmm_sandbox_connect(sandbox, failure);
}

static void an_attached_handle_runs_jobs(UNUSED void **state)
{
	struct vmm_sandbox_link link = {
		.size = sizeof(link),
		.connection = vmm_sandbox_connect(first, &error),
		.event_fd = vmm_sandbox_event_fd(first),
		.connect = connect_again,
		.context = first,
	};
	struct vmm_sandbox *attached;
	struct child child;

	assert_done(vmm_sandbox_attach(&link, &attached, &error), error);
	close(link.connection);
	child = start(attached, "exec cat");
	expect_script(attached, "echo $HOSTNAME", "first\n");
	echo_through(child, "still here\n");
	release(child);
	assert_refused(vmm_sandbox_save(attached, "other", &error), EINVAL, error, "only the process that made");
	vmm_sandbox_destroy(attached);
	assert_done(vmm_sandbox_check(first, &error), error);
}

static void a_stop_lets_commands_end_in_order(UNUSED void **state)
{
	struct child child = start(first, "trap 'echo bye; exit 5' TERM; echo ready; read line");
	struct vmm_outcome outcome;

	expect_output(child, "ready\n");
	assert_done(vmm_sandbox_stop(first, PATIENCE_MS, NULL, &error), error);
	expect_output(child, "bye\n");
	outcome = finish(child);
	assert_true(outcome.status == 5 && outcome.stopped);
}

static int64_t descriptors_at_start;

static void nothing_is_left_in_the_process(UNUSED void **state)
{
	vmm_sandbox_destroy(first);
	assert_int_equal(proc_entries("/proc/self/fd"), descriptors_at_start);
	/* The kernel ends its own threads a moment later. */
	for (int waited = 0; proc_number("/proc/self/status", "Threads:") > 1; waited += 10) {
		assert_true(waited < PATIENCE_MS);
		usleep(10000);
	}
}

int main(int argc, char **argv)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(jobs_wait_for_the_boot_and_give_their_status),
		cmocka_unit_test(many_jobs_run_at_once),
		cmocka_unit_test(a_signal_reaches_the_command),
		cmocka_unit_test(ending_a_command_ends_all_that_it_started),
		cmocka_unit_test(a_file_streams_in_and_out),
		cmocka_unit_test(a_tree_goes_in_and_is_mirrored_back),
		cmocka_unit_test(a_saved_sandbox_runs_on),
		cmocka_unit_test(many_clones_live_apart_in_one_program),
		cmocka_unit_test(a_fork_starts_children_after_its_parent_has_gone),
		cmocka_unit_test(a_panic_fails_every_job_of_one_sandbox),
		cmocka_unit_test(jobs_are_limited_and_destroyed_with_the_sandbox),
		cmocka_unit_test(an_attached_handle_runs_jobs),
		cmocka_unit_test(a_stop_lets_commands_end_in_order),
		cmocka_unit_test(nothing_is_left_in_the_process),
	};
	struct vmm_sandbox_options options = {
		.size = sizeof(options),
		.memory_mib = 96,
		.disk_size_mib = 32,
		.name = "first",
		.env = WORDS("KEPT=yes"),
		.scratch_dir = ".",
		.for_template = true,
	};

	if (argc != 3)
		return 2;
	options.kernel = argv[1];
	options.root = argv[2];
	allow_many_descriptors();
	descriptors_at_start = proc_entries("/proc/self/fd");
	if (vmm_sandbox_create(&options, &first, &error) < 0) {
		fprintf(stderr, "%s\n", error.message);
		return 1;
	}
	return cmocka_run_group_tests(tests, NULL, NULL);
}
