/*
 * Each group has a row of values, one for each of its keys, and so has each drive, interface and pmem device. A counter
 * of ours that Firecracker lacks is left out, and a key for which we count nothing stays 0.
 */
#include "api/metrics_firecracker.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/clock.h"

#define MAX_KEYS 26
#define MAX_ID_BYTES 65
#define ROW_TEXT_BYTES 1500 /* the longest group, with its id and every value at its largest */

/* The keys have a space after each. One that ends in _agg holds three latencies, which we do not take. */
static const struct group {
	char name[20];
	bool is_gauge;
	const char *keys;
} groups[] = {
	{ "api_server", true, "process_startup_time_us process_startup_time_cpu_us " },
	{ "balloon", false,
	  "activate_fails inflate_count stats_updates_count stats_update_fails deflate_count event_fails "
	  "free_page_report_count free_page_report_freed free_page_report_fails free_page_hint_count "
	  "free_page_hint_freed free_page_hint_fails " },
	{ "block", false,
	  "activate_fails cfg_fails no_avail_buffer event_fails execute_fails invalid_reqs_count flush_count "
	  "queue_event_count rate_limiter_event_count update_count update_fails read_bytes write_bytes read_count "
	  "write_count read_agg write_agg rate_limiter_throttled_events io_engine_throttled_events "
	  "remaining_reqs_count " },
	{ "deprecated_api", false, "deprecated_http_api_calls " },
	{ "get_api_requests", false,
	  "instance_info_count machine_cfg_count mmds_count vmm_version_count hotplug_memory_count " },
	{ "i8042", false, "error_count missed_read_count missed_write_count read_count reset_count write_count " },
	{ "uart", false,
	  "error_count flush_count missed_read_count missed_write_count read_count write_count "
	  "rate_limiter_dropped_bytes " },
	{ "latencies_us", true,
	  "full_create_snapshot diff_create_snapshot load_snapshot pause_vm resume_vm vmm_full_create_snapshot "
	  "vmm_diff_create_snapshot vmm_load_snapshot vmm_pause_vm vmm_resume_vm " },
	{ "logger", false, "missed_metrics_count metrics_fails missed_log_count rate_limited_log_count " },
	{ "mmds", false,
	  "rx_accepted rx_accepted_err rx_accepted_unusual rx_bad_eth rx_invalid_token rx_no_token rx_count tx_bytes "
	  "tx_count tx_errors tx_frames connections_created connections_destroyed " },
	{ "net", false,
	  "activate_fails cfg_fails no_rx_avail_buffer no_tx_avail_buffer event_fails rx_queue_event_count "
	  "rx_event_rate_limiter_count rx_rate_limiter_throttled rx_tap_event_count rx_bytes_count rx_packets_count "
	  "rx_fails rx_count tap_read_fails tap_write_fails tap_write_agg tx_bytes_count tx_malformed_frames tx_fails "
	  "tx_count tx_packets_count tx_queue_event_count tx_rate_limiter_event_count tx_rate_limiter_throttled "
	  "tx_spoofed_mac_count tx_remaining_reqs_count " },
	{ "patch_api_requests", false,
	  "drive_count drive_fails network_count network_fails machine_cfg_count machine_cfg_fails mmds_count "
	  "mmds_fails hotplug_memory_count hotplug_memory_fails pmem_count pmem_fails " },
	{ "put_api_requests", false,
	  "actions_count actions_fails boot_source_count boot_source_fails drive_count drive_fails logger_count "
	  "logger_fails machine_cfg_count machine_cfg_fails cpu_cfg_count cpu_cfg_fails metrics_count metrics_fails "
	  "network_count network_fails mmds_count mmds_fails vsock_count vsock_fails pmem_count pmem_fails "
	  "serial_count serial_fails hotplug_memory_count hotplug_memory_fails " },
	{ "seccomp", false, "num_faults " },
	{ "vcpu", false,
	  "exit_io_in exit_io_out exit_mmio_read exit_mmio_write failures kvmclock_ctrl_fails exit_io_in_agg "
	  "exit_io_out_agg exit_mmio_read_agg exit_mmio_write_agg " },
	{ "vmm", false, "panic_count " },
	{ "signals", false, "sigbus sigsegv sigxfsz sigxcpu sigpipe sighup sigill " },
	{ "vsock", false,
	  "activate_fails cfg_fails rx_queue_event_fails tx_queue_event_fails ev_queue_event_fails muxer_event_fails "
	  "conn_event_fails rx_queue_event_count tx_queue_event_count rx_bytes_count tx_bytes_count rx_packets_count "
	  "tx_packets_count conns_added conns_killed conns_removed killq_resync tx_flush_fails tx_write_fails "
	  "rx_read_fails " },
	{ "entropy", false,
	  "activate_fails entropy_event_fails entropy_event_count entropy_bytes host_rng_fails "
	  "entropy_rate_limiter_throttled rate_limiter_event_count " },
	{ "pmem", false,
	  "activate_fails cfg_fails event_fails queue_event_count rate_limiter_throttled_events "
	  "rate_limiter_event_count " },
	{ "interrupts", false, "triggers config_updates " },
	{ "memory_hotplug", false,
	  "activate_fails queue_event_fails queue_event_count plug_agg plug_count plug_bytes plug_fails unplug_agg "
	  "unplug_count unplug_bytes unplug_fails unplug_discard_fails unplug_all_agg unplug_all_count "
	  "unplug_all_fails state_agg state_count state_fails " },
};

