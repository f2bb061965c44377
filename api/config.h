/* A whole configuration as one JSON object: the config file, and /vm/config. */
#pragma once

#include "api/api.h"

/* Configures the VM from a file, and boots or restores it. After a failure the VM is fit only for api_close. */
int config_run_file(struct api *api, const char *path, struct vmm_error *error);

json_t *config_encode(const struct vmm_config *config);
