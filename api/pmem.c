/* The keys and routes of persistent memory. */
#include "api/section.h"

static const struct field pmem_fields[] = {
	FIELD(vmm_pmem, id, .flags = REQUIRED),
	FIELD(vmm_pmem, path_on_host, .flags = REQUIRED),
	FIELD(vmm_pmem, root_device, .flags = NOT_NULL),
	FIELD(vmm_pmem, read_only, .flags = NOT_NULL),
	FIELD(vmm_pmem, rate_limiter),
	{ 0 },
};

static int put_pmem(struct call *call, struct vmm_error *error)
{
	struct vmm_pmem pmem = { .size = sizeof(pmem) };
	int result = schema_decode(pmem_fields, call->body, &pmem, error);

	return result < 0 ? result : vmm_set_pmem(call->api->vm, &pmem, error);
}

static int patch_pmem(struct call *call, struct vmm_error *error)
{
	static const struct field fields[] = {
		FIELD(vmm_pmem, id, .flags = REQUIRED),
		FIELD(vmm_pmem, rate_limiter),
		{ 0 },
	};
	const struct vmm_pmem *current = section_find(&pmem_section, call);
	struct vmm_pmem pmem;
	int result;

	if (!current)
		return error_set(error, ENOENT, "the VM has no pmem device \"%s\"", call->id);
	pmem = *current;
	result = schema_decode(fields, call->body, &pmem, error);
	if (!result)
		result = vmm_change_rate_limiter(call->api->vm, VMM_LIMIT_PMEM, call->id, &pmem.rate_limiter, error);
	return result;
}

static void summarize(const void *config, struct summary *summary)
{
	const struct vmm_pmem *pmem = config;

	summary_set(summary, "pmem", "%s: %s%s", pmem->id, pmem->path_on_host, pmem->read_only ? " (read-only)" : "");
}

static const struct route routes[] = {
	{ PUT, "/pmem/{id}", put_pmem, BEFORE_START, SETTINGS, "pmem" },
	{ PATCH, "/pmem/{id}", patch_pmem, AFTER_START, SETTINGS, "pmem" },
	{ DELETE, "/pmem/{id}", refuse_unplug, ANY_TIME, NO_BODY, "" },
	{ 0 },
};

const struct section pmem_section = {
	.key = "pmem",
	.put = put_pmem,
	.routes = routes,
	.fields = pmem_fields,
	.summarize = summarize,
	.view_offset = offsetof(struct vmm_config, pmems),
	.is_list = true,
};
