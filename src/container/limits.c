#include "container/limits.h"

#include <inttypes.h>
#include <string.h>

#define DEFAULT_PERIOD_US 100000
#define MAX_LINES 8

/* Beside a container's own memory: the guest's kernel and agent, and then the VMM with the host's tables for it. Both
 * kernels also need a share of all the memory that they manage. */
#define GUEST_BYTES (48 * MIB)
#define VMM_BYTES (48 * MIB)
#define SHARE 32

static uint64_t guest_bytes(int64_t limit)
{
	return align_up((uint64_t)limit + (uint64_t)limit / SHARE + GUEST_BYTES, HUGE_PAGE_BYTES);
}

static int64_t period_of(const struct resources *resources)
{
	return resources->cpu_period > 0 ? resources->cpu_period : DEFAULT_PERIOD_US;
}

struct vm_size limits_size_vm(const struct resources *resources, const struct settings *settings)
{
	struct vm_size size = { settings->memory_mib, settings->cpus };

	if (resources->memory > 0)
		size.memory_mib = guest_bytes(resources->memory) / MIB;
	if (resources->cpu_quota > 0)
		size.cpus = (uint32_t)min_u64((uint64_t)((resources->cpu_quota - 1) / period_of(resources) + 1),
					      VMM_MAX_VCPUS);
	return size;
}

static const char *limit_line(struct reader *reader, const char *file, int64_t value, const char *none)
{
	return value < 0 ? reader_format(reader, "%s=%s", file, none)
			 : reader_format(reader, "%s=%" PRId64, file, value);
}

/* Shares from 2 to 262144 become weights from 1 to 10000, as the engines expect. */
static const char **add_cpu(struct reader *reader, const struct resources *resources, const char **next)
{
	uint64_t shares = min_u64(max_u64((uint64_t)resources->cpu_shares, 2), 262144);

	if (resources->cpu_shares)
		*next++ = reader_format(reader, "cpu.weight=%" PRIu64, 1 + (shares - 2) * 9999 / 262142);
	if (resources->cpu_quota)
		*next++ =
			reader_format(reader, "%s %" PRId64, limit_line(reader, "cpu.max", resources->cpu_quota, "max"),
				      period_of(resources));
	return next;
}

static const char **add_cpu_v1(struct reader *reader, const struct resources *resources, const char **next)
{
	if (resources->cpu_shares)
		*next++ = limit_line(reader, "cpu.shares", resources->cpu_shares, "");
	if (!resources->cpu_quota)
		return next;
	*next++ = limit_line(reader, "cpu.cfs_period_us", period_of(resources), "");
	*next++ = limit_line(reader, "cpu.cfs_quota_us", resources->cpu_quota, "-1");
	return next;
}

const char **limits_for_guest(struct reader *reader, const struct resources *resources)
{
	size_t unified = 0;
	const char **lines, **next;

	while (resources->unified && resources->unified[unified])
		unified++;
	lines = next = reader_allocate(reader, MAX_LINES + unified, sizeof(*lines));
	if (!lines)
		return NULL;
	if (resources->memory)
		*next++ = limit_line(reader, "memory.max", resources->memory, "max");
	if (resources->memory_reservation)
		*next++ = limit_line(reader, "memory.low", resources->memory_reservation, "max");
	if (resources->pids)
		*next++ = limit_line(reader, "pids.max", resources->pids, "max");
	next = add_cpu(reader, resources, next);
	/* The guest has no swap, and so no files for it. */
	for (size_t i = 0; i < unified; i++)
		if (strncmp(resources->unified[i], "memory.swap.", strlen("memory.swap.")) != 0)
			*next++ = resources->unified[i];
	return lines;
}

const char **limits_for_host(struct reader *reader, const struct resources *resources, bool is_unified)
{
	const char **lines = reader_allocate(reader, MAX_LINES, sizeof(*lines)), **next = lines;
	int64_t memory = resources->memory;

	if (!lines)
		return NULL;
	if (memory > 0)
		memory = (int64_t)(guest_bytes(memory) + guest_bytes(memory) / SHARE + VMM_BYTES);
	if (memory)
		*next++ = limit_line(reader, is_unified ? "memory.max" : "memory.limit_in_bytes", memory,
				     is_unified ? "max" : "-1");
	next = is_unified ? add_cpu(reader, resources, next) : add_cpu_v1(reader, resources, next);
	if (resources->cpus)
		*next++ = reader_format(reader, "cpuset.cpus=%s", resources->cpus);
	if (resources->mems)
		*next = reader_format(reader, "cpuset.mems=%s", resources->mems);
	return lines;
}
