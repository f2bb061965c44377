#include "cli/run/paths.h"

#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "api/logger.h"
#include "base/file.h"
#include "base/landlock.h"
#include "base/volume_label.h"

static bool is_directory(const struct place *place)
{
	struct stat status;

	return !fstatat(place->parent, place->name, &status, AT_SYMLINK_NOFOLLOW) && S_ISDIR(status.st_mode);
}

static int allow(const struct paths *paths, int parent, const char *name, enum landlock_rights rights, const char *path,
		 struct vmm_error *error)
{
	AUTO_CLOSE int fd = paths->ruleset < 0 ? -1 : openat(parent, name, O_PATH | O_CLOEXEC);

	if (paths->ruleset >= 0 && (fd < 0 || landlock_allow(paths->ruleset, fd, rights) < 0))
		return error_errno(error, "cannot keep the right to use \"%s\"", path);
	return 0;
}

static int open_source(struct paths *paths, struct place *place, const char *path, struct vmm_error *error)
{
	int result = place_open_source(place, path, error);

	if (result < 0)
		return result;
	return allow(paths, place->parent, place->name, is_directory(place) ? LANDLOCK_READ : LANDLOCK_READ_FILE, path,
		     error);
}

static int allow_destination(struct paths *paths, struct destination *destination, struct vmm_error *error)
{
	const struct place *place = &destination->place;

	if (is_directory(place))
		return allow(paths, place->parent, place->name, LANDLOCK_WRITE, place->path, error);
	if (paths->ruleset < 0)
		return 0;
	for (const struct destination *other = paths->destinations; other < destination; other++) {
		if (!strcmp(other->place.name, place->name) && file_same(other->place.parent, place->parent)) {
			destination->stage = other->stage;
			return 0;
		}
	}
	place_passing_name(destination->stage_name);
	if (mkdirat(place->parent, destination->stage_name, 0700) < 0) {
		*destination->stage_name = '\0';
		return error_errno(error, "cannot write \"%s\"", place->path);
	}
	destination->stage =
		openat(place->parent, destination->stage_name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
	return allow(paths, destination->stage, ".", LANDLOCK_WRITE, place->path, error);
}

/* Opening one destination may make another a directory, so all are opened first. */
static int open_destinations(struct paths *paths, const struct strings *copies, struct vmm_error *error)
{
	int result = 0;

	for (size_t i = 0; i < copies->count / 2 && !result; i++) {
		paths->destinations[paths->destination_count++].stage = -1;
		result = place_open_destination(&paths->destinations[i].place, copies->items[2 * i + 1], error);
	}
	for (size_t i = 0; i < paths->destination_count && !result; i++)
		result = allow_destination(paths, &paths->destinations[i], error);
	return result;
}

static int open_template(struct paths *paths, const char *folder, struct vmm_error *error)
{
	/* The guest's memory may hold secrets. */
	bool is_new = !mkdir(folder, 0700);
	AUTO_CLOSE int fd = is_new || errno == EEXIST ? open(folder, O_PATH | O_DIRECTORY | O_CLOEXEC) : -1;

	if (fd < 0)
		return error_errno(error, "cannot make the directory \"%s\"", folder);
	paths->new_template = is_new ? folder : NULL;
	/* A snapshot looks there for the pages that it needs. A jail has no /proc. */
	paths_allow_page_map(paths);
	return allow(paths, fd, ".", LANDLOCK_WRITE, folder, error);
}

static bool move_into_place(const struct destination *destination)
{
	const struct place *place = &destination->place;
	/* A directory can move to another only if it is writable. */
	mode_t closed_mode = place_open_up(destination->stage, place->name);
	int result = renameat(destination->stage, place->name, place->parent, place->name);

	if (result < 0 && errno == ENOTDIR && !unlinkat(place->parent, place->name, 0))
		result = renameat(destination->stage, place->name, place->parent, place->name);
	if (!result && closed_mode)
		result = fchmodat(place->parent, place->name, closed_mode & ALLPERMS, 0);
	if (result < 0 && errno != ENOENT) {
		logger_report("--copy-out: cannot write \"%s\": %s; the copy is in %s beside it", place->path,
			      error_text(errno), destination->stage_name);
		return false;
	}
	return true;
}

/* After a kill, a stage may hold a part of a file. */
static void remove_stage(const struct destination *destination)
{
	DIR *stage = fdopendir(destination->stage);
	const struct dirent *entry;

	while (stage && (entry = readdir(stage)))
		if (place_is_passing_name(entry->d_name))
			unlinkat(destination->stage, entry->d_name, 0);
	if (stage)
		closedir(stage);
	unlinkat(destination->place.parent, destination->stage_name, AT_REMOVEDIR);
}

static bool move_all(const struct paths *paths)
{
	bool is_done = true;

	for (size_t i = 0; i < paths->destination_count; i++) {
		if (!*paths->destinations[i].stage_name)
			continue;
		is_done &= move_into_place(&paths->destinations[i]);
		remove_stage(&paths->destinations[i]);
	}
	if (paths->new_template)
		rmdir(paths->new_template);
	return is_done;
}

/* It acts when its socket closes, and so also if we are killed. */
static int start_mover(struct paths *paths, struct vmm_error *error)
{
	bool is_needed = paths->new_template;
	int ends[2];
	char byte;

	for (size_t i = 0; i < paths->destination_count; i++)
		is_needed |= paths->destinations[i].stage >= 0;
	if (!is_needed)
		return 0;
	signal(SIGCHLD, SIG_DFL); /* if our parent has left it ignored, the mover's status would be lost */
	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0 || (paths->mover = fork()) < 0)
		return error_errno(error, "cannot start a process");
	close(ends[paths->mover ? 1 : 0]);
	paths->mover_socket = ends[0];
	if (paths->mover)
		return 0;
	setsid();
	(void)!read(ends[1], &byte, 1);
	_exit(move_all(paths) ? EXIT_SUCCESS : EXIT_FAILURE);
}