/* Counters of ours that also count under another key: in their own group, unless the row names one. */
static const struct {
	char from_group[8];
	char from[32];
	char to[32];
	char to_group[12];
} aliases[] = {
	{ "block", "kicks", "queue_event_count", "" },
	{ "net", "kicks", "tx_queue_event_count", "" },
	{ "vsock", "kicks", "tx_queue_event_count", "" },
	{ "", "interrupts", "triggers", "interrupts" },
	{ "", "driver_errors", "event_fails", "" },
	{ "entropy", "driver_errors", "entropy_event_fails", "" },
	/* Each wait for a limiter ends with one event of its timer. */
	{ "", "rate_limiter_throttled_events", "rate_limiter_event_count", "" },
	{ "entropy", "entropy_rate_limiter_throttled", "rate_limiter_event_count", "" },
	{ "net", "rx_rate_limiter_throttled", "rx_event_rate_limiter_count", "" },
	{ "net", "tx_rate_limiter_throttled", "tx_rate_limiter_event_count", "" },
	{ "logger", "missed_metrics_count", "metrics_fails", "" },
};

struct row {
	const struct group *group;
	char id[MAX_ID_BYTES]; /* empty for the group's own */
	uint64_t totals[MAX_KEYS];
	uint64_t reported[MAX_KEYS];
};

#define MAX_ROWS (ARRAY_SIZE(groups) + VMM_MAX_DEVICES)

struct firecracker_metrics {
	struct row rows[MAX_ROWS];
	size_t row_count;
	const char *labels; /* at the end of text's block */
	size_t length;
	size_t capacity;
	char text[];
};

struct firecracker_metrics *firecracker_metrics_create(const char *labels)
{
	size_t label_bytes = strlen(labels) + 1;
	size_t capacity = label_bytes + MAX_ROWS * ROW_TEXT_BYTES;
	struct firecracker_metrics *metrics = malloc(sizeof(*metrics) + capacity + label_bytes);

	if (!metrics)
		return NULL;
	*metrics = (struct firecracker_metrics){ .row_count = ARRAY_SIZE(groups), .capacity = capacity };
	metrics->labels = memcpy(metrics->text + capacity, labels, label_bytes);
	for (size_t i = 0; i < ARRAY_SIZE(groups); i++)
		metrics->rows[i].group = &groups[i];
	return metrics;
}

