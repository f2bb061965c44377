#include "cli/run/commands.h"

#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "api/cache_dir.h"
#include "api/logger.h"
#include "base/clock.h"
#include "base/fd.h"
#include "cli/run/errand.h"
#include "cli/run/pull.h"
#include "cli/run/service.h"
#include "jail/seccomp.h"
#include "jail/startup.h"

#define RECORDING_LIMIT_NS (20 * NS_PER_S)

static struct session session = { .listener = LISTENER_NONE };

static void give_name_up(UNUSED int signal)
{
	listener_close(&session.listener);
}

static int begin(const char *template_dir)
{
	int result = watch_open(&session.watch, &session.options, &session.listener, give_name_up, &session.error);

	if (!result)
		result = paths_open(&session.paths, &session.options, template_dir, &session.error);
	return result < 0 ? run_report(&session.error) : 0;
}

static int take_name(enum record_output output)
{
	struct listener *listener = &session.listener;
	int result;

	listener->record.header = (struct record_header){ .started_ns = clock_read(CLOCK_BOOTTIME),
							  .pid = (uint32_t)getpid(),
							  .grace_ms = watch_grace_ms(&session.watch),
							  .unmount_ms = session.options.disks.has_writable
										? SESSION_UNMOUNT_WAIT_NS / NS_PER_MS
										: 0,
							  .output = output,
							  .status = -1 };
	paths_allow_page_map(&session.paths);
	result = listener_open(listener, session.options.name, &session.error);
	return result ?: paths_allow_removal(&session.paths, listener->paths.folder, &session.error);
}

static int serve_detached(void)
{
	int status = begin(NULL);

	if (!status && take_name(OUTPUT_KEPT) < 0)
		status = run_report(&session.error);
	if (!status)
		status = session_create(&session);
	return status ? session_unmount(&session, status) : service_run(&session);
}

static int run_detached(void)
{
	int status;

	return service_detach(session.options.name, &session.options.fork.fork, &status) ? serve_detached() : status;
}

/* Every new VM starts from the same fork. They start in turn, up to the first that fails. */
static int do_fork(void)
{
	struct run_options *options = &session.options;
	int status = 0;

	for (char **name = options->new_names; *name && !status; name++) {
		snprintf(options->name, sizeof(options->name), "%s", *name);
		if (service_detach(options->name, &options->fork.fork, &status))
			return serve_detached();
	}
	return status;
}

/* A jailer that does not wait for the run's end returns once the guest is up. */
static int create_in_foreground(void)
{
	int status = session_create(&session);

	if (!status)
		startup_done();
	return status;
}

static int do_run(void)
{
	int status;

	if (session.options.detach)
		return run_detached();
	status = begin(NULL);
	/* Many runs may have one hostname, and only the first is reached by it. */
	if (!status && session.options.is_named)
		take_name(OUTPUT_FOREGROUND);
	return session_unmount(&session, status ?: create_in_foreground() ?: session_run(&session));
}

static int save_template(void)
{
	struct vmm_outcome outcome;
	struct vmm_job *job;
	int result = vmm_sandbox_sync(session.sandbox, &job, &session.error);

	if (!result)
		result = watch_job(&session.watch, job, &outcome, &session.error);
	if (!result)
		result = vmm_pause(vmm_sandbox_vm(session.sandbox), &session.error);
	if (!result)
		result = vmm_sandbox_save(session.sandbox, session.options.operand, &session.error);
	return result < 0 ? session_fail(&session, result, NULL) : 0;
}

static int make_template(void)
{
	int status = begin(session.options.operand) ?: create_in_foreground();

	if (status)
		return status;
	status = session_run(&session);
	if (status && status != VMM_STATUS_FAILED)
		logger_report("the warm-up ended with status %d, so no template was made", status);
	return status ?: save_template();
}

/* Runs `true` in a clone of the new template, with no network and no share. A template works without the record. */
static void record_working_set(void)
{
	const char *folder = session.options.operand;
	struct vmm_command command;
	struct vmm_outcome outcome;
	struct vmm_job *job;

	session.options = (struct run_options){
		.command = (const char *const[]){ "true", NULL },
		.sandbox = { .size = sizeof(session.options.sandbox), .template_dir = folder, .for_template = true },
		.timeout_ns = RECORDING_LIMIT_NS,
	};
	if (begin(folder) || session_create(&session))
		return;
	command = session_command(&session);
	if (vmm_sandbox_spawn(session.sandbox, &command, &job, NULL) < 0)
		return;
	if (watch_job(&session.watch, job, &outcome, &session.error) != -ECANCELED)
		vmm_sandbox_record(session.sandbox, folder, NULL);
}

static int do_template(void)
{
	struct errand recorder;
	int status;

	errand_prepare(&recorder, record_working_set);
	status = make_template();
	errand_finish(&recorder, !status);
	return status;
}

static int do_exec(void)
{
	return begin(NULL) ?: session_attach(&session) ?: session_run(&session);
}

