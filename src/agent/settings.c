#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "agent/agent.h"
#include "agent/tree.h"

static int keep(char *kept, size_t room, const char *text, struct vmm_error *error)
{
	if (!text)
		return 0;
	if (strlen(text) >= room)
		return error_set(error, E2BIG, "\"%.40s...\" is too long", text);
	memcpy(kept, text, strlen(text) + 1);
	return 0;
}

int settings_add_default(struct shared *shared, const char *variable, struct vmm_error *error)
{
	size_t used = shared->environment_size;
	int result = keep(shared->environment + used, sizeof(shared->environment) - used, variable, error);

	if (!result)
		shared->environment_size += strlen(variable) + 1;
	return result;
}

static int replace(char **string, const struct frame *frame, struct vmm_error *error)
{
	free(*string);
	*string = strndup(frame->payload, frame->length);
	return *string ? 0 : error_no_memory(error);
}

static int append(struct words *words, const struct frame *frame, struct vmm_error *error)
{
	char **items = reallocarray((void *)words->items, words->count + 2, sizeof(char *));

	if (!items)
		return error_no_memory(error);
	words->items = items;
	items[words->count] = items[words->count + 1] = NULL;
	return replace(&items[words->count++], frame, error);
}

int settings_take(struct settings *settings, const struct frame *frame, struct vmm_error *error)
{
	switch (frame->type) {
	case FRAME_USER:
		return replace(&settings->user_name, frame, error);
	case FRAME_WORKDIR:
		return replace(&settings->workdir, frame, error);
	case FRAME_ENV:
		return append(&settings->environment, frame, error);
	case FRAME_ARGUMENT:
		return append(&settings->arguments, frame, error);
	case FRAME_EXCLUDE:
		return append(&settings->patterns, frame, error);
	case FRAME_ITEM:
		return items_append(&settings->items, frame, error);
	case FRAME_MIRROR:
		settings->mirror = true;
		return 0;
	case FRAME_PROCESS_ONE:
		settings->is_process_one = true;
		return 0;
	default:
		return 1;
	}
}

static int keep_as_defaults(const struct settings *settings, struct shared *shared, struct vmm_error *error)
{
	int result = keep(shared->user, sizeof(shared->user), settings->user_name, error);

	if (!result)
		result = keep(shared->workdir, sizeof(shared->workdir), settings->workdir, error);
	for (size_t i = 0; i < settings->environment.count && !result; i++)
		result = settings_add_default(shared, settings->environment.items[i], error);
	return result;
}

static int set_environment(const struct settings *settings, struct shared *shared, struct vmm_error *error)
{
	char hostname[HOST_NAME_MAX + 1];
	bool failed = false;

	clearenv();
	if (shared->is_container && !gethostname(hostname, sizeof(hostname)))
		failed = setenv("HOSTNAME", hostname, 1) != 0;
	for (size_t at = 0; at < shared->environment_size; at += strlen(shared->environment + at) + 1)
		failed |= putenv(shared->environment + at) != 0;
	for (size_t i = 0; i < settings->environment.count; i++)
		failed |= putenv(settings->environment.items[i]) != 0;
	return failed ? error_no_memory(error) : 0;
}

/* The working directory is the user's if it is made for them, or is the one that we chose. A share or a
 * volume keeps its owner. */
static int enter_workdir(const char *path, bool is_container, struct owner owner, struct vmm_error *error)
{
	bool is_ours = !is_container && !strcmp(path, DEFAULT_WORKDIR);
	struct place place;

	if (chdir(path) < 0) {
		int result = place_open(&place, path, PLACE_CREATE | PLACE_FOLLOW, owner, error);

		if (result < 0)
			return error_prefix(error, result, "--workdir");
		is_ours |= !mkdirat(place.parent, place.name, 0755);
		close(place.parent);
		if (chdir(path) < 0)
			return error_errno(error, "--workdir: the guest cannot enter \"%s\"", path);
	}
	if (is_ours && owner.uid && !tree_is_mount_point(AT_FDCWD, ".") && chown(".", owner.uid, owner.gid) < 0)
		return error_errno(error, "--workdir: the guest cannot give \"%s\" to the user", path);
	return 0;
}

int settings_apply(struct settings *settings, struct shared *shared, struct vmm_error *error)
{
	const char *user = *shared->user ? shared->user : "0";
	const char *workdir = *shared->workdir ? shared->workdir : DEFAULT_WORKDIR;
	int result;

	if (settings->are_applied || settings->items)
		return 0;
	settings->are_applied = true;
	result = set_environment(settings, shared, error);
	if (!result)
		result = user_find(settings->user_name ? settings->user_name : user, shared->is_container,
				   &settings->user, error);
	if (!result)
		result = enter_workdir(settings->workdir ? settings->workdir : workdir, shared->is_container,
				       settings->user.id, error);
	if (!result && settings->become_defaults)
		result = keep_as_defaults(settings, shared, error);
	return result;
}

static void free_words(struct words *words)
{
	for (size_t i = 0; i < words->count; i++)
		free(words->items[i]);
	free((void *)words->items);
}

void settings_clear(struct settings *settings)
{
	clearenv();
	free(settings->user_name);
	free(settings->workdir);
	free_words(&settings->environment);
	free_words(&settings->arguments);
	free_words(&settings->patterns);
	items_free(settings->items);
	*settings = (struct settings){ 0 };
}
