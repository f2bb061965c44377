#include "cli/doctor.h"

#include <signal.h>

#include "api/logger.h"
#include "cli/doctor/internal.h"
#include "cli/options.h"
#include "cli/process.h"

struct settings {
	bool self_test;
};

static const struct option_row rows[] = {
	{ "self-test", "", "also boot and clone guests, move checked data over each device, and print timings",
	  OPTION_IN(settings, self_test) },
	{ .name = "" },
};

static const struct syntax syntax = {
	.command = "vmm doctor",
	.usage = "Usage: vmm doctor [--self-test]\n"
		 "       vmm doctor KERNEL\n"
		 "\n"
		 "Says what this host lacks, and how to mend it. With KERNEL, a guest's vmlinux,\n"
		 "it checks that file's options instead.\n",
	.rows = rows,
	.operands = ANY_OPERANDS,
};

static int examine(bool with_self_test)
{
	bool fit;

	/* A limit on the size of files is then an error that a check reports. */
	signal(SIGXFSZ, SIG_IGN);
	fit = examine_host();
	report_features();
	if (!with_self_test)
		return fit ? STATUS_OK : STATUS_FAILURE;
	report_details();
	if (fit)
		return self_test();
	report_line("skipped", "the self-test", "this host cannot run Linux guests");
	return STATUS_FAILURE;
}

int doctor_main(char **argv)
{
	struct settings settings = { 0 };
	struct arguments arguments;
	struct vmm_error error;
	int result = options_parse(&syntax, argv, &settings, &arguments, &error);

	if (!result && arguments.operand_count > 1)
		result = error_set(&error, EINVAL, "vmm doctor checks one kernel at a time");
	if (!result && arguments.operand_count && settings.self_test)
		result = error_set(&error, EINVAL, "--self-test uses the installed kernel, and takes no other");
	if (result < 0) {
		logger_report("%s", error.message);
		return STATUS_BAD_FLAG;
	}
	if (arguments.help) {
		options_print_help(&syntax);
		return STATUS_OK;
	}
	if (arguments.operand_count)
		return examine_kernel(arguments.operands[0]) ? STATUS_OK : STATUS_FAILURE;
	return examine(settings.self_test);
}
