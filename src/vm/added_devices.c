#include "vm/added_devices.h"

#include "base/sized.h"

static int add(struct vmm *vm, const struct device_kind *kind, const void *config, const char *id, bool pic_only,
	       struct vmm_error *error)
{
	struct vm_device *device;
	int result;

	/* A new device moves others in the list, and a snapshot of release 1 has only that to tell their places by. */
	for (uint32_t i = 0; i < vm->device_count; i++)
		if (!vm->devices[i].place.address)
			vm->devices[i].place = device_place_usual(i, pic_only);
	result = vm_device_add(vm, kind, config, NULL, error);
	if (result < 0)
		return result;
	device = vm_device_find(vm, kind, id);
	device->place = device_place_usual(vm->device_count - 1, pic_only);
	device->is_added = true;
	return 0;
}

static int add_drive(struct vmm *vm, const struct vmm_drive *given, bool pic_only, struct vmm_error *error)
{
	struct vmm_drive drive;
	int result = sized_copy(&drive, sizeof(drive), given, "vmm_drive", error);

	if (result < 0)
		return result;
	if (drive.is_root_device || vm_device_find(vm, &drive_kind, drive.drive_id))
		return error_set(error, EINVAL, "an added drive needs an id of its own, and cannot be the root");
	return add(vm, &drive_kind, &drive, drive.drive_id, pic_only, error);
}

static int add_share(struct vmm *vm, const struct vmm_share *given, bool pic_only, struct vmm_error *error)
{
	const struct vm_device *present;
	struct vmm_share share;
	int result = sized_copy(&share, sizeof(share), given, "vmm_share", error);

	if (result < 0)
		return result;
	present = vm_device_find(vm, &share_kind, share.id);
	if (present && present->is_added)
		return error_set(error, EINVAL, "an added share needs an id of its own");
	/* One that the snapshot has was taken as an override. */
	return present ? 0 : add(vm, &share_kind, &share, share.id, pic_only, error);
}

static int add_pmem(struct vmm *vm, const struct vmm_pmem *given, bool pic_only, struct vmm_error *error)
{
	struct vmm_pmem pmem;
	int result = sized_copy(&pmem, sizeof(pmem), given, "vmm_pmem", error);

	if (result < 0)
		return result;
	if (pmem.root_device || vm_device_find(vm, &pmem_kind, pmem.id))
		return error_set(error, EINVAL, "an added pmem device needs an id of its own, and cannot be the root");
	return add(vm, &pmem_kind, &pmem, pmem.id, pic_only, error);
}

static int add_net(struct vmm *vm, const struct vmm_net *given, bool pic_only, struct vmm_error *error)
{
	struct vmm_net net;
	int result = sized_copy(&net, sizeof(net), given, "vmm_net", error);

	if (result < 0)
		return result;
	if (vm_device_find(vm, &net_kind, net.iface_id))
		return error_set(error, EINVAL, "an added interface needs an id of its own");
	return add(vm, &net_kind, &net, net.iface_id, pic_only, error);
}

int vm_add_to_restored(struct vmm *vm, const struct vmm_load_request *request, bool pic_only, struct vmm_error *error)
{
	int result = 0;

	for (const struct vmm_pmem *const *pmem = request->added_pmems; pmem && *pmem && !result; pmem++)
		result = error_blame(error, add_pmem(vm, *pmem, pic_only, error), "added_pmems");
	for (const struct vmm_net *const *net = request->added_nets; net && *net && !result; net++)
		result = error_blame(error, add_net(vm, *net, pic_only, error), "added_nets");
	for (const struct vmm_drive *const *drive = request->added_drives; drive && *drive && !result; drive++)
		result = error_blame(error, add_drive(vm, *drive, pic_only, error), "added_drives");
	for (const struct vmm_share *const *share = request->added_shares; share && *share && !result; share++)
		result = error_blame(error, add_share(vm, *share, pic_only, error), "added_shares");
	return result;
}
