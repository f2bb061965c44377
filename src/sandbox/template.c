/*
 * A template is a directory with a snapshot, whose state holds the scratch disk.
 *
 * The guest's memory is full of what it read from the root image, and with another image it would go wrong in any way
 * at all. So the id of the image's device names the size and time that the image had at the boot, in whole seconds,
 * which is what an archive keeps. A snapshot is replaced whole, and with it that id. In the templates of release 1 and
 * their descendants the id is bare, and a third file holds the two numbers.
 */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "sandbox/sandbox.h"

#define NOTE_NAME "template.image"
#define NOTE_BYTES 128
#define CONTAINER_MARK "_container" /* ends the id if the image's own settings apply */

struct paths {
	char state[PATH_MAX], memory[PATH_MAX], pages[PATH_MAX], note[PATH_MAX];
};

struct image_device {
	const char *id;
	const char *path;
};

bool template_owns(int folder, const char *name)
{
	struct stat status;

	if (strcmp(name, TEMPLATE_STATE_NAME) != 0 && strcmp(name, TEMPLATE_MEMORY_NAME) != 0 &&
	    strcmp(name, TEMPLATE_PAGES_NAME) != 0 && strcmp(name, NOTE_NAME) != 0)
		return false;
	return !fstatat(folder, TEMPLATE_STATE_NAME, &status, 0) && !fstatat(folder, TEMPLATE_MEMORY_NAME, &status, 0);
}

static int name_files(struct paths *paths, const char *folder, struct vmm_error *error)
{
	if (strlen(folder) > PATH_MAX - NAME_MAX)
		return error_set(error, ENAMETOOLONG, "the template's path is too long");
	snprintf(paths->state, PATH_MAX, "%s/" TEMPLATE_STATE_NAME, folder);
	snprintf(paths->memory, PATH_MAX, "%s/" TEMPLATE_MEMORY_NAME, folder);
	snprintf(paths->pages, PATH_MAX, "%s/" TEMPLATE_PAGES_NAME, folder);
	snprintf(paths->note, PATH_MAX, "%s/" NOTE_NAME, folder);
	return 0;
}

int template_snapshot(struct vmm *vm, const char *folder, struct vmm_error *error)
{
	struct paths paths;
	struct vmm_save_request request = { .size = sizeof(request),
					    .snapshot_path = paths.state,
					    .mem_file_path = paths.memory };
	int result = name_files(&paths, folder, error) ?: vmm_snapshot_create(vm, &request, error);

	if (!result)
		unlink(paths.pages);
	return result;
}

int template_restore(struct vmm *vm, const char *folder, struct vmm_load_request request, struct vmm_error *error)
{
	struct paths paths;
	struct stat status;
	int result = name_files(&paths, folder, error);

	if (result < 0)
		return result;
	request.snapshot_path = paths.state;
	request.backend_path = paths.memory;
	if (!request.for_recording && !stat(paths.pages, &status)) {
		struct vmm_load_request quicker = request;

		quicker.working_set_path = paths.pages;
		quicker.prefault = true;
		/* It fails with the working set of an earlier template. */
		if (!vmm_snapshot_load(vm, &quicker, NULL))
			return 0;
	}
	return vmm_snapshot_load(vm, &request, error);
}

int vmm_sandbox_record(struct vmm_sandbox *sandbox, const char *template_dir, struct vmm_error *error)
{
	struct paths paths;

	if (!sandbox->vm)
		return error_set(error, EINVAL, "only the process that made a sandbox can record its working set");
	return name_files(&paths, template_dir, error) ?: vmm_snapshot_record(sandbox->vm, paths.pages, error);
}

void template_name_image(const struct vmm_sandbox *sandbox, char *id)
{
	snprintf(id, TEMPLATE_ID_BYTES, SANDBOX_IMAGE_ID "_%lu_%lu%s", (uint64_t)sandbox->image.st_size,
		 (uint64_t)sandbox->image.st_mtime, sandbox->image_settings ? CONTAINER_MARK : "");
}

