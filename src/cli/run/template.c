#include "cli/run/template.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "agent/protocol.h"
#include "base/fd.h"

#define NOTE_BYTES 128

struct paths {
	char state[PATH_MAX], memory[PATH_MAX], note[PATH_MAX];
};

static int name_files(struct paths *paths, const char *folder, struct vmm_error *error)
{
	if (strlen(folder) > PATH_MAX - NAME_MAX)
		return error_set(error, ENAMETOOLONG, "the template's path is too long");
	snprintf(paths->state, PATH_MAX, "%s/template.state", folder);
	snprintf(paths->memory, PATH_MAX, "%s/template.memory", folder);
	snprintf(paths->note, PATH_MAX, "%s/template.image", folder);
	return 0;
}

static const char *image_path(struct vmm *vm)
{
	const struct vmm_config *config = vmm_get_config(vm);

	for (const struct vmm_drive *const *drive = config->drives; *drive; drive++)
		if (!strcmp((*drive)->drive_id, IMAGE_ID))
			return (*drive)->path_on_host;
	return *config->pmems ? (*config->pmems)->path_on_host : "";
}

/* The guest's memory is full of what it read from the image. With another image it would go wrong in any way at all. */
static int describe_image(struct vmm *vm, char *note, struct vmm_error *error)
{
	struct stat status;

	if (stat(image_path(vm), &status) < 0)
		return error_errno(error, "cannot examine the root image \"%s\"", image_path(vm));
	/* Whole seconds, which is what an archive of the two keeps. */
	snprintf(note, NOTE_BYTES, "size %ld, modified %ld\n", status.st_size, status.st_mtime);
	return 0;
}

int template_save(struct vmm *vm, const char *folder, struct vmm_error *error)
{
	AUTO_CLOSE int fd = -1;
	struct paths paths;
	struct vmm_save_request request = { .size = sizeof(request),
					    .snapshot_path = paths.state,
					    .mem_file_path = paths.memory };
	char note[NOTE_BYTES] = "";
	int result = name_files(&paths, folder, error) ?: describe_image(vm, note, error);

	if (!result)
		result = vmm_pause(vm, error) ?: vmm_snapshot_create(vm, &request, error);
	if (result < 0)
		return result;
	fd = open(paths.note, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NOFOLLOW, 0644);
	if (fd < 0 || fd_write_all(fd, note, strlen(note)) < 0 || fsync(fd) < 0)
		return error_errno(error, "cannot write \"%s\"", paths.note);
	return 0;
}

static int read_note(const char *folder, const char *path, char *note, struct vmm_error *error)
{
	AUTO_CLOSE int fd = fd_open_file(path, O_RDONLY, error);

	if (fd == -ENOENT || fd == -ENOTDIR)
		return error_set(error, ENOENT, "\"%s\" is not a template; make one with `vmm template %s`", folder,
				 folder);
	if (fd >= 0 && read(fd, note, NOTE_BYTES - 1) < 0)
		return error_errno(error, "cannot read \"%s\"", path);
	return fd < 0 ? fd : 0;
}

static void note_tap(void *has_tap, const struct vmm_snapshot_info *info)
{
	*(bool *)has_tap = *info->config->nets && (*info->config->nets)->backend == VMM_NET_TAP;
}

/* A guest that booted with a tap has agreed on offloads that nothing else can do. */
static int load_snapshot(struct vmm *vm, const struct vmm_load_request *request, struct vmm_error *error)
{
	int result = vmm_snapshot_load(vm, request, error);
	bool has_tap = false;

	if (result < 0 && (*request->network_overrides)->backend != VMM_NET_TAP)
		vmm_snapshot_inspect(request->snapshot_path, note_tap, &has_tap, NULL);
	return has_tap ? error_prefix(error, result, "it was made with a tap, so try --net tap:NAME") : result;
}

int template_load(struct vmm *vm, const char *folder, const struct vmm_net *net, struct vmm_error *error)
{
	struct paths paths;
	struct vmm_load_request request = {
		.size = sizeof(request),
		.snapshot_path = paths.state,
		.backend_path = paths.memory,
		.huge_pages =
			&(enum vmm_huge_pages){ VMM_HUGE_PAGES_NONE }, /* a clone owns only the pages that it writes */
		.network_overrides = (const struct vmm_net *[]){ net, NULL },
	};
	char then[NOTE_BYTES] = "", now[NOTE_BYTES] = "";
	int result = name_files(&paths, folder, error) ?: read_note(folder, paths.note, then, error);

	if (!result)
		result = load_snapshot(vm, &request, error) ?: describe_image(vm, now, error);
	if (!result && strcmp(then, now) != 0)
		result = error_set(error, ESTALE,
				   "\"%s\" has changed since \"%s\" was made from it; make the template again",
				   image_path(vm), folder);
	return error_prefix(error, result ?: vmm_resume(vm, error), "--template");
}
