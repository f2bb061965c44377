/* Devices. None of the host's can be given to the guest, but the guest has its own of those that are no hardware. */
#include <string.h>
#include <sys/stat.h>

#include "container/spec.h"

#define ANY (-1)
#define ALL_ACCESS (VMM_DEVICE_MKNOD | VMM_DEVICE_READ | VMM_DEVICE_WRITE)
#define PTY_MAJOR 136

static const struct {
	char path[16];
	uint8_t major, minor;
	bool is_default; /* every container has it */
} virtual_devices[] = {
	{ "/dev/null", 1, 3, true },   { "/dev/zero", 1, 5, true },     { "/dev/full", 1, 7, true },
	{ "/dev/random", 1, 8, true }, { "/dev/urandom", 1, 9, true },  { "/dev/tty", 5, 0, true },
	{ "/dev/kmsg", 1, 11, false }, { "/dev/fuse", 10, 229, false }, { "/dev/net/tun", 10, 200, false },
};

/* After the caller's rules, as in runc. */
static const struct vmm_device_rule default_rules[] = {
	{ ANY, ANY, 0, VMM_DEVICE_MKNOD, true },
	{ 5, 2, S_IFCHR, ALL_ACCESS, true }, /* ptmx */
	{ PTY_MAJOR, ANY, S_IFCHR, ALL_ACCESS, true },
};

const char *spec_virtual_device(uint32_t major, uint32_t minor)
{
	for (size_t i = 0; i < ARRAY_SIZE(virtual_devices); i++)
		if (virtual_devices[i].major == major && virtual_devices[i].minor == minor)
			return virtual_devices[i].path;
	return NULL;
}

static struct vmm_container_device read_device(struct node node)
{
	static const struct word types[] = {
		{ "c", S_IFCHR }, { "u", S_IFCHR }, { "b", S_IFBLK }, { "p", S_IFIFO }, { "", 0 }
	};
	struct vmm_container_device device = { .path = node_absolute_path(node_get(node, "path")) };
	uint32_t type = node_choose(node_get(node, "type"), types, "c, u, b or p");

	device.mode = type | (node_u32(node_get(node, "fileMode"), 0666) & ALLPERMS);
	device.major = node_u32(node_get(node, "major"), 0);
	device.minor = node_u32(node_get(node, "minor"), 0);
	device.uid = node_u32(node_get(node, "uid"), 0);
	device.gid = node_u32(node_get(node, "gid"), 0);
	if (type != S_IFIFO && (type != S_IFCHR || !spec_virtual_device(device.major, device.minor)))
		node_refuse(
			node,
			"a VM cannot use the host's device \"%s\"; for privileged containers, have the engine leave "
			"the host's devices out",
			device.path);
	return device;
}

static uint32_t read_access(struct node node)
{
	const char *text = node_text(node);

	if (!text || !*text)
		return ALL_ACCESS;
	if (text[strspn(text, "rwm")])
		node_refuse(node, "\"%s\" is not made of r, w and m", text);
	return (strchr(text, 'r') ? VMM_DEVICE_READ : 0U) | (strchr(text, 'w') ? VMM_DEVICE_WRITE : 0U) |
	       (strchr(text, 'm') ? VMM_DEVICE_MKNOD : 0U);
}

static struct vmm_device_rule read_rule(struct node node)
{
	static const struct word types[] = { { "a", 0 }, { "c", S_IFCHR }, { "b", S_IFBLK }, { "", 0 } };
	struct vmm_device_rule rule = { .allow = node_flag(node_get(node, "allow")) };
	struct node type = node_get(node, "type");

	rule.type = node_is_blank(type) ? 0 : node_choose(type, types, "a, c or b");
	rule.major = (int32_t)node_integer(node_get(node, "major"), ANY, INT32_MAX, ANY);
	rule.minor = (int32_t)node_integer(node_get(node, "minor"), ANY, INT32_MAX, ANY);
	rule.access = read_access(node_get(node, "access"));
	return rule;
}

/* With no rules, as from a rootless engine, the guest's disks and memory would be open to a container's mknod. So the
 * first rule denies all, and the devices that the container is given are allowed by name. */
static void read_rules(struct vmm_container *container, struct node list)
{
	size_t given = node_length(list), count = 0;
	size_t room = 1 + given + ARRAY_SIZE(default_rules) + ARRAY_SIZE(virtual_devices);
	struct vmm_device_rule *rules = reader_allocate(list.reader, room, sizeof(*rules));

	if (!rules)
		return;
	rules[count++] = (struct vmm_device_rule){ ANY, ANY, 0, ALL_ACCESS, false };
	for (size_t i = 0; i < given; i++)
		rules[count++] = read_rule(node_at(list, i));
	for (size_t i = 0; i < ARRAY_SIZE(default_rules); i++)
		rules[count++] = default_rules[i];
	for (size_t i = 0; i < ARRAY_SIZE(virtual_devices); i++)
		if (virtual_devices[i].is_default || !given)
			rules[count++] = (struct vmm_device_rule){ virtual_devices[i].major, virtual_devices[i].minor,
								   S_IFCHR, ALL_ACCESS, true };
	container->device_rules = rules;
	container->device_rule_count = count;
}

void spec_read_devices(struct spec *spec, struct node linux_node)
{
	struct vmm_container *container = &spec->container;
	struct node list = node_get(linux_node, "devices");
	size_t room = node_length(list) + ARRAY_SIZE(virtual_devices);
	struct vmm_container_device *devices = reader_allocate(list.reader, room, sizeof(*devices));

	if (!devices)
		return;
	container->devices = devices;
	for (size_t i = 0; i < node_length(list); i++)
		devices[container->device_count++] = read_device(node_at(list, i));
	for (size_t i = 0; i < ARRAY_SIZE(virtual_devices); i++)
		if (virtual_devices[i].is_default)
			devices[container->device_count++] = (struct vmm_container_device){ virtual_devices[i].path,
											    S_IFCHR | 0666,
											    virtual_devices[i].major,
											    virtual_devices[i].minor,
											    0,
											    0 };
	read_rules(container, node_get(node_get(linux_node, "resources"), "devices"));
}
