#include "cli/run/commands.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/fd.h"
#include "cli/run/keeper.h"
#include "cli/run/session.h"
#include "cli/run/template.h"
#include "jail/seccomp.h"

/* Mostly buffers, of which only what is used becomes memory. */
struct run {
	struct run_options options;
	struct vmm_error error;
	struct watch watch;
	struct machine machine;
	struct session session;
};

static int fail(const struct vmm_error *error)
{
	report("%s", error->message);
	return RUN_FAILED;
}

/* Takes the connection fd, or the error that came instead. Only a confined thread reads what the guest sends. */
static int converse(struct run *run, int fd)
{
	if (fd >= 0 && !seccomp_confine(ROLE_RUN, &run->error))
		return session_run(&run->session, fd);
	fd_close(&fd);
	return fail(&run->error);
}

static int begin(struct run *run)
{
	return watch_open(&run->watch, &run->options, &run->error)
		       ?: session_open(&run->session, &run->watch, &run->error);
}

static int run_in_new_vm(struct run *run, bool for_template)
{
	if (begin(run) < 0)
		return fail(&run->error);
	run->watch.machine = &run->machine;
	return converse(run, machine_start(&run->machine, &run->options, for_template, &run->error));
}

/* Tells the parent that the VM is ready, and lets go of all that it could be waiting on. */
static bool leave_parent(int parent)
{
	AUTO_CLOSE int null = open("/dev/null", O_RDWR | O_CLOEXEC);

	for (int i = 0; i < STREAM_COUNT; i++)
		dup2(null, i);
	return !chdir("/") && write(parent, "", 1) == 1;
}

static int keep(struct run *run, int parent)
{
	struct keeper keeper;
	int status;

	/* Whatever else we inherited may be a pipe whose reader waits for its end. */
	parent = dup2(parent, STREAM_COUNT);
	fcntl(parent, F_SETFD, FD_CLOEXEC);
	closefrom(parent + 1);
	setsid();
	status = keeper_open(&keeper, run->options.name, &run->error) < 0 ? fail(&run->error)
									  : run_in_new_vm(run, false);
	if (!status) {
		fd_close(&run->session.channel.fd);
		if (leave_parent(parent))
			keeper_serve(&keeper, &run->watch);
	}
	keeper_close(&keeper);
	return status;
}

static int detach(struct run *run)
{
	int ready[2], status = 0;
	pid_t child;
	char byte;

	if (pipe2(ready, O_CLOEXEC) < 0 || (child = fork()) < 0) {
		report("cannot detach: %s", error_text(errno));
		return RUN_FAILED;
	}
	close(ready[!child ? 0 : 1]);
	if (!child)
		return keep(run, ready[1]);
	if (read(ready[0], &byte, 1) == 1)
		return puts(run->options.name) < 0 ? RUN_FAILED : 0;
	waitpid(child, &status, 0);
	return WIFEXITED(status) && WEXITSTATUS(status) ? WEXITSTATUS(status) : RUN_FAILED;
}

static int do_run(struct run *run)
{
	return run->options.detach ? detach(run) : run_in_new_vm(run, false);
}

static int do_template(struct run *run)
{
	const char *folder = run->options.operand;
	/* The guest's memory may hold secrets. */
	bool is_new = !mkdir(folder, 0700);
	AUTO_CLOSE int fd = is_new || errno == EEXIST ? open(folder, O_PATH | O_DIRECTORY | O_CLOEXEC) : -1;
	int status;

	if (fd < 0) {
		report("cannot make the directory \"%s\": %s", folder, error_text(errno));
		return RUN_FAILED;
	}
	status = run_in_new_vm(run, true);
	if (status && status != RUN_FAILED)
		report("the warm-up ended with status %d, so no template was made", status);
	status = status ?: session_settle(&run->session);
	if (!status && template_save(run->machine.vm, folder, &run->error) < 0)
		status = fail(&run->error);
	if (status && is_new)
		rmdir(folder);
	return status;
}

