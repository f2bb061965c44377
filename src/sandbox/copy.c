/* The jobs that put and get files. */
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include <linux/magic.h>

#include "agent/tree.h"
#include "base/file.h"
#include "base/sized.h"
#include "base/volume_label.h"
#include "sandbox/job.h"
#include "sandbox/stream_copy.h"

#define DEFAULT_LIMIT (4 * GIB)
#define DEFAULT_MODE 0644
#define IMAGE_LABEL "vmm" /* the volume name of the images that we build */

struct copy_job {
	struct vmm_job job;
	struct vmm_copy copy;
	char guest_path[PATH_MAX], host_path[PATH_MAX];
	struct place place; /* for a stream, its parent is the stream */
};

static struct copy_job *copy_of(struct vmm_job *job)
{
	return CONTAINER_OF(job, struct copy_job, job);
}

static bool is_our_image(int parent, const char *name, const struct stat *status)
{
	AUTO_CLOSE int fd = -1;
	struct {
		uint32_t magic, unused[15];
		char label[16];
	} super;

	if (!status->st_size || (uint64_t)status->st_size % PAGE_BYTES)
		return false;
	fd = openat(parent, name, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
	return fd >= 0 && !fd_read_at(fd, &super, sizeof(super), KIB) && super.magic == EROFS_SUPER_MAGIC_V1 &&
	       !memcmp(super.label, IMAGE_LABEL, sizeof(IMAGE_LABEL));
}

/* One of this sandbox's, or any other: another process may have it in use. */
static bool is_volume(void *context, int parent, const char *name)
{
	const struct mounts *mounts = &((struct copy_job *)context)->job.sandbox->mounts;
	struct stat status;

	if (fstatat(parent, name, &status, AT_SYMLINK_NOFOLLOW) < 0)
		return false;
	for (size_t i = 0; i < mounts->count; i++)
		if (volume_is(&mounts->items[i].volume, &status))
			return true;
	return volume_is_at(parent, name);
}

/* Templates, images and volumes often lie in the directory that is copied in, and are larger than the
 * guest's disk. */
static bool is_ours(void *context, UNUSED const char *path, int parent, const char *name, const struct stat *status)
{
	const struct stat *image = &((struct copy_job *)context)->job.sandbox->image;

	if (!S_ISREG(status->st_mode))
		return false;
	return file_same_inode(status, image) || template_owns(parent, name) || is_our_image(parent, name, status) ||
	       is_volume(context, parent, name);
}

static bool leave_out(void *context, const char *path, int parent, const char *name, const struct stat *status)
{
	const struct vmm_copy *copy = &((struct copy_job *)context)->copy;
	bool result = is_ours(context, path, parent, name, status);

	if (result && copy->left_out)
		copy->left_out(copy->context, path);
	return result;
}

static int blame_guest(struct vmm_job *job, int result)
{
	if (!job->outcome.refused || job->error.field || strstr(job->error.message, "in the guest: "))
		return result;
	return error_prefix(&job->error, result, "in the guest");
}

static int send_request(struct copy_job *self, enum frame_type type)
{
	return job_send_settings(&self->job) ?: channel_send_string(&self->job.channel, type, 0, self->guest_path);
}

static int run_put(struct vmm_job *job)
{
	struct copy_job *self = copy_of(job);
	struct tree_filter filter = { (const char *const *)job->exclude, leave_out, self };
	int result = self->copy.mirror ? job_require(job, FEATURE_PATTERNS, "a mirror") : 0;

	if (!result && self->copy.mirror)
		result = channel_send(&job->channel, FRAME_MIRROR, 0, NULL, 0);
	if (!result)
		result = send_request(self, FRAME_COPY_IN);
	if (!result && self->copy.kind == VMM_COPY_STREAM)
		result = stream_copy_send(job, self->place.parent, self->copy.mode ? self->copy.mode : DEFAULT_MODE);
	else if (!result)
		result = tree_send(&job->channel, &self->place, &filter, &job->error);
	return blame_guest(job, result ?: job_confirm(job));
}

static int run_get(struct vmm_job *job)
{
	struct copy_job *self = copy_of(job);
	uint64_t limit = self->copy.limit ? self->copy.limit : DEFAULT_LIMIT;
	struct tree_rules rules = {
		.budget = limit,
		.permissions = ACCESSPERMS & ~S_IWOTH,
		.owner = OWNER_CALLER,
		.filter = { (const char *const *)job->exclude, is_ours, self },
		.mirror = self->copy.mirror,
		.guards = is_volume,
		.vouch = job_vouch,
	};
	int result = send_request(self, FRAME_COPY_OUT);

	if (!result && self->copy.kind == VMM_COPY_STREAM)
		result = stream_copy_receive(job, self->place.parent, self->guest_path, &rules.budget);
	else if (!result)
		result = tree_receive(&job->channel, &self->place, &rules, &job->error);
	job->outcome.bytes = limit - rules.budget;
	job->leaves_connection_fit = true;
	if (result == -EMSGSIZE)
		return error_field(&job->error, "limit", EMSGSIZE, "there is more than %lu bytes", limit);
	if (result == -EREMOTE && !job->outcome.refused)
		result = job_take_failure(job, rules.remote_failure, job->error.message);
	return blame_guest(job, result);
}

static void close_place(struct vmm_job *job)
{
	fd_close(&copy_of(job)->place.parent);
}

static const struct job_kind put_kind = { .size = sizeof(struct copy_job), .run = run_put, .close = close_place };
static const struct job_kind get_kind = { .size = sizeof(struct copy_job), .run = run_get, .close = close_place };

static int copy_path(char *copy, const char *path, const char *field, struct vmm_error *error)
{
	if (!path || !*path || strlen(path) >= PATH_MAX)
		return error_field(error, field, EINVAL, "the path is %s", path && *path ? "too long" : "missing");
	memcpy(copy, path, strlen(path) + 1);
	return 0;
}

static int open_host_end(struct copy_job *self, struct vmm_error *error)
{
	const struct vmm_copy *copy = &self->copy;
	int result;

	if (copy->kind == VMM_COPY_STREAM) {
		self->job.uses_callers_fds = true;
		self->place.parent = fd_duplicate(copy->fd, error);
		return self->place.parent < 0 ? error_blame(error, self->place.parent, "fd") : 0;
	}
	result = copy_path(self->host_path, copy->host_path, "host_path", error);
	if (result < 0)
		return result;
	if (copy->kind == VMM_COPY_AT)
		return place_at(&self->place, copy->fd, self->host_path, error);
	if (copy->kind != VMM_COPY_PATH)
		return error_field(error, "kind", EINVAL, "%u is not a kind of copy", copy->kind);
	if (self->job.kind == &put_kind)
		return place_open_source(&self->place, self->host_path, error);
	return place_open_destination(&self->place, self->host_path, error);
}

static int fill_in(struct copy_job *self, const struct vmm_copy *given, struct vmm_error *error)
{
	const struct vmm_copy *copy = &self->copy;
	int result = sized_copy(&self->copy, sizeof(self->copy), given, "vmm_copy", error);

	self->place.parent = -1;
	if (!result)
		result = copy_path(self->guest_path, copy->guest_path, "guest_path", error);
	if (!result)
		result = job_set_context(&self->job, copy->user, copy->workdir, NULL, error);
	if (!result)
		result = job_copy_words(&self->job.exclude, copy->exclude, "exclude", error);
	return result ?: open_host_end(self, error);
}

int vmm_sandbox_put(struct vmm_sandbox *sandbox, const struct vmm_copy *copy, struct vmm_job **job,
		    struct vmm_error *error)
{
	struct vmm_job *made = job_create(sandbox, &put_kind);

	return job_submit(made, made ? fill_in(copy_of(made), copy, error) : 0, job, error);
}

int vmm_sandbox_get(struct vmm_sandbox *sandbox, const struct vmm_copy *copy, struct vmm_job **job,
		    struct vmm_error *error)
{
	struct vmm_job *made = job_create(sandbox, &get_kind);

	return job_submit(made, made ? fill_in(copy_of(made), copy, error) : 0, job, error);
}
