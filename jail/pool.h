/* Cgroups that are made ahead of time, so that a start only has to join one. */
#pragma once

#include "jail/cgroup.h"

int pool_create(const char *path, unsigned size, const struct cgroup_settings *settings, struct vmm_error *error);

/* Fails, and removes nothing, while a VM is in the pool. */
int pool_remove(const char *path, unsigned version, struct vmm_error *error);

/* Opens a free slot, which stays the caller's until it has closed it, and then while any process is in it. */
int pool_claim(struct cgroup *slot, const char *path, unsigned version, struct vmm_error *error);
