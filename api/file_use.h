/* The files that the process uses beside those of the VM. No output may take the place of one. */
#pragma once

#include "api/api.h"

/* The files that flags name; each may be NULL. */
struct flag_files {
	const char *config_file;
	const char *metadata;
	const char *seccomp_filter;
};

/* api and the paths must last as long as the process. */
void file_use_watch(struct api *api, struct flag_files files);

/* The callback for vmm_options.file_use. It ignores its context. */
const char *file_use_of(void *context, uint64_t device, uint64_t inode, enum vmm_file_access access);

/* Refuses a path for the log or the metrics if lines would spoil the file. vm and path may be NULL. */
int file_use_check_output(struct vmm *vm, const char *path, struct vmm_error *error);

/* After a failed start: closes the log or the metrics' file if that has turned out to be the kernel or an image. */
void file_use_close_mistaken(void);