static int do_exec(struct run *run)
{
	struct keeper_reply reply;
	AUTO_CLOSE int fd = keeper_ask(run->options.operand, KEEPER_CONNECT, &reply, &run->error);

	return fd < 0 || begin(run) < 0 ? fail(&run->error) : converse(run, fd_take(&fd));
}

static int perform(enum run_verb verb, int (*action)(struct run *run), int argc, char **argv)
{
	static struct run run;
	int status = run_options_parse(&run.options, verb, argc, argv, &run.error);

	if (status)
		return status < 0 ? fail(&run.error) : 0;
	if (run.options.no_seccomp)
		seccomp_disable();
	status = action(&run);
	vmm_destroy(run.machine.vm);
	tail_report(&run.machine.console, "console");
	tail_report(&run.machine.network.passt_log, "passt");
	return status;
}

int run_main(int argc, char **argv)
{
	return perform(VERB_RUN, do_run, argc, argv);
}

int template_main(int argc, char **argv)
{
	return perform(VERB_TEMPLATE, do_template, argc, argv);
}

int exec_main(int argc, char **argv)
{
	return perform(VERB_EXEC, do_exec, argc, argv);
}

static bool is_option(const char *word, const char *brief, const char *full)
{
	return word && (!strcmp(word, brief) || !strcmp(word, full));
}

static int show_usage(char **argv, const char *usage)
{
	bool asked = is_option(argv[1], "-h", "--help");

	fputs(usage, asked ? stdout : stderr);
	return asked ? 0 : RUN_FAILED;
}

static int is_visible(const struct dirent *entry)
{
	return entry->d_name[0] != '.';
}

static int list_vm(const char *name, bool quiet)
{
	struct keeper_reply vm;
	struct vmm_error error;
	int result = keeper_ask(name, KEEPER_DESCRIBE, &vm, &error);

	if (result < 0)
		return result == -ENOENT ? 0 : fail(&error);
	if (quiet)
		puts(name);
	else
		printf("%-20s %8u %4u %7luM %4lu:%02lu:%02lu\n", name, vm.pid, vm.cpus, vm.memory_mib, vm.up_s / 3600,
		       vm.up_s / 60 % 60, vm.up_s % 60);
	return 0;
}

int ps_main(int argc, char **argv)
{
	bool quiet = is_option(argv[1], "-q", "--quiet");
	AUTO_FREE struct dirent **entries = NULL;
	struct vmm_error error;
	char folder[256];
	int count, status = 0;

	if (argc > (quiet ? 2 : 1))
		return show_usage(
			argv, "usage: vmm ps [-q]\n\nLists your detached VMs.\n\n  -q, --quiet  only their names\n");
	if (keeper_folder(folder, sizeof(folder), &error) < 0)
		return fail(&error);
	count = scandir(folder, &entries, is_visible, alphasort);
	if (count < 0) {
		report("cannot read \"%s\": %s", folder, error_text(errno));
		return RUN_FAILED;
	}
	if (!quiet)
		printf("%-20s %8s %4s %8s %10s\n", "NAME", "PID", "CPUS", "MEMORY", "UP");
	for (int i = 0; i < count; i++) {
		status |= list_vm(entries[i]->d_name, quiet);
		free(entries[i]);
	}
	return status;
}

int stop_main(int argc, char **argv)
{
	struct keeper_reply reply;
	struct vmm_error error;
	int status = 0;

	if (argc < 2 || *argv[1] == '-')
		return show_usage(
			argv,
			"usage: vmm stop NAME...\n\nEnds detached VMs at once. Whatever they have written is gone.\n");
	for (int i = 1; i < argc; i++)
		if (keeper_ask(argv[i], KEEPER_STOP, &reply, &error) < 0)
			status = fail(&error);
	return status;
}
