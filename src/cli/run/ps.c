/* `vmm ps`. */
#include <dirent.h>
#include <stdio.h>
#include <string.h>

#include "api/document.h"
#include "api/logger.h"
#include "base/clock.h"
#include "base/fd.h"
#include "cli/docker.h"
#include "cli/run/commands.h"
#include "cli/run/manage.h"
#include "cli/run/options.h"

struct settings {
	bool all, quiet, json;
};

static const struct option_row ps_rows[] = {
	{ "all", "", "those that have failed too", OPTION_IN(settings, all), .letter = 'a' },
	{ "quiet", "", "only their names", OPTION_IN(settings, quiet), .letter = 'q' },
	{ "json", "", "as a JSON array", OPTION_IN(settings, json) },
	{ .name = "" },
};

static const struct syntax ps_syntax = {
	"vmm ps",
	"usage: vmm ps [OPTIONS]\n\nLists your named VMs.\n",
	.foreign = docker_ps_options,
	.rows = ps_rows,
};

static const char *state_name(const struct record_header *header)
{
	static const char names[][12] = { "starting", "running", "exited", "ending", "failed" };

	return header->started_ns && header->state < ARRAY_SIZE(names) ? names[header->state] : "unknown";
}

static uint64_t seconds_up(const struct record_header *header)
{
	return header->started_ns ? (clock_read(CLOCK_BOOTTIME) - header->started_ns) / NS_PER_S : 0;
}

static json_t *describe(const struct named_vm *vm)
{
	const struct record_header *header = &vm->record.header;
	struct record_cause cause;

	record_get_cause(&vm->record, &cause);
	return json_pack("{ss ss sI sI sI sI so so?}", "name", vm->paths.name, "state", state_name(header), "pid",
			 (json_int_t)header->pid, "cpus", (json_int_t)header->cpus, "memory_mib",
			 (json_int_t)header->memory_mib, "up_s", (json_int_t)seconds_up(header), "status",
			 header->status < 0 ? json_null() : json_integer(header->status), "cause",
			 *cause.message ? document_string(cause.message) : NULL);
}

static void print_row(const struct named_vm *vm)
{
	const struct record_header *header = &vm->record.header;
	uint64_t up = seconds_up(header);

	printf("%-20s %8u %4u %7luM %4lu:%02lu:%02lu  %s", vm->paths.name, header->pid, header->cpus,
	       header->memory_mib, up / 3600, up / 60 % 60, up % 60, state_name(header));
	if (header->state == RECORD_EXITED)
		printf(" (%d)", header->status);
	putchar('\n');
}

static const char *name_of(const struct dirent *entry)
{
	return entry->d_name + (entry->d_name[0] == '.');
}

static int is_named(const struct dirent *entry)
{
	return !vmm_sandbox_check_name(name_of(entry), NULL);
}

static int by_name(const struct dirent **a, const struct dirent **b)
{
	return strcmp(name_of(*a), name_of(*b));
}

static int list_vm(const char *name, const struct settings *settings, json_t *list)
{
	struct vmm_error error;
	struct named_vm vm;
	int result = manage_look_up(&vm, name, &error);

	if (result < 0)
		return result == -ENOENT ? 0 : run_report(&error);
	if (!vm.is_running && !settings->all)
		result = 0;
	else if (settings->json)
		result = json_array_append_new(list, describe(&vm)) < 0 ? error_no_memory(&error) : 0;
	else if (settings->quiet)
		puts(name);
	else
		print_row(&vm);
	fd_close(&vm.record.fd);
	return result < 0 ? run_report(&error) : 0;
}

int ps_main(char **argv)
{
	AUTO_FREE struct dirent **entries = NULL;
	json_auto_t *list = json_array();
	struct settings settings = { 0 };
	struct arguments arguments;
	struct name_paths paths;
	struct vmm_error error;
	int count, status = manage_parse(&ps_syntax, argv, &settings, &arguments);

	if (status >= 0)
		return status;
	if (names_find(&paths, NULL, &error) < 0)
		return run_report(&error);
	count = scandir(paths.folder, &entries, is_named, by_name);
	if (count < 0) {
		logger_report("cannot read \"%s\": %s", paths.folder, error_text(errno));
		return VMM_STATUS_FAILED;
	}
	if (!settings.quiet && !settings.json)
		printf("%-20s %8s %4s %8s %10s  %s\n", "NAME", "PID", "CPUS", "MEMORY", "UP", "STATE");
	status = 0;
	/* A VM has two entries: its socket and its record. */
	for (int i = 0; i < count; i++) {
		if (i + 1 == count || strcmp(name_of(entries[i]), name_of(entries[i + 1])) != 0)
			status |= list_vm(name_of(entries[i]), &settings, list);
		free(entries[i]);
	}
	if (settings.json && (json_dumpf(list, stdout, JSON_INDENT(2)) < 0 || putchar('\n') < 0))
		return VMM_STATUS_FAILED;
	return status;
}
