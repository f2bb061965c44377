#include "vm/device.h"

#include <stdio.h>
#include <string.h>

#include "base/sized.h"
#include "vm/vm.h"

#define MAX_ID_BYTES 64
#define ID_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"

#define LIST_KIND(kind) &(kind),
const struct device_kind *const device_kinds[] = { DEVICE_KINDS(LIST_KIND) NULL };

static size_t rank(const struct device_kind *kind)
{
	size_t index = 0;

	while (device_kinds[index] != kind)
		index++;
	return index;
}

static bool is_root(const struct vm_device *device)
{
	return device->kind->is_root && device->kind->is_root(device->config);
}

struct vm_device *vm_device_find(struct vmm *vm, const struct device_kind *kind, const char *id)
{
	for (uint32_t i = 0; i < vm->device_count; i++) {
		struct vm_device *device = &vm->devices[i];

		if (device->kind == kind && (!kind->id_field || (id && !strcmp(device->id, id))))
			return device;
	}
	return NULL;
}

int vm_device_running(struct vmm *vm, const struct device_kind *kind, const char *id, struct vm_device **device,
		      struct vmm_error *error)
{
	int result = vm_require_started(vm, error);

	if (result < 0)
		return result;
	*device = vm_device_find(vm, kind, id);
	if (*device)
		return 0;
	if (kind->id_field)
		return error_field(error, kind->id_field, ENOENT, "the VM has no %s \"%s\"", kind->name, id ? id : "");
	return error_set(error, ENOENT, "the VM has no %s device", kind->name);
}

static int check_id(const struct device_kind *kind, const char *id, struct vmm_error *error)
{
	if (!id || !*id || strlen(id) > MAX_ID_BYTES || id[strspn(id, ID_CHARACTERS)])
		return error_field(error, kind->id_field, EINVAL,
				   "an id is 1 to %d letters, digits and underscores, and \"%s\" is not", MAX_ID_BYTES,
				   id ? id : "");
	return 0;
}

static int check_room(const struct vmm *vm, const struct vm_device *device, const struct vm_device *old,
		      struct vmm_error *error)
{
	if (!old && vm->device_count == VMM_MAX_DEVICES)
		return error_set(error, ENOSPC,
				 "no interrupt line is left for this %s: a VM has at most %d virtio devices",
				 device->kind->name, VMM_MAX_DEVICES);
	for (const struct vm_device *other = vm->devices; other < vm->devices + vm->device_count; other++)
		if (other != old && is_root(other) && is_root(device))
			return error_set(error, EEXIST, "the %s \"%s\" is the root device already", other->kind->name,
					 other->id);
	return 0;
}

/* Fills in the device with a checked copy of config, and finds the one that it would replace. */
static int prepare(struct vmm *vm, struct vm_device *device, const void *config, struct vm_device **old,
		   struct vmm_error *error)
{
	const struct device_kind *kind = device->kind;
	int result;

	device->config = state_clone(kind->config_table, config, kind->config_size);
	if (!device->config)
		return error_no_memory(error);
	if (kind->id_field) {
		memcpy((void *)&device->id, (char *)device->config + kind->id_offset, sizeof(device->id));
		result = check_id(kind, device->id, error);
		if (result < 0)
			return result;
	}
	*old = vm_device_find(vm, kind, device->id);
	result = check_room(vm, device, *old, error);
	if (result < 0)
		return result;
	return kind->check ? kind->check(vm, device, *old, error) : 0;
}

static int open_device(struct vmm *vm, struct vm_device *device, struct vm_device *old, struct vmm_error *error)
{
	int result = 0;

	if (!old && vm->replaces)
		old = vm_device_find(vm->replaces, device->kind, device->id);
	if (device->kind->open)
		result = device->kind->open(vm, device, old, error);
	device->is_open = result >= 0;
	return result;
}

int vm_device_open(struct vmm *vm, struct vm_device *device, struct vmm_error *error)
{
	return open_device(vm, device, NULL, error);
}

static void release(struct vmm *vm, struct vm_device *device)
{
	if (device->kind->close && device->is_open)
		device->kind->close(vm, device);
	free(device->config);
}

/* Devices stand by kind, then in the order of their setting. */
static bool goes_before(const struct vm_device *device, const struct vm_device *other)
{
	if (device->kind != other->kind)
		return rank(device->kind) < rank(other->kind);
	return device->kind->root_comes_first && is_root(device);
}

int vm_device_add(struct vmm *vm, const struct device_kind *kind, const void *config, void *host,
		  struct vmm_error *error)
{
	struct vm_device device = { .kind = kind, .host = host };
	struct vm_device *place = NULL;
	int result = prepare(vm, &device, config, &place, error);

	if (!result && !vm->only_for_show)
		result = open_device(vm, &device, place, error);
	if (result < 0) {
		free(device.config);
		return result;
	}
	if (place)
		release(vm, place);
	else
		place = &vm->devices[vm->device_count++];
	for (; place > vm->devices && goes_before(&device, place - 1); place--)
		*place = place[-1];
	*place = device;
	return 0;
}

int vm_device_set(struct vmm *vm, const struct device_kind *kind, const void *config, struct vmm_error *error)
{
	AUTO_FREE void *checked = malloc(kind->config_size);
	char type[32];
	int result = vm_require_new(vm, "a device", error);

	snprintf(type, sizeof(type), "vmm_%s", kind->name);
	if (!result)
		result = checked ? sized_copy(checked, kind->config_size, config, type, error) : error_no_memory(error);
	return result < 0 ? result : vm_device_add(vm, kind, checked, NULL, error);
}

void vm_device_show(struct vmm *vm)
{
	const struct vm_device *device = vm->devices;
	const void **next = vm->view_lists;

	for (const struct device_kind *const *kind = device_kinds; *kind; kind++) {
		const void **list = next;
		const void *member;

		for (; device < vm->devices + vm->device_count && device->kind == *kind; device++)
			*next++ = device->config;
		*next++ = NULL;
		member = (*kind)->id_field ? (const void *)list : *list;
		memcpy((char *)&vm->view + (*kind)->view_offset, (const void *)&member, sizeof(member));
	}
}

void vm_device_clear(struct vmm *vm)
{
	while (vm->device_count)
		release(vm, &vm->devices[--vm->device_count]);
}
