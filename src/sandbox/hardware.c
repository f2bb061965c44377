/* The VM of a sandbox that boots: our kernel, the agent as its initrd, the root image and the scratch disk. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <linux/magic.h>

#include "base/fd.h"
#include "sandbox/ext4.h"
#include "sandbox/sandbox.h"

#define DEFAULT_MEMORY_MIB 512
#define MIN_MEMORY_MIB 48
#define DEFAULT_DISK_MIB 4096
/* DAX costs the guest a 64th of the image, which so comes to a 16th of its memory at most. */
#define PMEM_MAX_TIMES_MEMORY 4
#define GUEST_CID 3

/* Only errors reach the console, since each byte is an exit. The guest has no keyboard to look for. */
#define KERNEL_ARGS                                                                                                    \
	"console=ttyS0 quiet reboot=k swiotlb=noforce i8042.nokbd i8042.noaux percpu_alloc=page 8250.skip_txen_test=1"

struct image {
	char path[PATH_MAX]; /* absolute, because a template remembers it */
	const char *type;
	uint64_t size;
	bool on_pmem;
	bool is_directory;
};

static int find_installed(const char *name, const char *field, char *path, struct vmm_error *error)
{
	static const char folders[][24] = { "../share/vmm", "guest", "/usr/local/share/vmm", "/usr/share/vmm" };
	char own[PATH_MAX], candidate[2 * PATH_MAX];

	if (realpath("/proc/self/exe", own))
		*strrchr(own, '/') = '\0';
	else
		*own = '\0';
	for (size_t i = 0; i < ARRAY_SIZE(folders); i++) {
		snprintf(candidate, sizeof(candidate), "%s/%s/%s", *folders[i] == '/' ? "" : own, folders[i], name);
		if (realpath(candidate, path))
			return 0;
	}
	return error_field(error, field, ENOENT,
			   "none is named, and there is no %s in %s/%s or %s/%s; scripts/build-guest makes it", name,
			   own, folders[0], own, folders[1]);
}

static int examine_image(struct image *image, struct stat *status, struct vmm_error *error)
{
	AUTO_CLOSE int fd = fd_open_file(image->path, O_RDONLY, error);
	struct {
		uint32_t erofs_magic, unused[13];
		uint16_t ext4_magic;
	} super = { 0 };

	if (fd < 0 && fd != -EINVAL)
		return fd;
	if (fd < 0 || fd_read_at(fd, &super, sizeof(super), KIB) < 0 ||
	    (super.erofs_magic != EROFS_SUPER_MAGIC_V1 && super.ext4_magic != EXT4_SUPER_MAGIC))
		return error_set(error, EINVAL,
				 "\"%s\" is neither a directory nor an erofs or ext4 image; vmm image build makes one",
				 image->path);
	image->type = super.erofs_magic == EROFS_SUPER_MAGIC_V1 ? "erofs" : "ext4";
	if (fstat(fd, status) < 0 || fd_size(fd, &image->size) < 0)
		return error_errno(error, "cannot examine \"%s\"", image->path);
	return 0;
}

static int find_image(struct image *image, struct stat *status, const struct vmm_sandbox_options *options,
		      struct vmm_error *error)
{
	const char *path = options->image ? options->image : options->root;
	int result = 0;

	if (!path)
		result = find_installed("rootfs.img", "root", image->path, error);
	else if (!realpath(path, image->path))
		result = error_errno(error, "cannot open \"%s\"", path);
	if (!result && !options->image && !stat(image->path, status) && S_ISDIR(status->st_mode)) {
		image->is_directory = true;
		image->type = "virtiofs";
		if (options->root_device != VMM_ROOT_AUTO)
			return error_field(error, "root_device", EINVAL,
					   "a root that is a directory has no such device");
		return 0;
	}
	if (!result)
		result = examine_image(image, status, error);
	image->on_pmem = options->root_device == VMM_ROOT_PMEM;
	if (options->root_device == VMM_ROOT_AUTO)
		image->on_pmem = image->size <= PMEM_MAX_TIMES_MEMORY * options->memory_mib * MIB;
	return error_blame(error, result, options->image ? "image" : "root");
}

static int set_scratch(struct vmm *vm, uint64_t size, struct vmm_error *error)
{
	AUTO_CLOSE int fd = memfd_create("scratch", MFD_CLOEXEC);
	struct vmm_drive drive = { .size = sizeof(drive),
				   .drive_id = "scratch",
				   .fd = fd,
				   .cache_type = VMM_CACHE_UNSAFE,
				   .ephemeral = true };

	if (fd < 0 || ext4_format(fd, size, EXT4_SCRATCH) < 0)
		return error_errno(error, "cannot make the scratch disk");
	return error_blame(error, vmm_set_drive(vm, &drive, error), "scratch_dir");
}

static int set_image(struct vmm_sandbox *sandbox, const struct image *image, struct vmm_error *error)
{
	char id[TEMPLATE_ID_BYTES];
	struct vmm_pmem pmem = { .size = sizeof(pmem), .id = id, .path_on_host = image->path, .read_only = true };
	struct vmm_drive drive = {
		.size = sizeof(drive), .drive_id = id, .path_on_host = image->path, .is_read_only = true
	};
	/* The layers of an overlay must not change, so the guest need never ask twice. */
	struct vmm_share share = {
		.size = sizeof(share), .id = id, .path_on_host = image->path, .cache_ms = UINT32_MAX, .read_only = true
	};

	template_name_image(sandbox, id);
	if (image->is_directory)
		return error_blame(error, vmm_set_share(sandbox->vm, &share, error), "root");
	return image->on_pmem ? vmm_set_pmem(sandbox->vm, &pmem, error) : vmm_set_drive(sandbox->vm, &drive, error);
}

