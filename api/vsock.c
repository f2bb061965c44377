/* The keys and routes of the vsock device. */
#include <inttypes.h>

#include "api/section.h"

static const struct field vsock_fields[] = {
	FIELD(vmm_vsock, guest_cid, .flags = REQUIRED, .min = 3, .max = UINT32_MAX),
	FIELD(vmm_vsock, uds_path, .flags = REQUIRED),
	{ .name = "vsock_id", .type = FIELD_OBSOLETE, .flags = ZERO_IS_ABSENT },
	{ 0 },
};

static int put_vsock(struct call *call, struct vmm_error *error)
{
	struct vmm_vsock vsock = { .size = sizeof(vsock) };
	int result = schema_decode(vsock_fields, call->body, &vsock, error);

	if (!result)
		result = vmm_set_vsock(call->api->vm, &vsock, error);
	if (!result)
		api_note_vsock(call->api);
	call->deprecated = call_value(call, "vsock_id");
	return result;
}

static void summarize(const void *config, struct summary *summary)
{
	const struct vmm_vsock *vsock = config;

	summary_set(summary, "vsock", "CID %" PRIu64 ": %s", vsock->guest_cid, or_none(vsock->uds_path));
}

static const struct route routes[] = {
	{ PUT, "/vsock", put_vsock, BEFORE_START, SETTINGS, "vsock" },
	{ 0 },
};

const struct section vsock_section = {
	.key = "vsock",
	.put = put_vsock,
	.routes = routes,
	.fields = vsock_fields,
	.summarize = summarize,
	.view_offset = offsetof(struct vmm_config, vsock),
};
