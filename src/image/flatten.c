#include "image/flatten.h"

#include <string.h>

#include "image/layer.h"
#include "image/manifest.h"
#include "image/tar.h"

/* The digests of the unpacked layers, or NULL if the configuration leaves them out. */
static const json_t *diff_ids(const struct flattening *work)
{
	return image_config_get(image_config_get(work->config.json, "rootfs"), "diff_ids");
}

static int check_diff_ids(const json_t *list, size_t layer_count, struct vmm_error *error)
{
	if (list && json_array_size(list) != layer_count)
		return error_set(error, EINVAL, "its manifest has %zu layers, and its configuration %zu", layer_count,
				 json_array_size(list));
	for (size_t i = 0; i < json_array_size(list); i++)
		if (!digest_is_valid(json_string_value(json_array_get(list, i))))
			return error_set(error, EINVAL, "its configuration has no valid digest for layer %zu", i + 1);
	return 0;
}

/* Also finds a missing layer before any work is done. */
static int measure(const struct bundle *bundle, const struct manifest *manifest, struct image_progress *progress,
		   struct vmm_error *error)
{
	progress->done = progress->total = 0;
	for (size_t i = 0; i < manifest->layer_count; i++) {
		struct file_range range;
		int result = bundle_open(bundle, manifest->layers[i].name, &range, error);

		if (result < 0)
			return result;
		progress->total += range.length;
		fd_close(&range.fd);
	}
	return 0;
}

static int add_layer(struct flattening *work, const struct stream_source *source, struct stream_totals *totals,
		     struct vmm_error *error)
{
	struct tar_target target = {
		.pool = work->pool,
		.blocks = work->blocks,
		.root = pool_implied_directory(work->pool, error),
		.lower = work->root,
	};
	int result = target.root ? tar_read(&target, source, totals, error) : -ENOMEM;

	return result ?: layer_apply(work->pool, work->root, target.root, error);
}

static int add_layers(struct flattening *work, const struct bundle *bundle, const struct manifest *manifest,
		      struct sha256_ctx *id, struct vmm_error *error)
{
	struct stream_totals totals = {
		.limit = work->pool->limits.size,
		.progress = &work->progress->done,
		.hash = diff_ids(work) ? NULL : id, /* the ID must depend on the layers */
	};

	for (size_t i = 0; i < manifest->layer_count; i++) {
		const struct blob *blob = &manifest->layers[i];
		struct stream_source source = {
			.digest = blob_digest(blob),
			.unpacked_digest = json_string_value(json_array_get(diff_ids(work), i)),
		};
		int result = bundle_open(bundle, blob->name, &source.range, error);

		if (result < 0)
			return result;
		source.may_lack_padding = source.digest || source.unpacked_digest;
		result = add_layer(work, &source, &totals, error);
		fd_close(&source.range.fd);
		if (result < 0)
			return error_prefix(error, result, "layer %zu (%.40s)", i + 1, blob->name);
	}
	return 0;
}

/* Whatever else has that name gives way. */
static int ensure_directory(struct flattening *work, struct inode **directory, const char *name,
			    struct vmm_error *error)
{
	struct inode *parent = *directory;

	*directory = tree_find(work->root, parent, name);
	if (is_directory(*directory))
		return 0;
	*directory = pool_implied_directory(work->pool, error);
	return *directory ? tree_add(work->pool, parent, name, *directory, error) : -ENOMEM;
}

/* A variable to a line. A newline in a value is written as a NUL, which no value holds. */
static int write_environment(struct flattening *work, const char *const *variables, struct inode *file,
			     struct vmm_error *error)
{
	AUTO_FREE char *text = NULL;
	char *end;

	for (const char *const *variable = variables; *variable; variable++)
		file->size += strlen(*variable) + 1;
	end = text = malloc(file->size + 1);
	if (!text)
		return error_no_memory(error);
	for (const char *const *variable = variables; *variable; variable++) {
		for (const char *c = *variable; *c; c++)
			*end++ = *c == '\n' ? '\0' : *c;
		*end++ = '\n';
	}
	return blocks_take(work->blocks, file, error)
		       ?: blocks_write(work->blocks, text, file->size, file->offset, error);
}

/* The guest's agent reads /etc/vmm/env, so the environment applies under --root too. */
static int add_environment(struct flattening *work, const char *const *variables, struct vmm_error *error)
{
	struct inode *directory = work->root, *file = pool_inode(work->pool, S_IFREG | 0644, error);
	int result = file ? write_environment(work, variables, file, error) : -ENOMEM;

	result = result ?: ensure_directory(work, &directory, "etc", error);
	result = result ?: ensure_directory(work, &directory, "vmm", error);
	return result ?: tree_add(work->pool, directory, "env", file, error);
}

/* Docker mounts an empty directory at each, so an image need not have made them. */
static int add_volumes(struct flattening *work, struct vmm_error *error)
{
	const char *path;
	const json_t *unused;

	json_object_foreach(work->settings.volumes, path, unused) {
		struct inode *found = tree_find(work->root, work->root, path);
		int result = found ? 0 : tree_make_directories(work->pool, work->root, path, &found, error);

		if (result < 0)
			return error_prefix(error, result, "its volume \"%.100s\"", path);
	}
	return 0;
}

int flatten(struct flattening *work, const struct bundle *bundle, const char *tag, struct vmm_error *error)
{
	struct manifest manifest = { 0 };
	int result = manifest_find(bundle, tag, &manifest, error);
	AUTO_FREE UNUSED struct blob *layers = manifest.layers;
	struct sha256_ctx id;

	result = result
			 ?: bundle_load(bundle, manifest.config.name, blob_digest(&manifest.config), &work->config,
					error);
	result = result ?: manifest_check_platform(work->config.json, error);
	result = result ?: image_settings_parse(work->config.json, &work->settings, error);
	result = result ?: check_diff_ids(diff_ids(work), manifest.layer_count, error);
	result = result ?: measure(bundle, &manifest, work->progress, error);
	if (result < 0)
		return result;
	sha256_init(&id);
	sha256_update(&id, work->config.size, (const uint8_t *)work->config.text);
	result = add_layers(work, bundle, &manifest, &id, error);
	sha256_finish_hex(&id, work->id);
	result = result ?: add_volumes(work, error);
	return result ?: add_environment(work, work->settings.environment, error);
}
