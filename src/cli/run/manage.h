/* What ps, stop, logs and wait share. They read a VM's record and never ask its process, which may be stuck. */
#pragma once

#include "cli/options.h"
#include "cli/run/names.h"

struct named_vm {
	struct name_paths paths;
	struct record record;
	bool is_running;
};

/* Returns -1 to go on, or else the exit status, once it has printed the help or an error. */
int manage_parse(const struct syntax *syntax, char **argv, void *settings, struct arguments *arguments);

/* Finds a VM that runs or has failed, as names_look_up does. */
int manage_look_up(struct named_vm *vm, const char *name, struct vmm_error *error);
