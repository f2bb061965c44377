/* The metrics: Firecracker's lines of JSON, which hold what has changed, and Prometheus's text, which holds totals. */
#pragma once

#include <jansson.h>

#include "base/error.h"

struct api;
struct firecracker_metrics;

enum latency {
	LATENCY_PAUSE,
	LATENCY_RESUME,
	LATENCY_FULL_SNAPSHOT,
	LATENCY_DIFF_SNAPSHOT,
	LATENCY_LOAD_SNAPSHOT,
	LATENCY_COUNT,
};

struct metrics {
	int fd;           /* -1 until metrics_open */
	json_t *labels;   /* members for each line */
	json_t *reported; /* the totals at the last line that was written */
	uint64_t due;     /* the time of the next line; 0 until the first */
	_Atomic size_t stray_bytes;
	struct firecracker_metrics *firecracker; /* under that name, it makes the lines */

	uint64_t missed;
	_Atomic uint64_t broken_pipes; /* as Firecracker counts SIGPIPE */
	uint64_t deprecated_calls;
	uint64_t startup_us;
	uint64_t startup_cpu_us;
	uint64_t latencies_us[LATENCY_COUNT];
};

/* The members are the keys of PUT /metrics. */
struct metrics_settings {
	const char *metrics_path;
	json_t *properties;
	bool emit_id;
};

int metrics_open(struct metrics *metrics, const struct metrics_settings *settings, struct vmm_error *error);
void metrics_close(struct metrics *metrics);

/* Writes a line, if the metrics are open. One that does not fit is counted, and the next one makes up for it. */
void metrics_flush(struct api *api);

/* Writes the periodic line if it is due. Returns the milliseconds until the next, or -1 if there is none. */
int metrics_tick(struct api *api);

/* Writes a last line for the signal that ends the process. Safe in its handler, on the main thread. */
void metrics_report_signal(struct api *api, int signal);

/* Keeps the time that an operation took, from its clock_now at the outset. */
void metrics_time(struct metrics *metrics, enum latency operation, uint64_t began);

/* The text is from malloc; NULL if there is no memory. */
char *metrics_prometheus(struct api *api);
