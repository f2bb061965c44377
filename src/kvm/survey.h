/*
 * Asking KVM which CPUID it supports runs that instruction dozens of times. On a host that is itself a VM each one is
 * an exit, and together they are the longest step of a start. So a borrowed thread asks while the VM is being built.
 */
#pragma once

#include "base/thread.h"
#include "kvm/cpu.h"

struct survey {
	struct thread helper;
	bool answered;
	struct cpu_id cpuid;
};

/* survey must be zeroed. Does nothing where a second thread cannot help. */
void survey_begin(struct survey *survey);

/* Ends the thread, and returns KVM's answer. With NULL the caller has to ask, and so learns of any error. */
const struct cpu_id *survey_end(struct survey *survey);
