/* The parts of `vmm doctor`. They print a line for each finding. Those named examine_ return whether guests can run. */
#pragma once

#include "base/error.h"

struct check {
	const char *name;
	int (*run)(struct vmm_error *error);
	bool essential;
};

/* report.c */

/* text may be NULL. */
void report_line(const char *verdict, const char *name, const char *text);

/* Each returns false if something essential is missing. */
bool report(const char *name, bool present, bool essential, const char *advice);
bool report_checks(const struct check *checks, size_t count);

bool file_holds(const char *path, const char *text);

/* The processor, its KVM and the kernel: what a report of a fault or a timing should come with. */
void report_details(void);

/* host.c, kernel.c */
bool cpu_has_vmx(void);
bool cpu_has_svm(void);
bool examine_host(void);
bool examine_kernel(const char *path);

/* features.c */

void report_features(void);

/* Makes a sandbox as `vmm run` would by default, and leaves it paused. */
int open_default_sandbox(struct vmm_sandbox **sandbox, struct vmm_error *error);

int check_user_network(struct vmm_error *error);

/* $TMPDIR, or else /var/tmp. */
const char *scratch_folder(void);

/* self_test.c: returns an exit status. */
int self_test(void);
