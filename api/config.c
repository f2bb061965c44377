/*
 * Each section of a configuration is the body of a route, and goes through that route's handler.
 *
 * PUT /vm/config is all or nothing, and the library has no way to take a device away. So the new configuration is
 * built on a new handle, which replaces the old one only once all is well.
 */
#include "api/config.h"

#include "api/logger.h"
#include "api/section.h"
#include "base/fd.h"

struct walk {
	struct api *api;
	const struct section *section;
};

static int put_section(void *context, json_t *body, struct vmm_error *error)
{
	const struct walk *walk = context;

	return walk->section->put(&(struct call){ .api = walk->api, .body = body }, error);
}

static int apply(struct api *api, json_t *document, struct vmm_error *error)
{
	struct field fields[SECTION_COUNT + 2] = {
		[SECTION_COUNT] = { "memory-hotplug", .type = FIELD_UNSUPPORTED, .reason = NO_MEMORY_HOTPLUG },
		{ .flags = OTHERS_IGNORED },
	};
	json_t *bodies[SECTION_COUNT] = { 0 };
	int result;

	for (size_t i = 0; i < SECTION_COUNT; i++)
		fields[i] = (struct field){ sections[i]->key, .offset = (uint16_t)(i * sizeof(json_t *)), FIELD_JSON };
	result = schema_decode(fields, document, bodies, error);

	for (size_t i = 0; i < SECTION_COUNT && !result; i++) {
		struct walk walk = { api, sections[i] };

		if (sections[i]->is_list)
			result = schema_each(sections[i]->key, bodies[i], put_section, &walk, error);
		else if (bodies[i])
			result = schema_within(sections[i]->key, put_section(&walk, bodies[i], error), error);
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

/* Returns NULL to leave the key out. */
static json_t *encode_section(const struct section *section, const struct vmm_config *config)
{
	const void *item = section_item(section, config, 0);
	json_t *list;

	if (!item && section->shown_only_if_set)
		return NULL;
	if (!section->is_list)
		return section->encode ? section->encode(item) : schema_encode(section->fields, item);
	list = json_array();
	for (size_t i = 1; item; item = section_item(section, config, i++))
		json_array_append_new(list, schema_encode(section->fields, item));
	return list;
}

json_t *config_encode(const struct vmm_config *config)
{
	json_t *object = json_object();

	for (size_t i = 0; i < SECTION_COUNT; i++) {
		json_t *value = encode_section(sections[i], config);

		if (value)
			json_object_set_new(object, sections[i]->key, value);
	}
	json_object_set_new(object, "memory-hotplug", json_null()); /* as in Firecracker's reply */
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
