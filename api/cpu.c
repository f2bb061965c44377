/* Custom CPU templates. Their numbers and bitmaps are strings, and their lists of registers nest within leaves. */
#include <string.h>

#include "api/handlers.h"
#include "base/number.h"

struct cpu_template_body {
	json_t *cpuid_modifiers;
	json_t *msr_modifiers;
	json_t *kvm_capabilities;
};

struct leaf_body {
	const char *leaf;
	const char *subleaf;
	uint32_t flags;
	json_t *modifiers;
};

struct register_body {
	enum vmm_cpuid_register reg;
	const char *addr;
	const char *bitmap;
};

static const char *const register_names[] = {
	[VMM_CPUID_EAX] = "eax", [VMM_CPUID_EBX] = "ebx", [VMM_CPUID_ECX] = "ecx", [VMM_CPUID_EDX] = "edx", NULL,
};

static const struct field cpu_template_fields[] = {
	FIELD(cpu_template_body, cpuid_modifiers, .flags = NOT_NULL),
	FIELD(cpu_template_body, msr_modifiers, .flags = NOT_NULL),
	FIELD(cpu_template_body, kvm_capabilities, .flags = NOT_NULL),
	{ .name = "reg_modifiers", .type = FIELD_UNSUPPORTED, .reason = NO_ARM },
	{ .name = "vcpu_features", .type = FIELD_UNSUPPORTED, .reason = NO_ARM },
	{ 0 },
};

static const struct field leaf_fields[] = {
	FIELD(leaf_body, leaf, .flags = REQUIRED),
	FIELD(leaf_body, subleaf, .flags = REQUIRED),
	FIELD(leaf_body, flags, .flags = REQUIRED),
	FIELD(leaf_body, modifiers, .flags = REQUIRED),
	{ .flags = OTHERS_IGNORED },
};

static const struct field register_fields[] = {
	{ .name = "register",
	  .offset = offsetof(struct register_body, reg),
	  .type = FIELD_U32,
	  .flags = REQUIRED,
	  .names = register_names },
	FIELD(register_body, bitmap, .flags = REQUIRED),
	{ .flags = OTHERS_IGNORED },
};

static const struct field msr_fields[] = {
	FIELD(register_body, addr, .flags = REQUIRED),
	FIELD(register_body, bitmap, .flags = REQUIRED),
	{ .flags = OTHERS_IGNORED },
};

struct list {
	void *items;
	size_t count;
};

struct builder {
	struct list cpuid;
	struct list msrs;
	struct list capabilities;
	struct vmm_cpuid_modifier leaf; /* the one whose registers are being read */
};

static int append(struct list *list, const void *item, size_t size, struct vmm_error *error)
{
	char *items = reallocarray(list->items, list->count + 1, size);

	if (!items)
		return error_no_memory(error);
	memcpy(items + list->count++ * size, item, size);
	list->items = items;
	return 0;
}

static bool parse_digits(const char *text, int base, uint32_t *number)
{
	uint64_t value;
	bool is_valid = number_parse(text, base, UINT32_MAX, &value);

	*number = (uint32_t)value;
	return is_valid;
}

static int parse_number(const char *key, const char *text, uint32_t *number, struct vmm_error *error)
{
	if ((strncmp(text, "0x", 2) == 0 && parse_digits(text + 2, 16, number)) ||
	    (strncmp(text, "0b", 2) == 0 && parse_digits(text + 2, 2, number)))
		return 0;
	return error_field(error, key, EINVAL, "\"%.64s\" is not a 32-bit number that starts with 0x or 0b", text);
}

