/* The keys and routes of drives. */
#include "api/section.h"

static const char *const cache_names[] = { [VMM_CACHE_WRITEBACK] = "Writeback", [VMM_CACHE_UNSAFE] = "Unsafe", NULL };
static const char *const engine_names[] = { [VMM_IO_ASYNC] = "Async", [VMM_IO_SYNC] = "Sync", NULL };

static const struct field topology_fields[] = {
	FIELD(vmm_topology, physical_block_exp, .max = UINT8_MAX),
	FIELD(vmm_topology, alignment_offset, .max = UINT8_MAX),
	FIELD(vmm_topology, min_io_size, .max = UINT16_MAX),
	FIELD(vmm_topology, opt_io_size),
	{ 0 },
};

_Static_assert(VMM_DISCARD_ON == 1 && VMM_DISCARD_OFF == 2, "as FIELD_TRISTATE has them");

static const struct field drive_fields[] = {
	FIELD(vmm_drive, drive_id, .flags = REQUIRED),
	{ .name = "socket", .type = FIELD_UNSUPPORTED, .reason = "vhost-user is not supported; give path_on_host" },
	FIELD(vmm_drive, path_on_host, .flags = REQUIRED),
	FIELD(vmm_drive, is_root_device, .flags = REQUIRED),
	FIELD(vmm_drive, is_read_only),
	FIELD(vmm_drive, partuuid),
	FIELD(vmm_drive, cache_type, .flags = NOT_NULL, .names = cache_names),
	FIELD(vmm_drive, io_engine, .names = engine_names),
	FIELD(vmm_drive, rate_limiter),
	FIELD(vmm_drive, blk_size, .flags = ZERO_IS_ABSENT),
	FIELD_AS(FIELD_OBJECT, vmm_drive, topology, .flags = ZERO_IS_ABSENT, .fields = topology_fields),
	FIELD_AS(FIELD_TRISTATE, vmm_drive, discard, .flags = ZERO_IS_ABSENT),
	FIELD(vmm_drive, direct, .flags = ZERO_IS_ABSENT),
	FIELD(vmm_drive, shared, .flags = ZERO_IS_ABSENT),
	FIELD(vmm_drive, ephemeral, .flags = ZERO_IS_ABSENT),
	{ 0 },
};

static int put_drive(struct call *call, struct vmm_error *error)
{
	struct vmm_drive drive = { .size = sizeof(drive), .fd = -1, .cache_type = VMM_CACHE_UNSAFE };
	int result = schema_decode(drive_fields, call->body, &drive, error);

	return result < 0 ? result : vmm_set_drive(call->api->vm, &drive, error);
}

/* A PATCH changes only the buckets that it gives, so it is decoded over the limiter in force. */
static int patch_drive(struct call *call, struct vmm_error *error)
{
	static const struct field fields[] = {
		FIELD(vmm_drive, drive_id, .flags = REQUIRED),
		FIELD(vmm_drive, path_on_host),
		FIELD(vmm_drive, rate_limiter),
		{ 0 },
	};
	const struct vmm_drive *current = section_find(&drive_section, call);
	struct vmm_drive drive;
	int result;

	if (!current)
		return error_set(error, ENOENT, "the VM has no drive \"%s\"", call->id);
	drive = (struct vmm_drive){ .rate_limiter = current->rate_limiter };
	result = schema_decode(fields, call->body, &drive, error);
	if (!result && !drive.path_on_host && !call_value(call, "rate_limiter"))
		return error_set(error, EINVAL, "give path_on_host, rate_limiter or both");
	if (!result && drive.path_on_host)
		result = vmm_change_drive(call->api->vm, call->id, drive.path_on_host, error);
	if (!result)
		result = vmm_change_rate_limiter(call->api->vm, VMM_LIMIT_DRIVE, call->id, &drive.rate_limiter, error);
	return result;
}

static void summarize(const void *config, struct summary *summary)
{
	const struct vmm_drive *drive = config;
	const char *note = drive->is_read_only ? " (read-only)" : "";

	summary_set(summary, "drive", "%s: %s%s", drive->drive_id, or_none(drive->path_on_host),
		    drive->ephemeral ? " (ephemeral)" : note);
}

static const struct route routes[] = {
	{ PUT, "/drives/{drive_id}", put_drive, BEFORE_START, SETTINGS, "drive" },
	{ PATCH, "/drives/{drive_id}", patch_drive, AFTER_START, SETTINGS, "drive" },
	{ DELETE, "/drives/{drive_id}", refuse_unplug, ANY_TIME, NO_BODY, "" },
	{ 0 },
};

const struct section drive_section = {
	.key = "drives",
	.put = put_drive,
	.routes = routes,
	.fields = drive_fields,
	.summarize = summarize,
	.view_offset = offsetof(struct vmm_config, drives),
	.is_list = true,
};
