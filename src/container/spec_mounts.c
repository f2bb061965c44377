#include <string.h>
#include <sys/mount.h>

#include "container/spec.h"

#define MAX_MOUNTS 1024

/* Beside the kernel's flags, in bits that only it uses. */
#define CLEAR (1U << 31)
#define COPY_UP (1U << 30)
#define ALL_READ_ONLY (1U << 29)
#define OURS (CLEAR | COPY_UP | ALL_READ_ONLY)

/* A bind mount is one mount in the guest, whatever lies beneath it on the host. So each flag is recursive there. */
/* clang-format off */
const struct word spec_mount_options[] = {
	{ "defaults", 0 }, { "bind", MS_BIND }, { "rbind", MS_BIND | MS_REC }, { "remount", MS_REMOUNT },
	{ "ro", MS_RDONLY }, { "rw", CLEAR | MS_RDONLY }, { "rro", MS_RDONLY | ALL_READ_ONLY }, { "rrw", CLEAR | MS_RDONLY },
	{ "nosuid", MS_NOSUID }, { "suid", CLEAR | MS_NOSUID }, { "rnosuid", MS_NOSUID }, { "rsuid", CLEAR | MS_NOSUID },
	{ "nodev", MS_NODEV }, { "dev", CLEAR | MS_NODEV }, { "rnodev", MS_NODEV }, { "rdev", CLEAR | MS_NODEV },
	{ "noexec", MS_NOEXEC }, { "exec", CLEAR | MS_NOEXEC }, { "rnoexec", MS_NOEXEC }, { "rexec", CLEAR | MS_NOEXEC },
	{ "noatime", MS_NOATIME }, { "atime", CLEAR | MS_NOATIME },
	{ "nodiratime", MS_NODIRATIME }, { "diratime", CLEAR | MS_NODIRATIME },
	{ "relatime", MS_RELATIME }, { "norelatime", CLEAR | MS_RELATIME },
	{ "strictatime", MS_STRICTATIME }, { "nostrictatime", CLEAR | MS_STRICTATIME },
	{ "nosymfollow", MS_NOSYMFOLLOW }, { "symfollow", CLEAR | MS_NOSYMFOLLOW },
	{ "sync", MS_SYNCHRONOUS }, { "async", CLEAR | MS_SYNCHRONOUS }, { "dirsync", MS_DIRSYNC },
	{ "lazytime", MS_LAZYTIME }, { "nolazytime", CLEAR | MS_LAZYTIME },
	{ "silent", MS_SILENT }, { "loud", CLEAR | MS_SILENT },
	{ "private", MS_PRIVATE }, { "rprivate", MS_PRIVATE }, { "slave", MS_SLAVE }, { "rslave", MS_SLAVE },
	{ "unbindable", MS_UNBINDABLE }, { "runbindable", MS_UNBINDABLE },
	{ "tmpcopyup", COPY_UP }, { "notmpcopyup", CLEAR | COPY_UP },
	{ "", 0 },
};

/* Those that the guest can make from nothing. */
static const struct word filesystems[] = {
	{ "binfmt_misc", 0 }, { "bpf", 0 }, { "cgroup", 0 }, { "cgroup2", 0 }, { "devpts", 0 }, { "mqueue", 0 },
	{ "proc", 0 }, { "ramfs", 0 }, { "sysfs", 0 }, { "tmpfs", 0 }, { "", 0 },
};
/* clang-format on */

/* Returns the flags, and leaves the other options in mount->data. */
static uint32_t read_options(struct vmm_container_mount *mount, struct node list, const struct settings *settings)
{
	size_t bytes = 0;
	uint32_t flags = 0;
	char *data, *end;

	for (size_t i = 0; i < node_length(list); i++)
		bytes += strlen(node_text(node_at(list, i)) ?: "") + 1;
	data = end = reader_allocate(list.reader, bytes, 1);
	for (size_t i = 0; i < node_length(list); i++) {
		struct node item = node_at(list, i);
		const char *option = node_text(item) ?: "";
		const struct word *known = word_find(spec_mount_options, option);

		if (known && (known->value & CLEAR))
			flags &= ~known->value;
		else if (known)
			flags |= known->value;
		else if (!strcmp(option, "shared") || !strcmp(option, "rshared"))
			node_refuse(item, "the guest's mounts cannot reach the host");
		else if (!strcmp(option, "idmap") || !strcmp(option, "ridmap"))
			node_refuse(item, "mounts that map ids are not supported");
		else if (!strncmp(option, "context=", strlen("context=")))
			spec_check_label(item, settings);
		else if (*option)
			end = stpcpy(stpcpy(end, end == data ? "" : ","), option);
	}
	mount->data = data;
	return flags;
}

static void read_mount(struct spec *spec, size_t index, struct node node, const struct settings *settings)
{
	struct vmm_container_mount *mount = &spec->mounts[index];
	const char *target = node_required_text(node_get(node, "destination"));
	uint32_t flags = read_options(mount, node_get(node, "options"), settings);

	mount->target = *target == '/' ? target : reader_format(node.reader, "/%s", target);
	mount->type = node_text(node_get(node, "type")) ?: "";
	mount->flags = (flags & ~OURS) | (strcmp(mount->type, "bind") ? 0 : MS_BIND);
	mount->copy_up = flags & COPY_UP;
	spec->is_all_read_only[index] = (flags & ALL_READ_ONLY) && (flags & MS_RDONLY);
	if (node_length(node_get(node, "uidMappings")) || node_length(node_get(node, "gidMappings")))
		node_refuse(node, "mounts that map ids are not supported");
	if (mount->flags & MS_BIND) {
		mount->source = node_required_text(node_get(node, "source"));
		return;
	}
	node_choose(node_get(node, "type"), filesystems,
		    "a filesystem that the guest can make; mount it on the host, and bind it");
	/* The guest has only version 2. */
	if (!strcmp(mount->type, "cgroup"))
		*mount = (struct vmm_container_mount){ .target = mount->target,
						       .type = "cgroup2",
						       .flags = mount->flags };
	mount->source = node_text(node_get(node, "source")) ?: mount->type;
}

void spec_read_mounts(struct spec *spec, struct node mounts, const struct settings *settings)
{
	size_t count = node_length(mounts);

	if (count > MAX_MOUNTS)
		node_refuse(mounts, "there are more than %d", MAX_MOUNTS);
	spec->mounts = reader_allocate(mounts.reader, count, sizeof(*spec->mounts));
	spec->is_all_read_only = reader_allocate(mounts.reader, count, sizeof(bool));
	for (size_t i = 0; i < node_length(mounts); i++)
		read_mount(spec, i, node_at(mounts, i), settings);
	spec->container.mounts = spec->mounts;
	spec->container.mount_count = mounts.reader->result ? 0 : count;
}
