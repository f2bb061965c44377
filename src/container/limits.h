/* What a container's resources come to: the size of its VM, and the limits on its cgroups in the guest and on the host.
 */
#pragma once

#include "container/spec.h"

struct vm_size {
	uint64_t memory_mib;
	uint32_t cpus;
};

struct vm_size limits_size_vm(const struct resources *resources, const struct settings *settings);

/* Each returns lines such as "memory.max=1048576", which are the reader's and end with NULL. */
const char **limits_for_guest(struct reader *reader, const struct resources *resources);
const char **limits_for_host(struct reader *reader, const struct resources *resources, bool is_unified);
