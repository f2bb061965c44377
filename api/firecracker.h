/* Under Firecracker's name, what its supervisors and guests can observe is as they expect: docs/firecracker.md. */
#pragma once

#include <errno.h>
#include <string.h>

#include "api/logger.h"

struct api_request;
struct api_reply;

/* Firecracker's releases carry their version after the name. */
static inline bool called(const char *name)
{
	return strncmp(program_invocation_short_name, name, strlen(name)) == 0;
}

static inline bool as_firecracker(void)
{
	return called("firecracker");
}

/* Logs one of the lines that supervisors wait for, word for word. Under any other name it writes nothing. */
#define firecracker_log(level, ...) log_write(firecracker_only(), NULL, level, __FILE__, __LINE__, __VA_ARGS__)
const struct log *firecracker_only(void);

/* Its lines before and after a request. fault is NULL unless the request was refused. */
void firecracker_log_request(const struct api_request *request);
void firecracker_log_reply(const struct api_request *request, const struct api_reply *reply, const char *fault);

/* Its last line, unless a signal ends the process. */
void firecracker_log_exit(int status);
