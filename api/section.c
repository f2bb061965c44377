#include "api/section.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "api/firecracker.h"
#include "base/token_bucket.h"

static int put_cpu_or_path(struct call *call, struct vmm_error *error)
{
	const char *path = json_string_value(call->body);
	json_auto_t *cpu_template = NULL;
	int result;

	if (!path)
		return put_cpu(call, error);
	result = document_load(path, DOCUMENT_MAX_FILE_BYTES, DOCUMENT_SETTINGS, &cpu_template, error);
	return result < 0 ? result : put_cpu(&(struct call){ .api = call->api, .body = cpu_template }, error);
}

static json_t *encode_boot(const void *boot)
{
	static const struct vmm_boot no_boot = { .kernel_image_path = "" };

	return schema_encode(boot_fields, boot ? boot : &no_boot);
}

static json_t *encode_serial(const void *config)
{
	const struct vmm_serial *serial = config;

	if (as_firecracker()) /* whose clients refuse a key that its schema lacks */
		return NULL;
	if (!serial || !(serial->serial_out_path || serial->when_full || token_bucket_enabled(&serial->rate_limiter)))
		return NULL;
	return schema_encode(serial_fields, serial);
}

static json_t *encode_mmds(const void *mmds)
{
	return metadata_config_encode(mmds);
}

static void summarize_mmds(const void *config, struct summary *summary)
{
	const struct vmm_mmds *mmds = config;

	summary_set(summary, "metadata", "%s: %s", mmds->network_interfaces, mmds->ipv4_address);
}

/* The sections that are not devices. */

const struct section logger_section = { .key = "logger", .put = put_logger, .stage = STAGE_OUTPUT };
const struct section metrics_section = { .key = "metrics", .put = put_metrics, .stage = STAGE_OUTPUT };
const struct section cpu_section = { .key = "cpu-config", .put = put_cpu_or_path };

const struct section machine_section = {
	.key = "machine-config",
	.put = put_machine,
	.fields = machine_fields,
	.view_offset = offsetof(struct vmm_config, machine),
};

const struct section boot_section = {
	.key = "boot-source",
	.put = put_boot_source,
	.encode = encode_boot,
	.view_offset = offsetof(struct vmm_config, boot),
};

const struct section serial_section = {
	.key = "serial",
	.put = put_serial,
	.encode = encode_serial,
	.view_offset = offsetof(struct vmm_config, serial),
};

const struct section mmds_section = {
	.key = "mmds-config",
	.put = put_metadata_config,
	.encode = encode_mmds,
	.summarize = summarize_mmds,
	.view_offset = offsetof(struct vmm_config, mmds),
};

const struct section snapshot_section = {
	.key = "snapshot",
	.put = load_snapshot,
	.stage = STAGE_START,
	.shown_only_if_set = true,
};

#define LIST_SECTION(section) &(section),
const struct section *const sections[SECTION_COUNT] = { SECTIONS(LIST_SECTION) };

static const void *pointer_at(const void *object, size_t offset)
{
	const void *pointer;

	memcpy((void *)&pointer, (const char *)object + offset, sizeof(pointer));
	return pointer;
}

const void *section_item(const struct section *section, const struct vmm_config *config, size_t index)
{
	const void *member = section->view_offset ? pointer_at(config, section->view_offset) : NULL;

	if (section->is_list && member)
		return pointer_at(member, index * sizeof(void *));
	return index ? NULL : member;
}

const char *section_item_id(const struct section *section, const void *item)
{
	return pointer_at(item, section->fields[0].offset);
}

const void *section_find(const struct section *section, const struct call *call)
{
	const struct vmm_config *config = call_config(call);

	for (size_t i = 0;; i++) {
		const void *item = section_item(section, config, i);

		if (!item || strcmp(section_item_id(section, item), call->id) == 0)
			return item;
	}
}

void summary_set(struct summary *summary, const char *kind, const char *format, ...)
{
	va_list arguments;

	summary->kind = kind;
	va_start(arguments, format);
	vsnprintf(summary->text, sizeof(summary->text), format, arguments);
	va_end(arguments);
}

int refuse_unplug(UNUSED struct call *call, struct vmm_error *error)
{
	return error_set(error, ENOTSUP, "removing a device needs PCI hot-plug, which is not supported");
}
