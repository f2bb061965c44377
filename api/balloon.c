/* The balloon's keys and routes. */
#include "api/section.h"

#define PAGES_PER_MIB (MIB / PAGE_BYTES)

/* clang-format off */
#define AMOUNT_FIELD FIELD(vmm_balloon, amount_mib, .flags = REQUIRED)
#define INTERVAL_FIELD(rule) FIELD(vmm_balloon, stats_polling_interval_s, .flags = (rule), .max = UINT16_MAX)
/* clang-format on */

static const struct field balloon_fields[] = {
	AMOUNT_FIELD,
	FIELD(vmm_balloon, deflate_on_oom, .flags = REQUIRED),
	INTERVAL_FIELD(NOT_NULL),
	FIELD(vmm_balloon, free_page_hinting, .flags = NOT_NULL),
	FIELD(vmm_balloon, free_page_reporting, .flags = NOT_NULL),
	{ 0 },
};

/* In the order of VIRTIO_BALLOON_S_..., of which older headers have only the first ten. */
static const char statistic_names[][20] = {
	"swap_in",          "swap_out",    "major_faults",        "minor_faults",     "free_memory", "total_memory",
	"available_memory", "disk_caches", "hugetlb_allocations", "hugetlb_failures", "oom_kill",    "alloc_stall",
	"async_scan",       "direct_scan", "async_reclaim",       "direct_reclaim",
};

static int current_balloon(const struct call *call, struct vmm_balloon *balloon, struct vmm_error *error)
{
	if (!call_config(call)->balloon)
		return error_set(error, ENOENT, "the VM has no balloon; add one before the start with PUT /balloon");
	*balloon = *call_config(call)->balloon;
	return 0;
}

static int get_balloon(struct call *call, struct vmm_error *error)
{
	struct vmm_balloon balloon;
	int result = current_balloon(call, &balloon, error);

	return result < 0 ? result : call_reply(call, schema_encode(balloon_fields, &balloon), error);
}

static int put_balloon(struct call *call, struct vmm_error *error)
{
	struct vmm_balloon balloon = { .size = sizeof(balloon) };
	int result = schema_decode(balloon_fields, call->body, &balloon, error);

	return result < 0 ? result : vmm_set_balloon(call->api->vm, &balloon, error);
}

static int change_balloon(struct call *call, const struct field *fields, struct vmm_error *error)
{
	struct vmm_balloon balloon;
	int result = current_balloon(call, &balloon, error);

	if (!result)
		result = schema_decode(fields, call->body, &balloon, error);
	return result < 0 ? result : vmm_set_balloon(call->api->vm, &balloon, error);
}

static int patch_balloon(struct call *call, struct vmm_error *error)
{
	static const struct field fields[] = { AMOUNT_FIELD, { 0 } };

	return change_balloon(call, fields, error);
}

static int patch_balloon_statistics(struct call *call, struct vmm_error *error)
{
	static const struct field fields[] = { INTERVAL_FIELD(REQUIRED), { 0 } };

	return change_balloon(call, fields, error);
}

static int get_balloon_statistics(struct call *call, struct vmm_error *error)
{
	struct vmm_balloon_status status = { .size = sizeof(status) };
	int result = vmm_get_balloon_status(call->api->vm, &status, error);
	json_t *reply;

	if (result < 0)
		return result;
	if (!call_config(call)->balloon->stats_polling_interval_s)
		return error_set(error, EINVAL, "statistics are off; set stats_polling_interval_s before the start");
	reply = json_pack("{so so so so}", "target_pages", document_number(status.target_pages), "actual_pages",
			  document_number(status.actual_pages), "target_mib",
			  document_number(status.target_pages / PAGES_PER_MIB), "actual_mib",
			  document_number(status.actual_pages / PAGES_PER_MIB));
	for (size_t i = 0; i < ARRAY_SIZE(statistic_names); i++)
		if (status.stats_present & BIT(i))
			json_object_set_new(reply, statistic_names[i], document_number(status.stats[i]));
	return call_reply(call, reply, error);
}

static int start_hinting(struct call *call, struct vmm_error *error)
{
	struct start {
		bool acknowledge_on_stop;
	} start = { true };
	static const struct field fields[] = {
		FIELD(start, acknowledge_on_stop, .flags = NOT_NULL),
		{ .flags = OTHERS_IGNORED },
	};
	int result = call->body ? schema_decode(fields, call->body, &start, error) : 0;

	if (result < 0)
		return result;
	return vmm_balloon_hint(call->api->vm, start.acknowledge_on_stop ? VMM_HINTING_START : VMM_HINTING_START_HOLD,
				error);
}

static int stop_hinting(struct call *call, struct vmm_error *error)
{
	return vmm_balloon_hint(call->api->vm, VMM_HINTING_STOP, error);
}

static int get_hinting(struct call *call, struct vmm_error *error)
{
	struct vmm_balloon_status status = { .size = sizeof(status) };
	int result = vmm_get_balloon_status(call->api->vm, &status, error);
	json_t *guest_cmd;

	if (result < 0)
		return result;
	if (!call_config(call)->balloon->free_page_hinting)
		return error_set(error, EINVAL, "hinting is off; set free_page_hinting before the start");
	guest_cmd = status.hinting_guest_cmd == UINT32_MAX ? json_null() : document_number(status.hinting_guest_cmd);
	return call_reply(
		call,
		json_pack("{so so}", "host_cmd", document_number(status.hinting_host_cmd), "guest_cmd", guest_cmd),
		error);
}

static void summarize(const void *config, struct summary *summary)
{
	const struct vmm_balloon *balloon = config;

	summary_set(summary, "balloon", "%u MiB", balloon->amount_mib);
}

static const struct route routes[] = {
	{ GET, "/balloon", get_balloon, ANY_TIME, NO_BODY, "" },
	{ PUT, "/balloon", put_balloon, BEFORE_START, SETTINGS, "" },
	{ PATCH, "/balloon", patch_balloon, AFTER_START, SETTINGS, "" },
	{ GET, "/balloon/statistics", get_balloon_statistics, AFTER_START, NO_BODY, "" },
	{ PATCH, "/balloon/statistics", patch_balloon_statistics, AFTER_START, SETTINGS, "" },
	{ PATCH, "/balloon/hinting/start", start_hinting, AFTER_START, MAYBE_SETTINGS, "" },
	{ PATCH, "/balloon/hinting/stop", stop_hinting, AFTER_START, MAYBE_SETTINGS, "" },
	{ GET, "/balloon/hinting/status", get_hinting, AFTER_START, NO_BODY, "" },
	{ 0 },
};

const struct section balloon_section = {
	.key = "balloon",
	.put = put_balloon,
	.routes = routes,
	.fields = balloon_fields,
	.summarize = summarize,
	.view_offset = offsetof(struct vmm_config, balloon),
};
