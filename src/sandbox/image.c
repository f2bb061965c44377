/* The settings of a container image, as `docker run` applies them. Its environment is a file that the agent reads. */
#include <fcntl.h>

#include "base/fd.h"
#include "base/image_label.h"
#include "sandbox/job.h"

int image_load_settings(struct vmm_sandbox *sandbox, const char *path, struct vmm_error *error)
{
	AUTO_CLOSE int fd = fd_open_file(path, O_RDONLY, error);

	if (fd < 0)
		return fd;
	return error_prefix(error, image_label_read_settings(fd, &sandbox->image_settings, error), "\"%s\"", path);
}

static const char *settings_of(const struct vmm_sandbox *sandbox)
{
	return sandbox->image_settings ? sandbox->image_settings : "";
}

void image_fill_in(const struct vmm_sandbox *sandbox, struct vmm_sandbox_options *options)
{
	if (!options->user)
		options->user = image_label_next(&(const char *){ settings_of(sandbox) }, IMAGE_KEY_USER);
	if (!options->workdir)
		options->workdir = image_label_next(&(const char *){ settings_of(sandbox) }, IMAGE_KEY_WORKDIR);
}

/* Adds them to words, unless that is NULL. Returns the new count. */
static size_t add_words(const struct vmm_sandbox *sandbox, enum image_key key, const char **words, size_t count)
{
	const char *cursor = settings_of(sandbox);

	for (const char *word; (word = image_label_next(&cursor, key)); count++)
		if (words)
			words[count] = word;
	return count;
}

int vmm_sandbox_image_command(const struct vmm_sandbox *sandbox, const char *entrypoint, const char *const *arguments,
			      char ***argv, struct vmm_error *error)
{
	size_t most = add_words(sandbox, IMAGE_KEY_ENTRYPOINT, NULL, add_words(sandbox, IMAGE_KEY_COMMAND, NULL, 1));
	AUTO_FREE const char **words = NULL;
	size_t argument_count = 0, count = 0;

	while (arguments && arguments[argument_count])
		argument_count++;
	words = calloc(most + argument_count + 1, sizeof(*words));
	if (!words)
		return error_no_memory(error);
	if (!entrypoint)
		count = add_words(sandbox, IMAGE_KEY_ENTRYPOINT, words, count);
	else if (*entrypoint)
		words[count++] = entrypoint;
	if (!entrypoint && !argument_count)
		add_words(sandbox, IMAGE_KEY_COMMAND, words, count);
	for (size_t i = 0; i < argument_count; i++)
		words[count++] = arguments[i];
	return job_copy_words(argv, words, "argv", error);
}
