/* The keys and routes of the entropy device. */
#include "api/section.h"

static const struct field entropy_fields[] = {
	FIELD(vmm_entropy, rate_limiter),
	{ 0 },
};

static int put_entropy(struct call *call, struct vmm_error *error)
{
	struct vmm_entropy entropy = { .size = sizeof(entropy) };
	int result = schema_decode(entropy_fields, call->body, &entropy, error);

	return result < 0 ? result : vmm_set_entropy(call->api->vm, &entropy, error);
}

static int patch_entropy(struct call *call, struct vmm_error *error)
{
	struct vmm_entropy entropy;
	int result;

	if (!call_config(call)->entropy)
		return error_set(error, ENOENT, "the VM has no entropy device");
	entropy = *call_config(call)->entropy;
	result = schema_decode_partial(entropy_fields, call->body, &entropy, error);
	if (!result)
		result = vmm_change_rate_limiter(call->api->vm, VMM_LIMIT_ENTROPY, NULL, &entropy.rate_limiter, error);
	return result;
}

static void summarize(UNUSED const void *config, struct summary *summary)
{
	summary_set(summary, "entropy", "present");
}

static const struct route routes[] = {
	{ PUT, "/entropy", put_entropy, BEFORE_START, SETTINGS, "" },
	{ PATCH, "/entropy", patch_entropy, AFTER_START, SETTINGS, "" },
	{ 0 },
};

const struct section entropy_section = {
	.key = "entropy",
	.put = put_entropy,
	.routes = routes,
	.fields = entropy_fields,
	.summarize = summarize,
	.view_offset = offsetof(struct vmm_config, entropy),
};
