/*
 * Our lines and Prometheus's text are made from the same two trees. The totals are {group: {name: {id: value}}}, with
 * "" as the id of a counter that belongs to no one device; the gauges are {group: {name: value}}.
 */
#include "api/metrics.h"

#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "api/document.h"
#include "api/firecracker.h"
#include "api/line_file.h"
#include "api/metrics_firecracker.h"
#include "api/routes.h"
#include "base/clock.h"
#include "base/fd.h"

#define PERIOD_NS (60 * NS_PER_S)

/* Every line has these, if only as {}. */
static const char standing_groups[][8] = {
	"vcpu",    "vmm",     "uart", "i8042", "block",   "net",     "vsock",
	"balloon", "entropy", "pmem", "mmds",  "seccomp", "signals",
};

typedef void visit_t(void *context, const struct vmm_counter *counter);

/* Firecracker times each operation on two threads, under two keys. One thread does it all here. */
static const struct {
	char key[24];
	char twin[28];
	char words[24];
} latencies[LATENCY_COUNT] = {
	[LATENCY_PAUSE] = { "pause_vm", "vmm_pause_vm", "pause vm" },
	[LATENCY_RESUME] = { "resume_vm", "vmm_resume_vm", "resume vm" },
	[LATENCY_FULL_SNAPSHOT] = { "full_create_snapshot", "vmm_full_create_snapshot", "create full snapshot" },
	[LATENCY_DIFF_SNAPSHOT] = { "diff_create_snapshot", "vmm_diff_create_snapshot", "create diff snapshot" },
	[LATENCY_LOAD_SNAPSHOT] = { "load_snapshot", "vmm_load_snapshot", "load snapshot" },
};

static json_t *make_labels(const struct metrics_settings *settings)
{
	return json_pack("{ss* sO*}", "id", settings->emit_id ? logger_id() : NULL, "properties", settings->properties);
}

static struct firecracker_metrics *create_firecracker_metrics(const json_t *labels)
{
	AUTO_FREE char *text = json_dumps(labels, JSON_COMPACT);

	if (!text)
		return NULL;
	/* From {members} to ",members". */
	text[strlen(text) - 1] = '\0';
	text[0] = text[1] ? ',' : '\0';
	return firecracker_metrics_create(text);
}

int metrics_open(struct metrics *metrics, const struct metrics_settings *settings, struct vmm_error *error)
{
	json_auto_t *labels = NULL;
	AUTO_CLOSE int fd = -1;

	if (metrics->fd >= 0)
		return error_set(error, EALREADY, "the metrics already have a file, and keep it");
	fd = line_file_open(settings->metrics_path, error);
	if (fd < 0)
		return error_blame(error, fd, "metrics_path");
	labels = make_labels(settings);
	if (labels && as_firecracker())
		metrics->firecracker = create_firecracker_metrics(labels);
	if (!labels || (as_firecracker() && !metrics->firecracker))
		return error_no_memory(error);
	metrics->labels = json_incref(labels);
	metrics->fd = fd_take(&fd);
	return 0;
}

void metrics_close(struct metrics *metrics)
{
	fd_close(&metrics->fd);
	free(metrics->firecracker);
	metrics->firecracker = NULL;
	json_decref(metrics->labels);
	json_decref(metrics->reported);
	metrics->labels = metrics->reported = NULL;
}

void metrics_time(struct metrics *metrics, enum latency operation, uint64_t began)
{
	uint64_t took_us = (clock_now() - began) / NS_PER_US;

	metrics->latencies_us[operation] = took_us;
	firecracker_log(VMM_LOG_INFO, "'%s' VMM action took %" PRIu64 " us.", latencies[operation].words, took_us);
	firecracker_log(VMM_LOG_INFO, "'%s' API request took %" PRIu64 " us.", latencies[operation].words, took_us);
}

/* The object under key, which is made if it is absent. */
static json_t *branch(json_t *parent, const char *key)
{
	if (!json_object_get(parent, key))
		json_object_set_new(parent, key, json_object());
	return json_object_get(parent, key);
}

static uint64_t number_at(const json_t *object, const char *key)
{
	return (uint64_t)json_integer_value(json_object_get(object, key));
}

