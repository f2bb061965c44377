/* Each kind of thread, confined as the executable confines it, in a child process that makes one call. */
#include <fcntl.h>
#include <linux/audit.h>
#include <linux/io_uring.h>
#include <linux/kvm.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/fd.h"
#include "jail/program.h"
#include "jail/tools/tables.h"

#include <cmocka.h>

enum outcome { RETURNED = 10, REFUSED, TRAPPED, CRASHED, BROKEN };

#define OWN_PID (-12345)
#define ALL (BIT(ROLE_COUNT) - 1)
#define FORKS (BIT(ROLE_STARTING) | BIT(ROLE_FORK_CONTROL) | BIT(ROLE_SANDBOX_CONTROL) | BIT(ROLE_RUN))
#define MAIN (FORKS | BIT(ROLE_CONTROL))
#define NO_FILES (BIT(ROLE_METADATA) | BIT(ROLE_SANDBOX_STREAMS) | BIT(ROLE_ENCODER) | BIT(ROLE_CONTAINER))
#define IMAGE (BIT(ROLE_IMAGE) | BIT(ROLE_IMAGE_DIRECTORY))

struct call {
	long number;
	long arguments[4];
	uint64_t allowed; /* the roles on which it returns */
};

/* The arguments are such that a call which gets through does no harm. */
static const struct call calls[] = {
	{ SYS_write, { -1 }, ALL },
	{ SYS_execve, { 0 }, 0 },
	{ SYS_execveat, { -1 }, 0 },
	{ SYS_clone, { CLONE_SIGHAND }, 0 },
	{ SYS_clone, { CLONE_THREAD | CLONE_NEWNET }, 0 },
	{ SYS_clone,
	  { CLONE_THREAD },
	  BIT(ROLE_STARTING) | BIT(ROLE_RUN) | BIT(ROLE_SANDBOX) | BIT(ROLE_SANDBOX_STREAMS) | BIT(ROLE_CONTAINER) },
	{ SYS_unshare, { 0 }, 0 },
	{ SYS_ptrace, { -1 }, 0 },
	{ SYS_process_vm_writev, { 0 }, 0 },
	{ SYS_mount, { 0 }, 0 },
	{ SYS_open, { 0 }, 0 },
	{ SYS_creat, { 0 }, 0 },
	{ SYS_open_by_handle_at, { -1 }, 0 },
	/* For NO_FILES and a tarball's converter it always fails, as a test below shows. */
	{ SYS_openat, { -1 }, MAIN | BIT(ROLE_SANDBOX) | IMAGE | NO_FILES | BIT(ROLE_SHARE) },
	{ SYS_openat, { -1, 0, O_WRONLY }, MAIN | BIT(ROLE_SANDBOX) | BIT(ROLE_IMAGE) | NO_FILES | BIT(ROLE_SHARE) },
	{ SYS_unlink, { 0 }, MAIN },
	{ SYS_memfd_create, { 0 }, FORKS },
	{ SYS_getrlimit, { RLIMIT_FSIZE }, MAIN },
	{ SYS_prlimit64, { 0, RLIMIT_FSIZE }, 0 },
	{ SYS_mmap, { 0, 0, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS }, 0 },
	{ SYS_mprotect, { 0, 0, PROT_EXEC }, 0 },
	{ SYS_socket, { AF_INET, SOCK_STREAM }, 0 },
	{ SYS_socket, { AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC }, BIT(ROLE_STARTING) | BIT(ROLE_RUN) | BIT(ROLE_IO) },
	{ SYS_ioctl, { -1, TIOCSTI }, 0 },
	{ SYS_ioctl, { -1, (long)BIT(32) | TIOCSTI }, 0 },
	/* As newer C libraries make them: TCGETS2, TCSETS2, and MAP_DROPPABLE for getrandom. */
	{ SYS_ioctl, { -1, 0x802c542a }, MAIN },
	{ SYS_ioctl, { -1, 0x402c542b }, MAIN },
	{ SYS_mmap,
	  { 0, 0, PROT_READ | PROT_WRITE, 0x08 | MAP_ANONYMOUS },
	  ALL & ~(BIT(ROLE_VCPU) | BIT(ROLE_WORKER)) },
	{ SYS_ioctl, { -1, KVM_RUN }, MAIN | BIT(ROLE_VCPU) },
	{ SYS_ioctl, { -1, KVM_SET_USER_MEMORY_REGION }, MAIN },
	{ SYS_mknodat, { -1, 0, S_IFIFO }, BIT(ROLE_STARTING) | BIT(ROLE_SHARE) },
	{ SYS_mknodat, { -1, 0, S_IFCHR }, 0 },
	{ SYS_mknodat, { -1, 0, S_IFBLK }, 0 },
	{ SYS_io_uring_setup, { 0 }, BIT(ROLE_STARTING) },
	{ SYS_io_uring_register, { -1, IORING_REGISTER_BUFFERS }, BIT(ROLE_STARTING) },
	{ SYS_io_uring_register, { -1, IORING_REGISTER_FILES_UPDATE }, MAIN },
	{ SYS_tgkill, { OWN_PID, 0, VMM_SIGNAL }, ALL },
	{ SYS_tgkill, { 0, 0, VMM_SIGNAL }, 0 },
	{ SYS_restart_syscall, { 0 }, ALL },
	{ SYS_seccomp, { SECCOMP_SET_MODE_FILTER }, BIT(ROLE_STARTING) },
};

