/*
 * Restoring and inspecting. The saved configuration goes through the setters that a user's would, so a hostile file
 * meets the same checks. It does name host files, which the restore opens: whoever loads it must trust it that far.
 */
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/sized.h"
#include "boot/boot.h"
#include "memory/holes.h"
#include "vm/added_devices.h"
#include "vm/fork.h"
#include "vm/snapshot_pair.h"
#include "vm/working_set.h"

struct restore {
	struct vmm *vm;
	struct vmm_load_request request;
	const struct fork_source *fork; /* or NULL */
	struct snapshot_file file;
	int memory_fd; /* with the File backend, the one that goes with file */
};

/* A record that we do not know may be a device, or state that the guest depends on. */
static int check_records(struct state_reader records, struct vmm_error *error)
{
	static const char *const fixed[] = { "snapshot", "memory", "machine", "boot", "mmds",   "uart",
					     "serial",   "i8042",  "cmos",    "vcpu", "chipset" };
	static const char *const in_device[] = { "config", "place", "image", "transport", "state", NULL };
	static const char *const in_vcpu[] = { "state", NULL };
	const char *known[ARRAY_SIZE(fixed) + DEVICE_KIND_COUNT + 1] = { 0 };
	int result = state_check_sections(records, "vcpu", in_vcpu, error);

	memcpy((void *)known, (const void *)fixed, sizeof(fixed));
	for (size_t i = 0; i < DEVICE_KIND_COUNT && !result; i++) {
		known[ARRAY_SIZE(fixed) + i] = device_kinds[i]->name;
		result = state_check_sections(records, device_kinds[i]->name, in_device, error);
	}
	return result < 0 ? result : state_check_names(records, known, error);
}

static int find_image(struct restore *restore, struct state_reader section, struct file_range *image,
		      struct vmm_error *error)
{
	uint64_t size;
	int result;

	if (restore->fork && restore->vm->device_count < VMM_MAX_DEVICES)
		*image = restore->fork->images[restore->vm->device_count];
	if (!state_find(section, "image", 0, &(struct state_reader){ 0 }))
		return 0;
	result = state_load(section, "image", &snapshot_image_table, &size, error);
	if (!result && !snapshot_file_next_image(&restore->file, size, image))
		return error_set(error, EBADMSG, "the state file lacks the contents of its image");
	return result;
}

static int add_device(struct restore *restore, const struct device_kind *kind, struct state_reader section,
		      struct vmm_error *error)
{
	AUTO_FREE void *config = calloc(1, kind->config_size);
	struct saved_device saved = { &restore->request, config, .image.fd = -1, .is_forked = restore->fork };
	int result = config ? state_load(section, "config", kind->config_table, config, error) : error_no_memory(error);

	if (!result)
		result = find_image(restore, section, &saved.image, error);
	if (result < 0)
		return result;
	memcpy(config, &kind->config_size, sizeof(kind->config_size));
	if (kind->restore)
		return kind->restore(restore->vm, &saved, error);
	return vm_device_add(restore->vm, kind, config, NULL, error);
}

static int add_devices(struct restore *restore, struct vmm_error *error)
{
	struct state_reader section;

	for (const struct device_kind *const *kind = device_kinds; *kind; kind++) {
		for (uint32_t i = 0; state_find(restore->file.records, (*kind)->name, i, &section); i++) {
			uint32_t before = restore->vm->device_count;
			int result = add_device(restore, *kind, section, error);

			if (!result && restore->vm->device_count == before)
				result = error_set(error, EBADMSG, "it is there twice");
			if (result < 0)
				return error_prefix(error, error_blame(error, result, NULL), "the %s's %s",
						    restore->fork ? "fork" : "snapshot", (*kind)->name);
		}
	}
	return 0;
}

/* The record of the index-th device. */
static struct state_reader device_section(const struct restore *restore, uint32_t index)
{
	const struct vm_device *devices = restore->vm->devices;
	struct state_reader section = { 0 };
	uint32_t nth = 0;

	for (uint32_t i = 0; i < index; i++)
		nth += devices[i].kind == devices[index].kind;
	state_find(restore->file.records, devices[index].kind->name, nth, &section);
	return section;
}

static int load_place(const struct restore *restore, uint32_t index, struct vmm_error *error)
{
	struct vm_device *devices = restore->vm->devices;
	struct device_place *place = &devices[index].place;
	int result = state_load(device_section(restore, index), "place", &snapshot_place_table, place, error);
	const char *problem;

	if (result < 0)
		return result;
	problem = device_place_check(*place);
	for (uint32_t i = 0; i < index; i++)
		if (devices[i].place.address == place->address)
			problem = "another device has its address";
	return problem ? error_set(error, EBADMSG, "%s", problem) : 0;
}

