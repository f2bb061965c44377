/* A line of metrics with exactly Firecracker's keys, for collectors that insist on them. Safe in a signal handler. */
#pragma once

#include "base/error.h"

struct firecracker_metrics;

/* labels is the text of further members for each line, each with a comma before it. NULL if there is no memory. The
 * result is for free(). */
struct firecracker_metrics *firecracker_metrics_create(const char *labels);

/* For each line: begin, then a visit for each counter with its total, then format. Its context is the metrics. */
void firecracker_metrics_begin(struct firecracker_metrics *metrics);
void firecracker_metrics_visit(void *context, const struct vmm_counter *counter);

/* The line holds what has changed since the last commit. It lasts until the next call. */
const char *firecracker_metrics_format(struct firecracker_metrics *metrics, size_t *length);
void firecracker_metrics_commit(struct firecracker_metrics *metrics);
