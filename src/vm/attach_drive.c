/* Drives: their images, locks and private copies. */
#include <fcntl.h>
#include <string.h>

#include "base/sized.h"
#include "devices/block.h"
#include "vm/file_use.h"
#include "vm/fork.h"

struct image {
	struct block_backing backing;
	int lock;
};

static struct image *image_new(void)
{
	struct image *image = malloc(sizeof(*image));

	if (image)
		*image = (struct image){ { .fd = -1, .direct_fd = -1 }, .lock = -1 };
	return image;
}

static void image_free(struct vmm *vm, struct image *image)
{
	fd_close(&image->backing.fd);
	fd_close(&image->backing.direct_fd);
	vm_unlock_image(vm, &image->lock);
	free(image);
}

static int open_source(const struct vmm_drive *config, struct image *image, struct vmm_error *error)
{
	bool writes = !config->is_read_only && !config->ephemeral;
	int result;

	if (config->path_on_host)
		result = fd_open_file(config->path_on_host, writes ? O_RDWR : O_RDONLY, error);
	else if (config->fd >= 0)
		result = fd_duplicate(config->fd, error);
	else
		result = error_set(error, EINVAL, "the drive \"%s\" needs the path of its image", config->drive_id);
	if (result < 0)
		return result;
	image->backing.fd = result;
	result = fd_size(image->backing.fd, &image->backing.size);
	return result < 0 ? error_set(error, -result, "cannot find the image's size: %s", error_text(-result)) : 0;
}

static int check_copy_size(struct file_range contents, struct vmm_error *error)
{
	return file_check_size_limit(contents.length, "the copy of a drive", error);
}

static int make_private(const struct vmm *vm, struct image *image, struct file_range contents, const char *near,
			struct vmm_error *error)
{
	int result = check_copy_size(contents, error);
	int copy = result < 0 ? result : file_private_copy(contents, vm->options->scratch_dir, near, error);

	if (copy < 0)
		return copy;
	fd_close(&image->backing.fd);
	image->backing.fd = copy;
	image->backing.size = contents.length;
	return 0;
}

static int open_direct(const struct vmm_drive *config, struct image *image, struct vmm_error *error)
{
	int fd = fd_open_file(config->path_on_host, (config->is_read_only ? O_RDONLY : O_RDWR) | O_DIRECT, error);

	if (fd < 0)
		return error_prefix(error, fd, "with O_DIRECT");
	image->backing.direct_fd = fd;
	if (!file_same(fd, image->backing.fd))
		return error_set(error, ESTALE, "\"%s\" was replaced while it was being opened", config->path_on_host);
	return 0;
}

static int fill_image(struct vmm *vm, const struct vmm_drive *config, struct image *image, struct vmm_error *error)
{
	const char *path = config->path_on_host;
	int result = open_source(config, image, error);

	if (result < 0)
		return result;
	if (config->ephemeral)
		return make_private(vm, image, (struct file_range){ image->backing.fd, 0, image->backing.size }, path,
				    error);
	if (path && !config->is_read_only && !config->shared) {
		result = vm_lock_image(vm, path, image->backing.fd, error);
		if (result < 0)
			return result;
		image->lock = result;
	}
	return config->direct ? open_direct(config, image, error) : 0;
}

static int image_open(struct vmm *vm, const struct vmm_drive *config, struct image **image, struct vmm_error *error)
{
	struct image *opened = image_new();
	int result;

	if (!opened)
		return error_no_memory(error);
	result = fill_image(vm, config, opened, error);
	if (result < 0) {
		image_free(vm, opened);
		return error_blame(error, result, config->path_on_host ? "path_on_host" : "fd");
	}
	*image = opened;
	return 0;
}

static int check_config(const struct vmm_drive *config, struct vmm_error *error)
{
	if ((uint32_t)config->cache_type > VMM_CACHE_UNSAFE)
		return error_field(error, "cache_type", EINVAL, "unknown value");
	if ((uint32_t)config->io_engine > VMM_IO_SYNC)
		return error_field(error, "io_engine", EINVAL, "unknown value");
	if (config->direct && (config->ephemeral || !config->path_on_host))
		return error_field(error, "direct", EINVAL,
				   "only a drive with a path that is not ephemeral can be direct");
	if (config->partuuid && strpbrk(config->partuuid, " \t\n\""))
		return error_field(error, "partuuid", EINVAL, "it cannot hold spaces or quotes");
	return block_check_config(config, error);
}

static int check_drive(UNUSED struct vmm *vm, struct vm_device *device, UNUSED const struct vm_device *old,
		       struct vmm_error *error)
{
	return check_config(device->config, error);
}

