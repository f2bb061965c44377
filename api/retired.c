#include "api/retired.h"

#include <string.h>

static const struct {
	char key[20];
	char neighbour[20]; /* a key that tells which object it belonged to */
	char advice[80];
} retired[] = {
	{ "ht_enabled", "smt", "use smt" },
	{ "allow_mmds_requests", "iface_id", "list the interface in network_interfaces of /mmds/config" },
	{ "state", "iface_id", "leave it out: an interface that is set is attached" },
	{ "state", "drive_id", "leave it out: a drive that is set is attached" },
	{ "permissions", "drive_id", "use is_read_only" },
	{ "direct_io", "drive_id", "use direct" },
	{ "num_queues", "drive_id", "leave it out: a drive has one queue" },
	{ "payload", "action_type", "change a drive with PATCH /drives/ID" },
	{ "BlockDeviceRescan", "action_type", "change a drive with PATCH /drives/ID" },
	{ "amount_mb", "amount_mib", "use amount_mib" },
	{ "must_tell_host", "amount_mib", "leave it out" },
	{ "log_fifo", "log_path", "use log_path" },
	{ "metrics_fifo", "log_path", "use metrics_path of /metrics" },
	{ "metrics_fifo", "metrics_path", "use metrics_path" },
	{ "options", "log_path", "leave it out" },
	{ "output_path", "serial_out_path", "use serial_out_path" },
	{ "version", "snapshot_type", "leave it out: a snapshot has the format of the release that takes it" },
	{ "id", "guest_cid", "leave it out: a VM has one vsock device" },
};

const char *retired_advice(const struct field *fields, const char *key)
{
	for (size_t i = 0; i < ARRAY_SIZE(retired); i++)
		for (const struct field *field = fields; field->name && strcmp(retired[i].key, key) == 0; field++)
			if (strcmp(field->name, retired[i].neighbour) == 0)
				return retired[i].advice;
	return NULL;
}
