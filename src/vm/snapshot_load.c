#include "vm/snapshot_load.h"

#include <fcntl.h>
#include <inttypes.h>

#include "base/sized.h"
#include "boot/boot.h"
#include "memory/holes.h"
#include "vm/machine.h"
#include "vm/snapshot_pair.h"
#include "vm/working_set.h"

static int open_files(struct restore *restore, struct vmm_error *error)
{
	const struct vmm_load_request *request = &restore->request;
	const char *memory_path = request->backend_type == VMM_MEM_FILE ? request->backend_path : NULL;
	int result =
		snapshot_pair_open(&restore->file, request->snapshot_path, memory_path, &restore->memory_fd, error);

	return error_blame(error, result, "snapshot_path");
}

static int open_fork(struct restore *restore, struct vmm_error *error)
{
	const struct vmm_load_request *request = &restore->request;
	struct snapshot_file *file = &restore->file;

	*file = (struct snapshot_file){ .fd = -1, .records = restore->fork->records };
	if (request->snapshot_path || request->backend_path || request->working_set_path || request->backend_type)
		return error_set(error, EINVAL, "a fork has no files to name, and no choice of backend");
	return state_load(file->records, "snapshot", &snapshot_summary_table, &file->summary, error);
}

/* fd is -1 if the file could not be opened before, and another try tells why. */
static int map_file(struct machine *machine, int fd, const char *path, struct snapshot_mark *mark,
		    struct vmm_error *error)
{
	AUTO_CLOSE int reopened = fd < 0 ? fd_open_file(path, O_RDONLY, error) : -1;
	uint64_t size = 0;
	int result;

	if (fd < 0)
		fd = reopened;
	if (fd < 0)
		return fd;
	if (fd_size(fd, &size) < 0 || size != machine->memory.ram_size)
		return error_set(error, EBADMSG,
				 "the memory file \"%s\" is truncated or not this snapshot's: it has %" PRIu64
				 " bytes, not %" PRIu64,
				 path, size, machine->memory.ram_size);
	result = snapshot_mark_read(fd, mark, error);
	return result < 0 ? result : memory_map_file(&machine->memory, fd, error);
}

static int connect_handler(struct machine *machine, const char *path, struct snapshot_mark *mark,
			   struct vmm_error *error)
{
	int result = userfault_open(&machine->userfault, &machine->memory, path, machine->hook, error);

	if (result < 0)
		return result;
	return memory_read(&machine->memory, BOOT_MARK_PAGE, mark, sizeof(*mark)) ? 0 : -EFAULT;
}

static int load_memory(const struct restore *restore, struct machine *machine, struct vmm_error *error)
{
	const char *path = restore->request.backend_path;
	struct snapshot_mark mark = { 0 };
	int result;

	if (restore->fork)
		return memory_map_layout(&machine->memory, restore->fork->layout, error);
	if (!path)
		return error_set(error, EINVAL, "the path of the memory is needed");
	if (restore->request.backend_type == VMM_MEM_FILE)
		result = map_file(machine, restore->memory_fd, path, &mark, error);
	else
		result = connect_handler(machine, path, &mark, error);
	if (result < 0)
		return result;
	result = snapshot_mark_check(&mark, restore->file.summary.id, error);
	if (result < 0 && userfault_commit(&machine->userfault, error) < 0)
		return -EPIPE;
	if (!result && !snapshot_id_is_none(mark.since))
		log_warn(&machine->vm->log,
			 "\"%s\" is marked as a diff; unless another tool merged it, the guest will fail", path);
	return result;
}

/* Decides how the pages of a memory file come in. */
static int plan_faults(const struct restore *restore, struct machine *machine, struct working_set *set,
		       struct vmm_error *error)
{
	const struct vmm_load_request *request = &restore->request;
	struct memory *memory = &machine->memory;
	int result = 0;

	if (request->working_set_path)
		result = working_set_read(set, memory, restore->file.summary.id, request->working_set_path,
					  request->prefault, error);
	if (result < 0 || memory->backing != MEMORY_FILE)
		return result;
	if (memory->huge_pages == VMM_HUGE_PAGES_TRANSPARENT && !request->for_recording)
		result = holes_make_anonymous(memory, set->used, error);
	/* The neighbours of a working set's pages would cost as much to map and unmap as the set itself. */
	if (request->for_recording || request->prefault)
		userfault_map_singly(&machine->userfault, memory);
	return result;
}

