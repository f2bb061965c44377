#include "image/pull.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "base/fd.h"
#include "base/image_label.h"
#include "image/build.h"
#include "image/cache.h"
#include "image/skopeo.h"

/* A directory changes when the file that lists its images does. */
static int stamp_file(const char *path, struct cache_name *name, struct vmm_error *error)
{
	AUTO_CLOSE int fd = open(path, O_PATH | O_CLOEXEC);
	struct stat status;

	if (fd < 0 || (fstatat(fd, "manifest.json", &status, 0) < 0 && fstatat(fd, "index.json", &status, 0) < 0 &&
		       fstat(fd, &status) < 0))
		return error_errno(error, "cannot open \"%s\"", path);
	snprintf(name->stamp, sizeof(name->stamp), "%jx-%jx.%lx-%jx.%lx", (uintmax_t)status.st_size,
		 (uintmax_t)status.st_mtime, status.st_mtim.tv_nsec, (uintmax_t)status.st_ctime,
		 status.st_ctim.tv_nsec);
	return 0;
}

struct job {
	const struct image_pull *pull;
	struct reference reference;
	struct cache cache;
	struct cache_name wanted; /* its ID is empty while any will do */
};

static bool is_cached(struct job *job)
{
	struct cache_name found;

	if (!cache_find(&job->cache, job->wanted.name, &found) || strcmp(found.stamp, job->wanted.stamp) ||
	    (*job->wanted.id && strcmp(found.id, job->wanted.id)))
		return false;
	strcpy(job->wanted.id, found.id);
	return true;
}

/* Learns what the name stands for now, where that is cheaper than a conversion. */
static int identify(struct job *job, struct vmm_error *error)
{
	const struct reference *reference = &job->reference;
	struct cache_name found;

	strcpy(job->wanted.name, reference->name);
	strcpy(job->wanted.stamp, "-");
	if (reference->kind == REFERENCE_FILE)
		return stamp_file(reference->path, &job->wanted, error);
	if (reference->kind == REFERENCE_REGISTRY && job->pull->when != IMAGE_PULL_ALWAYS)
		return 0;
	if (job->pull->only_cached)
		return error_set(error, EPERM, "only skopeo can tell what %.200s stands for now", reference->name);
	if (!cache_find(&job->cache, reference->name, &found))
		return 0;
	return error_prefix(error, skopeo_identify(reference, job->wanted.id, error), "cannot pull %.100s",
			    reference->name);
}

static int read_id(const char *path, struct job *job, struct vmm_error *error)
{
	AUTO_CLOSE int fd = fd_open_file(path, O_RDONLY, error);
	struct image_label label;
	int result = fd < 0 ? fd : image_label_read(fd, &label, error);

	if (result < 0)
		return error_prefix(error, result, "\"%.100s\"", job->pull->reference);
	strcpy(job->wanted.id, label.id);
	return 0;
}

static int convert(struct job *job, const struct cache_work *work, struct vmm_error *error)
{
	const struct reference *reference = &job->reference;
	char download[PATH_MAX], image[PATH_MAX];
	struct image_build build = {
		.source = reference->kind == REFERENCE_FILE ? reference->path : download,
		.tag = *reference->tag ? reference->tag : NULL,
		.name = job->pull->reference,
		.limits = job->pull->limits,
		.show_progress = job->pull->show_progress,
	};
	int result = 0;

	snprintf(download, sizeof(download), "%s/download", work->folder);
	snprintf(image, sizeof(image), "%s/image", work->folder);
	if (reference->kind != REFERENCE_FILE)
		result = skopeo_copy(reference, download, build.show_progress, error);
	if (result < 0)
		return error_prefix(error, result, "cannot pull %.100s", reference->name);
	result = image_build(&build, image, error) ?: read_id(image, job, error);
	return result ?: cache_add(&job->cache, work, image, &job->wanted, error);
}

static int fetch(struct job *job, struct vmm_error *error)
{
	struct cache_work work = { .lock = -1 };
	int result;

	if (job->reference.kind == REFERENCE_REGISTRY && job->pull->when == IMAGE_PULL_NEVER)
		return error_set(error, ENOENT, "%.200s is not in the cache; vmm image pull fetches it",
				 job->reference.name);
	if (job->pull->only_cached)
		return error_set(error, EPERM, "%.200s is not in the cache, where vmm image pull puts it",
				 job->reference.name);
	result = cache_begin_work(&job->cache, job->wanted.name, &work, error);

	/* Whoever we waited for may have done the work. */
	if (!result && !is_cached(job))
		result = convert(job, &work, error);
	cache_end_work(&work);
	return result;
}

int image_pull(const struct image_pull *pull, struct image_file *file, struct vmm_error *error)
{
	struct job job = { .pull = pull };
	int result = reference_parse(pull->reference, &job.reference, error);

	result = result ?: cache_locate(&job.cache, error);
	result = result ?: identify(&job, error);
	if (!result && !is_cached(&job))
		result = fetch(&job, error);
	if (result < 0)
		return result;
	strcpy(file->id, job.wanted.id);
	cache_image_path(&job.cache, file->id, file->path);
	return 0;
}