int paths_open(struct paths *paths, const struct run_options *options, const char *template_dir,
	       struct vmm_error *error)
{
	int result = landlock_create(error);

	*paths = (struct paths){ .ruleset = result < 0 ? -1 : result };
	if (result < 0 && result != -ENOSYS)
		return result;
	paths->sources = calloc(options->copy_in.count / 2 + 1, sizeof(*paths->sources));
	paths->destinations = calloc(options->copy_out.count / 2 + 1, sizeof(*paths->destinations));
	if (!paths->sources || !paths->destinations)
		return error_no_memory(error);
	for (size_t i = 0; i < options->copy_in.count / 2; i++) {
		result = open_source(paths, &paths->sources[i], options->copy_in.items[2 * i], error);
		if (result < 0)
			return error_prefix(error, result, "%s", options->copy_in_name);
	}
	result = open_destinations(paths, &options->copy_out, error);
	if (result < 0)
		return error_prefix(error, result, "%s", options->copy_out_name);
	if (template_dir)
		result = open_template(paths, template_dir, error);
	return result ?: start_mover(paths, error);
}

int paths_allow_removal(const struct paths *paths, const char *folder, struct vmm_error *error)
{
	return allow(paths, AT_FDCWD, folder, LANDLOCK_REMOVE_FILES, folder, error);
}

/* The descriptor stays open. /proc could otherwise forget the file, and make another to which the rule does not apply.
 */
void paths_allow_page_map(const struct paths *paths)
{
	int fd = paths->ruleset < 0 ? -1 : open("/proc/self/pagemap", O_PATH | O_CLOEXEC);

	if (fd >= 0)
		landlock_allow(paths->ruleset, fd, LANDLOCK_READ_FILE);
}

int paths_refuse_volumes(const struct paths *paths, struct vmm_error *error)
{
	for (size_t i = 0; i < paths->destination_count; i++) {
		const struct place *place = &paths->destinations[i].place;

		if (volume_is_at(place->parent, place->name))
			return error_set(error, EBUSY, VOLUME_NOT_REPLACED, place->path);
	}
	return 0;
}

int paths_confine(const struct paths *paths, struct vmm_error *error)
{
	return paths->ruleset < 0 ? 0 : landlock_enforce(paths->ruleset, error);
}

int paths_destination(const struct paths *paths, size_t index)
{
	const struct destination *destination = &paths->destinations[index];

	/* An earlier copy may have made it, inside a directory that is ours to write. */
	if (destination->stage < 0 || is_directory(&destination->place))
		return destination->place.parent;
	return destination->stage;
}

bool paths_close(struct paths *paths)
{
	int status = 0;

	if (paths->mover <= 0)
		return move_all(paths);
	fd_close(&paths->mover_socket);
	return TEMP_FAILURE_RETRY(waitpid(paths->mover, &status, 0)) > 0 && status == 0;
}