static int load_devices(const struct restore *restore, struct machine *machine, struct vmm_error *error)
{
	struct state_reader records = restore->file.records;
	struct vmm *vm = restore->vm;
	int result = serial_load(&machine->serial, records, error);

	if (!result)
		result = state_load(records, "i8042", &i8042_table, &machine->i8042, error);
	if (!result && state_find(records, "cmos", 0, &(struct state_reader){ 0 })) /* release 1 had no clock */
		result = state_load(records, "cmos", &cmos_table, &machine->cmos, error);
	for (uint32_t i = 0; i < vm->device_count && !result; i++) {
		struct vm_device *device = &vm->devices[i];

		if (device->is_added)
			continue;
		result = virtio_load(device->virtio, restore_device_section(restore, i), error);
		if (!result && device->kind->restored)
			device->kind->restored(device);
	}
	return result;
}

static int build(const struct restore *restore, struct vmm_error *error)
{
	__attribute__((cleanup(working_set_free))) struct working_set set = { 0 };
	struct vmm *vm = restore->vm;
	struct machine *machine;
	int result;

	if (vm->machine_config.huge_pages == VMM_HUGE_PAGES_2M && restore->request.backend_type == VMM_MEM_FILE)
		return error_field(error, "huge_pages", EINVAL,
				   "a file cannot be mapped with 2M huge pages; use the Uffd backend, or other pages");
	result = machine_create(vm, error);
	if (result < 0)
		return result;
	machine = vm->machine;
	machine->pic_only = restore->file.summary.pic_only;
	machine->panic_flag = restore->file.summary.panic_flag;
	if (!restore->fork)
		machine->last_snapshot = restore->file.summary.id;
	loop_set_paused(&machine->loop, true);

	result = load_memory(restore, machine, error);
	if (!result)
		result = plan_faults(restore, machine, &set, error);
	if (!result)
		result = load_devices(restore, machine, error);
	if (!result)
		result = machine_connect(machine, error);
	if (!result)
		result = machine_add_vcpus(machine, error);
	if (!result)
		result = kvm_state_load(&machine->kvm, &machine->vcpus, restore->file.records,
					restore->request.clock_realtime, &machine->msrs, error);
	if (!result && restore->request.prefault)
		working_set_map(&set, &machine->memory, &machine->kvm, &machine->vcpus.vcpus[0].kvm);
	if (!result)
		result = machine_launch(machine, error);
	return result < 0 ? result : userfault_commit(&machine->userfault, error);
}

static int check_request(const struct vmm *vm, const struct vmm_load_request *request, struct vmm_error *error)
{
	if (vm->state != VMM_NOT_STARTED)
		return error_set(error, EBUSY, "a snapshot can only be loaded before the VM starts");
	if (vm->boot || vm->cpu || vm->device_count)
		return error_set(error, EBUSY,
				 "a snapshot cannot be loaded once a kernel, a CPU template or a device is set");
	if ((uint32_t)request->backend_type > VMM_MEM_UFFD)
		return error_field(error, "backend_type", EINVAL, "unknown value");
	if (request->working_set_path && request->backend_type != VMM_MEM_FILE)
		return error_field(error, "working_set_path", EINVAL, "only the File backend can prefetch");
	if (request->prefault && !request->working_set_path)
		return error_field(error, "prefault", EINVAL, "it needs a working_set_path");
	return vm_require_whole(vm, error);
}

int snapshot_restore(struct vmm *vm, const struct vmm_load_request *request, const struct fork_source *fork,
		     struct vmm_error *error)
{
	const struct vmm_machine before = vm->machine_config;
	struct restore restore = { .vm = vm, .fork = fork, .memory_fd = -1 };
	int result = sized_copy(&restore.request, sizeof(restore.request), request, "vmm_load_request", error);

	if (!result)
		result = check_request(vm, &restore.request, error);
	if (result < 0)
		return result;
	vm->locks_can_wait = !restore.request.resume_vm && !restore.request.lock_now;
	result = fork ? open_fork(&restore, error) : open_files(&restore, error);
	if (!result)
		result = restore_configure(&restore, error);
	if (!result)
		result = build(&restore, error);
	vm->locks_can_wait = false;
	fd_close(&restore.memory_fd);
	snapshot_file_close(&restore.file);
	if (result < 0) {
		machine_destroy(vm);
		vm_clear_config(vm);
		vm->machine_config = before;
		return result;
	}
	vm->state = VMM_PAUSED;
	if (restore.request.resume_vm)
		machine_resume(vm->machine);
	kvm_defer_teardown(&vm->machine->kvm);
	return 0;
}

int vmm_snapshot_load(struct vmm *vm, const struct vmm_load_request *request, struct vmm_error *error)
{
	return snapshot_restore(vm, request, NULL, error);
}
