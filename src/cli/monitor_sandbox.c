#include "cli/monitor_sandbox.h"

#include <signal.h>
#include <string.h>

#include "api/logger.h"
#include "api/sandbox.h"
#include "base/fd.h"
#include "cli/run/forks.h"
#include "image/pull.h"
#include "jail/landlock.h"
#include "jail/seccomp.h"

struct last_words {
	struct vmm_error error;
	char console[4 * KIB];
};

static const int stop_signals[] = { SIGTERM, SIGINT, SIGHUP };
static struct sigaction usual_actions[ARRAY_SIZE(stop_signals)];
static int signal_event = -1;

/* A second signal ends the process, but not SIGHUP: a closing terminal sends it twice, and systemd after SIGTERM. */
static void on_stop_signal(UNUSED int signal)
{
	static const struct sigaction ignore = { .sa_handler = SIG_IGN };
	int saved = errno;

	for (size_t i = 0; i < ARRAY_SIZE(stop_signals); i++)
		sigaction(stop_signals[i], stop_signals[i] == SIGHUP ? &ignore : &usual_actions[i], NULL);
	fd_signal(signal_event);
	errno = saved;
}

static bool can_write_to_volume(struct vmm *vm)
{
	for (const struct vmm_drive *const *drive = vmm_get_config(vm)->drives; *drive; drive++)
		if (!(*drive)->ephemeral && !(*drive)->is_read_only)
			return true;
	return false;
}

static int catch_stop_signals(struct vmm_error *error)
{
	const struct sigaction action = { .sa_handler = on_stop_signal, .sa_flags = SA_RESTART };

	signal_event = fd_event(error);
	if (signal_event < 0)
		return signal_event;
	for (size_t i = 0; i < ARRAY_SIZE(stop_signals); i++)
		sigaction(stop_signals[i], NULL, &usual_actions[i]);
	for (size_t i = 0; i < ARRAY_SIZE(stop_signals); i++)
		if (usual_actions[i].sa_handler != SIG_IGN)
			sigaction(stop_signals[i], &action, NULL);
	return 0;
}

int monitor_sandbox_signal_event(void)
{
	return signal_event;
}

int monitor_sandbox_stop(struct api *api, struct vmm_error *error)
{
	fd_close(&signal_event);
	return sandbox_begin_stop(api, DEFAULT_GRACE_MS, error);
}

static int give_up_files(void)
{
	int result = landlock_confine((const char *[]){ NULL }, NULL);

	return result == -ENOSYS ? 0 : result;
}

/* Files pass through the API only as streams, so no thread needs a path. A share's threads keep their share. */
static int confine_thread(void *context, enum vmm_thread role)
{
	int result = role == VMM_THREAD_SHARE ? 0 : give_up_files();

	if (result < 0)
		return result;
	if (role == VMM_THREAD_SANDBOX)
		return seccomp_confine(ROLE_SANDBOX_STREAMS, NULL);
	return seccomp_thread_start(context, role);
}

static int confine_encoder(UNUSED void *context, UNUSED enum vmm_thread role)
{
	return give_up_files() ?: seccomp_confine(ROLE_ENCODER, NULL);
}

static void release_guest(struct vmm *vm)
{
	struct vmm_error error;
	int result = can_write_to_volume(vm) ? catch_stop_signals(&error) : 0;

	if (!result && seccomp_confine(ROLE_SANDBOX_CONTROL, &error) == 0 && vmm_resume(vm, &error) == 0)
		return;
	logger_report("%s", error.message);
	process_exit(STATUS_FAILURE);
}

static int find_image(const char *reference, enum api_pull when, bool may_run_helpers, const char **path,
		      struct vmm_error *error)
{
	static const enum image_pull_when whens[] = {
		[API_PULL_MISSING] = IMAGE_PULL_MISSING,
		[API_PULL_ALWAYS] = IMAGE_PULL_ALWAYS,
		[API_PULL_NEVER] = IMAGE_PULL_NEVER,
	};
	static char *latest;
	struct image_pull pull = {
		.reference = reference,
		.when = whens[when],
		.limits = IMAGE_DEFAULT_LIMITS,
		.only_cached = !may_run_helpers,
	};
	struct image_file file;
	int result = image_pull(&pull, &file, error);

	if (result < 0)
		return result;
	free(latest);
	*path = latest = strdup(file.path);
	return latest ? 0 : error_no_memory(error);
}

static int find_parent(const char *from, const char *scratch_dir, struct vmm_error *error)
{
	return forks_ask(from, scratch_dir, &(struct fork_traits){ 0 }, error);
}

const struct sandbox_hooks monitor_sandbox_hooks = { confine_thread, confine_encoder, release_guest, find_image,
						     find_parent };

/* It quotes the guest, so it runs on the encoder's thread. */
static void report(void *argument)
{
	struct last_words *words = argument;

	logger_report("%s", words->error.message);
	logger_report_console(words->console);
}

enum process_status monitor_sandbox_conclude(struct api *api)
{
	struct last_words words = { 0 };
	struct vmm_exit end;
	int result = vmm_sandbox_check(api->sandbox, &words.error);

	if (result == -ESHUTDOWN)
		result = 0;
	else if (result < 0)
		vmm_sandbox_console(api->sandbox, words.console, sizeof(words.console));
	else
		result = sandbox_stop_result(api, &words.error);
	if (!result && !vmm_sandbox_check_network(api->sandbox, &words.error))
		return STATUS_OK;
	schema_name_field(result, &words.error);
	encoder_call(api->encoder, report, &words);
	if (result < 0 && vmm_wait(api->vm, 0, &end) == 0 && end.reason != VMM_EXIT_FAILURE)
		return STATUS_GUEST_CRASHED;
	return STATUS_FAILURE;
}