void firecracker_metrics_begin(struct firecracker_metrics *metrics)
{
	for (size_t i = 0; i < metrics->row_count; i++)
		memset(metrics->rows[i].totals, 0, sizeof(metrics->rows[i].totals));
}

static struct row *find_row(struct firecracker_metrics *metrics, const char *group, const char *id)
{
	for (struct row *row = metrics->rows; row < metrics->rows + metrics->row_count; row++)
		if (strcmp(row->group->name, group) == 0 && strcmp(row->id, id) == 0)
			return row;
	return NULL;
}

static struct row *device_row(struct firecracker_metrics *metrics, const struct group *group, const char *id)
{
	struct row *row = find_row(metrics, group->name, id);

	if (row || metrics->row_count == MAX_ROWS)
		return row;
	row = &metrics->rows[metrics->row_count++];
	row->group = group;
	snprintf(row->id, sizeof(row->id), "%s", id);
	return row;
}

static void add(struct row *row, const char *name, uint64_t value)
{
	size_t length = strlen(name);
	size_t index = 0;

	for (const char *key = row ? row->group->keys : ""; *key; key = strchr(key, ' ') + 1, index++)
		if (strncmp(key, name, length) == 0 && key[length] == ' ')
			row->totals[index] += value;
}

void firecracker_metrics_visit(void *context, const struct vmm_counter *counter)
{
	struct firecracker_metrics *metrics = context;
	struct row *sum = find_row(metrics, counter->group, "");
	struct row *device = sum && counter->id ? device_row(metrics, sum->group, counter->id) : NULL;

	add(sum, counter->name, counter->value);
	add(device, counter->name, counter->value);
	for (size_t i = 0; i < ARRAY_SIZE(aliases); i++) {
		if (strcmp(aliases[i].from, counter->name) != 0 ||
		    (*aliases[i].from_group && strcmp(aliases[i].from_group, counter->group) != 0))
			continue;
		add(*aliases[i].to_group ? find_row(metrics, aliases[i].to_group, "") : sum, aliases[i].to,
		    counter->value);
		add(device, aliases[i].to, counter->value);
	}
}

PRINTF(2, 3) static void print(struct firecracker_metrics *metrics, const char *format, ...)
{
	size_t room = metrics->capacity - metrics->length;
	va_list arguments;

	va_start(arguments, format);
	metrics->length += min_u64((size_t)vsnprintf(metrics->text + metrics->length, room, format, arguments), room);
	va_end(arguments);
}

static void print_row(struct firecracker_metrics *metrics, const struct row *row)
{
	const char *key = row->group->keys;

	print(metrics, ",\"%s%s%s\":", row->group->name, *row->id ? "_" : "", row->id);
	for (size_t i = 0; *key; i++) {
		const char *end = strchr(key, ' ');

		print(metrics, "%c\"%.*s\":", i ? ',' : '{', (int)(end - key), key);
		if (memcmp(end - strlen("_agg"), "_agg", strlen("_agg")) == 0)
			print(metrics, "{\"min_us\":0,\"max_us\":0,\"sum_us\":0}");
		else
			print(metrics, "%" PRIu64, row->totals[i] - row->reported[i]);
		key = end + 1;
	}
	print(metrics, "}");
}

const char *firecracker_metrics_format(struct firecracker_metrics *metrics, size_t *length)
{
	metrics->length = 0;
	print(metrics, "{\"utc_timestamp_ms\":%" PRIu64 "%s", clock_read(CLOCK_REALTIME) / NS_PER_MS, metrics->labels);
	for (size_t i = 0; i < metrics->row_count; i++)
		print_row(metrics, &metrics->rows[i]);
	print(metrics, "}\n");
	*length = metrics->length;
	return metrics->text;
}

void firecracker_metrics_commit(struct firecracker_metrics *metrics)
{
	for (struct row *row = metrics->rows; row < metrics->rows + metrics->row_count; row++)
		if (!row->group->is_gauge)
			memcpy(row->reported, row->totals, sizeof(row->totals));
}
