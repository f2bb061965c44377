#include "cli/snapshot.h"

#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "api/config.h"
#include "api/document.h"
#include "api/logger.h"
#include "cli/process.h"

static const char usage[] = "Usage: vmm snapshot inspect [--json] STATE\n"
			    "       vmm snapshot merge [--output FILE] [--trust-holes] BASE DIFF...\n"
			    "\n"
			    "inspect  checks a state file and shows the VM in it.\n"
			    "merge    lays memory files over BASE, oldest first. The result replaces BASE,\n"
			    "         or goes to FILE. Load it with the last DIFF's state file.\n"
			    "         --trust-holes accepts a diff of release 1 whose holes look inexact.\n";

/* A state file may be hostile, and this text goes to a terminal. */
static void print_text(const char *before, const char *text)
{
	fputs(before, stdout);
	for (const char *c = text ? text : "(none)"; *c; c++)
		putchar((unsigned char)*c < ' ' || *c == 0x7f ? '?' : *c);
}

static void print_device(const char *kind, const char *id, const char *backend, const char *note)
{
	printf("\n%-12s", kind);
	print_text("", id);
	print_text(": ", backend);
	fputs(note, stdout);
}

static void print_devices(const struct vmm_config *config)
{
	for (const struct vmm_drive *const *drive = config->drives; *drive; drive++)
		print_device("drive", (*drive)->drive_id, (*drive)->path_on_host,
			     (*drive)->ephemeral      ? " (ephemeral)"
			     : (*drive)->is_read_only ? " (read-only)"
						      : "");
	for (const struct vmm_pmem *const *pmem = config->pmems; *pmem; pmem++)
		print_device("pmem", (*pmem)->id, (*pmem)->path_on_host, (*pmem)->read_only ? " (read-only)" : "");
	for (const struct vmm_net *const *net = config->nets; *net; net++)
		print_device("network", (*net)->iface_id, (*net)->host_dev_name, "");
	if (config->mmds)
		print_device("metadata", config->mmds->network_interfaces, config->mmds->ipv4_address, "");
	if (config->vsock) {
		printf("\nvsock       CID %" PRIu64, config->vsock->guest_cid);
		print_text(": ", config->vsock->uds_path);
	}
	if (config->balloon)
		printf("\nballoon     %u MiB", config->balloon->amount_mib);
	if (config->entropy)
		printf("\nentropy     present");
}

static void print_readable(UNUSED void *context, const struct vmm_snapshot_info *info)
{
	char created[32] = "unknown";
	struct tm parts;

	if (gmtime_r(&(time_t){ (time_t)info->created }, &parts))
		strftime(created, sizeof(created), "%F %T UTC", &parts);
	printf("format      %u", info->version);
	print_text(", written by vmm ", info->written_by);
	print_text("\nid          ", info->id);
	printf("\ntype        %s", info->diff ? "Diff" : "Full");
	printf("\ncreated     %s", created);
	print_text("\nprocessor   ", info->cpu_vendor);
	printf(", TSC at %u kHz", info->tsc_khz);
	printf("\nvCPUs       %u", info->config->machine->vcpu_count);
	printf("\nmemory      %" PRIu64 " MiB", info->config->machine->mem_size_mib);
	print_devices(info->config);
	putchar('\n');
}

static void print_json(UNUSED void *context, const struct vmm_snapshot_info *info)
{
	json_auto_t *object = json_object();

	json_object_set_new(object, "version", document_number(info->version));
	json_object_set_new(object, "written_by", document_string(info->written_by));
	json_object_set_new(object, "id", document_string(info->id));
	json_object_set_new(object, "snapshot_type", json_string(info->diff ? "Diff" : "Full"));
	json_object_set_new(object, "created", document_number(info->created));
	json_object_set_new(object, "cpu_vendor", document_string(info->cpu_vendor));
	json_object_set_new(object, "tsc_khz", document_number(info->tsc_khz));
	json_object_set_new(object, "config", config_encode(info->config));
	json_dumpf(object, stdout, JSON_INDENT(2));
	putchar('\n');
}

static void print_version(UNUSED void *context, const struct vmm_snapshot_info *info)
{
	printf("v%u.0.0\n", info->version);
}

static int conclude(int result, const struct vmm_error *error)
{
	if (result < 0)
		logger_report("%s", error->message);
	return result < 0 ? STATUS_FAILURE : STATUS_OK;
}

int snapshot_describe(const char *path)
{
	struct vmm_error error;

	return conclude(vmm_snapshot_inspect(path, print_version, NULL, &error), &error);
}

/* files is the base and the diffs, and ends with NULL. */
static int merge(char *const *files, const char *output, bool trust_holes)
{
	const struct vmm_merge_request request = { .size = sizeof(request),
						   .base_path = files[0],
						   .diff_paths = (const char *const *)files + 1,
						   .output_path = output,
						   .trust_holes = trust_holes };
	struct vmm_error error;

	return conclude(vmm_snapshot_merge_all(&request, &error), &error);
}

int snapshot_main(int argc, char **argv)
{
	static const struct option options[] = {
		{ "json", no_argument, NULL, 'j' },
		{ "output", required_argument, NULL, 'o' },
		{ "trust-holes", no_argument, NULL, 't' },
		{ "help", no_argument, NULL, 'h' },
		{ 0 },
	};
	struct vmm_error error;
	const char *output = NULL;
	bool json = false, trust_holes = false;
	int option;

	while ((option = getopt_long(argc, argv, "o:h", options, NULL)) == 'j' || option == 'o' || option == 't') {
		if (option == 'j')
			json = true;
		else if (option == 't')
			trust_holes = true;
		else
			output = optarg;
	}
	argc -= optind;
	argv += optind;
	if (option == -1 && argc == 2 && !output && !trust_holes && strcmp(argv[0], "inspect") == 0)
		return conclude(vmm_snapshot_inspect(argv[1], json ? print_json : print_readable, NULL, &error),
				&error);
	if (option == -1 && argc >= 3 && !json && strcmp(argv[0], "merge") == 0)
		return merge(argv + 1, output, trust_holes);
	fputs(usage, option == 'h' ? stdout : stderr);
	return option == 'h' ? STATUS_OK : STATUS_BAD_FLAG;
}
