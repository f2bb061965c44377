/*
 * Each section of a configuration is the body of a route, and goes through that route's handler.
 *
 * PUT /vm/config is all or nothing, and the library has no way to take a device away. So the new configuration is
 * built on a new handle, which replaces the old one only once all is well.
 */
#include "api/config.h"

#include "api/handlers.h"
#include "api/logger.h"
#include "base/fd.h"
#include "base/token_bucket.h"

struct section {
	const char *key;
	handler_t *put;
	bool is_list;
};

static handler_t put_cpu_or_path;

/* In the order in which they are applied. */
static const struct section sections[] = {
	{ "logger", put_logger, false },
	{ "metrics", put_metrics, false },
	{ "machine-config", put_machine, false },
	{ "cpu-config", put_cpu_or_path, false },
	{ "boot-source", put_boot_source, false },
	{ "serial", put_serial, false },
	{ "drives", put_drive, true },
	{ "network-interfaces", put_net, true },
	{ "vsock", put_vsock, false },
	{ "balloon", put_balloon, false },
	{ "mmds-config", put_metadata_config, false },
	{ "entropy", put_entropy, false },
	{ "pmem", put_pmem, true },
	{ "snapshot", load_snapshot, false },
};

struct walk {
	struct api *api;
	const struct section *section;
};

static int put_cpu_or_path(struct call *call, struct vmm_error *error)
{
	const char *path = json_string_value(call->body);
	json_auto_t *template = NULL;
	int result;

	if (!path)
		return put_cpu(call, error);
	result = document_load(path, DOCUMENT_MAX_FILE_BYTES, DOCUMENT_SETTINGS, &template, error);
	return result < 0 ? result : put_cpu(&(struct call){ .api = call->api, .body = template }, error);
}

static int put_section(void *context, json_t *body, struct vmm_error *error)
{
	const struct walk *walk = context;

	return walk->section->put(&(struct call){ .api = walk->api, .body = body }, error);
}

static int apply(struct api *api, json_t *document, struct vmm_error *error)
{
	struct field fields[ARRAY_SIZE(sections) + 2] = {
		[ARRAY_SIZE(sections)] = { "memory-hotplug", .type = FIELD_UNSUPPORTED, .reason = NO_MEMORY_HOTPLUG },
		{ .flags = OTHERS_IGNORED },
	};
	json_t *bodies[ARRAY_SIZE(sections)] = { 0 };
	int result;

	for (size_t i = 0; i < ARRAY_SIZE(sections); i++)
		fields[i] = (struct field){ sections[i].key, .offset = (uint16_t)(i * sizeof(json_t *)), FIELD_JSON };
	result = schema_decode(fields, document, bodies, error);

	for (size_t i = 0; i < ARRAY_SIZE(sections) && !result; i++) {
		struct walk walk = { api, &sections[i] };

		if (sections[i].is_list)
			result = schema_each(sections[i].key, bodies[i], put_section, &walk, error);
		else if (bodies[i])
			result = schema_within(sections[i].key, put_section(&walk, bodies[i], error), error);
	}
	return result;
}

int config_run_file(struct api *api, const char *path, struct vmm_error *error)
{
	json_auto_t *document = NULL;
	int result = document_load(path, DOCUMENT_MAX_FILE_BYTES, DOCUMENT_SETTINGS, &document, error);

	if (result < 0)
		return result;
	result = apply(api, document, error);
	api_resume_if_owed(api);
	if (!result && api_started(api))
		return 0;
	if (!result && !vmm_get_config(api->vm)->boot)
		result = error_set(error, EINVAL, "give either boot-source or snapshot");
	if (result < 0)
		return error_prefix(error, schema_name_field(result, error), "%s", path);
	return schema_name_field(api_start(api, NULL, error), error);
}

