/* The command lines of run, template, fork, exec and cp. */
#pragma once

#include <vmm_fork.h>

#include "cli/options.h"
#include "cli/run/values.h"
#include "image/pull.h"

enum run_verb { VERB_RUN = 1, VERB_TEMPLATE = 2, VERB_EXEC = 4, VERB_CP = 8, VERB_FORK = 16 };

struct run_options {
	const char *operand;        /* the template's directory, or the VM's name */
	const char *const *command; /* ends with NULL, and may be empty */

	const char *image; /* as it was typed; sandbox.image is its file */
	enum image_pull_when pull;
	const char *entrypoint;
	bool with_init;
	bool process_one; /* the command is to be one */
	bool composes;    /* the image has a say in the command */

	const char *from;     /* the VM to fork */
	char **new_names;     /* for `vmm fork`; they end with NULL */
	struct vmm_from fork; /* once that VM has given it */
	bool inherits_net, inherits_grace;

	struct vmm_sandbox_options sandbox;
	char name[VMM_SANDBOX_MAX_NAME + 1]; /* made up unless is_named */
	bool is_named;
	bool detach;
	bool remove;         /* a detached VM ends with its command */
	bool may_mean_image; /* Docker would take the command's first word for the image */

	struct strings environment, publish, allow, exclude;
	struct mount_list shares, disks;
	struct strings copy_in, copy_out;         /* in pairs: from, to */
	const char *copy_in_name, *copy_out_name; /* what messages call them */
	uint64_t copy_out_limit_mib;
	uint64_t timeout_ns; /* 0 for none */
	uint64_t grace_ns;
	bool mirror;
	bool tty;
	bool no_seccomp;
	bool no_cache;
};

/* The command for when there is no other. */
extern const char *const run_shell[];

extern const struct syntax run_syntax, template_syntax, fork_syntax, exec_syntax, cp_syntax;

/* Returns 1 if it has printed the help. For cp, the operand is the VM's name and the one copy is as it was typed. */
int run_options_parse(struct run_options *options, const struct syntax *syntax, char **argv, struct vmm_error *error);

/* Prints an error of the library's, under the name of the option at fault. Returns VMM_STATUS_FAILED. */
int run_report(const struct vmm_error *error);
