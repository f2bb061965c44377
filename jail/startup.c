#include "jail/startup.h"

#include <elf.h>
#include <signal.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "api/logger.h"
#include "base/fd.h"

#define NOTE_TEXT "vmm " STARTUP_FLAG

/* The linker puts notes in the executable's first page, where a jailer finds this one with a single read. */
__attribute__((section(".note.vmm"), used, aligned(4))) static const struct {
	Elf64_Nhdr header;
	char name[(sizeof(NOTE_TEXT) + 3) / 4 * 4];
} note = { { .n_namesz = sizeof(NOTE_TEXT) }, NOTE_TEXT };

static int jailer = -1;

void startup_begin(int *argc, char ***argv)
{
	char **words = *argv;

	if (*argc < 3 || strcmp(words[1], STARTUP_FLAG) != 0)
		return;
	jailer = (int)strtol(words[2], NULL, 10);
	logger_report_also_to(jailer);
	*argc -= 2;
	*argv += 2;
	**argv = words[0];
}

bool startup_is_awaited(void)
{
	return jailer >= 0;
}

void startup_done(void)
{
	if (jailer < 0)
		return;
	logger_report_also_to(-1);
	(void)!fd_write_all(jailer, "", 1);
	fd_close(&jailer);
}

bool startup_is_known_to(int executable)
{
	char page[PAGE_BYTES];
	ssize_t length = pread(executable, page, sizeof(page), 0);

	return length > 0 && memmem(page, (size_t)length, &note, sizeof(note));
}

static int explain_silence(pid_t child, struct vmm_error *error)
{
	siginfo_t end;

	/* The caller reaps it. */
	if (waitid(P_PID, (id_t)child, &end, WEXITED | WNOWAIT) < 0)
		return error_errno(error, "the VMM has ended before it was up");
	if (end.si_code != CLD_EXITED)
		return error_set(error, ECHILD, "SIG%s has ended the VMM before it was up%s",
				 sigabbrev_np(end.si_status) ?: "RT",
				 end.si_status == SIGKILL ? "; check the cgroup's memory.max" : "");
	if (end.si_status)
		return error_set(error, ECHILD, "the VMM has ended with status %d before it was up", end.si_status);
	return 0; /* as for --version */
}

int startup_await(int pipe, pid_t child, bool knows_flag, struct vmm_error *error)
{
	char text[sizeof(error->message)];
	size_t length = 0;
	char byte;

	/* Notices may come before the NUL, and a child of the VMM may keep the pipe open after it. */
	while (read(pipe, &byte, 1) == 1) {
		if (!byte)
			return 0;
		if (length < sizeof(text) - 1)
			text[length++] = byte;
	}
	text[length] = '\0';
	if (length)
		return error_set(error, ECHILD, "%.*s", (int)strcspn(text, "\n"), text);
	return knows_flag ? explain_silence(child, error) : 0;
}
