#include "image/settings.h"

#include <fcntl.h>
#include <string.h>

#include "base/fd.h"
#include "image/limits.h"

static int parse_text(const json_t *value, const char *key, const char **text, struct vmm_error *error)
{
	*text = json_string_value(value);
	if (*text && strlen(*text) == json_string_length(value))
		return 0;
	return error_set(error, EINVAL, "its configuration's %s holds something that is not text", key);
}

static int parse_optional(const json_t *object, const char *key, const char **text, struct vmm_error *error)
{
	const json_t *value = json_object_get(object, key);

	if (!value || json_is_null(value) || (json_is_string(value) && !json_string_length(value)))
		return 0;
	return parse_text(value, key, text, error);
}

/* As in Docker, one string stands for a list of one. */
static int parse_list(const json_t *object, const char *key, const char ***list, struct vmm_error *error)
{
	const json_t *value = json_object_get(object, key);
	int result = 0;

	*list = calloc(json_array_size(value) + 2, sizeof(**list));
	if (!*list)
		return error_no_memory(error);
	if (!json_is_array(value))
		return parse_optional(object, key, *list, error);
	for (size_t i = 0; i < json_array_size(value) && !result; i++)
		result = parse_text(json_array_get(value, i), key, *list + i, error);
	return result;
}

int image_settings_parse(json_t *config, struct image_settings *settings, struct vmm_error *error)
{
	const json_t *object = json_object_get(config, "config");
	int result = parse_optional(object, "User", &settings->user, error);

	settings->owner = json_incref(config);
	result = result ?: parse_optional(object, "WorkingDir", &settings->workdir, error);
	result = result ?: parse_list(object, "Entrypoint", &settings->entrypoint, error);
	result = result ?: parse_list(object, "Cmd", &settings->command, error);
	return result ?: parse_list(object, "Env", &settings->environment, error);
}

int image_label_read(int fd, struct image_label *label, struct vmm_error *error)
{
	if (fd_read_at(fd, label, sizeof(*label), 0) < 0 ||
	    memcmp(label->magic, IMAGE_LABEL_MAGIC, sizeof(label->magic)))
		return error_set(error, EINVAL,
				 "it is no container image; for a root file system, use vmm image build and --root");
	if (label->config_size > IMAGE_MOST_JSON || label->id[SHA256_HEX_SIZE - 1] ||
	    strspn(label->id, "0123456789abcdef") != SHA256_HEX_SIZE - 1)
		return error_set(error, EINVAL, "its label is damaged");
	return 0;
}

static int read_config(int fd, struct image_settings *settings, struct vmm_error *error)
{
	AUTO_FREE char *text = NULL;
	json_auto_t *config = NULL;
	struct image_label label;
	int result = image_label_read(fd, &label, error);

	if (result < 0)
		return result;
	text = malloc(label.config_size + 1);
	if (!text)
		return error_no_memory(error);
	if (!fd_read_at(fd, text, label.config_size, label.config_offset))
		config = json_loadb(text, label.config_size, JSON_ALLOW_NUL, NULL);
	if (!config)
		return error_set(error, EINVAL, "its configuration is damaged");
	return image_settings_parse(config, settings, error);
}

int image_settings_read(const char *path, struct image_settings *settings, struct vmm_error *error)
{
	AUTO_CLOSE int fd = fd_open_file(path, O_RDONLY, error);

	return fd < 0 ? fd : error_prefix(error, read_config(fd, settings, error), "\"%s\"", path);
}

void image_settings_free(struct image_settings *settings)
{
	free(settings->entrypoint);
	free(settings->command);
	free(settings->environment);
	json_decref(settings->owner);
	*settings = (struct image_settings){ 0 };
}
