#include "image/bundle.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "image/digest.h"

bool bundle_has(const struct bundle *bundle, const char *name)
{
	struct stat status;

	if (bundle->root)
		return tree_get(bundle->root, name);
	return !fstatat(bundle->fd, name, &status, AT_SYMLINK_NOFOLLOW);
}

bool bundle_is_image(const struct bundle *bundle)
{
	return bundle_has(bundle, "oci-layout") || (bundle_has(bundle, "manifest.json") && !bundle_has(bundle, "etc"));
}

static int refuse_missing(const char *name, struct vmm_error *error)
{
	return error_set(error, ENOENT, "it lacks \"%.200s\", which its manifest names", name);
}

static int open_in_tree(const struct bundle *bundle, const char *name, struct file_range *range,
			struct vmm_error *error)
{
	const struct inode *file = tree_find(bundle->root, bundle->root, name);

	if (!file || !S_ISREG(file->metadata.mode))
		return refuse_missing(name, error);
	*range = (struct file_range){ fd_duplicate(bundle->fd, error), file->offset, file->size };
	return range->fd < 0 ? range->fd : 0;
}

static int open_in_folder(const struct bundle *bundle, const char *name, struct file_range *range,
			  struct vmm_error *error)
{
	size_t length = strlen(bundle->folder);
	char joined[PATH_MAX], path[PATH_MAX];
	struct stat status;

	if (snprintf(joined, sizeof(joined), "%s/%s", bundle->folder, name) >= PATH_MAX || !realpath(joined, path) ||
	    strncmp(path, bundle->folder, length) || path[length] != '/' || stat(path, &status) < 0 ||
	    !S_ISREG(status.st_mode))
		return refuse_missing(name, error);
	*range = (struct file_range){ fd_open_file(path, O_RDONLY, error), 0, (uint64_t)status.st_size };
	return range->fd < 0 ? range->fd : 0;
}

int bundle_open(const struct bundle *bundle, const char *name, struct file_range *range, struct vmm_error *error)
{
	return bundle->root ? open_in_tree(bundle, name, range, error) : open_in_folder(bundle, name, range, error);
}

static int read_document(struct file_range range, const char *expected, struct bundle_json *document,
			 struct vmm_error *error)
{
	struct digest digest;
	json_error_t fault;
	int result;

	if (range.length > IMAGE_MOST_JSON)
		return error_set(error, EFBIG, "it is larger than %" PRIu64 " MiB", IMAGE_MOST_JSON / MIB);
	document->size = range.length;
	document->text = malloc(document->size + 1);
	if (!document->text)
		return error_no_memory(error);
	result = fd_read_at(range.fd, document->text, document->size, range.offset);
	if (result < 0)
		return error_set(error, -result, "cannot read it: %s", error_text(-result));
	digest_start(&digest, expected);
	digest_add(&digest, document->text, document->size);
	result = digest_check(&digest, error);
	if (result < 0)
		return result;
	document->json = json_loadb(document->text, document->size, JSON_ALLOW_NUL, &fault);
	return document->json ? 0 : error_set(error, EINVAL, "it is not JSON: %s", fault.text);
}

int bundle_load(const struct bundle *bundle, const char *name, const char *digest, struct bundle_json *document,
		struct vmm_error *error)
{
	struct file_range range;
	int result = bundle_open(bundle, name, &range, error);

	if (result < 0)
		return result;
	result = read_document(range, digest, document, error);
	fd_close(&range.fd);
	return error_prefix(error, result, "%.200s", name);
}

void bundle_json_free(struct bundle_json *document)
{
	free(document->text);
	json_decref(document->json);
	*document = (struct bundle_json){ 0 };
}
