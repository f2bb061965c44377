#include "image/settings.h"

#include <stdio.h>
#include <string.h>

#include "base/image_label.h"

json_t *image_config_get(const json_t *object, const char *key)
{
	json_t *value = json_object_get(object, key);
	const char *other;

	if (value)
		return value;
	json_object_foreach((json_t *)object, other, value) {
		if (!strcasecmp(other, key))
			return value;
	}
	return NULL;
}

static int parse_text(const json_t *value, const char *key, const char **text, struct vmm_error *error)
{
	*text = json_string_value(value);
	if (*text && strlen(*text) == json_string_length(value))
		return 0;
	return error_set(error, EINVAL, "its configuration's %s holds something that is not text", key);
}

static int parse_optional(const json_t *object, const char *key, const char **text, struct vmm_error *error)
{
	const json_t *value = image_config_get(object, key);

	if (!value || json_is_null(value) || (json_is_string(value) && !json_string_length(value)))
		return 0;
	return parse_text(value, key, text, error);
}

/* As in Docker, one string stands for a list of one. */
static int parse_list(const json_t *object, const char *key, const char ***list, struct vmm_error *error)
{
	const json_t *value = image_config_get(object, key);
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

int image_settings_parse(const json_t *config, struct image_settings *settings, struct vmm_error *error)
{
	const json_t *object = image_config_get(config, "config");
	int result = parse_optional(object, "User", &settings->user, error);

	settings->volumes = image_config_get(object, "Volumes");
	result = result ?: parse_optional(object, "WorkingDir", &settings->workdir, error);
	result = result ?: parse_list(object, "Entrypoint", &settings->entrypoint, error);
	result = result ?: parse_list(object, "Cmd", &settings->command, error);
	return result ?: parse_list(object, "Env", &settings->environment, error);
}

static void put_words(FILE *stream, enum image_key key, const char *const *words)
{
	for (; *words; words++)
		fprintf(stream, "%c%s%c", key, *words, '\0');
}

int image_settings_encode(const struct image_settings *settings, char **text, size_t *size, struct vmm_error *error)
{
	const char *workdir = settings->workdir ? settings->workdir : "/";
	FILE *stream = open_memstream(text, size);
	bool failed;

	if (!stream)
		return error_no_memory(error);
	fprintf(stream, "%c%s%s%c", IMAGE_KEY_WORKDIR, *workdir == '/' ? "" : "/", workdir, '\0');
	put_words(stream, IMAGE_KEY_USER, (const char *[]){ settings->user, NULL });
	/* ENTRYPOINT [""] is how a Dockerfile takes back the entry point of its base. */
	if (*settings->entrypoint && (**settings->entrypoint || settings->entrypoint[1]))
		put_words(stream, IMAGE_KEY_ENTRYPOINT, settings->entrypoint);
	put_words(stream, IMAGE_KEY_COMMAND, settings->command);
	failed = ferror(stream);
	return fclose(stream) != 0 || failed ? error_no_memory(error) : 0;
}

void image_settings_free(struct image_settings *settings)
{
	free(settings->entrypoint);
	free(settings->command);
	free(settings->environment);
	*settings = (struct image_settings){ 0 };
}
