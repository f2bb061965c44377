#include <fcntl.h>
#include <linux/fs.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/statfs.h>

#include "memory/pages.h"
#include "vm/fork.h"
#include "vm/snapshot_file.h"

#define SPARE_SHARE 16 /* a copy leaves this part of its filesystem free, or else MOST_SPARE_BYTES */
#define MOST_SPARE_BYTES (256 * MIB)

static struct device_image image_of(const struct vm_device *device)
{
	return device->kind->image ? device->kind->image(device) : (struct device_image){ .contents.fd = -1 };
}

static uint64_t chunk_count(const struct image_copy *copy)
{
	return align_up(copy->from.length, DEVICE_CHUNK_BYTES) / DEVICE_CHUNK_BYTES;
}

static size_t word_count(const struct image_copy *copy)
{
	return chunk_count(copy) / 64 + 1;
}

static int add_copy(struct fork_images *images, struct vm_device *device, uint64_t *size, struct vmm_error *error)
{
	struct image_copy *copy = &images->copies[images->count];

	if (!device->kind->watch_writes)
		return error_set(error, EBUSY, "the %s \"%s\" is writable and cannot be copied; use a drive instead",
				 device->kind->name, device->id);
	images->count++;
	*copy = (struct image_copy){ device, image_of(device).contents, align_up(*size, SNAPSHOT_IMAGE_ALIGNMENT),
				     .is_copied = false };
	*size = copy->offset + copy->from.length;
	copy->written = calloc(word_count(copy), sizeof(uint64_t));
	copy->pending = calloc(word_count(copy), sizeof(uint64_t));
	return copy->written && copy->pending ? 0 : error_no_memory(error);
}

static int open_file(const struct fork_images *images, int scratch_fd, struct vmm_error *error)
{
	const struct image_copy *first = images->copies;
	struct stat status;

	if (scratch_fd < 0)
		return file_private_open(first->from.fd, images->vm->options->scratch_dir, image_of(first->device).path,
					 error);
	if (fstat(scratch_fd, &status) < 0 || !S_ISREG(status.st_mode) || status.st_size)
		return error_field(error, "scratch_fd", EINVAL, "it is not an empty file");
	return fd_duplicate(scratch_fd, error);
}

int fork_images_open(struct fork_images *images, struct vmm *vm, int scratch_fd, struct vmm_error *error)
{
	uint64_t size = 0;
	int result = 0;

	*images = (struct fork_images){ .vm = vm, .file = -1 };
	for (uint32_t i = 0; i < vm->device_count && !result; i++)
		if (image_of(&vm->devices[i]).is_writable)
			result = add_copy(images, &vm->devices[i], &size, error);
	if (!result)
		result = file_check_size_limit(size, "the copy of the drives", error);
	if (result < 0 || !images->count)
		return result;
	images->file = open_file(images, scratch_fd, error);
	if (images->file < 0)
		return images->file;
	return file_resize(images->file, size) < 0 ? error_errno(error, "cannot make a file for the drives") : 0;
}

void fork_images_close(struct fork_images *images)
{
	for (uint32_t i = 0; i < images->count; i++) {
		free(images->copies[i].written);
		free(images->copies[i].pending);
	}
	fd_close(&images->file);
}

void fork_images_watch(struct fork_images *images, bool on)
{
	for (struct image_copy *copy = images->copies; copy < images->copies + images->count; copy++)
		copy->device->kind->watch_writes(copy->device, on ? copy->written : NULL);
}

uint64_t fork_images_take_written(struct fork_images *images)
{
	uint64_t chunks = 0;

	for (struct image_copy *copy = images->copies; copy < images->copies + images->count; copy++) {
		for (size_t word = 0; copy->is_copied && word < word_count(copy); word++) {
			if (!copy->written[word])
				continue;
			chunks += (uint64_t)__builtin_popcountll(copy->written[word]);
			copy->pending[word] |= copy->written[word];
			copy->written[word] = 0;
		}
	}
	return chunks * DEVICE_CHUNK_BYTES;
}

