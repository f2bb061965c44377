#include "api/file_use.h"

#include <sys/stat.h>
#include <unistd.h>

#include "api/logger.h"

static struct api *watched;
static struct flag_files flag_files;
static bool log_mistaken, metrics_mistaken;

struct file_id {
	uint64_t device;
	uint64_t inode;
};

static bool is_open_as(struct file_id file, int fd)
{
	struct stat status;

	return fd >= 0 && !fstat(fd, &status) && status.st_dev == file.device && status.st_ino == file.inode;
}

static bool is_named_by(struct file_id file, const char *path)
{
	struct stat status;

	return path && !stat(path, &status) && status.st_dev == file.device && status.st_ino == file.inode;
}

static const char *read_as(struct file_id file)
{
	if (is_named_by(file, flag_files.config_file))
		return "the config file";
	if (is_named_by(file, flag_files.metadata))
		return "the metadata";
	if (is_named_by(file, flag_files.seccomp_filter))
		return "the seccomp filter";
	return is_named_by(file, "/proc/self/exe") ? "this executable" : NULL;
}

void file_use_watch(struct api *api, struct flag_files files)
{
	watched = api;
	flag_files = files;
}

const char *file_use_of(UNUSED void *context, uint64_t device, uint64_t inode, enum vmm_file_access access)
{
	const struct file_id file = { device, inode };
	bool is_log, is_metrics;

	if (access == VMM_FILE_APPEND)
		return read_as(file);
	is_log = is_open_as(file, logger_settings()->fd);
	is_metrics = is_open_as(file, watched->metrics.fd);
	if (is_log || is_metrics) {
		log_mistaken = is_log;
		metrics_mistaken = is_metrics;
		return is_log ? "the log" : "the metrics' file";
	}
	if (access == VMM_FILE_KEEP)
		return NULL;
	if (is_open_as(file, STDOUT_FILENO))
		return "standard output";
	return is_open_as(file, STDERR_FILENO) ? "standard error" : read_as(file);
}

int file_use_check_output(struct vmm *vm, const char *path, struct vmm_error *error)
{
	struct stat status;
	const char *use;

	if (!path || stat(path, &status) < 0)
		return 0;
	use = S_ISREG(status.st_mode) ? read_as((struct file_id){ status.st_dev, status.st_ino }) : NULL;
	if (use)
		return error_set(error, EBUSY, "\"%s\" is in use as %s; name another file", path, use);
	return vmm_check_output(vm, path, error);
}

void file_use_close_mistaken(void)
{
	struct logger_settings to_stderr = *logger_settings();

	to_stderr.fd = -1;
	if (log_mistaken)
		logger_adopt(&to_stderr);
	if (metrics_mistaken)
		metrics_close(&watched->metrics);
	log_mistaken = metrics_mistaken = false;
}
