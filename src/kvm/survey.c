#include "kvm/survey.h"

#include <fcntl.h>

static void ask(struct thread *helper)
{
	struct survey *survey = CONTAINER_OF(helper, struct survey, helper);
	AUTO_CLOSE int system = open(KVM_PATH, O_RDWR | O_CLOEXEC);

	survey->cpuid.count = CPU_MAX_CPUID_ENTRIES;
	survey->answered = system >= 0 && !kvm_ioctl(system, KVM_GET_SUPPORTED_CPUID, &survey->cpuid, NULL);
}

void survey_begin(struct survey *survey)
{
	survey->helper = (struct thread){ .name = "vmm_cpuid", .role = VMM_THREAD_WORKER, .run = ask };
	if (threads_run_in_parallel())
		thread_spawn(&survey->helper, (struct thread_hook){ 0 }, NULL);
}

const struct cpu_id *survey_end(struct survey *survey)
{
	thread_join(&survey->helper);
	return survey->answered ? &survey->cpuid : NULL;
}
