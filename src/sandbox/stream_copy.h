/* A tree of one file, whose bytes come from a descriptor of the caller's or go to one. */
#pragma once

#include "sandbox/job.h"

int stream_copy_send(struct vmm_job *job, int fd, uint32_t mode);

/* Takes what it writes from *budget, and returns -EMSGSIZE at its end. path is for messages. */
int stream_copy_receive(struct vmm_job *job, int fd, const char *path, uint64_t *budget);
