#include "cli/monitor_sandbox.h"

#include <string.h>

#include "api/logger.h"
#include "api/sandbox.h"
#include "jail/landlock.h"
#include "jail/seccomp.h"

struct last_words {
	struct vmm_error error;
	char console[4 * KIB];
};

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

	if (seccomp_confine(ROLE_SANDBOX_CONTROL, &error) == 0 && vmm_resume(vm, &error) == 0)
		return;
	logger_report("%s", error.message);
	process_exit(STATUS_FAILURE);
}

const struct sandbox_hooks monitor_sandbox_hooks = { confine_thread, confine_encoder, release_guest };

/* It quotes the guest, so it runs on the encoder's thread. */
static void report(void *argument)
{
	struct last_words *words = argument;
	char *rest;

	logger_report("%s", words->error.message);
	for (const char *line = strtok_r(words->console, "\r\n", &rest); line; line = strtok_r(NULL, "\r\n", &rest))
		logger_report("console: %s", line);
}

enum process_status monitor_sandbox_conclude(struct api *api)
{
	struct last_words words = { 0 };
	struct vmm_exit end;
	int result = vmm_sandbox_check(api->sandbox, &words.error);

	if (result == -ESHUTDOWN)
		return STATUS_OK;
	if (result < 0)
		vmm_sandbox_console(api->sandbox, words.console, sizeof(words.console));
	else
		result = sandbox_stop_result(api, &words.error);
	if (!result)
		return STATUS_OK;
	schema_name_field(result, &words.error);
	encoder_call(api->encoder, report, &words);
	return vmm_wait(api->vm, 0, &end) == 0 && end.reason != VMM_EXIT_FAILURE ? STATUS_GUEST_CRASHED
										 : STATUS_FAILURE;
}
