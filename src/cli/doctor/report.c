#include <cpuid.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "cli/doctor/internal.h"
#include "cli/terminal.h"

#define CPUID_HYPERVISOR BIT(31) /* leaf 1, ECX */
#define LINE_BYTES 128

/* The text may quote a guest or another program. */
void report_line(const char *verdict, const char *name, const char *text)
{
	printf("%-8s %s%s", verdict, name, text ? ": " : "");
	terminal_print(text ?: "");
	putchar('\n');
	fflush(stdout);
}

bool report(const char *name, bool present, bool essential, const char *advice)
{
	if (present)
		report_line("ok", name, NULL);
	else
		report_line(essential ? "FAILED" : "warning", name, advice);
	return present || !essential;
}

bool report_checks(const struct check *checks, size_t count)
{
	bool fit = true;

	for (size_t i = 0; i < count; i++) {
		struct vmm_error error;

		fit &= report(checks[i].name, checks[i].run(&error) == 0, checks[i].essential, error.message);
	}
	return fit;
}

/* Returns the first line that holds the text, without its newline and for the caller to free; or NULL. */
static char *find_line(const char *path, const char *text)
{
	FILE *file = fopen(path, "re");
	char *line = NULL;
	size_t size = 0;
	bool found = false;

	if (!file)
		return NULL;
	while (!found && getline(&line, &size, file) > 0)
		found = strstr(line, text);
	fclose(file);
	if (!found) {
		free(line);
		return NULL;
	}
	line[strcspn(line, "\n")] = '\0';
	return line;
}

bool file_holds(const char *path, const char *text)
{
	AUTO_FREE char *line = find_line(path, text);

	return line;
}

static void report_processor(void)
{
	AUTO_FREE char *line = find_line("/proc/cpuinfo", "model name");
	const char *model = line ? strstr(line, ": ") : NULL;
	unsigned int eax = 0, ebx, ecx = 0, edx;
	char text[2 * LINE_BYTES];
	cpu_set_t usable;

	CPU_ZERO(&usable);
	sched_getaffinity(0, sizeof(usable), &usable);
	__get_cpuid(1, &eax, &ebx, &ecx, &edx);
	snprintf(text, sizeof(text), "%s (CPUID %#x), %d usable, %s", model ? model + 2 : "unknown", eax,
		 CPU_COUNT(&usable), ecx & CPUID_HYPERVISOR ? "in a VM" : "on bare metal");
	report_line("host", "processor", text);
}

/* With the parameters that most change its speed. */
static void report_kvm(void)
{
	static const char parameters[][16] = { "ept", "enable_apicv", "pml", "npt", "avic" };
	const char *module = cpu_has_vmx() ? "kvm_intel" : cpu_has_svm() ? "kvm_amd" : NULL;
	char text[LINE_BYTES], path[LINE_BYTES];

	snprintf(text, sizeof(text), "%s", module ?: "none, or in software");
	for (size_t i = 0; module && i < ARRAY_SIZE(parameters); i++) {
		AUTO_FREE char *value = NULL;

		snprintf(path, sizeof(path), "/sys/module/%s/parameters/%.16s", module, parameters[i]);
		value = find_line(path, "");
		if (value)
			snprintf(text + strlen(text), sizeof(text) - strlen(text), " %.16s=%.4s", parameters[i], value);
	}
	report_line("host", "KVM", text);
}

void report_details(void)
{
	struct utsname host = { 0 };
	char memory[LINE_BYTES];

	uname(&host);
	snprintf(memory, sizeof(memory), "%lu MiB", (uint64_t)sysconf(_SC_PHYS_PAGES) * PAGE_BYTES / MIB);
	putchar('\n');
	report_line("host", "vmm", vmm_version());
	report_line("host", "Linux", host.release);
	report_processor();
	report_line("host", "memory", memory);
	report_kvm();
	putchar('\n');
}