static void describe_in_note(const struct stat *image, char *note)
{
	snprintf(note, NOTE_BYTES, "size %ld, modified %ld\n", image->st_size, image->st_mtime);
}

static void read_note(const char *path, char *note)
{
	AUTO_CLOSE int fd = fd_open_file(path, O_RDONLY, NULL);
	ssize_t length = fd < 0 ? 0 : read(fd, note, NOTE_BYTES - 1);

	note[length > 0 ? length : 0] = '\0';
}

static struct image_device find_image_device(struct vmm *vm)
{
	const struct vmm_config *config = vmm_get_config(vm);

	for (const struct vmm_drive *const *drive = config->drives; *drive; drive++)
		if (!strncmp((*drive)->drive_id, SANDBOX_IMAGE_ID, strlen(SANDBOX_IMAGE_ID)) && (*drive)->path_on_host)
			return (struct image_device){ (*drive)->drive_id, (*drive)->path_on_host };
	for (const struct vmm_share *const *share = config->shares; *share; share++)
		if (!(*share)->detach_on_restore)
			return (struct image_device){ (*share)->id, (*share)->path_on_host };
	if (*config->pmems)
		return (struct image_device){ (*config->pmems)->id, (*config->pmems)->path_on_host };
	return (struct image_device){ "", "" };
}

static bool matches(const struct vmm_sandbox *sandbox, const char *id, const char *note_path)
{
	char then[NOTE_BYTES], now[NOTE_BYTES];

	if (strcmp(id, SANDBOX_IMAGE_ID) != 0) {
		template_name_image(sandbox, now);
		return !strcmp(id, now);
	}
	read_note(note_path, then);
	describe_in_note(&sandbox->image, now);
	return !strcmp(then, now);
}

static void note_tap(void *has_tap, const struct vmm_snapshot_info *info)
{
	*(bool *)has_tap = *info->config->nets && (*info->config->nets)->backend == VMM_NET_TAP;
}

static bool is_absent(const char *path)
{
	struct stat status;

	return stat(path, &status) < 0 && (errno == ENOENT || errno == ENOTDIR);
}

/* After a kill, the state may still have the name of its draft, where the load finds it. */
int template_check(const char *folder, struct vmm_error *error)
{
	struct paths paths;
	int result = name_files(&paths, folder, error);

	if (!result && is_absent(paths.state) && is_absent(paths.memory))
		return error_set(error, ENOENT, "\"%s\" is not a template; make one with `vmm template %s`", folder,
				 folder);
	return result;
}

static int explain_load(int result, const struct vmm_load_request *request, struct vmm_error *error)
{
	bool has_tap = false;

	/* A guest that booted with a tap has agreed on offloads that nothing else can do. */
	if ((*request->network_overrides)->backend != VMM_NET_TAP)
		vmm_snapshot_inspect(request->snapshot_path, note_tap, &has_tap, NULL);
	return has_tap ? error_prefix(error, result, "it was made with a tap, so give it one") : result;
}

static int load(struct vmm_sandbox *sandbox, const struct vmm_sandbox_options *options, struct vmm_error *error)
{
	const char *folder = options->template_dir;
	const struct vmm_net *const interface[] = { &sandbox->network.device, NULL };
	struct vmm_load_request request = sandbox_load_request(sandbox);
	struct image_device image;
	struct paths paths;
	int result = name_files(&paths, folder, error);

	if (result < 0)
		return result;
	request.snapshot_path = paths.state;
	request.network_overrides = interface;
	request.for_recording = options->for_template;
	sandbox->origin = ORIGIN_TEMPLATE;
	result = template_restore(sandbox->vm, folder, request, error);
	if (result < 0)
		return explain_load(result, &request, error);
	image = find_image_device(sandbox->vm);
	if (stat(image.path, &sandbox->image) < 0)
		return error_errno(error, "cannot examine the root image \"%s\"", image.path);
	/* If that fails the image is another one, and its id will not match. */
	if (strstr(image.id, CONTAINER_MARK))
		image_load_settings(sandbox, image.path, NULL);
	if (!matches(sandbox, image.id, paths.note))
		return error_set(error, ESTALE,
				 "\"%s\" has changed since \"%s\" was made from it; make the template again",
				 image.path, folder);
	return 0;
}

