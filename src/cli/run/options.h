/* The command lines of run, template and exec. */
#pragma once

#include "agent/protocol.h"

#define RUN_NAME_MAX 40

enum run_verb { VERB_RUN = 1, VERB_TEMPLATE = 2, VERB_EXEC = 4 };
enum root_device { ROOT_AUTO, ROOT_PMEM, ROOT_BLOCK };
enum net_kind { NET_NONE, NET_USER, NET_TAP };

struct strings {
	char **items; /* each allocated */
	size_t count;
};

struct published_port {
	struct in_addr address;
	uint16_t host, guest;
};

struct net_options {
	enum net_kind kind;
	const char *tap;
	struct agent_network tap_addresses;
	bool allow_private;
	size_t port_count;
	struct published_port ports[64];
};

struct run_options {
	const char *operand; /* the template's directory, or the VM's name */
	char **command;      /* ends with NULL, and may be empty */

	const char *template;
	const char *root;
	const char *kernel;
	const char *kernel_args;
	enum root_device root_device;
	uint32_t cpus;
	uint64_t memory;
	uint64_t disk_size;
	struct net_options net;
	char name[RUN_NAME_MAX + 1];
	bool detach;

	struct strings environment;
	const char *user;
	const char *workdir;
	struct strings copy_in, copy_out; /* in pairs: from, to */
	uint64_t copy_out_limit;
	uint64_t timeout_ns; /* 0 for none */
	uint64_t grace_ns;
	bool tty;
	bool no_seccomp;
};

/* Returns 1 if it has printed the help. What it allocates lasts as long as the process. */
int run_options_parse(struct run_options *options, enum run_verb verb, int argc, char **argv, struct vmm_error *error);
