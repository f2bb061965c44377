#include "vm/metadata.h"

#include <arpa/inet.h>
#include <string.h>

#include "base/sized.h"
#include "devices/net/net.h"

#define DEFAULT_MMDS_ADDRESS "169.254.169.254"

static const struct state_field mmds_fields[] = {
	{ STATE_STRING("network_interfaces", struct vmm_mmds, network_interfaces) },
	{ STATE_STRING("ipv4_address", struct vmm_mmds, ipv4_address) },
	{ STATE_BYTES("version", struct vmm_mmds, version) },
	{ STATE_BOOL("imds_compat", struct vmm_mmds, imds_compat) },
	{ 0 },
};
const struct state_table mmds_config_table = { .fields = mmds_fields };

static bool list_has(const char *list, const char *id)
{
	for (const char *end;; list = end + 1) {
		end = strchrnul(list, ',');
		if (strlen(id) == (size_t)(end - list) && !strncmp(list, id, strlen(id)))
			return true;
		if (!*end)
			return false;
	}
}

bool vm_mmds_serves(const struct vmm *vm, const char *iface_id)
{
	return vm->mmds && list_has(vm->mmds->network_interfaces, iface_id);
}

struct mmds *vm_mmds_find(const struct vmm *vm)
{
	for (const struct vm_device *device = vm->devices; device < vm->devices + vm->device_count; device++) {
		const struct net *net;

		if (device->kind != &net_kind || !device->virtio)
			continue;
		net = CONTAINER_OF(device->virtio, struct net, virtio);
		if (net->mmds.mmds)
			return net->mmds.mmds;
	}
	return NULL;
}

/* Checks our own copy of the list, and leaves each id in it once. */
static int check_interfaces(struct vmm *vm, char *list, struct vmm_error *error)
{
	AUTO_FREE char *given = strdup(list ? list : "");
	char *rest = given;
	char *end = list;

	if (!given)
		return error_no_memory(error);
	if (!list || !*list)
		return error_set(error, EINVAL, "the metadata service needs at least one network interface");
	*end = '\0';
	while (rest) {
		const char *id = strsep(&rest, ",");

		if (!vm_device_find(vm, &net_kind, id))
			return error_set(error, ENOENT, "there is no network interface \"%s\"; add it first", id);
		if (!list_has(list, id))
			end = stpcpy(stpcpy(end, *list ? "," : ""), id);
	}
	return 0;
}

/* RFC 3927 reserves the first and the last 256 addresses. */
static bool is_link_local(const char *text)
{
	uint8_t bytes[4];

	return inet_pton(AF_INET, text, bytes) == 1 && bytes[0] == 169 && bytes[1] == 254 && bytes[2] != 0 &&
	       bytes[2] != 255;
}

static int check_mmds(struct vmm *vm, struct vmm_mmds *config, struct vmm_error *error)
{
	if (config->version != 1 && config->version != 2)
		return error_field(error, "version", EINVAL, "the metadata service has versions 1 and 2, not %u",
				   config->version);
	if (!is_link_local(config->ipv4_address))
		return error_field(error, "ipv4_address", EINVAL,
				   "\"%s\" is not a link-local address from 169.254.1.0 to 169.254.254.255",
				   config->ipv4_address);
	return error_blame(error, check_interfaces(vm, (char *)config->network_interfaces, error),
			   "network_interfaces");
}

int vmm_set_mmds(struct vmm *vm, const struct vmm_mmds *mmds, struct vmm_error *error)
{
	int result = vm_require_new(vm, "the metadata service", error);
	struct vmm_mmds config;
	struct vmm_mmds *copy;

	if (result >= 0)
		result = sized_copy(&config, sizeof(config), mmds, "vmm_mmds", error);
	if (result < 0)
		return result;
	if (!config.ipv4_address)
		config.ipv4_address = DEFAULT_MMDS_ADDRESS;
	if (!config.version)
		config.version = 1;
	copy = state_clone(&mmds_config_table, &config, sizeof(config));
	if (!copy)
		return error_no_memory(error);
	result = check_mmds(vm, copy, error);
	if (result < 0) {
		free(copy);
		return result;
	}
	free(vm->mmds);
	vm->mmds = copy;
	return 0;
}

int vmm_mmds_open(struct vmm *vm, struct vmm_error *error)
{
	struct mmds *mmds = vm_mmds_find(vm);

	if (!mmds)
		return error_set(error, EINVAL, "no metadata service is running; set it, then start the VM");
	return mmds_open(mmds, error);
}
