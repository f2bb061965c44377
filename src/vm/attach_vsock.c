#include <fcntl.h>
#include <inttypes.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/socket_file.h"
#include "base/unix_socket.h"
#include "devices/vsock/vsock.h"
#include "vm/vm.h"

/* 0 to 2 are the hypervisor, loopback and the host, and all ones means any (virtio 1.2, 5.10.4). */
#define FIRST_CID 3U
#define LAST_CID (UINT32_MAX - 1)

struct listener {
	int fd;
	uint32_t holders; /* a device, and the one that is to replace it */
	struct socket_file file;
};

static int listen_on(struct listener *listener, const char *path, struct vmm_error *error)
{
	AUTO_CLOSE int fd = unix_listen(path, error);
	int result;

	if (fd < 0)
		return fd;
	if (!socket_file_note(&listener->file, path)) {
		result = error_errno(error, "cannot listen on \"%s\"", path);
		unlink(path);
		return result;
	}
	listener->fd = fd_take(&fd);
	return 0;
}

static int listen_and_tell(const struct vmm *vm, struct listener *listener, const char *path, struct vmm_error *error)
{
	sigset_t earlier = socket_file_hold_signals();
	int result = listen_on(listener, path, error);

	if (!result && vm->options->socket_made)
		vm->options->socket_made(vm->options->context, path);
	socket_file_release_signals(&earlier);
	return result;
}

static int check_vsock(UNUSED struct vmm *vm, struct vm_device *device, UNUSED const struct vm_device *old,
		       struct vmm_error *error)
{
	const struct vmm_vsock *config = device->config;
	struct sockaddr_un address;

	if (config->guest_cid < FIRST_CID || config->guest_cid > LAST_CID)
		return error_field(error, "guest_cid", EINVAL, "a guest's CID is from %u to %u, not %" PRIu64,
				   FIRST_CID, LAST_CID, config->guest_cid);
	return config->uds_path ? error_blame(error, unix_address(config->uds_path, &address, error), "uds_path") : 0;
}

static int open_vsock(struct vmm *vm, struct vm_device *device, struct vm_device *old, struct vmm_error *error)
{
	const struct vmm_vsock *config = device->config;
	struct listener *listener = old ? old->host : NULL;
	int result;

	if (config->uds_path && listener && socket_file_is_at(&listener->file, config->uds_path)) {
		listener->holders++;
		device->host = listener;
		return 0;
	}
	listener = malloc(sizeof(*listener));
	if (!listener)
		return error_no_memory(error);
	*listener = (struct listener){ .fd = -1, .holders = 1 };
	result = config->uds_path ? listen_and_tell(vm, listener, config->uds_path, error) : 0;
	if (result < 0) {
		free(listener);
		return error_blame(error, result, "uds_path");
	}
	device->host = listener;
	return 0;
}

static void close_vsock(UNUSED struct vmm *vm, struct vm_device *device)
{
	struct listener *listener = device->host;

	if (--listener->holders)
		return;
	socket_file_remove(&listener->file);
	fd_close(&listener->fd);
	free(listener);
}

void vm_remove_vsock_socket(struct vmm *vm)
{
	const struct vm_device *device = vm_device_find(vm, &vsock_kind, NULL);

	if (device)
		socket_file_remove(&((const struct listener *)device->host)->file);
}

static int attach_vsock(UNUSED struct vmm *vm, struct vm_device *device, const struct virtio_host *host,
			struct vmm_error *error)
{
	const struct listener *listener = device->host;

	return vsock_create(host, device->config, listener->fd, &device->virtio, error);
}

static int restore_vsock(struct vmm *vm, const struct saved_device *saved, struct vmm_error *error)
{
	struct vmm_vsock *config = saved->config;

	if (saved->request->vsock_override)
		config->uds_path = saved->request->vsock_override;
	return vm_device_add(vm, &vsock_kind, config, NULL, error);
}

static int check_override(struct vmm *vm, const struct vmm_load_request *request, struct vmm_error *error)
{
	if (request->vsock_override && !vm_device_find(vm, &vsock_kind, NULL))
		return error_field(error, "vsock_override", ENOENT, "the snapshot has no vsock device");
	return 0;
}

static const struct state_field config_fields[] = {
	{ STATE_STRING("uds_path", struct vmm_vsock, uds_path) },
	{ STATE_BYTES("guest_cid", struct vmm_vsock, guest_cid) },
	{ 0 },
};

static const struct state_table config_table = { .fields = config_fields };

const struct device_kind vsock_kind = {
	.name = "vsock",
	.config_size = sizeof(struct vmm_vsock),
	.config_table = &config_table,
	.view_offset = offsetof(struct vmm_config, vsock),
	.check = check_vsock,
	.open = open_vsock,
	.close = close_vsock,
	.attach = attach_vsock,
	.restore = restore_vsock,
	.check_overrides = check_override,
};

int vmm_set_vsock(struct vmm *vm, const struct vmm_vsock *vsock, struct vmm_error *error)
{
	return vm_device_set(vm, &vsock_kind, vsock, error);
}

struct adoption {
	struct vm_device *device;
	enum vmm_vsock_direction direction;
	uint32_t port;
	int fd;
	int result;
};

static void call_adopt(void *argument)
{
	struct adoption *call = argument;

	call->result = vsock_adopt(call->device->virtio, call->direction, call->port, call->fd);
}

int vmm_vsock_open(struct vmm *vm, enum vmm_vsock_direction direction, uint32_t port, struct vmm_error *error)
{
	struct adoption call = { .direction = direction, .port = port };
	int result = vm_device_running(vm, &vsock_kind, NULL, &call.device, error);
	int pair[2];

	if (result < 0)
		return result;
	if (direction > VMM_VSOCK_ACCEPT)
		return error_set(error, EINVAL, "%u is not a vsock direction", direction);
	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) < 0)
		return error_errno(error, "cannot make a socket for vsock port %u", port);

	call.fd = pair[1];
	if (fcntl(call.fd, F_SETFL, O_NONBLOCK) < 0) {
		call.result = -error_number();
		close(call.fd);
	} else {
		loop_call(call.device->virtio->host.loop, call_adopt, &call);
	}
	if (!call.result)
		return pair[0];
	close(pair[0]);
	if (call.result == -EAGAIN)
		return error_set(error, EAGAIN, "all %d vsock connections are in use", VSOCK_MAX_CONNECTIONS);
	return error_set(error, -call.result, "cannot open vsock port %u: %s", port, error_text(-call.result));
}
