/* What the metadata service answers to each request. */
#pragma once

#include <microhttpd.h>

#include "api/mmds_store.h"
#include "api/mmds_token.h"
#include "base/counters.h"

struct mmds_http {
	struct mmds_store *store;
	bool needs_token; /* version 2 */
	bool imds_compat;
	struct mmds_token_key key;
	uint64_t epoch; /* tokens count time from here, so that they do not tell the host's uptime */
	counter_t rx_invalid_token;
	counter_t rx_no_token;
};

/* Queues the response to a request whose headers have come. */
enum MHD_Result mmds_http_answer(struct mmds_http *http, struct MHD_Connection *connection, const char *method,
				 const char *url);
