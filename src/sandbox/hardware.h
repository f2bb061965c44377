/* The VM of a boot or a base: our kernel, the agent as its initrd, the root image and the scratch disk. */
#pragma once

#include "sandbox/sandbox.h"

enum image_device_kind { IMAGE_NONE, IMAGE_PMEM, IMAGE_DRIVE, IMAGE_SHARE };

/* It points into itself, and so is never copied. */
struct root_image {
	enum image_device_kind kind;
	char path[PATH_MAX]; /* absolute, because a template remembers it */
	char id[TEMPLATE_ID_BYTES];
	const char *type;
	struct vmm_pmem pmem;
	struct vmm_drive drive;
	struct vmm_share share;
};

struct hardware {
	struct vmm_sandbox_options options; /* with the sizes filled in */
	char kernel[PATH_MAX];
	struct root_image image;
};

/* What every guest's command line starts with. */
extern const char hardware_kernel_args[];

/* Checks the options and finds the kernel. The guest has no root so far. */
int hardware_plan(struct hardware *hardware, const struct vmm_sandbox_options *options, struct vmm_error *error);

/* Finds the root image, and has the sandbox's prepare job name it to the agent. */
int hardware_plan_root(struct hardware *hardware, struct vmm_sandbox *sandbox, struct vmm_error *error);

/* Whether the guest has an interface. Without one, its clones could get no network. */
bool hardware_has_interface(const struct hardware *hardware);

/* Configures sandbox->vm and starts it paused. */
int hardware_boot(struct vmm_sandbox *sandbox, const struct hardware *hardware, struct vmm_error *error);