json_t *config_encode(const struct vmm_config *config)
{
	static const struct vmm_boot no_boot = { .kernel_image_path = "" };
	const struct vmm_serial *serial = config->serial;
	json_t *drives = json_array();
	json_t *nets = json_array();
	json_t *pmems = json_array();
	json_t *object = json_object();

	for (const struct vmm_drive *const *drive = config->drives; *drive; drive++)
		json_array_append_new(drives, schema_encode(drive_fields, *drive));
	for (const struct vmm_net *const *net = config->nets; *net; net++)
		json_array_append_new(nets, schema_encode(net_fields, *net));
	for (const struct vmm_pmem *const *pmem = config->pmems; *pmem; pmem++)
		json_array_append_new(pmems, schema_encode(pmem_fields, *pmem));

	json_object_set_new(object, "boot-source", schema_encode(boot_fields, config->boot ? config->boot : &no_boot));
	json_object_set_new(object, "machine-config", schema_encode(machine_fields, config->machine));
	json_object_set_new(object, "drives", drives);
	json_object_set_new(object, "network-interfaces", nets);
	json_object_set_new(object, "pmem", pmems);
	json_object_set_new(object, "vsock", schema_encode(vsock_fields, config->vsock));
	json_object_set_new(object, "entropy", schema_encode(entropy_fields, config->entropy));
	json_object_set_new(object, "balloon", schema_encode(balloon_fields, config->balloon));
	json_object_set_new(object, "mmds-config", metadata_config_encode(config->mmds));
	if (serial && (serial->serial_out_path || token_bucket_enabled(&serial->rate_limiter)))
		json_object_set_new(object, "serial", schema_encode(serial_fields, serial));
	/* Firecracker's reply has these, and they are null there too. */
	json_object_set_new(object, "cpu-config", json_null());
	json_object_set_new(object, "logger", json_null());
	json_object_set_new(object, "metrics", json_null());
	json_object_set_new(object, "memory-hotplug", json_null());
	return object;
}

int get_config(struct call *call, struct vmm_error *error)
{
	return call_reply(call, config_encode(call_config(call)), error);
}

/* Puts a new handle, configured by the document, in the place of api->vm. On failure nothing has changed. */
static int replace(struct api *api, json_t *document, struct vmm_error *error)
{
	struct vmm *old = api->vm;
	bool had_machine = api->machine_set;
	bool had_metrics = api->metrics.fd >= 0;
	struct logger_settings logger;
	int result = logger_copy(&logger, error);

	if (result < 0)
		return result;
	api->machine_set = false;
	result = api_new_vm(api, &api->vm, error);
	if (!result)
		result = apply(api, document, error);

	if (!result) {
		vmm_destroy(old);
		fd_close(&logger.fd);
	} else {
		if (api->vm != old)
			vmm_destroy(api->vm);
		api->vm = old;
		api->machine_set = had_machine;
		logger_adopt(&logger);
		if (!had_metrics)
			metrics_close(&api->metrics);
	}
	api_note_vsock(api);
	return result;
}

/* Lets go of the images, taps and socket in use, then tries again; after a failure it takes them back. */
static int replace_after_release(struct api *api, json_t *document, struct vmm_error *error)
{
	const struct vmm_config *config = vmm_get_config(api->vm);
	json_auto_t *earlier = config_encode(config);
	struct vmm_error lost;
	struct vmm *bare = NULL;
	int result = api_new_vm(api, &bare, error);

	if (!config->boot)
		json_object_del(earlier, "boot-source");
	if (!api->machine_set)
		json_object_del(earlier, "machine-config");
	if (!result && config->cpu)
		result = vmm_set_cpu(bare, config->cpu, error);
	if (result < 0 || !earlier) {
		vmm_destroy(bare);
		return result < 0 ? result : error_no_memory(error);
	}
	vmm_destroy(api->vm);
	api->vm = bare;

	result = replace(api, document, error);
	if (result < 0 && apply(api, earlier, &lost) < 0)
		return error_prefix(error, result, "the earlier configuration is lost (%.200s), and", lost.message);
	return result;
}

int put_config(struct call *call, struct vmm_error *error)
{
	int result = replace(call->api, call->body, error);

	if (result == -EBUSY || result == -EADDRINUSE || result == -EAGAIN)
		result = replace_after_release(call->api, call->body, error);
	return result;
}
