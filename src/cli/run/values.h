/* The values that options take. A message says what was expected; the caller adds the option's name. */
#pragma once

#include "cli/run/options.h"

int value_number(const char *text, uint32_t least, uint32_t most, uint32_t *number, struct vmm_error *error);

/* "512M" or "4G": a whole number of mebibytes. */
int value_size(const char *text, uint64_t least, uint64_t most, uint64_t *bytes, struct vmm_error *error);

/* "90", "1.5s", "10m" or "2h". */
int value_duration(const char *text, uint64_t *ns, struct vmm_error *error);

/* A VM's name is also its hostname and its socket's. */
int value_name(const char *text, struct vmm_error *error);

/* "NAME=VALUE", or "NAME" for the value that it has here. */
int value_variable(const char *text, struct strings *environment, struct vmm_error *error);
int value_variable_file(const char *path, struct strings *environment, struct vmm_error *error);

/* "FROM[:TO]", appended as two strings. */
int value_copy(const char *text, struct strings *copies, struct vmm_error *error);

/* "[ADDRESS:]HOST_PORT:GUEST_PORT", or one port for both. */
int value_port(const char *text, struct net_options *net, struct vmm_error *error);

int value_address(const char *text, struct in_addr *address, struct vmm_error *error);

/* "ADDRESS/BITS". */
int value_subnet(const char *text, struct agent_network *network, struct vmm_error *error);
