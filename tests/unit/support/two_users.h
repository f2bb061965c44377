/* For tests of code that behaves differently for root. */
#pragma once

#include <grp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define NOBODY 65534

/* Runs the tests as whoever started them. For root, it runs them as an ordinary user first. */
static inline int run_as_both_users(int (*run)(void))
{
	int status = 0;

	if (geteuid() != 0) {
		puts("not root, so what only root can do is left to the system tests");
	} else if (fork() == 0) {
		if (setgroups(0, NULL) < 0 || setgid(NOBODY) < 0 || setuid(NOBODY) < 0)
			abort();
		prctl(PR_SET_DUMPABLE, 1);
		unsetenv("TMPDIR");
		exit(run());
	} else if (wait(&status) < 0) {
		abort();
	}
	return run() || status;
}