/* Release 1 recorded no places. Any other snapshot has them all. */
static int load_places(const struct restore *restore, struct vmm_error *error)
{
	const struct vmm *vm = restore->vm;
	bool recorded = false;

	for (uint32_t i = 0; i < vm->device_count; i++)
		recorded |= state_find(device_section(restore, i), "place", 0, &(struct state_reader){ 0 });
	for (uint32_t i = 0; recorded && i < vm->device_count; i++) {
		int result = load_place(restore, i, error);

		if (result < 0)
			return error_prefix(error, result, "the snapshot's %s", vm->devices[i].kind->name);
	}
	return 0;
}

static int check_overrides(const struct restore *restore, struct vmm_error *error)
{
	int result = 0;

	for (const struct device_kind *const *kind = device_kinds; *kind && !result; kind++)
		if ((*kind)->check_overrides)
			result = (*kind)->check_overrides(restore->vm, &restore->request, error);
	return result;
}

static int set_machine(struct restore *restore, struct vmm_error *error)
{
	const struct vmm_load_request *request = &restore->request;
	struct vmm *vm = restore->vm;
	struct vmm_machine config = { .size = sizeof(config) };
	int result = state_load(restore->file.records, "machine", &machine_config_table, &config, error);

	if (result < 0)
		return result;
	if (request->huge_pages)
		config.huge_pages = *request->huge_pages;
	else if (restore->fork && config.huge_pages == VMM_HUGE_PAGES_2M)
		config.huge_pages = VMM_HUGE_PAGES_NONE;
	if (!vm->only_for_show) {
		config.track_dirty_pages = request->track_dirty_pages;
		config.no_polling |= vm->machine_config.no_polling;
	}
	return error_blame(error, vmm_set_machine(vm, &config, error), NULL);
}

/* The kernel is in the guest's memory, so its files are only named. */
static int set_boot(struct restore *restore, struct vmm_error *error)
{
	struct vmm_boot boot = { .size = sizeof(boot) };
	int result = state_load(restore->file.records, "boot", &boot_config_table, &boot, error);

	if (result < 0)
		return result;
	if (!boot.kernel_image_path)
		return error_set(error, EBADMSG, "the snapshot names no kernel");
	restore->vm->boot = state_clone(&boot_config_table, &boot, sizeof(boot));
	return restore->vm->boot ? 0 : error_no_memory(error);
}

static int set_mmds(struct restore *restore, struct vmm_error *error)
{
	struct vmm_mmds mmds = { .size = sizeof(mmds) };
	struct state_reader section;
	int result;

	if (!state_find(restore->file.records, "mmds", 0, &section))
		return 0;
	result = state_load(restore->file.records, "mmds", &mmds_config_table, &mmds, error);
	return result < 0 ? result : error_blame(error, vmm_set_mmds(restore->vm, &mmds, error), NULL);
}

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

static int configure(struct restore *restore, struct vmm_error *error)
{
	int result = check_records(restore->file.records, error);

	if (result < 0)
		return error_blame(error, result, "snapshot_path");
	result = set_machine(restore, error);
	if (!result)
		result = set_boot(restore, error);
	if (!result)
		result = add_devices(restore, error);
	if (!result)
		result = load_places(restore, error);
	if (!result)
		result = set_mmds(restore, error);
	if (!result)
		result = check_overrides(restore, error);
	if (!result)
		result = vm_add_to_restored(restore->vm, &restore->request, restore->file.summary.pic_only, error);
	return result;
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
		result = virtio_load(device->virtio, device_section(restore, i), error);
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
	return 0;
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
		result = configure(&restore, error);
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

int vmm_snapshot_inspect(const char *snapshot_path, void (*visit)(void *context, const struct vmm_snapshot_info *info),
			 void *context, struct vmm_error *error)
{
	struct restore restore = { .request.snapshot_path = snapshot_path };
	const struct snapshot_summary *summary = &restore.file.summary;
	char id[SNAPSHOT_ID_TEXT_BYTES];
	int result = vmm_create(NULL, &restore.vm, error);

	if (result < 0)
		return result;
	restore.vm->only_for_show = true;
	result = snapshot_file_open(&restore.file, snapshot_path, error);
	if (!result)
		result = configure(&restore, error);
	if (!result) {
		for (size_t i = 0; i < sizeof(summary->id.bytes); i++)
			snprintf(id + 2 * i, sizeof(id) - 2 * i, "%02x", summary->id.bytes[i]);
		visit(context, &(struct vmm_snapshot_info){ .config = vmm_get_config(restore.vm),
							    .written_by = summary->written_by,
							    .id = id,
							    .cpu_vendor = summary->cpu_vendor,
							    .created = summary->created,
							    .version = restore.file.version,
							    .tsc_khz = summary->tsc_khz,
							    .diff = summary->diff });
	}
	snapshot_file_close(&restore.file);
	vmm_destroy(restore.vm);
	return result;
}
