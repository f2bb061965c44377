#include "sandbox/hardware.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <linux/magic.h>

#include "base/file.h"
#include "sandbox/ext4.h"

#define DEFAULT_MEMORY_MIB 512
#define MIN_MEMORY_MIB 48
#define DEFAULT_DISK_MIB 4096
/* DAX costs the guest a 64th of the image, which so comes to a 16th of its memory at most. */
#define PMEM_MAX_TIMES_MEMORY 4
#define GUEST_CID 3

/* Only errors reach the console, since each byte is an exit. The guest has no keyboard to look for. An ordinary grace
 * period takes several ticks, and adding a pmem device or changing a cgroup waits for one. The files in
 * /sys/kernel/slab would take a twentieth of the boot. */
const char hardware_kernel_args[] = "console=ttyS0 quiet reboot=k swiotlb=noforce i8042.nokbd i8042.noaux "
				    "percpu_alloc=page 8250.skip_txen_test=1 rcupdate.rcu_expedited=1 "
				    "initcall_blacklist=slab_late_init";

static int find_installed(const char *name, const char *field, char *path, struct vmm_error *error)
{
	static const char folders[][24] = { "../share/vmm", "guest", "/usr/local/share/vmm", "/usr/share/vmm" };
	char own[PATH_MAX], candidate[2 * PATH_MAX];
	ssize_t length = readlink("/proc/self/exe", own, sizeof(own));
	char *slash = length > 0 ? memrchr(own, '/', (size_t)length) : NULL;

	*(slash ? slash : own) = '\0';
	for (size_t i = 0; i < ARRAY_SIZE(folders); i++) {
		snprintf(candidate, sizeof(candidate), "%s/%s/%s", *folders[i] == '/' ? "" : own, folders[i], name);
		if (realpath(candidate, path))
			return 0;
	}
	return error_field(error, field, ENOENT,
			   "none is named, and there is no %s in %s/%s or %s/%s; scripts/build-guest makes it", name,
			   own, folders[0], own, folders[1]);
}

static int examine_image(struct root_image *image, struct stat *status, uint64_t *size, struct vmm_error *error)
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
	if (fstat(fd, status) < 0 || fd_size(fd, size) < 0)
		return error_errno(error, "cannot examine \"%s\"", image->path);
	return 0;
}

static int find_image(struct root_image *image, struct stat *status, const struct vmm_sandbox_options *options,
		      struct vmm_error *error)
{
	const char *path = options->image ? options->image : options->root;
	uint64_t size = 0;
	int result = 0;

