/* The steps of a session that copy files into the guest and out of it. */
#include "api/logger.h"
#include "base/clock.h"
#include "cli/run/session.h"

static void report_left_out(void *context, const char *path)
{
	const struct run_options *options = context;

	logger_report("%s: leaving out \"%s\", which is a root image, a volume or a part of a template",
		      options->copy_in_name, path);
}

static struct vmm_copy describe_copy(struct session *session, const char *guest_path, const char *host_path, int folder)
{
	struct run_options *options = &session->options;

	return (struct vmm_copy){
		.size = sizeof(struct vmm_copy),
		.guest_path = guest_path,
		.host_path = host_path,
		.kind = VMM_COPY_AT,
		.fd = folder,
		.user = options->sandbox.user,
		.workdir = options->sandbox.workdir,
		.exclude = strings_list(&options->exclude),
		.left_out = report_left_out,
		.context = options,
		.mirror = options->mirror,
	};
}

/* The sandbox's failure, or another option's, is not the copy's. */
static void blame_copy(struct session *session, int result, const char *name)
{
	if (!session->error.field && !vmm_sandbox_check(session->sandbox, NULL) && result != -EPROTO &&
	    result != -ECONNRESET)
		error_prefix(&session->error, result, "%s", name);
}

int session_copy_in(struct session *session)
{
	const struct strings *copies = &session->options.copy_in;

	for (size_t i = 0; i < copies->count; i += 2) {
		struct vmm_copy copy = describe_copy(session, copies->items[i + 1], copies->items[i],
						     session->paths.sources[i / 2].parent);
		struct vmm_outcome outcome;
		struct vmm_job *job;
		int result = vmm_sandbox_put(session->sandbox, &copy, &job, &session->error);

		if (!result)
			result = watch_job(&session->watch, job, &outcome, &session->error);
		if (result == -ENOSPC)
			error_prefix(&session->error, result, "--disk-size is too small");
		if (result < 0) {
			blame_copy(session, result, session->options.copy_in_name);
			return session_fail(session, result, NULL);
		}
	}
	return 0;
}

static int get(struct session *session, size_t index, uint64_t *budget, struct vmm_outcome *outcome)
{
	const struct run_options *options = &session->options;
	char *const *paths = options->copy_out.items + 2 * index;
	struct vmm_copy copy = describe_copy(session, paths[0], paths[1], paths_destination(&session->paths, index));
	struct vmm_job *job;
	int result;

	copy.limit = max_u64(*budget, 1);
	result = vmm_sandbox_get(session->sandbox, &copy, &job, &session->error);
	if (!result)
		result = watch_job(&session->watch, job, outcome, &session->error);
	*budget -= min_u64(*budget, outcome->bytes);
	if (result == -EMSGSIZE)
		error_format(&session->error, NULL, 0, "there is more than %luM; raise --copy-out-limit",
			     options->copy_out_limit_mib);
	if (result == -ECANCELED && session->watch.grace_end && clock_now() >= session->watch.grace_end)
		logger_report("%s: the grace period ended first; a longer --grace may help", options->copy_out_name);
	blame_copy(session, result, options->copy_out_name);
	return result;
}

/* One that fails does not keep the others in. One that is missing does not hide the status of a command that failed. */
int session_copy_out(struct session *session, int status)
{
	uint64_t budget = session->options.copy_out_limit_mib * MIB;

	session->watch.phase = PHASE_FINISHING;
	for (size_t i = 0; i < session->paths.destination_count; i++) {
		struct vmm_outcome outcome = { 0 };
		int result = get(session, i, &budget, &outcome);
		int failure = result < 0 ? session_fail(session, result, NULL) : 0;

		status = failure && !(status && outcome.refused) ? failure : status;
		if (result == -ECANCELED || result == -EMSGSIZE || result == -EPROTO || result == -ECONNRESET ||
		    (result < 0 && vmm_sandbox_check(session->sandbox, NULL) < 0))
			break;
	}
	return session->watch.status == VMM_STATUS_TIMED_OUT ? VMM_STATUS_TIMED_OUT : status;
}
