/* A struct vmm_container as the items of agent/items.h, which a job keeps until its thread sends them. */
#pragma once

#include <linux/bpf.h>

#include "sandbox/job.h"

/* One after another, each a struct frame_header and its payload. It starts zeroed. */
struct items {
	char *bytes;
	size_t length;
	int result; /* of the first addition that failed */
};

int container_describe(struct items *items, const struct vmm_container *given, struct vmm_error *error);

/* Does nothing if there are none. */
int container_send(struct vmm_job *job, const struct items *items);

void container_forget(struct items *items);

/* ---- device_rules.c ---- */

#define DEVICE_RULES_MAX 512
#define DEVICE_PROGRAM_LENGTH(rule_count) (8 + 8 * (rule_count))

/* Writes the program for a cgroup, and returns how many instructions it has. */
size_t device_rules_compile(const struct vmm_device_rule *rules, size_t count, struct bpf_insn *program);
