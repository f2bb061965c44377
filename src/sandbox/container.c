#include "sandbox/container.h"

#include <string.h>
#include <sys/sysmacros.h>

#include "agent/items.h"
#include "base/sized.h"

#define NUMBERS(...) ((struct item_numbers){ { __VA_ARGS__ } })

struct change {
	struct vmm_job job;
	struct items items;
};

/* Returns room for the item's bytes, or NULL. */
static char *add(struct items *items, enum item_kind kind, struct item_numbers numbers, size_t length)
{
	struct frame_header header = { FRAME_ITEM, (uint16_t)kind, (uint32_t)(sizeof(numbers) + length) };
	size_t start = items->length;
	char *bytes;

	if (!items->result && length > FRAME_MAX_BYTES - sizeof(numbers))
		items->result = -E2BIG;
	if (items->result)
		return NULL;
	bytes = realloc(items->bytes, start + sizeof(header) + header.length);
	if (!bytes) {
		items->result = -ENOMEM;
		return NULL;
	}
	items->bytes = bytes;
	items->length += sizeof(header) + header.length;
	return mempcpy(mempcpy(bytes + start, &header, sizeof(header)), &numbers, sizeof(numbers));
}

static void add_bytes(struct items *items, enum item_kind kind, struct item_numbers numbers, const void *bytes,
		      size_t length)
{
	char *room = add(items, kind, numbers, length);

	if (room && length)
		memcpy(room, bytes, length);
}

static void add_text(struct items *items, enum item_kind kind, struct item_numbers numbers, const char *text)
{
	if (text)
		add_bytes(items, kind, numbers, text, strlen(text) + 1);
}

static void add_texts(struct items *items, enum item_kind kind, const char *const *texts)
{
	for (; texts && *texts; texts++)
		add_text(items, kind, NUMBERS(0), *texts);
}

static void add_mount(struct items *items, const struct vmm_container_mount *mount)
{
	const char *texts[] = { mount->source ?: "", mount->target ?: "", mount->type ?: "", mount->data ?: "" };
	size_t length = 0;
	char *room;

	for (size_t i = 0; i < ARRAY_SIZE(texts); i++)
		length += strlen(texts[i]) + 1;
	room = add(items, ITEM_MOUNT, NUMBERS(mount->flags, mount->copy_up), length);
	for (size_t i = 0; i < ARRAY_SIZE(texts) && room; i++)
		room = stpcpy(room, texts[i]) + 1;
}

static void add_device_rules(struct items *items, const struct vmm_device_rule *rules, size_t count)
{
	AUTO_FREE struct bpf_insn *program = NULL;

	if (!count || items->result)
		return;
	program = count > DEVICE_RULES_MAX ? NULL : calloc(DEVICE_PROGRAM_LENGTH(count), sizeof(*program));
	if (program)
		add_bytes(items, ITEM_DEVICE_RULES, NUMBERS(0), program,
			  device_rules_compile(rules, count, program) * sizeof(*program));
	else
		items->result = count > DEVICE_RULES_MAX ? -E2BIG : -ENOMEM;
}

static void add_new_container(struct items *items, const struct vmm_container *container)
{
	add_text(items, ITEM_ROOT, NUMBERS(container->root_is_lower, container->root_is_read_only), container->root);
	add_text(items, ITEM_PEER, NUMBERS(container->shared_namespaces), container->peer);
	for (size_t i = 0; i < container->mount_count; i++)
		add_mount(items, &container->mounts[i]);
	for (size_t i = 0; i < container->device_count; i++) {
		const struct vmm_container_device *device = &container->devices[i];

		add_text(items, ITEM_DEVICE,
			 NUMBERS(device->mode, makedev(device->major, device->minor), device->uid, device->gid),
			 device->path);
	}
	add_device_rules(items, container->device_rules, container->device_rule_count);
	add_texts(items, ITEM_MASK, container->masked_paths);
	add_texts(items, ITEM_READ_ONLY, container->read_only_paths);
	add_texts(items, ITEM_SYSCTL, container->sysctls);
	add_texts(items, ITEM_LIMIT, container->limits);
	add_text(items, ITEM_HOSTNAME, NUMBERS(0), container->hostname);
	add_text(items, ITEM_DOMAINNAME, NUMBERS(0), container->domainname);
}

static void add_process(struct items *items, const struct vmm_container *container)
{
	const struct vmm_capabilities *sets = &container->capabilities;

	add_bytes(items, ITEM_USER,
		  NUMBERS(container->uid, container->gid, container->umask, (uint64_t)container->oom_score_adj),
		  container->groups, container->group_count * sizeof(*container->groups));
	add(items, ITEM_CAPABILITIES,
	    NUMBERS(sets->bounding, sets->permitted, sets->effective, sets->inheritable, sets->ambient), 0);
	for (size_t i = 0; i < container->rlimit_count; i++) {
		const struct vmm_rlimit *limit = &container->rlimits[i];

		add(items, ITEM_RLIMIT, NUMBERS(limit->resource, limit->soft, limit->hard), 0);
	}
	if (container->seccomp_size)
		add_bytes(items, ITEM_SECCOMP, NUMBERS(0), container->seccomp, container->seccomp_size);
	if (container->no_new_privs)
		add(items, ITEM_NO_NEW_PRIVS, NUMBERS(0), 0);
	if (container->hold)
		add(items, ITEM_HOLD, NUMBERS(0), 0);
}