static void add(json_t *object, const char *key, uint64_t amount)
{
	json_object_set_new(object, key, document_number(number_at(object, key) + amount));
}

static void add_counter(void *context, const struct vmm_counter *counter)
{
	add(branch(branch(context, counter->group), counter->name), counter->id ? counter->id : "", counter->value);
}

static void visit_totals(struct api *api, visit_t *visit, void *context)
{
	const struct vmm_counter own[] = {
		{ "logger", NULL, "missed_log_count", logger_missed() },
		{ "logger", NULL, "missed_metrics_count", api->metrics.missed },
		{ "deprecated_api", NULL, "deprecated_http_api_calls", api->metrics.deprecated_calls },
	};

	if (api_started(api)) {
		vmm_read_counters(api->vm, visit, context);
		mmds_server_read_counters(api->metadata_server, visit, context);
	}
	routes_read_counters(api, visit, context);
	for (size_t i = 0; i < ARRAY_SIZE(own); i++)
		visit(context, &own[i]);
}

static json_t *read_totals(struct api *api)
{
	json_t *totals = json_object();

	visit_totals(api, add_counter, totals);
	return totals;
}

static void visit_gauges(const struct metrics *metrics, visit_t *visit, void *context)
{
	const char *server = "api_server";

	visit(context, &(struct vmm_counter){ server, NULL, "process_startup_time_us", metrics->startup_us });
	visit(context, &(struct vmm_counter){ server, NULL, "process_startup_time_cpu_us", metrics->startup_cpu_us });
	for (size_t i = 0; i < LATENCY_COUNT; i++) {
		struct vmm_counter latency = { "latencies_us", NULL, latencies[i].key, metrics->latencies_us[i] };

		visit(context, &latency);
		latency.name = latencies[i].twin;
		visit(context, &latency);
	}
}

static void add_gauge(void *context, const struct vmm_counter *gauge)
{
	add(branch(context, gauge->group), gauge->name, gauge->value);
}

static json_t *read_gauges(const struct metrics *metrics)
{
	json_t *gauges = json_object();

	visit_gauges(metrics, add_gauge, gauges);
	return gauges;
}

/* A device's counter appears under "group_id", and in its group's sum. */
static void add_changes(json_t *line, const char *group, json_t *names, const json_t *earlier)
{
	const char *name;
	const char *id;
	json_t *ids;
	json_t *total;

	json_object_foreach(names, name, ids) {
		json_object_foreach(ids, id, total) {
			uint64_t change =
				(uint64_t)json_integer_value(total) - number_at(json_object_get(earlier, name), id);
			char device[96];

			add(branch(line, group), name, change);
			if (*id) {
				snprintf(device, sizeof(device), "%s_%s", group, id);
				add(branch(line, device), name, change);
			}
		}
	}
}

static json_t *make_line(const struct metrics *metrics, json_t *totals)
{
	json_t *line = json_object();
	const char *group;
	json_t *names;

	add(line, "utc_timestamp_ms", clock_read(CLOCK_REALTIME) / NS_PER_MS);
	json_object_update(line, metrics->labels);
	json_object_update_new(line, read_gauges(metrics));
	for (size_t i = 0; i < ARRAY_SIZE(standing_groups); i++)
		branch(line, standing_groups[i]);
	json_object_foreach(totals, group, names)
		add_changes(line, group, names, json_object_get(metrics->reported, group));
	return line;
}

static bool write_line(struct metrics *metrics, const char *text, size_t length)
{
	return line_file_write(metrics->fd, text, length, &metrics->stray_bytes);
}

static bool write_own_line(struct api *api)
{
	struct metrics *metrics = &api->metrics;
	json_auto_t *totals = read_totals(api);
	json_auto_t *line = make_line(metrics, totals);
	AUTO_FREE char *text = json_dumps(line, JSON_COMPACT);
	size_t length;

	if (!text)
		return false;
	length = strlen(text);
	text[length] = '\n';
	if (!write_line(metrics, text, length + 1))
		return false;
	json_decref(metrics->reported);
	metrics->reported = json_incref(totals);
	return true;
}

