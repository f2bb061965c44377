#include "cli/run/names.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/fd.h"
#include "base/unix_socket.h"

static int find_folder(char *path, size_t size, struct vmm_error *error)
{
	const char *runtime = getenv("XDG_RUNTIME_DIR");
	struct stat status;

	/* su and sudo may leave another user's in the environment. */
	if (!runtime || *runtime != '/' || stat(runtime, &status) < 0 || status.st_uid != geteuid())
		snprintf(path, size, "/tmp/vmm-%u", geteuid());
	else if ((size_t)snprintf(path, size, "%s/vmm", runtime) >= size)
		return error_set(error, ENAMETOOLONG,
				 "XDG_RUNTIME_DIR is too long for a socket's path, which has at most %zu bytes",
				 size - 1);
	if ((mkdirat(AT_FDCWD, path, 0700) < 0 && errno != EEXIST) || lstat(path, &status) < 0)
		return error_errno(error, "cannot make \"%s\" (XDG_RUNTIME_DIR can name another place)", path);
	if (!S_ISDIR(status.st_mode) || status.st_uid != geteuid() || (status.st_mode & (S_IRWXG | S_IRWXO)))
		return error_set(error, EPERM,
				 "\"%s\" must be a directory of yours with mode 700; remove it, or set XDG_RUNTIME_DIR",
				 path);
	return 0;
}

int names_find(struct name_paths *paths, const char *name, struct vmm_error *error)
{
	int result = name ? error_blame(error, vmm_sandbox_check_name(name, error), NULL) : 0;

	paths->name = name;
	if (!result)
		result = find_folder(paths->folder, sizeof(paths->folder), error);
	if (result < 0 || !name)
		return result;
	if (snprintf(paths->socket, sizeof(paths->socket), "%s/%s", paths->folder, name) >=
		    (int)sizeof(paths->socket) ||
	    snprintf(paths->record, sizeof(paths->record), "%s/.%s", paths->folder, name) >= (int)sizeof(paths->record))
		return error_set(error, ENAMETOOLONG,
				 "\"%s/%s\" is too long for a socket's path; choose a shorter name or XDG_RUNTIME_DIR",
				 paths->folder, name);
	return 0;
}

static bool open_record(const struct name_paths *paths, struct record *record)
{
	record->fd = open(paths->record, O_RDONLY | O_CLOEXEC | O_NOFOLLOW);
	return record_refresh(record);
}

static int no_such_vm(const struct name_paths *paths, struct vmm_error *error)
{
	struct record_cause cause;
	struct record record;

	open_record(paths, &record);
	record_get_cause(&record, &cause);
	fd_close(&record.fd);
	if (record.header.state == RECORD_FAILED)
		return error_set(error, ENOENT, "the VM named %s has failed: %s; `vmm logs %s` tells more", paths->name,
				 cause.message, paths->name);
	return error_set(error, ENOENT, "no VM named %s is running; `vmm ps` lists those that are", paths->name);
}

int names_dial(const struct name_paths *paths, struct vmm_error *error)
{
	int fd = unix_connect(paths->socket, SOCK_NONBLOCK, error);

	/* Its process was killed. */
	if (fd == -ECONNREFUSED) {
		unlink(paths->record);
		unlink(paths->socket);
	}
	if (fd == -EAGAIN)
		return error_set(error, EAGAIN, "the VM named %s does not answer", paths->name);
	return fd == -ENOENT || fd == -ECONNREFUSED ? no_such_vm(paths, error) : fd;
}

int names_look_up(const struct name_paths *paths, struct record *record, struct vmm_error *error)
{
	AUTO_CLOSE int probe = -1;

	if (open_record(paths, record))
		return 1;
	if (record->header.state == RECORD_FAILED)
		return 0;
	fd_close(&record->fd);
	/* It has no record yet, or it is release 1's. */
	probe = names_dial(paths, error);
	if (probe < 0)
		return probe;
	record->header =
		(struct record_header){ .pid = (uint32_t)unix_peer(probe), .output = OUTPUT_LOST, .status = -1 };
	return 1;
}
