#include "container/confine.h"

#include <linux/capability.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "jail/seccomp.h"

#define FOR_FILES (BIT(CAP_CHOWN) | BIT(CAP_DAC_OVERRIDE) | BIT(CAP_FOWNER) | BIT(CAP_FSETID) | BIT(CAP_SETFCAP))

/* libcap would allocate, and so give each of the VM's threads a heap. */
static int keep_capabilities(uint32_t kept)
{
	struct __user_cap_header_struct header = { _LINUX_CAPABILITY_VERSION_3, 0 };
	struct __user_cap_data_struct data[2] = { { .effective = kept, .permitted = kept } };

	return syscall(SYS_capset, &header, data) < 0 ? -error_number() : 0;
}

int confine_library_thread(UNUSED void *context, enum vmm_thread role)
{
	int result = keep_capabilities(role == VMM_THREAD_SHARE ? FOR_FILES : 0);

	if (result < 0)
		return result;
	return role == VMM_THREAD_SANDBOX ? seccomp_confine(ROLE_SANDBOX_STREAMS, NULL)
					  : seccomp_thread_start(NULL, role);
}

void confine_bounds(void)
{
	for (unsigned int i = 0; !prctl(PR_CAPBSET_DROP, i, 0, 0, 0); i++)
		;
}

int confine_main_thread(struct vmm_error *error)
{
	if (keep_capabilities(0) < 0)
		return error_errno(error, "cannot drop the capabilities");
	return seccomp_confine(ROLE_CONTAINER, error);
}
