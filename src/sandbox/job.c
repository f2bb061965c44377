/* A job as its caller sees it: made, started, waited for and released. */
#include "sandbox/job.h"

#include <string.h>

#include "base/fd.h"
#include "base/sparse.h"

struct vmm_job *job_create(struct vmm_sandbox *sandbox, const struct job_kind *kind)
{
	struct vmm_job *job = sparse_map(kind->size);

	if (!job)
		return NULL;
	job->kind = kind;
	job->sandbox = sandbox;
	job->doorbell = job->end = job->channel.fd = -1;
	job->channel.wait = job_wait;
	job->channel.context = job;
	job->next = sandbox->jobs;
	sandbox->jobs = job;
	sandbox->job_count++;
	return job;
}

static int check_lengths(const char *const *words, const char *field, struct vmm_error *error)
{
	for (; words && *words; words++)
		if (strlen(*words) >= FRAME_MAX_BYTES)
			return error_field(error, field, E2BIG, "a value is longer than Linux allows");
	return 0;
}

/* The list and its strings are one allocation. */
int job_copy_words(char ***copy, const char *const *words, const char *field, struct vmm_error *error)
{
	int result = check_lengths(words, field, error);
	size_t count = 0, bytes = 0;
	char *text;

	if (result < 0)
		return result;
	for (; words && words[count]; count++)
		bytes += strlen(words[count]) + 1;
	*copy = malloc((count + 1) * sizeof(char *) + bytes);
	if (!*copy)
		return error_no_memory(error);
	text = (char *)(*copy + count + 1);
	for (size_t i = 0; i < count; i++) {
		(*copy)[i] = text;
		text = stpcpy(text, words[i]) + 1;
	}
	(*copy)[count] = NULL;
	return 0;
}

static int check_text(const char *text, const char *field, struct vmm_error *error)
{
	if (text && (!*text || strlen(text) >= PATH_MAX))
		return error_field(error, field, EINVAL, "the value is %s", *text ? "too long" : "empty");
	return 0;
}

int job_check_context(const char *user, const char *workdir, const char *const *env, struct vmm_error *error)
{
	int result = check_text(user, "user", error) ?: check_text(workdir, "workdir", error);

	if (result < 0)
		return result;
	if (workdir && *workdir != '/')
		return error_field(error, "workdir", EINVAL, "\"%s\" is not an absolute path", workdir);
	for (const char *const *variable = env; variable && *variable; variable++)
		if (**variable == '=' || !strchr(*variable, '='))
			return error_field(error, "env", EINVAL, "\"%s\" is not NAME=VALUE", *variable);
	return check_lengths(env, "env", error);
}

int job_set_context(struct vmm_job *job, const char *user, const char *workdir, const char *const *env,
		    struct vmm_error *error)
{
	int result = job_check_context(user, workdir, env, error);

	if (result < 0)
		return result;
	job->user = user ? strdup(user) : NULL;
	job->workdir = workdir ? strdup(workdir) : NULL;
	if ((user && !job->user) || (workdir && !job->workdir))
		return error_no_memory(error);
	return job_copy_words(&job->env, env, "env", error);
}

static int start(struct vmm_job *job, struct vmm_error *error)
{
	struct vmm_sandbox *sandbox = job->sandbox;
	int result;

	/* One is the sandbox's own. */
	if (!job->kind->is_unlimited && sandbox->job_count > VMM_SANDBOX_MAX_JOBS + (sandbox->vm ? 1 : 0))
		return error_set(error, EAGAIN, "a sandbox can run at most %d commands and copies at once",
				 VMM_SANDBOX_MAX_JOBS);
	job->doorbell = fd_event(error);
	job->end = job->doorbell < 0 ? job->doorbell : fd_event(error);
	if (job->end < 0)
		return job->end;
	/* A link's function runs on the caller's thread. */
	result = sandbox->vm ? 0 : job_connect(job, error);
	if (result < 0)
		return result;
	result = sandbox->vm ? supervisor_start_job(sandbox, job) : job_start_thread(job);
	return result < 0 ? error_set(error, -result, "cannot start a thread: %s", error_text(-result)) : 0;
}

int job_submit(struct vmm_job *job, int result, struct vmm_job **handle, struct vmm_error *error)
{
	if (!job)
		return error_no_memory(error);
	if (!result)
		result = start(job, error);
	if (!result && handle) {
		*handle = job;
		return 0;
	}
	if (!result) {
		do
			result = vmm_sandbox_wait(job, -1, NULL, error);
		while (result == -EINTR);
		result = result ?: (int)job->outcome.status;
	}
	vmm_sandbox_release(job);
	return result;
}

int vmm_sandbox_job_fd(const struct vmm_job *job)
{
	return job->end;
}

int vmm_sandbox_wait(struct vmm_job *job, int timeout_ms, struct vmm_outcome *outcome, struct vmm_error *error)
{
	if (!job->has_ended && poll(&(struct pollfd){ job->end, POLLIN, 0 }, 1, timeout_ms) < 0)
		return error_set(error, EINTR, "the wait was interrupted");
	if (!job->has_ended)
		return error_set(error, ETIMEDOUT, "the job has not ended yet");
	if (outcome && outcome->size > sizeof(outcome->size)) {
		job->outcome.size = outcome->size;
		memcpy(outcome, &job->outcome, min_u64(outcome->size, sizeof(job->outcome)));
	}
	if (job->result < 0 && error)
		*error = job->error;
	return job->result;
}

void vmm_sandbox_release(struct vmm_job *job)
{
	struct vmm_job **link;

	if (!job)
		return;
	job->is_cancelled = true;
	if (job->thread.spawned && !job->has_ended)
		fd_signal(job->doorbell);
	thread_join(&job->thread);
	if (job->kind->close)
		job->kind->close(job);
	for (link = &job->sandbox->jobs; *link != job;)
		link = &(*link)->next;
	*link = job->next;
	job->sandbox->job_count--;

	fd_close(&job->channel.fd);
	fd_close(&job->doorbell);
	fd_close(&job->end);
	free(job->user);
	free(job->workdir);
	free((void *)job->env);
	free((void *)job->argv);
	free((void *)job->exclude);
	sparse_unmap(job, job->kind->size);
}