/* Makes the destination of the one copy a path inside the directory that it names. */
static int aim_inside(struct strings *copy)
{
	AUTO_FREE char *from = strdup(copy->items[0]);
	AUTO_FREE char *folder = copy->items[--copy->count];
	const char *slash = folder[strlen(folder) - 1] == '/' ? "" : "/";
	int result = from ? strings_add(copy, &session.error, "%s%s%s", folder, slash, path_last_part(from))
			  : error_no_memory(&session.error);

	return result < 0 ? run_report(&session.error) : 0;
}

/* Reading a directory as one file fails in a way of its own. */
static int is_directory_in_guest(const char *path, int sink)
{
	struct vmm_copy probe = { .size = sizeof(probe),
				  .guest_path = path,
				  .kind = VMM_COPY_STREAM,
				  .fd = sink,
				  .workdir = session.options.sandbox.workdir,
				  .limit = 1 };
	struct vmm_outcome outcome = { 0 };
	struct vmm_job *job;
	int result = vmm_sandbox_get(session.sandbox, &probe, &job, &session.error);

	if (!result)
		result = watch_job(&session.watch, job, &outcome, &session.error);
	return result == -EMSGSIZE || outcome.refused ? result == -EISDIR : result;
}

static int copy_into_vm(struct strings *copy)
{
	AUTO_CLOSE int sink = memfd_create("probe", MFD_CLOEXEC);
	const char *to = copy->items[1];
	int result = begin(NULL) ?: session_attach(&session);

	if (result)
		return result;
	result = to[strlen(to) - 1] == '/' ? 1 : is_directory_in_guest(to, sink);
	if (result < 0)
		return session_fail(&session, result, NULL);
	return (result ? aim_inside(copy) : 0) ?: session_copy_in(&session);
}

static int do_cp(void)
{
	struct strings *copy = &session.options.copy_out;
	struct stat status;
	const char *to;
	int result = 0;

	if (!copy->count)
		return copy_into_vm(&session.options.copy_in);
	to = copy->items[1];
	if (to[strlen(to) - 1] == '/' || (!stat(to, &status) && S_ISDIR(status.st_mode)))
		result = aim_inside(copy);
	return result ?: begin(NULL) ?: session_attach(&session) ?: session_copy_out(&session, 0);
}

static int require_unused(const char *name, struct vmm_error *error)
{
	struct record record = { .fd = -1 };
	struct name_paths paths;
	int result = names_find(&paths, name, error);

	if (!result && names_look_up(&paths, &record, NULL) > 0)
		result = error_set(error, EEXIST,
				   "a VM named %s is already running; choose another name, or `vmm stop %s`", name,
				   name);
	fd_close(&record.fd);
	return result;
}

static int fork_parent(struct run_options *options, struct vmm_error *error)
{
	struct fork_traits traits = { 0 };
	int result = 0;

	for (char **name = options->new_names; name && *name && !result; name++)
		result = require_unused(*name, error);
	if (!result)
		result = forks_ask(options->from, scratch_dir_of_user(), &traits, error);
	if (result < 0)
		return result;
	options->fork.fork = result;
	options->fork.will_follow = traits.has_command && options->detach && !*options->command;
	options->composes = *options->command || options->entrypoint || (options->composes && !options->detach);
	if (options->inherits_grace && traits.has_grace)
		options->grace_ns = traits.grace_ms * NS_PER_MS;
	return options->inherits_net ? vmm_sandbox_fork_net(result, &options->sandbox.net, error) : 0;
}

/* Our exit frees the guest's memory sooner than the library can. But a VM that others can see, by its name, its
 * network or its writes, has to be gone before we say that it has ended. */
static void end_sandbox(void)
{
	const struct run_options *options = &session.options;
	struct vmm *vm = session.sandbox ? vmm_sandbox_vm(session.sandbox) : NULL;

	if (!vm || session.listener.record.fd >= 0 || options->sandbox.net != VMM_SANDBOX_NET_NONE ||
	    options->disks.has_writable || options->shares.has_writable)
		vmm_sandbox_destroy(session.sandbox);
}

static int perform(const struct syntax *syntax, int (*action)(void), char **argv)
{
	int status = run_options_parse(&session.options, syntax, argv, &session.error);

	if (status < 0)
		logger_report("%s", session.error.message);
	if (status)
		return status < 0 ? VMM_STATUS_FAILED : 0;
	if (session.options.no_seccomp)
		seccomp_disable();
	if (session.options.image && run_pull(&session.options, &session.error) < 0)
		return run_report(&session.error);
	if (session.options.from && fork_parent(&session.options, &session.error) < 0)
		return run_report(&session.error);
	status = action();
	end_sandbox();
	if (!paths_close(&session.paths) && status != VMM_STATUS_TIMED_OUT)
		status = VMM_STATUS_FAILED;
	if (session.listener.record.header.state < RECORD_ENDED)
		listener_note(&session.listener, RECORD_ENDED, status);
	listener_close(&session.listener);
	return status;
}

int run_main(char **argv)
{
	return perform(&run_syntax, do_run, argv);
}

int template_main(char **argv)
{
	return perform(&template_syntax, do_template, argv);
}

int fork_main(char **argv)
{
	return perform(&fork_syntax, do_fork, argv);
}

int exec_main(char **argv)
{
	return perform(&exec_syntax, do_exec, argv);
}

int cp_main(char **argv)
{
	return perform(&cp_syntax, do_cp, argv);
}
