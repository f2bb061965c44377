/* The API apart from its transport: a request in, a reply out. api/openapi.yaml describes the same routes. */
#pragma once

#include "api/api.h"

struct api_request {
	const char *method;
	const char *path;
	const char *body;
	size_t length; /* 0 for no body */
};

struct api_reply {
	unsigned int status;
	const char *content_type;
	char *body; /* NULL for none; the caller frees it */
	bool deprecated;
};

struct api_reply routes_serve(struct api *api, const struct api_request *request);

/* The reply that refuses a request. */
struct api_reply routes_refuse(unsigned int status, const char *message);

size_t routes_count(void);

/* Visits the counts of requests and of failures. A name may come more than once, and then adds up. */
void routes_read_counters(const struct api *api, void (*visit)(void *context, const struct vmm_counter *counter),
			  void *context);
