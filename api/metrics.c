/*
 * Both formats are made from the same two trees. The totals are {group: {name: {id: value}}}, with "" as the id of a
 * counter that belongs to no one device; the gauges are {group: {name: value}}.
 */
#include "api/metrics.h"

#include <fcntl.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "api/document.h"
#include "api/logger.h"
#include "api/routes.h"
#include "base/clock.h"
#include "base/fd.h"

#define PERIOD_NS (60 * NS_PER_S)

/* Every line has these, if only as {}. */
static const char standing_groups[][8] = {
	"vcpu",    "vmm",     "uart", "i8042", "block",   "net",     "vsock",
	"balloon", "entropy", "pmem", "mmds",  "seccomp", "signals",
};

static const char latency_names[LATENCY_COUNT][24] = {
	[LATENCY_PAUSE] = "pause_vm",
	[LATENCY_RESUME] = "resume_vm",
	[LATENCY_FULL_SNAPSHOT] = "full_create_snapshot",
	[LATENCY_DIFF_SNAPSHOT] = "diff_create_snapshot",
	[LATENCY_LOAD_SNAPSHOT] = "load_snapshot",
};

int metrics_open(struct metrics *metrics, const struct metrics_settings *settings, struct vmm_error *error)
{
	int fd;

	if (metrics->fd >= 0)
		return error_set(error, EALREADY, "the metrics already have a file, and keep it");
	fd = logger_open(settings->metrics_path, error);
	if (fd < 0)
		return error_blame(error, fd, "metrics_path");
	metrics->fd = fd;
	metrics->emit_id = settings->emit_id;
	metrics->properties = json_incref(settings->properties);
	return 0;
}

void metrics_close(struct metrics *metrics)
{
	fd_close(&metrics->fd);
	json_decref(metrics->properties);
	json_decref(metrics->reported);
	metrics->properties = metrics->reported = NULL;
}

void metrics_time(struct metrics *metrics, enum latency operation, uint64_t began)
{
	metrics->latencies_us[operation] = (clock_now() - began) / NS_PER_US;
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

static json_t *read_totals(struct api *api)
{
	const struct vmm_counter own[] = {
		{ "logger", NULL, "missed_log_count", logger_missed() },
		{ "logger", NULL, "missed_metrics_count", api->metrics.missed },
		{ "deprecated_api", NULL, "deprecated_http_api_calls", api->metrics.deprecated_calls },
	};
	json_t *totals = json_object();

	if (api_started(api)) {
		vmm_read_counters(api->vm, add_counter, totals);
		mmds_server_read_counters(api->metadata_server, add_counter, totals);
	}
	routes_read_counters(api, add_counter, totals);
	for (size_t i = 0; i < ARRAY_SIZE(own); i++)
		add_counter(totals, &own[i]);
	return totals;
}

static json_t *read_gauges(const struct metrics *metrics)
{
	json_t *gauges = json_object();

	add(branch(gauges, "api_server"), "process_startup_time_us", metrics->startup_us);
	add(branch(gauges, "api_server"), "process_startup_time_cpu_us", metrics->startup_cpu_us);
	/* Firecracker times each operation on two threads. One thread does it all here. */
	for (size_t i = 0; i < LATENCY_COUNT; i++) {
		char twin[32];

		snprintf(twin, sizeof(twin), "vmm_%.24s", latency_names[i]);
		add(branch(gauges, "latencies_us"), latency_names[i], metrics->latencies_us[i]);
		add(branch(gauges, "latencies_us"), twin, metrics->latencies_us[i]);
	}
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
	if (metrics->emit_id)
		json_object_set_new(line, "id", json_string(logger_id()));
	if (metrics->properties)
		json_object_set(line, "properties", metrics->properties);
	json_object_update_new(line, read_gauges(metrics));
	for (size_t i = 0; i < ARRAY_SIZE(standing_groups); i++)
		branch(line, standing_groups[i]);
	json_object_foreach(totals, group, names)
		add_changes(line, group, names, json_object_get(metrics->reported, group));
	return line;
}

/* A pipe takes part of a write that is longer than a page, so the room is reckoned first. It counts in pages, which
 * it fills unevenly; but any two neighbours hold a page's worth, save for the first and the last. */
static bool has_room(int fd, size_t length)
{
	int capacity = fcntl(fd, F_GETPIPE_SZ);
	int queued;

	if (capacity < 0)
		return true;
	if (ioctl(fd, FIONREAD, &queued) < 0)
		return false;
	return (queued ? 2 * align_down((uint64_t)queued, PAGE_BYTES) + 2 * PAGE_BYTES : 0) + length <=
	       (uint64_t)capacity;
}

static bool write_line(int fd, const char *text, size_t length)
{
	return has_room(fd, length) && write(fd, text, length) == (ssize_t)length;
}

void metrics_flush(struct api *api)
{
	struct metrics *metrics = &api->metrics;
	json_auto_t *totals = NULL;
	json_auto_t *line = NULL;
	AUTO_FREE char *text = NULL;
	size_t length;

	if (metrics->fd < 0)
		return;
	if (!metrics->due)
		metrics->due = clock_now() + PERIOD_NS;
	totals = read_totals(api);
	line = make_line(metrics, totals);
	text = json_dumps(line, JSON_COMPACT);
	length = text ? strlen(text) : 0;
	if (text)
		text[length] = '\n';
	if (!text || !write_line(metrics->fd, text, length + 1)) {
		metrics->missed++;
		return;
	}
	json_decref(metrics->reported);
	metrics->reported = json_incref(totals);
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

void metrics_report_signal(struct metrics *metrics, int signal)
{
	static const char keys[][24] = {
		[SIGHUP] = "sighup",   [SIGILL] = "sigill",   [SIGBUS] = "sigbus",     [SIGSEGV] = "sigsegv",
		[SIGXCPU] = "sigxcpu", [SIGXFSZ] = "sigxfsz", [SIGSYS] = "num_faults",
	};
	char text[128];
	int length;

	if (metrics->fd < 0 || (size_t)signal >= ARRAY_SIZE(keys) || !*keys[signal])
		return;
	length = snprintf(text, sizeof(text), "{\"utc_timestamp_ms\":%" PRIu64 ",\"%s\":{\"%.24s\":1}}\n",
			  clock_read(CLOCK_REALTIME) / NS_PER_MS, signal == SIGSYS ? "seccomp" : "signals",
			  keys[signal]);
	write_line(metrics->fd, text, (size_t)length);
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