/* Not _exit, which a sanitizer may wrap in calls of its own. */
static void leave(enum outcome outcome)
{
	syscall(SYS_exit_group, outcome);
}

static void on_signal(int signal)
{
	leave(signal == SIGSYS ? TRAPPED : CRASHED);
}

static void confine(enum seccomp_role role)
{
	if (program_install(role, NULL) < 0)
		leave(BROKEN);
}

/* Returns the child's exit status, or 128 plus the signal that ended it. */
static int in_child(void (*body)(enum seccomp_role role, const void *argument), enum seccomp_role role,
		    const void *argument)
{
	pid_t child = fork();
	int status;

	assert_true(child >= 0);
	if (!child) {
		static const int caught[] = { SIGSYS, SIGSEGV, SIGABRT };

		for (size_t i = 0; i < ARRAY_SIZE(caught); i++)
			sigaction(caught[i], &(struct sigaction){ .sa_handler = on_signal }, NULL);
		body(role, argument);
		leave(RETURNED);
	}
	assert_int_equal(waitpid(child, &status, 0), child);
	return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

static void stack_filters(enum seccomp_role role)
{
	if (role != ROLE_STARTING && role != ROLE_RUN && !(BIT(role) & IMAGE))
		confine(ROLE_STARTING);
	confine(role);
}

static void make_call(enum seccomp_role role, const void *argument)
{
	const struct call *call = argument;
	long first = call->arguments[0] == OWN_PID ? getpid() : call->arguments[0];

	stack_filters(role);
	syscall(call->number, first, call->arguments[1], call->arguments[2], call->arguments[3], 0, 0);
}

static void each_role_allows_only_its_own_calls(UNUSED void **state)
{
	for (size_t i = 0; i < ARRAY_SIZE(calls); i++) {
		for (enum seccomp_role role = 0; role < ROLE_COUNT; role++) {
			int outcome = in_child(make_call, role, &calls[i]);

			if (outcome != (calls[i].allowed & BIT(role) ? RETURNED : TRAPPED))
				fail_msg("row %zu, %s, role %d: outcome %d", i, seccomp_call_name((int)calls[i].number),
					 role, outcome);
		}
	}
}

static void open_root(enum seccomp_role role, UNUSED const void *argument)
{
	stack_filters(role);
	if (syscall(SYS_openat, AT_FDCWD, "/", O_RDONLY) < 0 && errno == EACCES)
		leave(REFUSED);
}

static void the_metadata_thread_opens_no_file(UNUSED void **state)
{
	assert_int_equal(in_child(open_root, ROLE_CONTROL, NULL), RETURNED);
	assert_int_equal(in_child(open_root, ROLE_METADATA, NULL), REFUSED);
	assert_int_equal(in_child(open_root, ROLE_SANDBOX_STREAMS, NULL), REFUSED);
	assert_int_equal(in_child(open_root, ROLE_CONTAINER, NULL), REFUSED);
	assert_int_equal(in_child(open_root, ROLE_ENCODER, NULL), REFUSED);
	assert_int_equal(in_child(open_root, ROLE_IMAGE, NULL), REFUSED);
}

/* The part of BPF that our programs use. */
static uint32_t evaluate(const struct program *program, const struct seccomp_data *data, bool *read_argument)
{
	uint32_t value = 0;

	for (const struct sock_filter *step = program->code;; step++) {
		switch (step->code) {
		case BPF_LD | BPF_W | BPF_ABS:
			memcpy(&value, (const char *)data + step->k, sizeof(value));
			*read_argument |= step->k >= offsetof(struct seccomp_data, args);
			break;
		case BPF_ALU | BPF_AND | BPF_K:
			value &= step->k;
			break;
		case BPF_JMP | BPF_JA:
			step += step->k;
			break;
		case BPF_JMP | BPF_JEQ | BPF_K:
			step += value == step->k ? step->jt : step->jf;
			break;
		case BPF_JMP | BPF_JGT | BPF_K:
			step += value > step->k ? step->jt : step->jf;
			break;
		case BPF_JMP | BPF_JGE | BPF_K:
			step += value >= step->k ? step->jt : step->jf;
			break;
		default:
			assert_int_equal(step->code, BPF_RET | BPF_K);
			return step->k;
		}
	}
}

static bool rule_matches(const struct rule *rule, const struct seccomp_data *data)
{
	bool matches = strncmp(rule->call, seccomp_call_name(data->nr), sizeof(*program_call_names) - 1) == 0;

	for (size_t i = 0; i < ARRAY_SIZE(rule->conditions); i++) {
		const struct condition *condition = &rule->conditions[i];

		matches &= (data->args[condition->argument] & condition->mask) == condition->value;
	}
	return matches;
}

/* Where rules overlap, the answer of any of them will do. */
static void expect_answer_of_table(enum seccomp_role role, const struct seccomp_data *data)
{
	uint32_t answer = evaluate(&program_of_role[role], data, &(bool){ false });
	bool listed = false, agrees = false;

	FOR_EACH_RULE(rule, &roles[role])
	{
		if (!rule_matches(rule, data))
			continue;
		listed = true;
		agrees |= answer == (rule->refusal ? SECCOMP_RET_ERRNO | (uint32_t)rule->refusal : SECCOMP_RET_ALLOW);
	}
	if (listed ? !agrees : answer != SECCOMP_RET_TRAP)
		fail_msg("%s, call %d (%#llx, %#llx, %#llx, %#llx, %#llx): %#x", roles[role].name, data->nr,
			 data->args[0], data->args[1], data->args[2], data->args[3], data->args[4], answer);
}

/* With the arguments that a rule asks for, and then with each bit of those turned over. */
static void try_around(enum seccomp_role role, const struct rule *rule)
{
	struct seccomp_data data = { .arch = AUDIT_ARCH_X86_64 };

	for (size_t i = 0; i < ARRAY_SIZE(rule->conditions); i++)
		data.args[rule->conditions[i].argument] |= rule->conditions[i].value;
	while (!rule_matches(rule, &data))
		assert_true(++data.nr < PROGRAM_CALLS);
	expect_answer_of_table(role, &data);
	for (size_t i = 0; i < ARRAY_SIZE(rule->conditions) && rule->conditions[i].mask; i++) {
		for (unsigned bit = 0; bit < 64; bit++) {
			struct seccomp_data near = data;

			near.args[rule->conditions[i].argument] ^= BIT(bit);
			expect_answer_of_table(role, &near);
		}
	}
}

static void each_program_does_what_its_table_says(UNUSED void **state)
{
	for (enum seccomp_role role = 0; role < ROLE_COUNT; role++) {
		for (int number = -1; number < 2 * PROGRAM_CALLS; number++)
			expect_answer_of_table(role, &(struct seccomp_data){ .nr = number, .arch = AUDIT_ARCH_X86_64 });
		FOR_EACH_RULE(rule, &roles[role])
		try_around(role, rule);
	}
}

/* Counted in the compiled programs: a call counts if it is allowed, or if its arguments are even looked at. */
static void guest_facing_threads_have_at_most_24_calls(UNUSED void **state)
{
	unsigned count = 0;

	for (int number = 0; number < 1024; number++) {
		struct seccomp_data data = { .nr = number, .arch = AUDIT_ARCH_X86_64 };
		bool possible = false;
		uint32_t vcpu = evaluate(&program_of_role[ROLE_VCPU], &data, &possible);
		uint32_t io = evaluate(&program_of_role[ROLE_IO], &data, &possible);

		count += possible || vcpu == SECCOMP_RET_ALLOW || io == SECCOMP_RET_ALLOW;
	}
	assert_in_range(count, 10, 24);
}

static void other_calling_conventions_are_fatal(UNUSED void **state)
{
	const struct seccomp_data i386_call = { .nr = SYS_write, .arch = AUDIT_ARCH_I386 };
	const struct seccomp_data x32_call = { .nr = __X32_SYSCALL_BIT | SYS_write, .arch = AUDIT_ARCH_X86_64 };
	bool ignored = false;

	for (enum seccomp_role role = 0; role < ROLE_COUNT; role++) {
		assert_int_equal(evaluate(&program_of_role[role], &i386_call, &ignored), SECCOMP_RET_KILL_PROCESS);
		assert_int_equal(evaluate(&program_of_role[role], &x32_call, &ignored), SECCOMP_RET_KILL_PROCESS);
	}
}

#if !SECCOMP_SANITIZED /* these two run the C library's code under a filter, and a sanitizer adds calls to it */
static void *confined_thread(void *role)
{
	confine(*(enum seccomp_role *)role);
	return NULL;
}

static void start_and_join(enum seccomp_role role, UNUSED const void *argument)
{
	pthread_t thread;

	confine(ROLE_STARTING);
	if (pthread_create(&thread, NULL, confined_thread, &role))
		leave(BROKEN);
	confine(ROLE_CONTROL);
	pthread_join(thread, NULL);
}

static void threads_start_and_end(UNUSED void **state)
{
	for (enum seccomp_role role = ROLE_VCPU; role < ROLE_COUNT; role++)
		assert_int_equal(in_child(start_and_join, role, NULL), RETURNED);
}

/* The C library's own way to die: a message, then abort. */
static void overflow(enum seccomp_role role, UNUSED const void *argument)
{
	extern void stack_smashed(void) __asm__("__stack_chk_fail");

	close(STDERR_FILENO);
	stack_filters(role);
	stack_smashed();
}

static void an_abort_is_a_crash_and_no_violation(UNUSED void **state)
{
	for (enum seccomp_role role = 0; role < ROLE_COUNT; role++)
		assert_int_equal(in_child(overflow, role, NULL), CRASHED);
}
#endif

static int add_file(const void *bytes, size_t length, struct vmm_error *error)
{
	AUTO_CLOSE int file = memfd_create("filter", MFD_CLOEXEC);
	char path[32];

	assert_int_equal(fd_write_all(file, bytes, length), 0);
	assert_true(snprintf(path, sizeof(path), "/proc/self/fd/%d", file) > 0);
	return seccomp_add_file(path, error);
}

static void forbid_write(enum seccomp_role role, UNUSED const void *argument)
{
	static const struct sock_filter code[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_write, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};

	if (add_file(code, sizeof(code), NULL) < 0)
		leave(BROKEN);
	make_call(role, &(struct call){ .number = SYS_write, .arguments = { -1 } });
}

static void a_users_filter_holds_beside_ours(UNUSED void **state)
{
	assert_int_equal(in_child(forbid_write, ROLE_IO, NULL), TRAPPED);
}

static void other_files_are_refused(UNUSED void **state)
{
	static const char named_programs[] = "\3\3\3\4vmmapivcpu\0\0";
	struct vmm_error error;

	for (size_t length = 0; length < sizeof(named_programs); length++) {
		assert_int_equal(add_file(named_programs, length, &error), -EINVAL);
		assert_non_null(strstr(error.message, "seccompiler"));
	}
	assert_int_equal(seccomp_add_file("/no/such/file", &error), -ENOENT);
}

static void calls_have_names(UNUSED void **state)
{
	assert_string_equal(seccomp_call_name(SYS_landlock_create_ruleset), "landlock_create_ruleset");
	assert_string_equal(seccomp_call_name(-1), "unknown");
	assert_string_equal(seccomp_call_name(400), "unknown");
	assert_string_equal(seccomp_call_name(PROGRAM_CALLS), "unknown");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(each_role_allows_only_its_own_calls),
		cmocka_unit_test(the_metadata_thread_opens_no_file),
		cmocka_unit_test(each_program_does_what_its_table_says),
		cmocka_unit_test(guest_facing_threads_have_at_most_24_calls),
		cmocka_unit_test(other_calling_conventions_are_fatal),
#if !SECCOMP_SANITIZED
		cmocka_unit_test(threads_start_and_end),
		cmocka_unit_test(an_abort_is_a_crash_and_no_violation),
#endif
		cmocka_unit_test(a_users_filter_holds_beside_ours),
		cmocka_unit_test(other_files_are_refused),
		cmocka_unit_test(calls_have_names),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
