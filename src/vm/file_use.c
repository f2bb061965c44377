#include "vm/file_use.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

#include "base/file.h"
#include "memory/layout.h"
#include "vm/machine.h"
#include "vm/snapshot_file.h"

#define USE_BYTES 96

static bool is_open_as(const struct stat *file, int fd)
{
	struct stat other;

	return fd >= 0 && !fstat(fd, &other) && file_same_inode(file, &other);
}

static bool is_named_by(const struct stat *file, const char *path)
{
	struct stat other;

	return path && !stat(path, &other) && file_same_inode(file, &other);
}

/* Any number of writers can share a terminal, a pipe or /dev/null. */
static bool stores_data(const char *path, struct stat *file)
{
	return path && !stat(path, file) && (S_ISREG(file->st_mode) || S_ISBLK(file->st_mode));
}

static int in_use(const char *path, const char *use, struct vmm_error *error)
{
	return use ? error_set(error, EBUSY, "\"%s\" is in use as %s; name another file", path, use) : 0;
}

/* ---- Each of these returns what a file is in use as, or NULL. ---- */

static const char *kept_as(const struct vmm *vm, const struct stat *file, char text[USE_BYTES])
{
	if (is_open_as(file, vm->kernel_fd) || (vm->boot && is_named_by(file, vm->boot->kernel_image_path)))
		return "the kernel";
	if (is_open_as(file, vm->initrd_fd) || (vm->boot && is_named_by(file, vm->boot->initrd_path)))
		return "the initrd";
	for (const struct vm_device *device = vm->devices; device < vm->devices + vm->device_count; device++) {
		struct device_image image;

		if (!device->kind->image)
			continue;
		image = device->kind->image(device);
		if (is_open_as(file, image.contents.fd) || is_named_by(file, image.path)) {
			snprintf(text, USE_BYTES, "the image of the %s \"%s\"", device->kind->name, device->id);
			return text;
		}
	}
	return NULL;
}

static const char *appended_as(const struct vmm *vm, const struct stat *file)
{
	int console = vm->machine ? vm->machine->serial_file : -1;

	if (console < 0 && vm->serial)
		console = vm->serial->output_fd;
	return is_open_as(file, console) ? "the console's output" : NULL;
}

static const char *callers_use(const struct vmm *vm, const struct stat *file, enum vmm_file_access access)
{
	const struct vmm_options *options = vm->options;

	return options->file_use ? options->file_use(options->context, file->st_dev, file->st_ino, access) : NULL;
}

/* Whether it is a state file, and if so whose. */
static bool is_state_file(int fd, struct snapshot_id *id)
{
	struct snapshot_file file = { .fd = fd };
	int result = snapshot_file_read(&file, NULL);

	*id = file.summary.id;
	free(file.buffer);
	return !result;
}

/* Either file of the snapshot that the VM comes from may be replaced by a newer one of its own kind. */
static const char *snapshot_use(const struct machine *machine, int fd, enum file_role role)
{
	struct snapshot_id id;

	if (role != FILE_AS_MEMORY && machine->memory.backing == MEMORY_FILE && file_same(fd, machine->memory.file))
		return "the memory file that the VM runs from";
	if (role != FILE_AS_STATE && is_state_file(fd, &id) && snapshot_id_equal(id, machine->last_snapshot))
		return "the state file of the VM's latest snapshot";
	return NULL;
}

/* Other VMs of the family may have the file mapped. */
static const char *fork_use(const struct memory *memory, const struct file_draft *draft)
{
	if (!memory->layout || !draft->in_place)
		return NULL;
	for (uint32_t i = 0; i < memory->layout->layer_count; i++)
		if (file_same(draft->old_fd, memory->layout->layers[i]))
			return "the memory of forks";
	return memory->backing == MEMORY_FILE && file_same(draft->old_fd, memory->file) ? "the memory of forks" : NULL;
}

/* ---- The checks ---- */

int vm_examine_output(struct vmm *vm, struct file_draft *draft, const char *path, enum file_role role,
		      struct vmm_error *error)
{
	char text[USE_BYTES];
	struct stat file;
	const char *use;
	int result = file_draft_examine(draft, path, error);

	if (result < 0 || draft->old_fd < 0)
		return result;
	if (fstat(draft->old_fd, &file) < 0)
		return error_errno(error, "cannot examine \"%s\"", path);
	use = kept_as(vm, &file, text) ?: appended_as(vm, &file);
	if (!use)
		use = callers_use(vm, &file, VMM_FILE_REPLACE) ?: snapshot_use(vm->machine, draft->old_fd, role);
	if (!use)
		use = fork_use(&vm->machine->memory, draft);
	return in_use(path, use, error);
}

/* One line more would spoil a snapshot, and a log is opened before anybody names the snapshot to load. */
static int check_contents(const char *path, struct vmm_error *error)
{
	AUTO_CLOSE int fd = fd_open_file(path, O_RDONLY, NULL);
	struct snapshot_mark mark = { 0 };
	struct snapshot_id id;

	if (fd < 0)
		return 0;
	if (is_state_file(fd, &id) || (!snapshot_mark_read(fd, &mark, NULL) && !snapshot_id_is_none(mark.id)))
		return in_use(path, "a snapshot", error);
	return file_check_unlocked(fd, path, error);
}

int vmm_check_output(struct vmm *vm, const char *path, struct vmm_error *error)
{
	char text[USE_BYTES];
	struct stat file;
	const char *use = NULL;

	if (!stores_data(path, &file))
		return 0;
	if (vm)
		use = kept_as(vm, &file, text) ?: callers_use(vm, &file, VMM_FILE_APPEND);
	return use ? in_use(path, use, error) : check_contents(path, error);
}

int vm_check_input(const struct vmm *vm, const char *path, struct vmm_error *error)
{
	struct stat file;

	if (!stores_data(path, &file))
		return 0;
	return in_use(path, appended_as(vm, &file) ?: callers_use(vm, &file, VMM_FILE_KEEP), error);
}

int vm_check_files(struct vmm *vm, struct vmm_error *error)
{
	int result = vm->serial ? vmm_check_output(vm, vm->serial->serial_out_path, error) : 0;

	if (result < 0)
		return error_blame(error, result, "serial_out_path");
	result = vm_check_input(vm, vm->boot->kernel_image_path, error);
	if (!result)
		result = vm_check_input(vm, vm->boot->initrd_path, error);
	for (const struct vm_device *device = vm->devices; device < vm->devices + vm->device_count && !result; device++)
		if (device->kind->image)
			result = vm_check_input(vm, device->kind->image(device).path, error);
	return result;
}