int vmm_container_check_id(const char *id, struct vmm_error *error)
{
	static const char letters[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_+-.";
	size_t length = id ? strspn(id, letters) : 0;

	if (length && !id[length] && length <= VMM_CONTAINER_MAX_ID && *id != '.')
		return 0;
	return error_field(error, "id", EINVAL,
			   "\"%s\" is not a container's id: use up to %d letters, digits and _ + - . with no dot first",
			   id ?: "", VMM_CONTAINER_MAX_ID);
}

static int check_items(const struct items *items, struct vmm_error *error)
{
	if (items->result == -E2BIG)
		return error_set(error, E2BIG,
				 "a setting of the container is over %lu KiB, or it has over %d device rules",
				 FRAME_MAX_BYTES / KIB - 1, DEVICE_RULES_MAX);
	return items->result ? error_no_memory(error) : 0;
}

int container_describe(struct items *items, const struct vmm_container *given, struct vmm_error *error)
{
	struct vmm_container container;
	int result = sized_copy(&container, sizeof(container), given, "vmm_container", error);

	if (!result)
		result = vmm_container_check_id(container.id, error);
	if (!result && container.peer)
		result = error_blame(error, vmm_container_check_id(container.peer, error), "peer");
	if (result < 0)
		return result;
	add_text(items, ITEM_ID, NUMBERS(0), container.id);
	if (container.root)
		add_new_container(items, &container);
	add_process(items, &container);
	return check_items(items, error);
}

int container_send(struct vmm_job *job, const struct items *items)
{
	int result = items->length ? job_require(job, FEATURE_CONTAINERS, "a container") : 0;
	struct frame_header header;

	for (size_t at = 0; at < items->length && !result; at += sizeof(header) + header.length) {
		memcpy(&header, items->bytes + at, sizeof(header));
		result = channel_send(&job->channel, FRAME_ITEM, header.value, items->bytes + at + sizeof(header),
				      header.length);
	}
	return result;
}

void container_forget(struct items *items)
{
	free(items->bytes);
	*items = (struct items){ 0 };
}

static void add_interface(struct items *items, const struct vmm_interface *interface)
{
	struct item_numbers link = NUMBERS(interface->mtu, 0, interface->carries_loopback);

	memcpy(&link.n[1], interface->mac, sizeof(interface->mac));
	add_text(items, ITEM_LINK, link, interface->name ?: "eth0");
	for (size_t i = 0; i < interface->address_count; i++)
		add_bytes(items, ITEM_ADDRESS, NUMBERS(0), &interface->addresses[i], sizeof(struct vmm_ip));
	for (size_t i = 0; i < interface->route_count; i++)
		add_bytes(items, ITEM_ROUTE, NUMBERS(0), &interface->routes[i], sizeof(struct vmm_route));
	for (size_t i = 0; i < interface->neighbor_count; i++)
		add_bytes(items, ITEM_NEIGHBOR, NUMBERS(0), &interface->neighbors[i], sizeof(struct vmm_neighbor));
}

static int describe_change(struct items *items, const struct vmm_container_change *given, struct vmm_error *error)
{
	struct vmm_container_change change;
	int result = sized_copy(&change, sizeof(change), given, "vmm_container_change", error);

	if (!result)
		result = vmm_container_check_id(change.id, error);
	if (result < 0)
		return result;
	if (change.signal > MAX_SIGNAL)
		return error_field(error, "signal", EINVAL, "%u is not a signal from 1 to %d", change.signal,
				   MAX_SIGNAL);
	add_text(items, ITEM_ID, NUMBERS(0), change.id);
	if (change.interface)
		add_interface(items, change.interface);
	add_texts(items, ITEM_LIMIT, change.limits);
	if (change.signal)
		add(items, ITEM_SIGNAL, NUMBERS(change.signal, change.signal_all), 0);
	return check_items(items, error);
}

static int run_change(struct vmm_job *job)
{
	int result = container_send(job, &CONTAINER_OF(job, struct change, job)->items);

	if (!result)
		result = channel_send(&job->channel, FRAME_CHANGE, 0, NULL, 0);
	return result ?: job_await_end(job);
}

static void close_change(struct vmm_job *job)
{
	container_forget(&CONTAINER_OF(job, struct change, job)->items);
}

int vmm_sandbox_change(struct vmm_sandbox *sandbox, const struct vmm_container_change *change, struct vmm_job **job,
		       struct vmm_error *error)
{
	static const struct job_kind kind = { .size = sizeof(struct change), .run = run_change, .close = close_change };
	struct vmm_job *made = job_create(sandbox, &kind);
	int result = made ? describe_change(&CONTAINER_OF(made, struct change, job)->items, change, error) : 0;

	return job_submit(made, result, job, error);
}
