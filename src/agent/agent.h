/* The guest's side of a sandbox. init.c is process 1. It forks a session for each connection. */
#pragma once

#include <limits.h>
#include <pthread.h>
#include <sys/ioctl.h>

#include "agent/lineage.h"
#include "agent/mounts.h"
#include "agent/protocol.h"
#include "base/place.h"

#define SCRATCH_DEVICE "/dev/vda"
#define DEFAULT_WORKDIR "/work"
#define DEFAULT_PATH "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
#define CGROUP_TOP "/sys/fs/cgroup"

struct item;

/* root.c: mounts the scratch disk, which needs no image. */
int root_prepare(struct vmm_error *error);

/* root.c: lays the scratch disk over the image, moves into the result and mounts what a userland expects. */
int root_assemble(const struct agent_root *root, struct vmm_error *error);

/* root.c: makes /dev/fd, /dev/stdin and their like, where they are missing. */
int root_link_streams(struct vmm_error *error);

/* identity.c: gives a new VM or clone its randomness, time, name and network. *earlier is what its template got, or
 * all zeros, and is then replaced. */
int identity_set(const struct agent_machine *machine, struct agent_machine *earlier, struct vmm_error *error);

/* etc.c: hosts, hostname, resolv.conf and mtab. The first runs once, at the boot; the second in each clone too. */
void etc_prepare(bool is_container);
void etc_describe(const struct agent_machine *machine, bool is_clone);

/* knobs.c: the kernel's settings in /proc and /sys. Each returns false with errno set. */
bool knob_write(int folder, const char *name, const char *text);
bool knob_set_oom_score(const char *score);

/* Takes NAME=VALUE. */
bool knob_set_sysctl(const char *line);

/* limits.c: sets the resource limits that every process inherits, and the sysctls. */
void limits_set(void);

/* user.c */
struct user {
	struct owner id;
	size_t group_count;
	gid_t groups[256];
};

/* Looks up USER[:GROUP] in the image, and sets HOME where it is not set. Outside a container, so are USER and LOGNAME.
 */
int user_find(const char *text, bool is_container, struct user *user, struct vmm_error *error);

/* The home directory in /etc/passwd, or else "/". It holds until the next look-up. */
const char *user_home(uid_t uid);

/* settings.c */

/* In memory that all sessions share. The defaults are what the image and the prepare request chose. */
struct shared {
	pthread_mutex_t turn_to_accept; /* process 1 leaves the next connection to a session that holds it */

	_Atomic bool is_stopping;
	_Atomic pid_t process_one; /* the last command that was made one, or 0 */
	bool is_container;         /* the root is a container image, and Docker's rules apply where ours differ */
	struct lineage lineage;
	struct agent_machine machine;
	char user[256];
	char workdir[PATH_MAX];
	struct mount_table mounts;
	size_t environment_size;
	char environment[2 * MIB]; /* one string after another */
};

struct words {
	char **items; /* ends with NULL, unless it is NULL */
	size_t count;
};

/* Those of the request at hand. They start zeroed. */
struct settings {
	char *user_name;
	char *workdir;
	struct words environment, arguments, patterns;
	struct item *items; /* of a container; then the environment is the whole one, and there are no defaults */
	bool mirror;
	bool is_process_one;
	bool become_defaults;
	bool are_applied;
	struct user user; /* once they are applied */
};

/* Adds NAME=VALUE to the default environment. */
int settings_add_default(struct shared *shared, const char *variable, struct vmm_error *error);

/* Returns 1 if the frame is no setting. */
int settings_take(struct settings *settings, const struct frame *frame, struct vmm_error *error);

/* Sets the environment, finds the user and enters the working directory. A second call does nothing. */
int settings_apply(struct settings *settings, struct shared *shared, struct vmm_error *error);

void settings_clear(struct settings *settings);

/* cgroup.c: the session's cgroup, which holds its command with all that it starts. A kernel may have none. */

/* Returns its directory, which is made if there is none, or -1. */
int cgroup_directory(void);

/* Makes it under this name instead, in place of an earlier command's. Returns the same, with errno set. */
int cgroup_make(const char *name);

/* Kills all that is in it, waits a while for that, and removes it. */
void cgroup_kill(void);

/* While it holds a process, returns a descriptor that gives POLLPRI when that may have changed; else -1. */
int cgroup_watch(void);

void cgroup_remove(void);

/* process_one.c */
struct process_one {
	bool is_wanted; /* the new command is to be one */
	int fd;         /* else a pidfd of the one that it joins, or -1 */
	char workdir[PATH_MAX];
};

/* Before the clone, for which it returns the flags; then in the child, where false comes with errno; then after it. */
uint64_t process_one_begin(struct process_one *one, bool is_wanted, const struct shared *shared);
bool process_one_enter(const struct process_one *one);
void process_one_end(struct process_one *one, pid_t child, struct shared *shared);

/* launch.c */
struct command {
	const struct settings *settings;
	struct shared *shared;
	enum start_mode mode;
	struct winsize size;
};

/* Starts the command, and fills fds with our non-blocking ends of its streams, or -1. Returns its pid. -ENOEXEC comes
 * with *status set. */
int launch(const struct command *command, int *fds, uint16_t *status, struct vmm_error *error);

/* Opens its streams, for that user: its own ends in theirs, and ours as launch gives them. */
bool launch_streams(const struct command *command, uid_t uid, int *theirs, int *ours);

/* items.c */
int items_append(struct item **list, const struct frame *frame, struct vmm_error *error);
void items_free(struct item *list);

/* container.c */

/* As launch, for a command that has items. */
int container_launch(const struct command *command, int *fds, uint16_t *status, struct vmm_error *error);

/* Removes the container that the calling session has made, if any, with all of its processes. */
void container_end(void);

/* Whether a record of the kernel's log says that the command, or another of its container, was killed for memory. */
#define LOG_OF_KILL ": Killed process "
bool container_is_victim(struct item *items, pid_t pid, const char *record);

int container_change(struct item *items, struct vmm_error *error);

/* command.c */

/* Runs the command up to and including its EXIT. Returns 1 if it has left something behind, which ends the session. On
 * failure *status says what to end with. */
int command_run(const struct command *command, struct channel *channel, uint16_t *status, struct vmm_error *error);

/* Outlasts what the command left behind, and drops its output, so that a daemon survives the end of its connection. */
void command_linger(void);

/* stop.c: ends every process but the agent's, first by SIGTERM and after the grace period by SIGKILL. */
void stop_processes(uint32_t grace_ms);

/* session.c */

/* Takes a new connection, which the caller closes in the end. The others serve it, in this process or a child. */
void session_open(int fd);

/* Returns whether the last request was a sync, after which this process can serve another connection. */
bool session_serve(struct shared *shared);

/* For a guest with no root. Returns true with the host's choice, or false if the connection is over. */
bool session_await_root(struct agent_root *root);

/* Tells the host why the guest cannot come up, and waits for it to hang up. */
void session_refuse(const struct vmm_error *cause);
