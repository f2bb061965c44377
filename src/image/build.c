#include "image/build.h"

#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "image/convert.h"
#include "jail/landlock.h"
#include "jail/seccomp.h"

#define PROGRESS_MS 200

/* For the decompressors and JSON, beside what the trees take. */
#define SPARE_MEMORY (768 * MIB)

/* Only bounds data that keeps a decompressor busy without any output. */
#define SECONDS_PER_GIB 120

/* Shared with the child. */
struct report {
	struct image_progress progress;
	int result;
	struct vmm_error error;
};

static int compare_fds(const void *a, const void *b)
{
	return *(const int *)a - *(const int *)b;
}

static void close_all_but(int *kept, size_t count)
{
	unsigned first = 0;

	qsort(kept, count, sizeof(*kept), compare_fds);
	for (size_t i = 0; i < count; i++) {
		if (kept[i] > (int)first)
			close_range(first, (unsigned)kept[i] - 1, 0);
		first = (unsigned)(kept[i] + 1);
	}
	close_range(first, ~0U, 0);
}

static void lower_limit(int resource, uint64_t value)
{
	struct rlimit limit;

	if (!getrlimit(resource, &limit) && value < limit.rlim_cur)
		setrlimit(resource, &(struct rlimit){ value, limit.rlim_max });
}

static bool write_setting(const char *path, const char *text)
{
	AUTO_CLOSE int fd = open(path, O_WRONLY | O_CLOEXEC);

	return fd >= 0 && !fd_write_all(fd, text, strlen(text));
}

/* In a user namespace of its own, a process may read its user's files whatever their modes. */
static int override_own_modes(const struct directory_source *source, struct vmm_error *error)
{
	char users[32], groups[32];

	snprintf(users, sizeof(users), "%1$u %1$u 1", source->user);
	snprintf(groups, sizeof(groups), "%1$u %1$u 1", source->group);
	if (unshare(CLONE_NEWUSER) < 0 || !write_setting("/proc/self/setgroups", "deny") ||
	    !write_setting("/proc/self/uid_map", users) || !write_setting("/proc/self/gid_map", groups))
		return error_errno(error, "cannot make a user namespace");
	return 0;
}

static int confine(const struct conversion *conversion, struct vmm_error *error)
{
	int result;

	/* A sanitizer maps terabytes. */
	if (!SECCOMP_SANITIZED)
		lower_limit(RLIMIT_DATA, SPARE_MEMORY + 2 * image_most_memory(&conversion->limits));
	lower_limit(RLIMIT_CPU, SECONDS_PER_GIB * (1 + conversion->limits.size / GIB));
	json_object_seed(0);
	if (!conversion->folder)
		return seccomp_confine(ROLE_IMAGE, error);
	result = conversion->source.only_own ? override_own_modes(&conversion->source, error) : 0;
	result = result ?: landlock_confine_reader(conversion->source.fd, error);
	return result < 0 && result != -ENOSYS ? result : seccomp_confine(ROLE_IMAGE_DIRECTORY, error);
}

static void run_child(const struct conversion *conversion, pid_t parent, int alive, struct report *report)
{
	int kept[] = { conversion->source.fd, conversion->source.old_image, conversion->output, alive };

	if (prctl(PR_SET_PDEATHSIG, SIGKILL) < 0 || getppid() != parent)
		_exit(1);
	for (int number = 1; number < NSIG; number++)
		signal(number, number == SIGXFSZ || number == SIGHUP || number == SIGINT ? SIG_IGN : SIG_DFL);
	close_all_but(kept, ARRAY_SIZE(kept));
	report->result = confine(conversion, &report->error) ?: image_convert(conversion, &report->error);
	_exit(0);
}

/* Until the child's end of the pipe closes. */
static void show_progress(int alive, const struct image_progress *progress)
{
	bool shown = false;

	while (!poll(&(struct pollfd){ .fd = alive, .events = POLLIN }, 1, PROGRESS_MS)) {
		uint64_t done = progress->done / MIB, total = progress->total / MIB;

		if (total)
			fprintf(stderr, "\rConverting: %" PRIu64 " of %" PRIu64 " MiB\033[K", done, total);
		else
			fprintf(stderr, "\rConverting%s\033[K", done ? " a stream" : "");
		shown = true;
	}
	if (shown)
		fputs("\r\033[K", stderr);
}

