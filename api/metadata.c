/* The host's side of the metadata service: its document and its settings. */
#include <stdio.h>
#include <string.h>

#include "api/handlers.h"

#define MAX_ID_LENGTH 64

struct settings {
	enum { V1, V2 } version;
	json_t *network_interfaces;
	const char *ipv4_address;
	bool imds_compat;
};

static const char *const version_names[] = { "V1", "V2", NULL };

static const struct field settings_fields[] = {
	FIELD(settings, version, .flags = NOT_NULL, .names = version_names),
	FIELD(settings, network_interfaces, .flags = REQUIRED),
	FIELD(settings, ipv4_address),
	FIELD(settings, imds_compat, .flags = NOT_NULL),
	{ 0 },
};

/* As the library takes them: with commas between them. */
struct interfaces {
	char ids[VMM_MAX_DEVICES * (MAX_ID_LENGTH + 1)];
};

int get_metadata(struct call *call, struct vmm_error *error)
{
	json_t *document = mmds_store_get(&call->api->metadata);

	return call_reply(call, document ? document : json_object(), error);
}

int put_metadata(struct call *call, struct vmm_error *error)
{
	int result = mmds_store_put(&call->api->metadata, call->body, error);

	call->too_large = result == -E2BIG;
	return result;
}

int patch_metadata(struct call *call, struct vmm_error *error)
{
	int result = mmds_store_patch(&call->api->metadata, call->body, error);

	call->too_large = result == -E2BIG;
	return result;
}

static int add_interface(void *context, json_t *item, struct vmm_error *error)
{
	struct interfaces *interfaces = context;
	size_t used = strlen(interfaces->ids);
	size_t room = sizeof(interfaces->ids) - used;
	const char *id = json_string_value(item);

	if (!id)
		return schema_mismatch("a string", item, error);
	if (!*id || strchr(id, ',') || strlen(id) > MAX_ID_LENGTH)
		return error_set(error, EINVAL, "\"%.*s\" is not an interface's id", MAX_ID_LENGTH, id);
	if ((size_t)snprintf(interfaces->ids + used, room, "%s%s", used ? "," : "", id) >= room)
		return error_set(error, EINVAL, "a VM has at most %d interfaces", VMM_MAX_DEVICES);
	return 0;
}

int put_metadata_config(struct call *call, struct vmm_error *error)
{
	struct interfaces interfaces = { "" };
	struct settings settings = { 0 };
	struct vmm_mmds mmds = { .size = sizeof(mmds), .network_interfaces = interfaces.ids };
	int result = schema_decode(settings_fields, call->body, &settings, error);

	if (!result)
		result = schema_each("network_interfaces", settings.network_interfaces, add_interface, &interfaces,
				     error);
	if (result < 0)
		return result;
	mmds.ipv4_address = settings.ipv4_address;
	mmds.version = settings.version == V2 ? 2 : 1;
	mmds.imds_compat = settings.imds_compat;
	call->deprecated = settings.version == V1;
	return vmm_set_mmds(call->api->vm, &mmds, error);
}

json_t *metadata_config_encode(const struct vmm_mmds *mmds)
{
	struct settings settings;
	json_t *interfaces;
	json_t *object;

	if (!mmds)
		return json_null();
	settings = (struct settings){
		.version = mmds->version == 2 ? V2 : V1,
		.ipv4_address = mmds->ipv4_address,
		.imds_compat = mmds->imds_compat,
	};
	object = schema_encode(settings_fields, &settings);
	interfaces = json_array();
	for (const char *id = mmds->network_interfaces; *id; id += *id == ',') {
		size_t length = strcspn(id, ",");

		json_array_append_new(interfaces, json_stringn(id, length));
		id += length;
	}
	json_object_set_new(object, "network_interfaces", interfaces);
	return object;
}