static void fall_back(struct vmm *vm, struct vmm_drive *config, const char *cause)
{
	log_warn(&vm->log, "drive %s: io_uring is not available (%s); using the synchronous engine", config->drive_id,
		 cause);
	config->io_engine = VMM_IO_SYNC;
}

static int open_drive(struct vmm *vm, struct vm_device *device, UNUSED struct vm_device *old, struct vmm_error *error)
{
	struct vmm_drive *config = device->config;
	struct image *image = device->host;
	int result = image ? 0 : image_open(vm, config, &image, error);

	if (result < 0)
		return result;
	device->host = image;
	config->fd = config->path_on_host ? -1 : image->backing.fd;
	result = config->io_engine == VMM_IO_ASYNC ? disk_probe_uring() : 0;
	if (result < 0)
		fall_back(vm, config, error_text(-result));
	return 0;
}

static void close_drive(struct vmm *vm, struct vm_device *device)
{
	image_free(vm, device->host);
}

static int attach_drive(struct vmm *vm, struct vm_device *device, const struct virtio_host *host,
			struct vmm_error *error)
{
	struct vmm_drive *config = device->config;
	struct image *image = device->host;
	enum vmm_io_engine engine;
	int result;

	/* The file may have grown since it was set. */
	fd_size(image->backing.fd, &image->backing.size);
	result = block_create(host, config, &image->backing, &device->virtio, &engine, error);
	if (!result && engine != config->io_engine)
		fall_back(vm, config, "no ring could be set up");
	return result;
}

static struct throttle *find_throttle(struct vm_device *device, UNUSED enum vmm_limited what,
				      struct vmm_rate_limiter **config)
{
	*config = &((struct vmm_drive *)device->config)->rate_limiter;
	return block_throttle(device->virtio);
}

static struct device_image drive_image(const struct vm_device *device)
{
	const struct vmm_drive *config = device->config;
	const struct image *image = device->host;
	struct file_range contents = { .fd = -1 };

	if (image)
		contents = (struct file_range){ image->backing.fd, 0, image->backing.size };
	return (struct device_image){ config->path_on_host, contents, config->ephemeral, !config->is_read_only,
				      config->direct };
}

static void watch_writes(struct vm_device *device, uint64_t *chunks)
{
	block_watch_writes(device->virtio, chunks, DEVICE_CHUNK_BYTES);
}

static int check_writes(struct vm_device *device)
{
	return block_check_writes(device->virtio);
}

static int copy_from_fork(const struct vmm *vm, struct image *image, struct file_range contents, const char *near,
			  struct vmm_error *error)
{
	int result = check_copy_size(contents, error);

	if (result < 0)
		return result;
	image->backing.size = contents.length;
	image->backing.fd = file_private_open(contents.fd, vm->options->scratch_dir, near, error);
	if (image->backing.fd < 0)
		return image->backing.fd;
	result = file_resize(image->backing.fd, contents.length) ?: fork_copy_image(contents, image->backing.fd, 0);
	return result < 0 ? error_set(error, -result, "cannot make a private copy: %s", error_text(-result)) : 0;
}

static int share_with_parent(const struct vmm_drive *config, struct image *image, int fd, struct vmm_error *error)
{
	image->backing.fd = fd_duplicate(fd, error);
	if (image->backing.fd < 0)
		return image->backing.fd;
	return config->direct ? open_direct(config, image, error) : 0;
}

/* Adds a drive with the image that the snapshot or the fork holds. */
static int add_saved(struct vmm *vm, const struct saved_device *saved, struct vmm_error *error)
{
	struct vmm_drive *config = saved->config;
	struct image *image = image_new();
	int result;

	if (!image)
		return error_no_memory(error);
	if (!saved->is_forked) {
		result = make_private(vm, image, saved->image, saved->request->snapshot_path, error);
	} else if (config->is_read_only) {
		result = share_with_parent(config, image, saved->image.fd, error);
	} else {
		config->ephemeral = true;
		config->direct = false;
		result = copy_from_fork(vm, image, saved->image, config->path_on_host, error);
	}
	if (!result)
		result = vm_device_add(vm, &drive_kind, saved->config, image, error);
	if (result < 0)
		image_free(vm, image);
	return result;
}

static int restore_drive(struct vmm *vm, const struct saved_device *saved, struct vmm_error *error)
{
	struct vmm_drive *config = saved->config;
	bool from_snapshot = config->ephemeral || saved->is_forked;

	if (from_snapshot != (saved->image.fd >= 0))
		return error_set(error, EBADMSG, "the state file must hold the contents of just its ephemeral drives");
	config->fd = -1;
	for (const struct vmm_drive_override *const *given = saved->request->drive_overrides; given && *given;
	     given++) {
		struct vmm_drive_override override;
		int result = sized_copy(&override, sizeof(override), *given, "vmm_drive_override", error);

		if (result < 0)
			return result;
		if (!override.drive_id || !config->drive_id || strcmp(override.drive_id, config->drive_id) != 0)
			continue;
		if (override.path_on_host) {
			config->path_on_host = override.path_on_host;
			from_snapshot = false;
		}
		config->ephemeral |= override.ephemeral;
		config->shared |= override.shared;
		config->direct &= !override.ephemeral;
	}
	if (from_snapshot && !vm->only_for_show)
		return add_saved(vm, saved, error);
	return vm_device_add(vm, &drive_kind, config, NULL, error);
}

