/* Starting a VMM in a jail. The caller is root and has one thread. */
#pragma once

#include <sys/resource.h>

#include "jail/cgroup.h"

struct jail_limit {
	bool given;
	rlim_t value;
};

struct jail {
	const char *id;
	const char *name;      /* of the executable in the jail, and of the folder and cgroup that hold all its jails */
	const char *exec_file; /* is copied in; NULL runs this executable from where it is */
	const char *base;
	uid_t uid;
	gid_t gid;
	const char *netns; /* the path of a network namespace to join */
	bool new_net_ns;
	bool new_pid_ns;
	bool daemonize;
	struct cgroup_settings cgroup;
	const char *parent_cgroup;
	const char *cgroup_pool;
	struct jail_limit open_files;
	struct jail_limit file_size;
	char **arguments; /* for the VMM; ends with NULL */
};

/* With new_pid_ns or daemonize, returns 0 once a child has become the VMM. Otherwise the caller itself becomes it.
 * After a failure nothing that it made is left, and the caller can only exit. */
int jail_start(const struct jail *jail, struct vmm_error *error);
