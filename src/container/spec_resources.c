#include <string.h>

#include "container/spec.h"

#define MAX_BYTES (INT64_C(1) << 62)
#define MAX_MICROSECONDS (INT64_C(1) << 44)

static void refuse_unsupported(struct node resources)
{
	static const char keys[][2][20] = {
		{ "", "blockIO" },           { "", "network" },  { "", "rdma" },    { "cpu", "realtimeRuntime" },
		{ "cpu", "realtimePeriod" }, { "cpu", "burst" }, { "cpu", "idle" }, { "memory", "disableOOMKiller" },
	};
	struct node huge = node_get(resources, "hugepageLimits");

	for (size_t i = 0; i < ARRAY_SIZE(keys); i++) {
		struct node node = node_get(*keys[i][0] ? node_get(resources, keys[i][0]) : resources, keys[i][1]);

		node_refuse_unless_blank(node, "this limit is not supported in a VM");
	}
	/* The kubelet allows each container none, which is what the guest has. */
	for (size_t i = 0; i < node_length(huge); i++)
		if (node_u64(node_get(node_at(huge, i), "limit"), 0))
			node_refuse(node_at(huge, i), "the guest has no huge pages to give");
}

/* The guest has no swap, so it keeps to every limit on that. */
void spec_read_resources(struct resources *resources, struct node node)
{
	struct node memory = node_get(node, "memory"), cpu = node_get(node, "cpu");

	refuse_unsupported(node);
	resources->memory = node_integer(node_get(memory, "limit"), -1, INT64_MAX, 0);
	if (resources->memory > MAX_BYTES)
		resources->memory = -1;
	resources->memory_reservation = node_integer(node_get(memory, "reservation"), -1, INT64_MAX, 0);
	resources->cpu_quota = node_integer(node_get(cpu, "quota"), -1, MAX_MICROSECONDS, 0);
	resources->cpu_period = node_integer(node_get(cpu, "period"), 0, MAX_MICROSECONDS, 0);
	resources->cpu_shares = node_integer(node_get(cpu, "shares"), 0, INT32_MAX, 0);
	resources->cpus = node_optional_text(node_get(cpu, "cpus"));
	resources->mems = node_optional_text(node_get(cpu, "mems"));
	resources->pids = node_integer(node_get(node_get(node, "pids"), "limit"), -1, INT64_MAX, 0);
	resources->unified = node_pairs(node_get(node, "unified"));
	for (const char **line = resources->unified; line && *line; line++)
		if (strcspn(*line, "/") < strcspn(*line, "="))
			node_refuse(node_get(node, "unified"), "\"%s\" does not name a file of a cgroup", *line);
}