int template_load(struct vmm_sandbox *sandbox, const struct vmm_sandbox_options *options, struct vmm_error *error)
{
	return sandbox_blame_load(error, load(sandbox, options, error), "template_dir");
}

static int check_image(const struct vmm_sandbox *sandbox, const char *path, struct vmm_error *error)
{
	const struct stat *then = &sandbox->image;
	struct stat now;

	if (stat(path, &now) < 0)
		return error_errno(error, "cannot examine the root image \"%s\"", path);
	if (!file_same_inode(&now, then) || now.st_size != then->st_size ||
	    now.st_mtim.tv_sec != then->st_mtim.tv_sec || now.st_mtim.tv_nsec != then->st_mtim.tv_nsec)
		return error_set(error, ESTALE, "\"%s\" has changed since the guest started, so no template was made",
				 path);
	return 0;
}

static int write_note(const struct vmm_sandbox *sandbox, const char *path, struct vmm_error *error)
{
	AUTO_CLOSE int fd = -1;
	char note[NOTE_BYTES];

	if (matches(sandbox, SANDBOX_IMAGE_ID, path))
		return 0;
	describe_in_note(&sandbox->image, note);
	fd = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NOFOLLOW, 0644);
	if (fd < 0 || fd_write_all(fd, note, strlen(note)) < 0 || fsync(fd) < 0)
		return error_errno(error, "cannot write \"%s\"", path);
	return 0;
}

static int save_paused(struct vmm_sandbox *sandbox, const char *folder, const struct paths *paths,
		       struct vmm_error *error)
{
	struct image_device image = find_image_device(sandbox->vm);
	bool needs_note = !strcmp(image.id, SANDBOX_IMAGE_ID);
	int result = vmm_sandbox_check(sandbox, error) ?: check_image(sandbox, image.path, error);

	if (!result && needs_note)
		result = write_note(sandbox, paths->note, error);
	if (!result)
		result = template_snapshot(sandbox->vm, folder, error);
	if (!result && !needs_note)
		unlink(paths->note);
	return result;
}

int vmm_sandbox_save(struct vmm_sandbox *sandbox, const char *template_dir, struct vmm_error *error)
{
	struct paths paths;
	bool is_new, was_running;
	int result = name_files(&paths, template_dir, error) ?: vmm_sandbox_check(sandbox, error);

	if (result < 0)
		return result;
	if (!sandbox->vm)
		return error_set(error, EINVAL, "only the process that made a sandbox can save it");
	if (!sandbox->is_ready)
		return error_set(error, EAGAIN, "the guest is not ready yet; wait for a job first");
	if (sandbox_has_volumes(sandbox))
		return error_set(error, EBUSY, "a template cannot hold a volume; give one to each clone");
	if (!*vmm_get_config(sandbox->vm)->nets)
		return error_set(error, EINVAL,
				 "a sandbox with no network can be saved only if it was made for_template");
	/* The guest's memory may hold secrets. */
	is_new = !mkdirat(AT_FDCWD, template_dir, 0700);
	if (!is_new && errno != EEXIST)
		return error_errno(error, "cannot make the directory \"%s\"", template_dir);

	was_running = vmm_get_config(sandbox->vm)->state == VMM_RUNNING;
	pthread_mutex_lock(&sandbox->lock);
	result = vmm_pause(sandbox->vm, error) ?: save_paused(sandbox, template_dir, &paths, error);
	pthread_mutex_unlock(&sandbox->lock);
	if (was_running)
		vmm_resume(sandbox->vm, NULL);
	if (result < 0 && is_new)
		unlinkat(AT_FDCWD, template_dir, AT_REMOVEDIR);
	return result;
}
