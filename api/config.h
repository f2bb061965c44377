/* A whole configuration as one JSON object: the config file, and /vm/config. */
#pragma once

#include "api/api.h"

bool config_has_sandbox(const json_t *object);

/* Configures the VM from the contents of a file, and starts it. After a failure the VM is fit only for api_close. */
int config_run_file(struct api *api, const char *path, json_t *object, struct vmm_error *error);

json_t *config_encode(const struct vmm_config *config);