/* The last character is bit 0. An x leaves its bit as it is, and so do the high bits that are left out. */
static int parse_bitmap(const char *text, size_t width, uint64_t *mask, uint64_t *value, struct vmm_error *error)
{
	size_t bits = 0;

	*mask = *value = 0;
	for (const char *c = text + (strncmp(text, "0b", 2) == 0 ? 2 : 0); *c; c++) {
		if (*c == '_')
			continue;
		if (!strchr("01x", *c) || ++bits > width)
			return error_field(error, "bitmap", EINVAL, "\"%.96s\" is not up to %zu of 0, 1 and x", text,
					   width);
		*mask = *mask << 1 | (*c != 'x');
		*value = *value << 1 | (*c == '1');
	}
	return 0;
}

static int add_register(void *context, json_t *item, struct vmm_error *error)
{
	struct builder *builder = context;
	struct vmm_cpuid_modifier modifier = builder->leaf;
	struct register_body body;
	uint64_t mask;
	uint64_t value;
	int result = schema_decode(register_fields, item, &body, error);

	if (!result)
		result = parse_bitmap(body.bitmap, 32, &mask, &value, error);
	if (result)
		return result;
	modifier.reg = body.reg;
	modifier.mask = (uint32_t)mask;
	modifier.value = (uint32_t)value;
	return append(&builder->cpuid, &modifier, sizeof(modifier), error);
}

static int add_leaf(void *context, json_t *item, struct vmm_error *error)
{
	struct builder *builder = context;
	struct leaf_body body;
	int result = schema_decode(leaf_fields, item, &body, error);

	if (!result)
		result = parse_number("leaf", body.leaf, &builder->leaf.leaf, error);
	if (!result)
		result = parse_number("subleaf", body.subleaf, &builder->leaf.subleaf, error);
	if (result)
		return result;
	builder->leaf.flags = body.flags;
	return schema_each("modifiers", body.modifiers, add_register, builder, error);
}

static int add_msr(void *context, json_t *item, struct vmm_error *error)
{
	struct builder *builder = context;
	struct vmm_msr_modifier modifier;
	struct register_body body;
	uint32_t addr;
	int result = schema_decode(msr_fields, item, &body, error);

	if (!result)
		result = parse_number("addr", body.addr, &addr, error);
	if (!result)
		result = parse_bitmap(body.bitmap, 64, &modifier.mask, &modifier.value, error);
	if (result)
		return result;
	modifier.addr = addr;
	return append(&builder->msrs, &modifier, sizeof(modifier), error);
}

static int add_capability(void *context, json_t *item, struct vmm_error *error)
{
	struct builder *builder = context;
	struct vmm_kvm_capability capability;
	const char *text = json_string_value(item);

	if (!text)
		return schema_mismatch("a string", item, error);
	capability.required = text[0] != '!';
	if (!parse_digits(capability.required ? text : text + 1, 10, &capability.number))
		return error_set(error, EINVAL, "\"%.64s\" is not a capability's number, such as \"7\" or \"!7\"",
				 text);
	return append(&builder->capabilities, &capability, sizeof(capability), error);
}

int put_cpu(struct call *call, struct vmm_error *error)
{
	struct cpu_template_body body = { 0 };
	struct builder builder = { 0 };
	int result = schema_decode(cpu_template_fields, call->body, &body, error);

	if (!result)
		result = schema_each("cpuid_modifiers", body.cpuid_modifiers, add_leaf, &builder, error);
	if (!result)
		result = schema_each("msr_modifiers", body.msr_modifiers, add_msr, &builder, error);
	if (!result)
		result = schema_each("kvm_capabilities", body.kvm_capabilities, add_capability, &builder, error);
	if (!result) {
		struct vmm_cpu cpu = {
			.size = sizeof(cpu),
			.cpuid_modifiers = builder.cpuid.items,
			.cpuid_modifier_count = builder.cpuid.count,
			.msr_modifiers = builder.msrs.items,
			.msr_modifier_count = builder.msrs.count,
			.kvm_capabilities = builder.capabilities.items,
			.kvm_capability_count = builder.capabilities.count,
		};

		result = vmm_set_cpu(call->api->vm, &cpu, error);
	}
	free(builder.cpuid.items);
	free(builder.msrs.items);
	free(builder.capabilities.items);
	return result;
}