	if (!path)
		result = find_installed("rootfs.img", "root", image->path, error);
	else if (!realpath(path, image->path))
		result = error_errno(error, "cannot open \"%s\"", path);
	if (!result && !options->image && !stat(image->path, status) && S_ISDIR(status->st_mode)) {
		image->kind = IMAGE_SHARE;
		image->type = "virtiofs";
		if (options->root_device != VMM_ROOT_AUTO)
			return error_field(error, "root_device", EINVAL,
					   "a root that is a directory has no such device");
		return 0;
	}
	if (!result)
		result = examine_image(image, status, &size, error);
	if (options->root_device == VMM_ROOT_AUTO)
		image->kind = size <= PMEM_MAX_TIMES_MEMORY * options->memory_mib * MIB ? IMAGE_PMEM : IMAGE_DRIVE;
	else
		image->kind = options->root_device == VMM_ROOT_PMEM ? IMAGE_PMEM : IMAGE_DRIVE;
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

static void describe_devices(struct root_image *image)
{
	image->pmem = (struct vmm_pmem){
		.size = sizeof(image->pmem), .id = image->id, .path_on_host = image->path, .read_only = true
	};
	image->drive = (struct vmm_drive){
		.size = sizeof(image->drive), .drive_id = image->id, .path_on_host = image->path, .is_read_only = true
	};
	/* The layers of an overlay must not change, so the guest need never ask twice. */
	image->share = (struct vmm_share){ .size = sizeof(image->share),
					   .id = image->id,
					   .path_on_host = image->path,
					   .cache_ms = UINT32_MAX,
					   .read_only = true };
}

static int set_image(struct vmm *vm, const struct root_image *image, struct vmm_error *error)
{
	if (image->kind == IMAGE_SHARE)
		return error_blame(error, vmm_set_share(vm, &image->share, error), "root");
	if (image->kind == IMAGE_DRIVE)
		return vmm_set_drive(vm, &image->drive, error);
	return image->kind == IMAGE_PMEM ? vmm_set_pmem(vm, &image->pmem, error) : 0;
}

/* What the agent mounts: a device, or a share's tag. */
static const char *image_source(const struct root_image *image)
{
	if (image->kind == IMAGE_SHARE)
		return image->id;
	return image->kind == IMAGE_PMEM ? "/dev/pmem0" : "/dev/vdb";
}

bool hardware_has_interface(const struct hardware *hardware)
{
	return sandbox_options_need_interface(&hardware->options);
}

static int set_kernel(struct vmm *vm, const struct hardware *hardware, struct vmm_error *error)
{
	const char *more = hardware->options.kernel_args;
	AUTO_FREE char *arguments = NULL;
	struct vmm_boot boot = {
		.size = sizeof(boot),
		.kernel_image_path = hardware->kernel,
		.initrd_data = agent_initrd,
		.initrd_size = (size_t)(agent_initrd_end - agent_initrd),
		.start_paused = true,
		.spare_places = true, /* for the images, shares and volumes of clones */
	};

	if (asprintf(&arguments, "%s %s", hardware_kernel_args, more ? more : "") < 0)
		return error_no_memory(error);
	boot.boot_args = arguments;
	return error_blame(error, vmm_set_boot(vm, &boot, error), "kernel");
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
	result = check_size(&options->disk_size_mib, DEFAULT_DISK_MIB, EXT4_MIN_BYTES / MIB, "disk_size_mib", error);
	if (!result)
		result = file_check_size_limit(options->disk_size_mib * MIB, "the guest's disk", error);
	return error_blame(error, result, "disk_size_mib");
}

static int check_kernel(const char *path, struct vmm_error *error)
{
	AUTO_CLOSE int fd = fd_open_file(path, O_RDONLY, error);

	return fd < 0 ? error_blame(error, fd, "kernel") : 0;
}

int hardware_plan(struct hardware *hardware, const struct vmm_sandbox_options *options, struct vmm_error *error)
{
	int result;

	hardware->options = *options;
	hardware->image.kind = IMAGE_NONE;
	result = fill_in(&hardware->options, error);
	if (result < 0)
		return result;
	if (!options->kernel)
		return find_installed("vmlinux", "kernel", hardware->kernel, error);
	if (snprintf(hardware->kernel, PATH_MAX, "%s", options->kernel) >= PATH_MAX)
		return error_field(error, "kernel", ENAMETOOLONG, "the path is too long");
	return check_kernel(hardware->kernel, error);
}

int hardware_plan_root(struct hardware *hardware, struct vmm_sandbox *sandbox, struct vmm_error *error)
{
	struct root_image *image = &hardware->image;
	struct agent_root *root = &sandbox->root;
	int result = find_image(image, &sandbox->image, &hardware->options, error);

	if (!result && hardware->options.image)
		result = error_blame(error, image_load_settings(sandbox, image->path, error), "image");
	if (result < 0)
		return result;
	template_name_image(sandbox, image->id);
	describe_devices(image);
	root->is_container = hardware->options.image != NULL;
	snprintf(root->source, sizeof(root->source), "%s", image_source(image));
	snprintf(root->type, sizeof(root->type), "%s", image->type);
	return 0;
}

int hardware_boot(struct vmm_sandbox *sandbox, const struct hardware *hardware, struct vmm_error *error)
{
	const struct vmm_sandbox_options *options = &hardware->options;
	struct vmm *vm = sandbox->vm;
	struct vmm_balloon balloon = { .size = sizeof(balloon), .free_page_reporting = true };
	int result = set_machine(vm, options, error) ?: set_kernel(vm, hardware, error);

	if (!result)
		result = set_scratch(vm, options->disk_size_mib * MIB, error) ?: set_image(vm, &hardware->image, error);
	if (!result)
		result = mounts_configure(&sandbox->mounts, vm, error);
	if (!result && hardware_has_interface(hardware))
		result = error_blame(error, vmm_set_net(vm, &sandbox->network.device, error), "net");
	if (!result && options->free_page_reporting)
		result = vmm_set_balloon(vm, &balloon, error);
	return result ?: vmm_start(vm, error);
}
