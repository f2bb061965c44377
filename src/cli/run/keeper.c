#include "cli/run/keeper.h"

#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/unix_socket.h"
#include "cli/run/values.h"

#define REQUEST_WAIT_MS 5000
#define REPLY_WAIT_S 130 /* a keeper answers once its guest has booted */

struct envelope {
	struct msghdr message;
	struct iovec body;
	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
};

static void envelope_init(struct envelope *envelope, struct keeper_reply *reply)
{
	*envelope = (struct envelope){
		.message = { .msg_iov = &envelope->body,
			     .msg_iovlen = 1,
			     .msg_control = envelope->control,
			     .msg_controllen = sizeof(envelope->control) },
		.body = { reply, sizeof(*reply) },
	};
}

int keeper_folder(char *path, size_t size, struct vmm_error *error)
{
	const char *runtime = getenv("XDG_RUNTIME_DIR");
	struct stat status;

	/* su and sudo may leave another user's in the environment. */
	if (runtime && *runtime == '/' && !stat(runtime, &status) && status.st_uid == geteuid())
		snprintf(path, size, "%s/vmm", runtime);
	else
		snprintf(path, size, "/tmp/vmm-%u", geteuid());
	if ((mkdir(path, 0700) < 0 && errno != EEXIST) || lstat(path, &status) < 0)
		return error_errno(error, "cannot make \"%s\" (XDG_RUNTIME_DIR can name another place)", path);
	if (!S_ISDIR(status.st_mode) || status.st_uid != geteuid() || (status.st_mode & (S_IRWXG | S_IRWXO)))
		return error_set(error, EPERM,
				 "\"%s\" must be a directory of yours with mode 700; remove it, or set XDG_RUNTIME_DIR",
				 path);
	return 0;
}

static int find_socket(const char *name, struct sockaddr_un *address, struct vmm_error *error)
{
	char folder[256], path[sizeof(folder) + RUN_NAME_MAX + 1];
	int result = value_name(name, error) ?: keeper_folder(folder, sizeof(folder), error);

	if (result)
		return result;
	snprintf(path, sizeof(path), "%s/%s", folder, name);
	return unix_address(path, address, error);
}

int keeper_open(struct keeper *keeper, const char *name, struct vmm_error *error)
{
	keeper->listener = find_socket(name, &keeper->address, error) ?: unix_listen(keeper->address.sun_path, error);
	if (keeper->listener == -EADDRINUSE || keeper->listener == -EEXIST)
		return error_set(error, EEXIST,
				 "a VM named %s is already running; choose another --name, or `vmm stop %s`", name,
				 name);
	return keeper->listener < 0 ? keeper->listener : 0;
}

void keeper_close(struct keeper *keeper)
{
	if (keeper->listener >= 0)
		unlink(keeper->address.sun_path);
	fd_close(&keeper->listener);
}

static void answer(int client, char request, const struct watch *watch)
{
	struct vmm *vm = watch->machine->vm;
	const struct vmm_machine *machine = vmm_get_config(vm)->machine;
	struct keeper_reply reply = { (uint32_t)getpid(), machine->vcpu_count, machine->mem_size_mib,
				      (clock_now() - watch->started) / NS_PER_S };
	AUTO_CLOSE int agent = request == KEEPER_CONNECT ? vmm_vsock_open(vm, VMM_VSOCK_CONNECT, AGENT_PORT, NULL) : -1;
	struct envelope envelope;
	struct cmsghdr *control = (struct cmsghdr *)(void *)envelope.control;

	envelope_init(&envelope, &reply);
	*control = (struct cmsghdr){ .cmsg_len = CMSG_LEN(sizeof(agent)),
				     .cmsg_level = SOL_SOCKET,
				     .cmsg_type = SCM_RIGHTS };
	memcpy(CMSG_DATA(control), &agent, sizeof(agent));
	if (agent < 0)
		envelope.message.msg_controllen = 0;
	sendmsg(client, &envelope.message, MSG_NOSIGNAL);
}

void keeper_serve(const struct keeper *keeper, struct watch *watch)
{
	struct pollfd listener = { .fd = keeper->listener, .events = POLLIN };

	watch->phase = PHASE_PREPARING;
	while (!watch_wait(watch, &listener, 1)) {
		AUTO_CLOSE int client = listener.revents ? accept4(keeper->listener, NULL, NULL, SOCK_CLOEXEC) : -1;
		char request;

		if (client < 0 || poll(&(struct pollfd){ client, POLLIN, 0 }, 1, REQUEST_WAIT_MS) <= 0 ||
		    read(client, &request, 1) != 1)
			continue;
		answer(client, request, watch);
		if (request == KEEPER_STOP) {
			/* Left open: the client waits for it to close as the process ends. */
			(void)fd_take(&client);
			return;
		}
	}
}

static int no_such_vm(const char *name, struct vmm_error *error)
{
	return error_set(error, ENOENT, "no VM named %s is running; `vmm ps` lists those that are", name);
}

static int dial(const char *name, struct vmm_error *error)
{
	struct sockaddr_un address;
	int fd = find_socket(name, &address, error);

	if (fd)
		return fd;
	fd = unix_connect(address.sun_path, 0, error);
	/* Its keeper was killed. */
	if (fd == -ECONNREFUSED)
		unlink(address.sun_path);
	return fd == -ENOENT || fd == -ECONNREFUSED ? no_such_vm(name, error) : fd;
}

int keeper_ask(const char *name, enum keeper_request request, struct keeper_reply *reply, struct vmm_error *error)
{
	AUTO_CLOSE int fd = dial(name, error);
	struct envelope envelope;
	const struct cmsghdr *control;
	char byte = (char)request;
	int agent;

	if (fd < 0)
		return fd;
	envelope_init(&envelope, reply);
	setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){ .tv_sec = REPLY_WAIT_S }, sizeof(struct timeval));
	errno = 0;
	if (send(fd, &byte, 1, MSG_NOSIGNAL) < 0 || recvmsg(fd, &envelope.message, MSG_CMSG_CLOEXEC) != sizeof(*reply))
		return errno == EAGAIN ? error_set(error, ETIMEDOUT, "the VM named %s does not answer", name)
				       : no_such_vm(name, error);
	if (request == KEEPER_STOP && read(fd, &byte, 1) != 0)
		return error_set(error, ETIMEDOUT, "the VM named %s does not stop; its process is %u", name,
				 reply->pid);
	if (request != KEEPER_CONNECT)
		return 0;
	control = CMSG_FIRSTHDR(&envelope.message);
	if (!control)
		return error_set(error, EAGAIN, "the VM named %s cannot take another command now", name);
	memcpy(&agent, CMSG_DATA(control), sizeof(agent));
	return agent;
}