/* What the agent mounts: a device, or a share's tag. */
static const char *image_source(const struct vmm_sandbox *sandbox, const struct image *image, char *id)
{
	template_name_image(sandbox, id);
	if (image->is_directory)
		return id;
	return image->on_pmem ? "/dev/pmem0" : "/dev/vdb";
}

/* Clones get their network through the interface, and their shares and volumes through spare places. */
static bool can_be_saved(const struct vmm_sandbox_options *options)
{
	return options->for_template || options->net != VMM_SANDBOX_NET_NONE;
}

static int set_kernel(struct vmm_sandbox *sandbox, const struct vmm_sandbox_options *options, const struct image *image,
		      struct vmm_error *error)
{
	AUTO_FREE char *arguments = NULL;
	char installed[PATH_MAX], id[TEMPLATE_ID_BYTES];
	struct vmm_boot boot = {
		.size = sizeof(boot),
		.kernel_image_path = options->kernel ? options->kernel : installed,
		.initrd_data = agent_initrd,
		.initrd_size = (size_t)(agent_initrd_end - agent_initrd),
		.start_paused = true,
		.spare_places = can_be_saved(options),
	};
	int result = options->kernel ? 0 : find_installed("vmlinux", "kernel", installed, error);

	if (result < 0)
		return result;
	if (asprintf(&arguments, KERNEL_ARGS " %s -- %s %s %s", options->kernel_args ? options->kernel_args : "",
		     options->image ? "container" : "root", image_source(sandbox, image, id), image->type) < 0)
		return error_no_memory(error);
	boot.boot_args = arguments;
	return error_blame(error, vmm_set_boot(sandbox->vm, &boot, error), "kernel");
}

/* They spare a boot thousands of faults. */
static bool can_use_huge_pages(uint64_t memory)
{
	return memory % HUGE_PAGE_BYTES == 0 && !access("/sys/kernel/mm/transparent_hugepage", F_OK);
}

static int set_machine(struct vmm *vm, const struct vmm_sandbox_options *options, struct vmm_error *error)
{
	struct vmm_machine machine = {
		.size = sizeof(machine),
		.mem_size_mib = options->memory_mib,
		.vcpu_count = options->cpus,
		.huge_pages = can_use_huge_pages(options->memory_mib * MIB) ? VMM_HUGE_PAGES_TRANSPARENT
									    : VMM_HUGE_PAGES_NONE,
	};
	struct vmm_vsock vsock = { .size = sizeof(vsock), .guest_cid = GUEST_CID };

	return vmm_set_machine(vm, &machine, error) ?: vmm_set_vsock(vm, &vsock, error);
}

static int check_size(uint64_t *mib, uint64_t usual, uint64_t least, const char *field, struct vmm_error *error)
{
	*mib = *mib ? *mib : usual;
	if (*mib < least || *mib > EXT4_MAX_BYTES / MIB)
		return error_field(error, field, EINVAL, "%lu MiB is not between %lu and %lu", *mib, least,
				   EXT4_MAX_BYTES / MIB);
	return 0;
}

static int fill_in(struct vmm_sandbox_options *options, struct vmm_error *error)
{
	int result = check_size(&options->memory_mib, DEFAULT_MEMORY_MIB, MIN_MEMORY_MIB, "memory_mib", error);

	if (result < 0)
		return result;
	options->cpus = options->cpus ? options->cpus : 1;
	if (options->cpus > VMM_MAX_VCPUS)
		return error_field(error, "cpus", EINVAL, "%u is more than %d", options->cpus, VMM_MAX_VCPUS);
	if ((uint32_t)options->root_device > VMM_ROOT_BLOCK)
		return error_field(error, "root_device", EINVAL, "%u is not a kind of device", options->root_device);
	return check_size(&options->disk_size_mib, DEFAULT_DISK_MIB, EXT4_MIN_BYTES / MIB, "disk_size_mib", error);
}

int hardware_boot(struct vmm_sandbox *sandbox, const struct vmm_sandbox_options *given, struct vmm_error *error)
{
	struct vmm_sandbox_options options = *given;
	struct vmm *vm = sandbox->vm;
	struct vmm_balloon balloon = { .size = sizeof(balloon), .free_page_reporting = true };
	struct image image = { 0 };
	int result = fill_in(&options, error) ?: find_image(&image, &sandbox->image, &options, error);

	if (!result && options.image)
		result = error_blame(error, image_load_settings(sandbox, image.path, error), "image");
	if (!result)
		result = set_machine(vm, &options, error) ?: set_kernel(sandbox, &options, &image, error);
	if (!result)
		result = set_scratch(vm, options.disk_size_mib * MIB, error) ?: set_image(sandbox, &image, error);
	if (!result)
		result = mounts_configure(&sandbox->mounts, vm, error);
	if (!result && can_be_saved(&options))
		result = error_blame(error, vmm_set_net(vm, &sandbox->network.device, error), "net");
	if (!result && options.free_page_reporting)
		result = vmm_set_balloon(vm, &balloon, error);
	return result ?: vmm_start(vm, error);
}
