#include "api/sandbox_mounts.h"

static const struct field mount_fields[] = {
	FIELD(vmm_mount, host_path, .flags = REQUIRED),
	FIELD(vmm_mount, guest_path, .flags = REQUIRED),
	FIELD(vmm_mount, read_only),
	FIELD(vmm_mount, size_mib),
	FIELD(vmm_mount, no_dirsync),
	{ 0 },
};

static int add_mount(void *context, json_t *item, struct vmm_error *error)
{
	struct decoded_mounts *mounts = context;
	struct vmm_mount *mount = &mounts->items[mounts->count];

	if (mounts->count == ARRAY_SIZE(mounts->items))
		return error_set(error, EINVAL, "a sandbox has at most %d shares and volumes together",
				 VMM_SANDBOX_MAX_MOUNTS);
	mount->size = sizeof(*mount);
	mounts->list[mounts->count++] = mount;
	return schema_decode(mount_fields, item, mount, error);
}

int decode_mounts(const char *key, json_t *list, struct decoded_mounts *mounts, struct vmm_error *error)
{
	return schema_each(key, list, add_mount, mounts, error);
}