static int await_child(pid_t child, struct report *report, struct vmm_error *error)
{
	int status;

	while (waitpid(child, &status, 0) < 0)
		if (errno != EINTR)
			return error_errno(error, "cannot wait for the converter");
	if (WIFSIGNALED(status))
		return error_set(error, EIO, "the converter was ended by SIG%s",
				 sigabbrev_np(WTERMSIG(status)) ?: "NAL");
	if (WEXITSTATUS(status))
		return error_set(error, EIO, "the converter ended with status %d", WEXITSTATUS(status));
	if (!report->result)
		return 0;
	error_format(error, NULL, 0, "%.*s", (int)sizeof(report->error.message) - 1, report->error.message);
	return report->result == -EACCES ? -EACCES : -EINVAL;
}

static int convert_in_child(struct conversion *conversion, bool with_progress, struct vmm_error *error)
{
	struct report *report = mmap(NULL, sizeof(*report), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	pid_t parent = getpid(), child = -1;
	int alive[2] = { -1, -1 }, result;

	if (report == MAP_FAILED)
		return error_no_memory(error);
	conversion->progress = &report->progress;
	signal(SIGCHLD, SIG_DFL);
	if (!pipe2(alive, O_CLOEXEC))
		child = fork();
	if (!child)
		run_child(conversion, parent, alive[1], report);
	fd_close(&alive[1]);
	if (child > 0 && with_progress)
		show_progress(alive[0], &report->progress);
	result = child < 0 ? error_errno(error, "cannot start the converter") : await_child(child, report, error);
	fd_close(&alive[0]);
	munmap(report, sizeof(*report));
	return result;
}

/* Some roots hold files that not even their owner may read, such as Red Hat's /etc/shadow. A second try can read those,
 * but cannot tell other users apart. If it fails too, the first failure is the one to report. */
static int convert_with_retry(struct conversion *conversion, bool with_progress, struct vmm_error *error)
{
	int result = convert_in_child(conversion, with_progress, error);

	if (result != -EACCES || !conversion->folder || ftruncate(conversion->output, 0) < 0)
		return result;
	conversion->source.only_own = true;
	return convert_in_child(conversion, with_progress, NULL) < 0 ? result : 0;
}

static int open_source(const char *path)
{
	if (!strcmp(path, "-"))
		return fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0);
	return open(path, O_RDONLY | O_NOCTTY | O_CLOEXEC);
}

static int open_output(struct file_draft *draft, const char *output, int source, struct vmm_error *error)
{
	struct stat status;
	int result;

	if (!stat(output, &status) && S_ISDIR(status.st_mode))
		return error_set(error, EISDIR, "\"%s\" is a directory; name the image file", output);
	result = file_draft_open(draft, output, error);
	if (result < 0)
		return result;
	if (file_same(source, draft->old_fd))
		return error_set(error, EINVAL, "\"%s\" is the source; name another file for the image", output);
	if (draft->in_place && status.st_size)
		return error_set(error, EBUSY, "\"%s\" is a mount point, and so cannot be replaced", output);
	return 0;
}

int image_build(const struct image_build *build, const char *output, struct vmm_error *error)
{
	AUTO_CLOSE int source = open_source(build->source);
	AUTO_DRAFT struct file_draft draft = FILE_DRAFT_NONE;
	AUTO_FREE char *folder = NULL;
	struct conversion conversion = { .tag = build->tag, .limits = build->limits };
	struct stat status;
	int result;

	if (source < 0 || fstat(source, &status) < 0 ||
	    (S_ISDIR(status.st_mode) && !(folder = realpath(build->source, NULL))))
		return error_errno(error, "cannot open \"%s\"", build->source);
	result = open_output(&draft, output, source, error);
	if (result < 0)
		return result;
	file_draft_release_signals(&draft);
	conversion.source =
		(struct directory_source){ source, geteuid(), getegid(), folder ? draft.old_fd : -1, false };
	conversion.folder = folder;
	conversion.output = draft.fd;
	result = convert_with_retry(&conversion, build->show_progress, error);
	if (result < 0)
		error_prefix(error, result, "\"%.100s\"", build->name ?: build->source);
	else if (build->confirm)
		result = build->confirm(build->context, error);
	if (!result)
		result = file_draft_sync(&draft, error) ?: file_draft_commit(&draft, error);
	if (result < 0 && draft.in_place)
		(void)!file_resize(draft.fd, 0); /* as it was */
	return result;
}