static int copy_again(int file, struct image_copy *copy)
{
	uint64_t total = chunk_count(copy);
	int result = 0;

	for (struct page_run run = { 0 }; !result && pages_next_run(copy->pending, total, UINT64_MAX, &run);) {
		struct file_range range = { copy->from.fd, run.first * DEVICE_CHUNK_BYTES, 0 };

		range.length = min_u64(run.end * DEVICE_CHUNK_BYTES, copy->from.length) - range.offset;
		if (fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, (off_t)(copy->offset + range.offset),
			      (off_t)range.length) < 0)
			return -error_number();
		result = file_share_or_copy(range, file, copy->offset + range.offset);
	}
	memset(copy->pending, 0, word_count(copy) * sizeof(uint64_t));
	return result;
}

static bool leaves_room(struct file_range from, int to)
{
	uint64_t needed = from.length, block;
	struct statfs filesystem;
	struct stat status;

	if (fstatfs(to, &filesystem) < 0 || !filesystem.f_blocks)
		return true;
	if (!fstat(from.fd, &status) && S_ISREG(status.st_mode))
		needed = min_u64(needed, (uint64_t)status.st_blocks * S_BLKSIZE);
	block = (uint64_t)filesystem.f_bsize;
	return needed + min_u64(filesystem.f_blocks * block / SPARE_SHARE, MOST_SPARE_BYTES) <=
	       filesystem.f_bavail * block;
}

int fork_copy_image(struct file_range from, int to, uint64_t to_offset)
{
	const struct file_clone_range range = { from.fd, from.offset, from.length, to_offset };

	if (leaves_room(from, to))
		return file_share_or_copy(from, to, to_offset);
	return ioctl(to, FICLONERANGE, &range) < 0 ? -ENOSPC : 0;
}

int fork_images_check(const struct fork_images *images, struct vmm_error *error)
{
	for (const struct image_copy *copy = images->copies; copy < images->copies + images->count; copy++) {
		int result = copy->device->kind->check_writes(copy->device);

		if (result < 0)
			return error_set(error, -result, "the host has lost a write to the %s \"%s\": %s",
					 copy->device->kind->name, copy->device->id, error_text(-result));
	}
	return 0;
}

int fork_images_copy(struct fork_images *images, bool is_paused, struct vmm_error *error)
{
	for (struct image_copy *copy = images->copies; copy < images->copies + images->count; copy++) {
		int result;

		/* A read through the page cache that crosses a direct write can leave old data there. */
		if (!is_paused && image_of(copy->device).is_direct)
			continue;
		if (copy->is_copied)
			result = copy_again(images->file, copy);
		else
			result = fork_copy_image(copy->from, images->file, copy->offset);
		copy->is_copied = true;
		if (result < 0)
			return error_set(error, -result, "cannot copy the %s \"%s\": %s", copy->device->kind->name,
					 copy->device->id, error_text(-result));
	}
	return 0;
}

void fork_images_list(const struct fork_images *images, struct fork_contents *contents, struct parcel *parcel)
{
	const struct image_copy *copy = images->copies;
	const struct vmm *vm = images->vm;

	contents->image_count = vm->device_count;
	for (uint32_t i = 0; i < vm->device_count; i++) {
		struct device_image image = image_of(&vm->devices[i]);
		struct fork_image *listed = &contents->images[i];

		*listed = (struct fork_image){ .file = FORK_NO_FILE };
		if (vm->devices[i].kind->lend)
			image.contents.fd = vm->devices[i].kind->lend(&vm->devices[i]);
		if (image.contents.fd < 0)
			continue;
		*listed = (struct fork_image){ parcel->fd_count, image.is_writable ? copy++->offset : 0,
					       image.contents.length };
		parcel->fds[parcel->fd_count++] = image.is_writable ? images->file : image.contents.fd;
	}
}
