#include "cli/snapshot.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <time.h>

#include "api/config.h"
#include "api/document.h"
#include "api/logger.h"
#include "api/section.h"
#include "cli/options.h"
#include "cli/process.h"
#include "cli/terminal.h"

struct settings {
	const char *output;
	bool json;
	bool trust_holes;
};

static const struct option_row options[] = {
	{ "json", "", "inspect: print JSON", OPTION_IN(settings, json), .flags = OPTION_ABBREVIATES },
	{ "output", "FILE", "merge: put the result here, and leave BASE alone", OPTION_IN(settings, output),
	  .letter = 'o', .flags = OPTION_ABBREVIATES },
	{ "trust-holes", "", "merge: accept a diff of release 1 whose holes look inexact",
	  OPTION_IN(settings, trust_holes) },
	{ .name = "" },
};

static const struct syntax snapshot_syntax = {
	.command = "vmm snapshot",
	.usage = "Usage: vmm snapshot inspect [--json] STATE\n"
		 "       vmm snapshot merge [--output FILE] [--trust-holes] BASE DIFF...\n"
		 "\n"
		 "inspect  checks a state file and shows the VM in it.\n"
		 "merge    lays memory files over BASE, oldest first. The result replaces BASE,\n"
		 "         or goes to FILE. Load it with the last DIFF's state file.\n",
	.rows = options,
	.operands = ANY_OPERANDS,
};

/* A state file may be hostile, and this text goes to a terminal. */
static void print_text(const char *before, const char *text)
{
	fputs(before, stdout);
	terminal_print(or_none(text));
}

static void print_devices(const struct vmm_config *config)
{
	for (size_t i = 0; i < SECTION_COUNT; i++) {
		const struct section *section = sections[i];
		struct summary summary;

		for (size_t j = 0; section->summarize && section_item(section, config, j); j++) {
			section->summarize(section_item(section, config, j), &summary);
			printf("\n%-12s", summary.kind);
			print_text("", summary.text);
		}
	}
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

int snapshot_main(char **argv)
{
	struct settings settings = { 0 };
	struct arguments arguments;
	struct vmm_error error;
	int result = options_parse(&snapshot_syntax, argv, &settings, &arguments, &error);
	char **words = arguments.operands;
	size_t count = arguments.operand_count;

	if (result < 0) {
		logger_report("%s", error.message);
		return STATUS_BAD_FLAG;
	}
	if (arguments.help) {
		options_print_help(&snapshot_syntax);
		return STATUS_OK;
	}
	if (count == 2 && !settings.output && !settings.trust_holes && strcmp(words[0], "inspect") == 0) {
		result = vmm_snapshot_inspect(words[1], settings.json ? print_json : print_readable, NULL, &error);
		return conclude(result, &error);
	}
	if (count >= 3 && !settings.json && strcmp(words[0], "merge") == 0)
		return merge(words + 1, settings.output, settings.trust_holes);
	logger_report("vmm snapshot takes `inspect [--json] STATE` or `merge [OPTIONS] BASE DIFF...`");
	return STATUS_BAD_FLAG;
}
