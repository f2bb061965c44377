/*
 * Detached VMs. There is no daemon: the process that runs a VM, its keeper, listens on a socket with the VM's name in a
 * directory that only its user can enter. For `vmm exec` it hands over a connection to the agent, and so never reads
 * anything that the guest sends.
 */
#pragma once

#include <sys/un.h>

#include "cli/run/watch.h"

enum keeper_request { KEEPER_DESCRIBE = 'd', KEEPER_CONNECT = 'c', KEEPER_STOP = 's' };

struct keeper_reply {
	uint32_t pid;
	uint32_t cpus;
	uint64_t memory_mib;
	uint64_t up_s;
};

struct keeper {
	int listener;
	struct sockaddr_un address;
};

/* Makes the directory of the sockets if it is missing, and checks that it is private. */
int keeper_folder(char *path, size_t size, struct vmm_error *error);

/* Claims the name. Whatever it returns, the keeper is to be closed. */
int keeper_open(struct keeper *keeper, const char *name, struct vmm_error *error);
void keeper_close(struct keeper *keeper);

/* Answers requests until one of them or the watch says stop. */
void keeper_serve(const struct keeper *keeper, struct watch *watch);

/* Returns the connection to the agent for KEEPER_CONNECT, and otherwise 0; for KEEPER_STOP, once the VM is gone.
 * -ENOENT if no such VM runs. */
int keeper_ask(const char *name, enum keeper_request request, struct keeper_reply *reply, struct vmm_error *error);
