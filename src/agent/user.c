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

static bool find_group(const char *name, gid_t *id)
{
	FILE *file = fopen("/etc/group", "re");
	const struct group *group;

	if (!file)
		return false;
	while ((group = fgetgrent(file)) && strcmp(group->gr_name, name) != 0)
		;
	fclose(file);
	if (group)
		*id = group->gr_gid;
	return group != NULL;
}

static bool has_member(const struct group *group, const char *name)
{
	for (char **member = group->gr_mem; *member; member++)
		if (!strcmp(*member, name))
			return true;
	return false;
}

static int add_memberships(const char *name, struct user *user, struct vmm_error *error)
{
	FILE *file = fopen("/etc/group", "re");
	const struct group *group;
	int result = 0;

	if (!file)
		return 0;
	while (!result && (group = fgetgrent(file))) {
		if (group->gr_gid == user->id.gid || !has_member(group, name))
			continue;
		if (user->group_count < ARRAY_SIZE(user->groups))
			user->groups[user->group_count++] = group->gr_gid;
		else
			result = error_set(error, E2BIG, "--user: \"%s\" is in more than %zu groups", name,
					   user->group_count);
	}
	fclose(file);
	return result;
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

int user_find(const char *text, bool is_container, struct user *user, struct vmm_error *error)
{
	AUTO_FREE char *copy = strdup(text);
	char *group = copy;
	const char *name = strsep(&group, ":");
	const struct passwd *account;

	if (!name)
		return error_no_memory(error);
	/* As in Docker, either half may be empty. */
	name = *name ? name : "0";
	group = group && *group ? group : NULL;
	account = find_account(name);
	*user = (struct user){ 0 };
	if (account)
		user->id = (struct owner){ account->pw_uid, account->pw_gid };
	else if (parse_id(name, &user->id.uid))
		user->id.gid = is_container ? 0 : user->id.uid; /* many images give their files to group 0 for this */
	else
		return error_set(error, ENOENT, "--user: the image's /etc/passwd has no \"%s\"; give a number", name);
	if (group && !parse_id(group, &user->id.gid) && !find_group(group, &user->id.gid))
		return error_set(error, ENOENT, "--user: the image's /etc/group has no \"%s\"; give a number", group);
	if (account && !is_container) {
		setenv("USER", account->pw_name, 0);
		setenv("LOGNAME", account->pw_name, 0);
	}
	set_home(account, user->id);
	/* So that a setgid program cannot shed the user's own group. */
	user->groups[user->group_count++] = user->id.gid;
	return account && !group ? add_memberships(account->pw_name, user, error) : 0;
}
