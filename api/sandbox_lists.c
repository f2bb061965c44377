#include "api/sandbox_lists.h"

#include <string.h>

static const struct field mount_fields[] = {
	FIELD(vmm_mount, host_path, .flags = REQUIRED),
	FIELD(vmm_mount, guest_path, .flags = REQUIRED),
	FIELD(vmm_mount, read_only),
	FIELD(vmm_mount, size_mib),
	FIELD(vmm_mount, no_dirsync),
	{ 0 },
};

/* To the library an empty list is not the same as none: an empty "allow" allows nothing. */
static int make_empty(struct strings *strings, struct vmm_error *error)
{
	strings->items = (char **)calloc(1, sizeof(*strings->items));
	return strings->items ? 0 : error_no_memory(error);
}

/* name is NULL, or makes the string "NAME=VALUE". */
static int add_string(struct strings *strings, const char *name, const json_t *value, struct vmm_error *error)
{
	if (!json_is_string(value))
		return schema_mismatch("a string", value, error);
	return strings_add(strings, error, "%s%s%s", name ? name : "", name ? "=" : "", json_string_value(value));
}

static int add_item(void *strings, json_t *item, struct vmm_error *error)
{
	return add_string(strings, NULL, item, error);
}

int decode_strings(const char *key, json_t *list, struct strings *strings, struct vmm_error *error)
{
	int result = list ? make_empty(strings, error) : 0;

	return result < 0 ? result : schema_each(key, list, add_item, strings, error);
}

static int add_variables(json_t *object, struct strings *strings, struct vmm_error *error)
{
	const char *name;
	json_t *value;
	int result = make_empty(strings, error);

	if (result < 0)
		return result;
	json_object_foreach(object, name, value) {
		if (!*name || strchr(name, '='))
			return error_set(error, EINVAL, "\"%.64s\" cannot be the name of a variable", name);
		result = add_string(strings, name, value, error);
		if (result < 0)
			return schema_within(name, result, error);
	}
	return 0;
}

int decode_environment(json_t *env, struct strings *strings, struct vmm_error *error)
{
	if (!env || json_is_array(env))
		return decode_strings("env", env, strings, error);
	if (!json_is_object(env))
		return schema_within("env", schema_mismatch("an object or a list", env, error), error);
	return schema_within("env", add_variables(env, strings, error), error);
}

static int add_mount(void *mounts, json_t *item, struct vmm_error *error)
{
	struct vmm_mount mount = { .size = sizeof(mount) };
	int result = schema_decode(mount_fields, item, &mount, error);

	return result < 0 ? result : mount_list_add(mounts, &mount, error);
}

int decode_mounts(const char *key, json_t *list, struct mount_list *mounts, struct vmm_error *error)
{
	return schema_each(key, list, add_mount, mounts, error);
}
