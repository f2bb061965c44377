#include "container/guest.h"

#include <sched.h>
#include <sys/socket.h>
#include <unistd.h>

#include "api/cache_dir.h"
#include "base/fd.h"
#include "base/fd_pass.h"
#include "base/mount.h"
#include "base/unix_socket.h"
#include "container/child.h"
#include "container/confine.h"
#include "container/network.h"

#define SOCKET "socket" /* in the current directory, since its whole path may be too long for a socket's */

struct errand {
	const struct oci_state *vm;
	struct vmm_container_change change;
	bool join_network;
};

/* The kernel is the operator's choice, and so is trusted. A rootless engine has only its user's cache. */
static const char *choose_cache_dir(const struct settings *settings, char path[PATH_MAX])
{
	if (settings->no_cache)
		return NULL;
	if (settings->cache_dir)
		return settings->cache_dir;
	return access("/var/cache", W_OK) ? cache_dir_of_user(path) : "/var/cache/vmm/bases";
}

static int create_sandbox(const struct oci_state *state, const char *share, const struct settings *settings,
			  struct vmm_sandbox **sandbox, struct vmm_error *error)
{
	struct vmm_mount trees = { .size = sizeof(trees), .host_path = share, .guest_path = TREES_IN_GUEST };
	char cache_dir[PATH_MAX];
	struct vmm_sandbox_options options = {
		.size = sizeof(options),
		.root = settings->root,
		.kernel = settings->kernel,
		.kernel_args = settings->kernel_args,
		.memory_mib = state->memory_mib,
		.disk_size_mib = settings->disk_size_mib,
		.cpus = state->cpus,
		.shares = (const struct vmm_mount *[]){ &trees, NULL },
		.net = VMM_SANDBOX_NET_TAP,
		.tap = NETWORK_TAP,
		.make_tap = true,
		.free_page_reporting = true,
		.scratch_dir = settings->scratch_dir,
		.cache_dir = choose_cache_dir(settings, cache_dir),
		.thread_start = confine_library_thread,
		.paused = true,
	};
	int result;

	if (!state->network_path)
		network_make_lasting_tap();
	else if (network_has_tap())
		return error_set(error, EBUSY,
				 "a VM cannot share the network of another container; put both in one pod");
	result = vmm_sandbox_create(&options, sandbox, error);
	return result < 0 && error->field ? error_prefix(error, result, "the VM's %s", error->field) : result;
}

int guest_boot(const struct oci_state *state, const struct trees *trees, const struct settings *settings,
	       struct vmm_sandbox **sandbox, int *listener, struct vmm_error *error)
{
	char share[PATH_MAX];
	int result;

	if (chdir(state->path) < 0)
		return error_errno(error, "cannot enter \"%s\"", state->path);
	*listener = unix_listen(SOCKET, error);
	result = *listener < 0 ? *listener : trees_mount(trees, state, error);
	if (result < 0)
		return result;
	confine_bounds();
	result = create_sandbox(state, oci_state_file(state, "share", share), settings, sandbox, error);
	if (result < 0)
		return result;
	if (!mount_become_root(share))
		return error_errno(error, "cannot leave the host's files behind");
	return confine_main_thread(error) ?: vmm_resume(vmm_sandbox_vm(*sandbox), error);
}

void guest_hand_over(struct vmm_sandbox *sandbox, int listener)
{
	AUTO_CLOSE int client = accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
	AUTO_CLOSE int agent = client < 0 ? -1 : vmm_sandbox_connect(sandbox, NULL);

	fd_pass_send(client, "", 1, (int[]){ agent, vmm_sandbox_event_fd(sandbox) }, 2);
}

static int refuse_connection(UNUSED void *context, struct vmm_error *error)
{
	return error_set(error, EIO, "the agent in the guest has closed its connection");
}

static int ask_for_connection(const struct oci_state *vm, int *fds, struct vmm_error *error)
{
	AUTO_CLOSE int socket = chdir(vm->path) < 0 ? -1 : unix_connect(SOCKET, 0, NULL);
	char byte;

	if (socket < 0 || fd_pass_receive(socket, &byte, 1, fds, 2) <= 0)
		return error_set(error, ESRCH, "container not running: the VM of %s has ended", vm->id);
	return fds[0] < 0 ? error_set(error, EAGAIN, "the VM of %s cannot take another process now", vm->id) : 0;
}

int guest_attach(const struct oci_state *vm, struct vmm_sandbox **sandbox, struct vmm_error *error)
{
	struct vmm_sandbox_link link = { .size = sizeof(link), .connect = refuse_connection };
	int fds[2];
	int result = ask_for_connection(vm, fds, error);

	if (result < 0)
		return result;
	link.connection = fds[0];
	link.event_fd = fds[1];
	if (setns(vm->process, CLONE_NEWIPC | CLONE_NEWNET | CLONE_NEWNS | CLONE_NEWUTS) < 0)
		result = error_errno(error, "container not running: cannot enter the namespaces of %s", vm->id);
	if (!result)
		result = vmm_sandbox_attach(&link, sandbox, error);
	close(fds[0]);
	close(fds[1]);
	confine_bounds();
	return result ?: confine_main_thread(error);
}

static int take_network(const struct oci_state *vm, struct network_copy *copy, struct vmm_error *error)
{
	int result;

	if (setns(vm->process, CLONE_NEWNET) < 0)
		return error_errno(error, "cannot enter the container's network");
	result = network_read(copy, error);
	return result < 0 || !copy->index ? result : network_redirect(copy, error);
}

static int run_errand(void *context, struct vmm_error *error)
{
	struct network_copy copy;
	struct errand *errand = context;
	struct vmm_sandbox *sandbox;
	int result = errand->join_network ? take_network(errand->vm, &copy, error) : 0;

	errand->change.interface = errand->join_network ? &copy.interface : NULL;
	if (!result)
		result = guest_attach(errand->vm, &sandbox, error);
	return result ?: vmm_sandbox_change(sandbox, &errand->change, NULL, error);
}

int guest_change(const struct oci_state *state, struct vmm_container_change change, bool join_network, int timeout_ms,
		 struct vmm_error *error)
{
	AUTO_STATE struct oci_state vm = STATE_NONE;
	struct errand errand = { &vm, change, join_network };

	errand.change.size = sizeof(change);
	errand.change.id = state->id;
	return oci_state_open_vm(&vm, state, error) ?: child_call(run_errand, &errand, timeout_ms, error);
}
