#include "cli/run/machine.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <linux/magic.h>

#include "base/fd.h"
#include "cli/run/scratch.h"
#include "cli/run/template.h"
#include "jail/seccomp.h"

/* DAX costs the guest a 64th of the image, which so comes to a 16th of its memory at most. */
#define PMEM_MAX_TIMES_MEMORY 4
#define GUEST_CID 3

/* Only errors reach the console, since each byte is an exit. The guest has no keyboard to look for. */
#define KERNEL_ARGS                                                                                                    \
	"console=ttyS0 quiet reboot=k swiotlb=noforce i8042.nokbd i8042.noaux percpu_alloc=page 8250.skip_txen_test=1"

struct image {
	char path[PATH_MAX]; /* absolute, because a template remembers it */
	const char *type;
	bool on_pmem;
};

static int find_installed(const char *name, const char *option, char *path, struct vmm_error *error)
{
	static const char *const folders[] = { "../share/vmm", "guest" };
	char executable[PATH_MAX], candidate[2 * PATH_MAX];

	if (!realpath("/proc/self/exe", executable))
		return error_errno(error, "cannot find the default %s; name one with %s", name, option);
	*strrchr(executable, '/') = '\0';
	for (size_t i = 0; i < ARRAY_SIZE(folders); i++) {
		snprintf(candidate, sizeof(candidate), "%s/%s/%s", executable, folders[i], name);
		if (realpath(candidate, path))
			return 0;
	}
	return error_set(error, ENOENT,
			 "there is no %s in %s/%s or %s/%s; run scripts/build-guest, or name one with %s", name,
			 executable, folders[0], executable, folders[1], option);
}

static int examine_image(struct image *image, const struct run_options *options, struct vmm_error *error)
{
	AUTO_CLOSE int fd = fd_open_file(image->path, O_RDONLY, error);
	struct {
		uint32_t erofs_magic, unused[13];
		uint16_t ext4_magic;
	} super = { 0 };
	uint64_t size = 0;

	if (fd < 0 && fd != -EINVAL)
		return fd;
	if (fd < 0 || fd_size(fd, &size) < 0 || fd_read_at(fd, &super, sizeof(super), KIB) < 0 ||
	    (super.erofs_magic != EROFS_SUPER_MAGIC_V1 && super.ext4_magic != EXT4_SUPER_MAGIC))
		return error_set(error, EINVAL, "\"%s\" is not an erofs or ext4 image; make one from it with vmm-image",
				 image->path);
	image->type = super.erofs_magic == EROFS_SUPER_MAGIC_V1 ? "erofs" : "ext4";
	image->on_pmem = options->root_device == ROOT_PMEM ||
			 (options->root_device == ROOT_AUTO && size <= PMEM_MAX_TIMES_MEMORY * options->memory);
	return 0;
}

static int find_image(struct image *image, const struct run_options *options, struct vmm_error *error)
{
	if (!options->root)
		return find_installed("rootfs.img", "--root", image->path, error)
			       ?: examine_image(image, options, error);
	if (!realpath(options->root, image->path))
		return error_errno(error, "--root: cannot open \"%s\"", options->root);
	return error_prefix(error, examine_image(image, options, error), "--root");
}

static int set_scratch(struct vmm *vm, uint64_t size, struct vmm_error *error)
{
	AUTO_CLOSE int fd = memfd_create("scratch", MFD_CLOEXEC);
	struct vmm_drive drive = { .size = sizeof(drive),
				   .drive_id = "scratch",
				   .fd = fd,
				   .cache_type = VMM_CACHE_UNSAFE,
				   .ephemeral = true };

	if (fd < 0)
		return error_errno(error, "cannot make the scratch disk");
	return scratch_format(fd, size, error) ?: vmm_set_drive(vm, &drive, error);
}

