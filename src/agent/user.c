/* Reads the files itself, since a static program cannot load the image's name services. */
#include <grp.h>
#include <pwd.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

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

const char *user_home(uid_t uid)
{
	const struct passwd *account;
	char number[16];

	snprintf(number, sizeof(number), "%u", uid);
	account = find_account(number);
	return account ? account->pw_dir : "/";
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
			user->id.gid = group->gr_gid;
		for (char **other = group->gr_mem; member && *other; other++)
			if (!strcmp(*other, member) && user->group_count < ARRAY_SIZE(user->groups))
				user->groups[user->group_count++] = group->gr_gid;
	}
	fclose(file);
	return found;
}

/* Tools keep their caches there, so a user whom the image gives no home gets one. */
static void set_home(const struct passwd *account, struct owner id)
{
	char own[sizeof("/home/4294967295")];
	const char *home = account ? account->pw_dir : "/";
	struct place place;

	if (getenv("HOME"))
		return;
	if (id.uid && (*home != '/' || !strcmp(home, "/") || !strcmp(home, "/nonexistent"))) {
		snprintf(own, sizeof(own), "/home/%u", id.uid);
		home = own;
	}
	setenv("HOME", home, 0);
	if (!id.uid || !access(home, F_OK) ||
	    place_open(&place, home, PLACE_CREATE | PLACE_FOLLOW, OWNER_CALLER, NULL) < 0)
		return;
	if (!mkdirat(place.parent, place.name, 0755))
		place_give(place.parent, place.name, id);
	close(place.parent);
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
		user->id.uid = account->pw_uid;
		user->id.gid = account->pw_gid;
		setenv("USER", account->pw_name, 0);
		setenv("LOGNAME", account->pw_name, 0);
	} else if (parse_id(name, &user->id.uid)) {
		user->id.gid = user->id.uid;
	} else {
		return error_set(error, ENOENT, "--user: the image's /etc/passwd has no \"%s\"; give a number", name);
	}
	if (group && !parse_id(group, &user->id.gid) && !read_groups(group, NULL, user))
		return error_set(error, ENOENT, "--user: the image's /etc/group has no \"%s\"; give a number", group);
	if (!group && account && user->id.uid)
		read_groups(NULL, account->pw_name, user);
	set_home(account, user->id);
	return 0;
}
