/* Reads the files itself, since a static program cannot load the image's name services. */
#include <grp.h>
#include <pwd.h>
#include <stdio.h>
#include <string.h>

#include "agent/agent.h"

static bool parse_id(const char *text, uint32_t *id)
{
	char *end;
	unsigned long value = strtoul(text, &end, 10);

	*id = (uint32_t)value;
	return *text >= '0' && *text <= '9' && !*end && value < UINT32_MAX;
}

static const struct passwd *find_account(const char *name)
{
	FILE *file = fopen("/etc/passwd", "re");
	const struct passwd *account;
	uint32_t id;
	bool numeric = parse_id(name, &id);

	if (!file)
		return NULL;
	while ((account = fgetpwent(file)) && (numeric ? account->pw_uid != id : strcmp(account->pw_name, name) != 0))
		;
	fclose(file);
	return account;
}

/* Sets the group that is named, or else adds those of which member is one. Returns whether there was such a name. */
static bool read_groups(const char *name, const char *member, struct user *user)
{
	FILE *file = fopen("/etc/group", "re");
	const struct group *group;
	bool found = false;

	if (!file)
		return false;
	while (!found && (group = fgetgrent(file))) {
		found = name && !strcmp(group->gr_name, name);
		if (found)
			user->gid = group->gr_gid;
		for (char **other = group->gr_mem; member && *other; other++)
			if (!strcmp(*other, member) && user->group_count < ARRAY_SIZE(user->groups))
				user->groups[user->group_count++] = group->gr_gid;
	}
	fclose(file);
	return found;
}

int user_find(const char *text, struct user *user, struct vmm_error *error)
{
	AUTO_FREE char *copy = strdup(text);
	char *group = copy;
	const char *name = strsep(&group, ":");
	const struct passwd *account;

	if (!name)
		return error_no_memory(error);
	account = find_account(name);
	*user = (struct user){ 0 };
	if (account) {
		user->uid = account->pw_uid;
		user->gid = account->pw_gid;
		setenv("HOME", account->pw_dir, 0);
		setenv("USER", account->pw_name, 0);
		setenv("LOGNAME", account->pw_name, 0);
	} else if (parse_id(name, &user->uid)) {
		user->gid = user->uid;
		setenv("HOME", "/", 0);
	} else {
		return error_set(error, ENOENT, "--user: the image's /etc/passwd has no \"%s\"; give a number", name);
	}
	if (group && !parse_id(group, &user->gid) && !read_groups(group, NULL, user))
		return error_set(error, ENOENT, "--user: the image's /etc/group has no \"%s\"; give a number", group);
	if (!group && account && user->uid)
		read_groups(NULL, account->pw_name, user);
	return 0;
}