static int set_image(struct vmm *vm, const struct image *image, struct vmm_error *error)
{
	struct vmm_pmem pmem = { .size = sizeof(pmem), .id = IMAGE_ID, .path_on_host = image->path, .read_only = true };
	struct vmm_drive drive = {
		.size = sizeof(drive), .drive_id = IMAGE_ID, .path_on_host = image->path, .is_read_only = true
	};

	return image->on_pmem ? vmm_set_pmem(vm, &pmem, error) : vmm_set_drive(vm, &drive, error);
}

static int set_kernel(struct vmm *vm, const struct run_options *options, const struct image *image,
		      struct vmm_error *error)
{
	AUTO_FREE char *arguments = NULL;
	char installed[PATH_MAX];
	struct vmm_boot boot = {
		.size = sizeof(boot),
		.kernel_image_path = options->kernel ? options->kernel : installed,
		.initrd_data = agent_initrd,
		.initrd_size = (size_t)(agent_initrd_end - agent_initrd),
	};
	int result = options->kernel ? 0 : find_installed("vmlinux", "--kernel", installed, error);

	if (asprintf(&arguments, KERNEL_ARGS " %s -- %s %s", options->kernel_args,
		     image->on_pmem ? "/dev/pmem0" : "/dev/vdb", image->type) < 0)
		return error_no_memory(error);
	boot.boot_args = arguments;
	return result ?: vmm_set_boot(vm, &boot, error);
}

/* They spare a boot thousands of faults. */
static bool can_use_huge_pages(uint64_t memory)
{
	return memory % HUGE_PAGE_BYTES == 0 && !access("/sys/kernel/mm/transparent_hugepage", F_OK);
}

static int boot(struct vmm *vm, const struct run_options *options, const struct vmm_net *net, struct vmm_error *error)
{
	struct vmm_machine machine = {
		.size = sizeof(machine),
		.mem_size_mib = options->memory / MIB,
		.vcpu_count = options->cpus,
		.huge_pages = can_use_huge_pages(options->memory) ? VMM_HUGE_PAGES_TRANSPARENT : VMM_HUGE_PAGES_NONE,
	};
	struct vmm_vsock vsock = { .size = sizeof(vsock), .guest_cid = GUEST_CID };
	struct image image = { 0 };
	int result = find_image(&image, options, error) ?: vmm_set_machine(vm, &machine, error);

	if (!result)
		result = set_kernel(vm, options, &image, error) ?: vmm_set_vsock(vm, &vsock, error);
	if (!result)
		result = set_scratch(vm, options->disk_size, error) ?: set_image(vm, &image, error);
	if (!result && net)
		result = vmm_set_net(vm, net, error);
	return result ?: vmm_start(vm, error);
}

static int create(struct machine *machine, struct vmm_error *error)
{
	const char *temporary = getenv("TMPDIR");
	struct vmm_options options = {
		.size = sizeof(options),
		.thread_start = seccomp_thread_start,
		.scratch_dir = temporary && *temporary ? temporary : "/var/tmp",
	};
	AUTO_CLOSE int console = tail_open(&machine->console, error);
	struct vmm_serial serial = { .size = sizeof(serial), .output_fd = console, .input_fd = -1 };

	if (console < 0)
		return console;
	return vmm_create(&options, &machine->vm, error) ?: vmm_set_serial(machine->vm, &serial, error);
}

int machine_start(struct machine *machine, const struct run_options *options, bool for_template,
		  struct vmm_error *error)
{
	const struct vmm_net *net = &machine->network.device;
	int result = network_open(&machine->network, &options->net, error) ?: create(machine, error);

	if (!result && options->template)
		result = template_load(machine->vm, options->template, net, error);
	else if (!result)
		result = boot(machine->vm, options, for_template || options->net.kind != NET_NONE ? net : NULL, error);
	return result
		       ?: vmm_vsock_open(machine->vm, options->template ? VMM_VSOCK_CONNECT : VMM_VSOCK_ACCEPT,
					 AGENT_PORT, error);
}