static int check_overrides(struct vmm *vm, const struct vmm_load_request *request, struct vmm_error *error)
{
	for (const struct vmm_drive_override *const *drive = request->drive_overrides; drive && *drive; drive++)
		if (!vm_device_find(vm, &drive_kind, (*drive)->drive_id))
			return error_field(error, "drive_overrides", ENOENT, "the snapshot has no drive \"%s\"",
					   (*drive)->drive_id ? (*drive)->drive_id : "");
	return 0;
}

static void drive_restored(struct vm_device *device)
{
	block_announce_size(device->virtio);
}

static bool is_root(const void *config)
{
	return ((const struct vmm_drive *)config)->is_root_device;
}

static const struct state_field config_fields[] = {
	{ STATE_STRING("drive_id", struct vmm_drive, drive_id) },
	{ STATE_STRING("path_on_host", struct vmm_drive, path_on_host) },
	{ STATE_STRING("partuuid", struct vmm_drive, partuuid) },
	{ STATE_BYTES("rate_limiter", struct vmm_drive, rate_limiter) },
	{ STATE_BYTES("cache_type", struct vmm_drive, cache_type) },
	{ STATE_BYTES("io_engine", struct vmm_drive, io_engine) },
	{ STATE_BOOL("is_root_device", struct vmm_drive, is_root_device) },
	{ STATE_BOOL("is_read_only", struct vmm_drive, is_read_only) },
	{ STATE_BOOL("direct", struct vmm_drive, direct) },
	{ STATE_BOOL("shared", struct vmm_drive, shared) },
	{ STATE_BOOL("ephemeral", struct vmm_drive, ephemeral) },
	{ STATE_BYTES("blk_size", struct vmm_drive, blk_size), STATE_OPTIONAL },
	{ STATE_BYTES("topology", struct vmm_drive, topology), STATE_OPTIONAL },
	{ STATE_BYTES("discard", struct vmm_drive, discard), STATE_OPTIONAL },
	{ 0 },
};

static const char *validate_config(const void *object)
{
	return check_config(object, NULL) < 0 ? "its settings contradict each other or are unknown" : NULL;
}

static const struct state_table config_table = { config_fields, validate_config };

const struct device_kind drive_kind = {
	.name = "drive",
	.id_field = "drive_id",
	.id_offset = offsetof(struct vmm_drive, drive_id),
	.config_size = sizeof(struct vmm_drive),
	.config_table = &config_table,
	.view_offset = offsetof(struct vmm_config, drives),
	.limits = BIT(VMM_LIMIT_DRIVE),
	.root_comes_first = true,
	.check = check_drive,
	.open = open_drive,
	.close = close_drive,
	.attach = attach_drive,
	.throttle = find_throttle,
	.image = drive_image,
	.watch_writes = watch_writes,
	.check_writes = check_writes,
	.restore = restore_drive,
	.check_overrides = check_overrides,
	.restored = drive_restored,
	.is_root = is_root,
};

int vmm_set_drive(struct vmm *vm, const struct vmm_drive *drive, struct vmm_error *error)
{
	return vm_device_set(vm, &drive_kind, drive, error);
}

int vmm_change_drive(struct vmm *vm, const char *drive_id, const char *path_on_host, struct vmm_error *error)
{
	AUTO_FREE struct vmm_drive *config = NULL;
	struct vm_device *device;
	struct vmm_drive changed;
	struct image *image;
	int result = vm_device_running(vm, &drive_kind, drive_id, &device, error);

	if (result < 0)
		return result;
	result = vm_check_input(vm, path_on_host, error);
	if (result < 0)
		return error_blame(error, result, "path_on_host");
	changed = *(struct vmm_drive *)device->config;
	changed.path_on_host = path_on_host;
	changed.fd = -1;
	config = state_clone(&config_table, &changed, sizeof(changed));
	result = config ? image_open(vm, config, &image, error) : error_no_memory(error);
	if (result < 0)
		return result;
	result = block_change(device->virtio, &image->backing, error);
	if (result < 0) {
		image_free(vm, image);
		return result;
	}

	image_free(vm, device->host);
	free(device->config);
	device->id = config->drive_id;
	device->config = config;
	device->host = image;
	config = NULL;
	return 0;
}
