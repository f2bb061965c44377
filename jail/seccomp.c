#include "jail/seccomp.h"

#include <fcntl.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/fd.h"
#include "jail/program.h"

/* A sanitizer's runtime makes calls of its own, on any thread and at any time. */
static bool disabled = SECCOMP_SANITIZED;

static _Thread_local char own_name[16];

void seccomp_disable(void)
{
	disabled = true;
}

static int install(struct sock_filter *code, unsigned short length)
{
	struct sock_fprog program = { length, code };

	if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) < 0)
		return -1;
	return (int)syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &program);
}

int program_install(enum seccomp_role role, struct vmm_error *error)
{
	const struct program *program = &program_of_role[role];
	struct sock_filter code[PROGRAM_MAX_LENGTH];
	uint32_t pid = (uint32_t)getpid();

	for (size_t i = 0; i < program->length; i++) {
		code[i] = program->code[i];
		if (code[i].k == PROGRAM_OWN_PID)
			code[i].k = pid;
	}
	if (install(code, program->length) < 0)
		return error_errno(error, "cannot install a seccomp filter (--no-seccomp runs without one)");
	return 0;
}

int seccomp_confine(enum seccomp_role role, struct vmm_error *error)
{
	return disabled ? 0 : program_install(role, error);
}

int seccomp_thread_start(UNUSED void *context, enum vmm_thread thread)
{
	prctl(PR_GET_NAME, own_name);
	switch (thread) {
	case VMM_THREAD_VCPU:
		return seccomp_confine(ROLE_VCPU, NULL);
	case VMM_THREAD_IO:
		return seccomp_confine(ROLE_IO, NULL);
	case VMM_THREAD_WORKER:
		return seccomp_confine(ROLE_WORKER, NULL);
	case VMM_THREAD_SHARE:
		return seccomp_confine(ROLE_SHARE, NULL);
	case VMM_THREAD_SANDBOX:
		return seccomp_confine(ROLE_SANDBOX, NULL);
	}
	return -EINVAL;
}

const char *seccomp_thread_name(void)
{
	return own_name[0] ? own_name : NULL;
}

static int refuse_file(const char *path, struct vmm_error *error)
{
	return error_set(error, EINVAL,
			 "\"%s\" is not one plain BPF program, as seccomp_export_bpf writes it. The output of "
			 "Firecracker's seccompiler cannot be used: it is for other threads, which make other calls",
			 path);
}

int seccomp_add_file(const char *path, struct vmm_error *error)
{
	AUTO_CLOSE int fd = fd_open_file(path, O_RDONLY, error);
	AUTO_FREE struct sock_filter *code = NULL;
	uint64_t size;
	int result;

	if (fd < 0)
		return fd;
	if (fd_size(fd, &size) < 0 || !size || size % sizeof(*code) || size / sizeof(*code) > BPF_MAXINSNS)
		return refuse_file(path, error);
	code = malloc(size);
	if (!code)
		return error_no_memory(error);
	result = fd_read_at(fd, code, size, 0);
	if (result < 0)
		return error_set(error, -result, "cannot read \"%s\": %s", path, error_text(-result));
	if (install(code, (unsigned short)(size / sizeof(*code))) < 0)
		return errno == EINVAL ? refuse_file(path, error) : error_errno(error, "cannot install \"%s\"", path);
	return 0;
}

const char *seccomp_call_name(int number)
{
	bool known = number >= 0 && number < PROGRAM_CALLS && program_call_names[number][0];

	return known ? program_call_names[number] : "unknown";
}