/* signal is the one that ends the process, or NULL. */
static bool write_firecracker_line(struct api *api, const struct vmm_counter *signal)
{
	struct metrics *metrics = &api->metrics;
	struct firecracker_metrics *line = metrics->firecracker;
	const char *text;
	size_t length;

	firecracker_metrics_begin(line);
	visit_totals(api, firecracker_metrics_visit, line);
	visit_gauges(metrics, firecracker_metrics_visit, line);
	firecracker_metrics_visit(line, &(struct vmm_counter){ "signals", NULL, "sigpipe", metrics->broken_pipes });
	if (signal)
		firecracker_metrics_visit(line, signal);
	text = firecracker_metrics_format(line, &length);
	if (!write_line(metrics, text, length))
		return false;
	firecracker_metrics_commit(line);
	return true;
}

void metrics_flush(struct api *api)
{
	struct metrics *metrics = &api->metrics;

	if (metrics->fd < 0)
		return;
	if (!metrics->due)
		metrics->due = clock_now() + PERIOD_NS;
	if (!(metrics->firecracker ? write_firecracker_line(api, NULL) : write_own_line(api)))
		metrics->missed++;
}

int metrics_tick(struct api *api)
{
	uint64_t now;

	if (!api->metrics.due)
		return -1;
	now = clock_now();
	if (now >= api->metrics.due) {
		api->metrics.due = now + PERIOD_NS;
		metrics_flush(api);
	}
	return (int)((api->metrics.due - now) / NS_PER_MS) + 1;
}

void metrics_report_signal(struct api *api, int signal)
{
	static const char keys[][24] = {
		[SIGHUP] = "sighup",   [SIGILL] = "sigill",   [SIGBUS] = "sigbus",     [SIGSEGV] = "sigsegv",
		[SIGXCPU] = "sigxcpu", [SIGXFSZ] = "sigxfsz", [SIGSYS] = "num_faults",
	};
	struct metrics *metrics = &api->metrics;
	struct vmm_counter counter = { .group = signal == SIGSYS ? "seccomp" : "signals", .value = 1 };
	char text[128];
	int length;

	if (metrics->fd < 0)
		return;
	line_file_take_back(metrics->fd, &metrics->stray_bytes);
	if ((size_t)signal >= ARRAY_SIZE(keys) || !*keys[signal])
		return;
	counter.name = keys[signal];
	if (metrics->firecracker) {
		write_firecracker_line(api, &counter);
		return;
	}
	/* Our own lines need malloc, so this one holds the signal alone. */
	length = snprintf(text, sizeof(text), "{\"utc_timestamp_ms\":%" PRIu64 ",\"%s\":{\"%.24s\":1}}\n",
			  clock_read(CLOCK_REALTIME) / NS_PER_MS, counter.group, counter.name);
	write_line(metrics, text, (size_t)length);
}

/* Ids need no escaping: they hold only letters, digits and underscores. */
static void print_metric(FILE *out, const char *group, const char *name, json_t *value)
{
	const char *id;
	json_t *total;

	if (json_is_integer(value)) {
		fprintf(out, "# TYPE vmm_%s_%s gauge\n", group, name);
		fprintf(out, "vmm_%s_%s %lld\n", group, name, json_integer_value(value));
		return;
	}
	fprintf(out, "# TYPE vmm_%s_%s_total counter\n", group, name);
	json_object_foreach(value, id, total) {
		fprintf(out, "vmm_%s_%s_total", group, name);
		if (*id)
			fprintf(out, "{id=\"%s\"}", id);
		fprintf(out, " %lld\n", json_integer_value(total));
	}
}

char *metrics_prometheus(struct api *api)
{
	json_auto_t *all = read_totals(api);
	char *text = NULL;
	size_t length;
	FILE *out = open_memstream(&text, &length);
	const char *group;
	const char *name;
	json_t *names;
	json_t *value;

	if (!out)
		return NULL;
	json_object_update_new(all, read_gauges(&api->metrics));
	json_object_foreach(all, group, names) {
		json_object_foreach(names, name, value)
			print_metric(out, group, name, value);
	}
	if (fclose(out) == 0)
		return text;
	free(text);
	return NULL;
}
