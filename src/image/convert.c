/*
 * A tarball's names show whether it is a container image, and they may come last. So a plain one is indexed first, and
 * its members are then read in place. One that is compressed or piped is read once, as if it were a root file system.
 * If it turns out to be an image, its members are read back from the output, and are dropped like deleted files.
 */
#include "image/convert.h"

#include <string.h>
#include <unistd.h>

#include "base/image_label.h"
#include "image/erofs.h"
#include "image/tar.h"

static int finish(struct blocks *blocks, struct vmm_error *error)
{
	/* A pmem device is a whole number of 2 MiB pages. */
	blocks->end = align_up(blocks->end, HUGE_PAGE_BYTES);
	return blocks_truncate(blocks, error);
}

static int write_label(const struct flattening *work, struct vmm_error *error)
{
	AUTO_FREE char *text = NULL;
	struct image_label label;
	size_t size = 0;
	int result = image_settings_encode(&work->settings, &text, &size, error);

	if (result < 0)
		return result;
	memset(&label, 0, sizeof(label));
	strcpy(label.magic, IMAGE_LABEL_MAGIC);
	strcpy(label.id, work->id);
	label.settings_offset = work->blocks->end;
	label.settings_size = size;
	work->blocks->end += size;
	result = blocks_write(work->blocks, text, size, label.settings_offset, error);
	return result ?: blocks_write(work->blocks, &label, sizeof(label), 0, error);
}

static int convert_image(const struct conversion *conversion, const struct bundle *bundle, struct blocks *blocks,
			 struct vmm_error *error)
{
	AUTO_POOL struct pool pool = { .limits = conversion->limits };
	struct flattening work = {
		.pool = &pool,
		.blocks = blocks,
		.root = pool_implied_directory(&pool, error),
		.progress = conversion->progress,
	};
	int result = work.root ? flatten(&work, bundle, conversion->tag, error) : -ENOMEM;

	result = result ?: erofs_write(blocks, &pool, work.root, error);
	result = result ?: write_label(&work, error);
	image_settings_free(&work.settings);
	bundle_json_free(&work.config);
	return result;
}

static int write_root(const struct conversion *conversion, struct blocks *blocks, const struct pool *pool,
		      struct inode *root, struct vmm_error *error)
{
	if (conversion->tag)
		return error_set(error, EINVAL, "it is a root file system, and so has no tags");
	return erofs_write(blocks, pool, root, error);
}

static int convert_directory(const struct conversion *conversion, struct blocks *blocks, struct vmm_error *error)
{
	AUTO_POOL struct pool pool = { .limits = conversion->limits };
	struct bundle bundle = { .fd = conversion->source.fd, .folder = conversion->folder };
	struct inode *root;
	int result;

	if (bundle_is_image(&bundle))
		return convert_image(conversion, &bundle, blocks, error);
	root = pool_implied_directory(&pool, error);
	result = root ? directory_read(&pool, blocks, root, &conversion->source, error) : -ENOMEM;
	return result ?: write_root(conversion, blocks, &pool, root, error);
}

static int convert_stream(const struct conversion *conversion, struct blocks *blocks, struct vmm_error *error)
{
	AUTO_POOL struct pool pool = { .limits = conversion->limits };
	struct bundle bundle = { .fd = blocks->fd, .root = pool_implied_directory(&pool, error) };
	struct tar_target target = { .pool = &pool, .blocks = blocks, .root = bundle.root };
	struct stream_source source = { .range = { conversion->source.fd, 0, STREAM_TO_END } };
	struct stream_totals totals = { .limit = blocks->limit, .progress = &conversion->progress->done };
	int result = bundle.root ? tar_read(&target, &source, &totals, error) : -ENOMEM;

	if (result < 0)
		return result;
	if (!totals.unpacked)
		return error_set(error, EINVAL, "it is empty");
	if (!bundle_is_image(&bundle))
		return write_root(conversion, blocks, &pool, bundle.root, error);
	blocks->room = blocks->limit;
	return blocks_truncate(blocks, error) ?: convert_image(conversion, &bundle, blocks, error);
}

static int convert_tarball(const struct conversion *conversion, struct blocks *blocks, struct vmm_error *error)
{
	AUTO_POOL struct pool index = { .limits = conversion->limits };
	struct bundle bundle = { .fd = conversion->source.fd, .root = pool_implied_directory(&index, error) };
	struct stat status;

	if (!bundle.root)
		return -ENOMEM;
	if (!fstat(bundle.fd, &status) && S_ISREG(status.st_mode)) {
		conversion->progress->total = (uint64_t)status.st_size;
		if (tar_index(&index, bundle.root, bundle.fd) && bundle_is_image(&bundle))
			return convert_image(conversion, &bundle, blocks, error);
		if (lseek(bundle.fd, 0, SEEK_SET) < 0)
			return error_errno(error, "cannot read it");
	}
	pool_free(&index);
	return convert_stream(conversion, blocks, error);
}

int image_convert(const struct conversion *conversion, struct vmm_error *error)
{
	struct blocks blocks = blocks_start(conversion->output, conversion->limits.size);
	int result;

	if (conversion->folder)
		result = convert_directory(conversion, &blocks, error);
	else
		result = convert_tarball(conversion, &blocks, error);
	return result ?: finish(&blocks, error);
}
