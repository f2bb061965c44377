/*
 * The configuration that a snapshot or a fork has saved, for a restore or for inspection. It goes through the setters
 * that a user's would, so a hostile file meets the same checks. It does name host files, which a restore opens: whoever
 * loads it must trust it that far.
 */
#include <stdio.h>
#include <string.h>

#include "vm/added_devices.h"
#include "vm/snapshot_load.h"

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

struct state_reader restore_device_section(const struct restore *restore, uint32_t index)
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
	int result = state_load(restore_device_section(restore, index), "place", &snapshot_place_table, place, error);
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
		recorded |= state_find(restore_device_section(restore, i), "place", 0, &(struct state_reader){ 0 });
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

int restore_configure(struct restore *restore, struct vmm_error *error)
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

int vmm_snapshot_inspect(const char *snapshot_path, void (*visit)(void *context, const struct vmm_snapshot_info *info),
			 void *context, struct vmm_error *error)
{
	struct restore restore = { .request.snapshot_path = snapshot_path };
	const struct snapshot_summary *summary = &restore.file.summary;
	char id[2 * sizeof(summary->id.bytes) + 1];
	int result = vmm_create(NULL, &restore.vm, error);

	if (result < 0)
		return result;
	restore.vm->only_for_show = true;
	result = snapshot_file_open(&restore.file, snapshot_path, error);
	if (!result)
		result = restore_configure(&restore, error);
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
