#include "image/manifest.h"

#include <stdio.h>
#include <string.h>

#include "image/reference.h"

#define MOST_INDEX_DEPTH 8

/* Names for a message, with commas between them. What does not fit is cut off. */
struct names {
	char text[256];
};

static void names_add(struct names *names, const char *first, const char *second)
{
	size_t length = strlen(names->text);

	snprintf(names->text + length, sizeof(names->text) - length, "%s%s%s%s", length ? ", " : "", first,
		 second ? "/" : "", second ?: "");
}

static const char *text_of(const json_t *object, const char *key, const char *fallback)
{
	const char *text = json_string_value(json_object_get(object, key));

	return text && *text ? text : fallback;
}

/* How well a platform suits this machine, or 0. One that says nothing is taken to be ours. */
static int platform_rank(const json_t *platform)
{
	const char *architecture = text_of(platform, "architecture", "amd64");

	if (strcmp(text_of(platform, "os", "linux"), "linux"))
		return 0;
	if (!strcmp(architecture, "amd64") || !strcmp(architecture, "x86_64"))
		return strcmp(text_of(platform, "variant", "v1"), "v1") ? 2 : 3;
	return !strcmp(architecture, "386");
}

static void add_platform(struct names *names, const json_t *platform)
{
	names_add(names, text_of(platform, "os", "linux"), text_of(platform, "architecture", "amd64"));
}

static int refuse_platforms(const struct names *platforms, struct vmm_error *error)
{
	return error_set(error, ENOEXEC, "it holds no image for linux/amd64, only for %s", platforms->text);
}

int manifest_check_platform(const json_t *config, struct vmm_error *error)
{
	struct names platforms = { "" };

	add_platform(&platforms, config);
	return platform_rank(config) ? 0 : refuse_platforms(&platforms, error);
}

static int refuse_choice(const char *tag, bool several, const struct names *tags, struct vmm_error *error)
{
	if (several)
		return error_set(error, EINVAL,
				 "it holds several images; choose one by its tag, or as @0, @1 and so on: %s",
				 tags->text);
	if (!tag)
		return error_set(error, ENOENT, "it holds no image");
	return error_set(error, ENOENT, "it holds no image with the tag \"%.100s\", only %s", tag, tags->text);
}

static int allocate_layers(struct manifest *manifest, const json_t *layers, struct vmm_error *error)
{
	manifest->layer_count = json_array_size(layers);
	if (layers && !json_is_array(layers) && !json_is_null(layers))
		return error_set(error, EINVAL, "its manifest has no list of layers");
	if (manifest->layer_count > IMAGE_MOST_LAYERS)
		return error_set(error, E2BIG, "it has more than %d layers", IMAGE_MOST_LAYERS);
	manifest->layers = calloc(manifest->layer_count + 1, sizeof(*manifest->layers));
	return manifest->layers ? 0 : error_no_memory(error);
}

/* ---- docker save ---- */

/* A file called blobs/sha256/HASH has that digest. So has a configuration called HASH.json or sha256:HASH. */
static int blob_from_name(struct blob *blob, const json_t *value, bool is_config, struct vmm_error *error)
{
	const char *name = json_string_value(value), *hash = NULL;

	if (!name || strlen(name) >= sizeof(blob->name))
		return error_set(error, EINVAL, "manifest.json lacks a file's name, or has one that is too long");
	strcpy(blob->name, name);
	if (!strncmp(name, "blobs/sha256/", strlen("blobs/sha256/")))
		hash = name + strlen("blobs/sha256/");
	else if (is_config)
		hash = strchr(name, ':') ? strchr(name, ':') + 1 : name;
	if (hash)
		snprintf(blob->digest, sizeof(blob->digest), "sha256:%.*s", (int)strcspn(hash, "."), hash);
	if (!digest_is_valid(blob->digest))
		*blob->digest = '\0';
	return 0;
}

/* As with skopeo, the tag @0 means the first image. */
static bool names_index(const char *tag, size_t index)
{
	char text[24];

	snprintf(text, sizeof(text), "@%zu", index);
	return tag && !strcmp(tag, text);
}

static bool saved_has_tag(const json_t *image, const char *tag, struct names *tags)
{
	const json_t *list = json_object_get(image, "RepoTags");
	bool found = !tag;

	if (!json_array_size(list))
		names_add(tags, "one without a tag", NULL);
	for (size_t i = 0; i < json_array_size(list); i++) {
		const char *name = json_string_value(json_array_get(list, i)) ?: "";

		names_add(tags, name, NULL);
		found = found || reference_same(name, tag);
	}
	return found;
}

static int find_saved(const json_t *images, const char *tag, struct manifest *manifest, struct vmm_error *error)
{
	const json_t *chosen = NULL, *layers;
	struct names tags = { "" };
	size_t matches = 0;
	int result;

	for (size_t i = 0; i < json_array_size(images); i++) {
		if (saved_has_tag(json_array_get(images, i), tag, &tags) || names_index(tag, i)) {
			chosen = json_array_get(images, i);
			matches++;
		}
	}
	if (matches != 1)
		return refuse_choice(tag, matches > 1, &tags, error);
	layers = json_object_get(chosen, "Layers");
	result = allocate_layers(manifest, layers, error);
	for (size_t i = 0; i < manifest->layer_count && !result; i++)
		result = blob_from_name(&manifest->layers[i], json_array_get(layers, i), false, error);
	return result ?: blob_from_name(&manifest->config, json_object_get(chosen, "Config"), true, error);
}

/* ---- Manifests and indexes ---- */

static int blob_from_descriptor(struct blob *blob, const json_t *descriptor, bool in_blobs, struct vmm_error *error)
{
	const char *digest = text_of(descriptor, "digest", "");
	const char *colon = strchr(digest, ':');

	if (!digest_is_valid(digest))
		return error_set(error, EINVAL, "its manifest has \"%.80s\" in place of a SHA-256 or SHA-512 digest",
				 digest);
	strcpy(blob->digest, digest);
	if (in_blobs)
		snprintf(blob->name, sizeof(blob->name), "blobs/%.*s/%s", (int)(colon - digest), digest, colon + 1);
	else
		strcpy(blob->name, colon + 1);
	return 0;
}

static int read_manifest(const json_t *json, bool in_blobs, struct manifest *manifest, struct vmm_error *error)
{
	const json_t *layers = json_object_get(json, "layers"), *config = json_object_get(json, "config");
	int result;

	if (!config)
		return error_set(error, EINVAL, "its manifest names no configuration; is it of Docker's schema 1?");
	result = allocate_layers(manifest, layers, error);
	for (size_t i = 0; i < manifest->layer_count && !result; i++)
		result = blob_from_descriptor(&manifest->layers[i], json_array_get(layers, i), in_blobs, error);
	return result ?: blob_from_descriptor(&manifest->config, config, in_blobs, error);
}

static bool listed_has_tag(const json_t *descriptor, const char *tag, struct names *tags)
{
	const json_t *annotations = json_object_get(descriptor, "annotations");
	const char *name = text_of(annotations, "org.opencontainers.image.ref.name", "");
	const char *full_name = text_of(annotations, "io.containerd.image.name", name);

	names_add(tags, *full_name ? full_name : "one without a tag", NULL);
	return !tag || !strcmp(name, tag) || reference_same(full_name, tag);
}

/* Of equally good images, an inner index means its first. In index.json they are different images. */
static int choose(const json_t *list, const char *tag, bool is_top, struct blob *blob, struct vmm_error *error)
{
	struct names tags = { "" }, platforms = { "" };
	const json_t *chosen = NULL;
	bool several = false;
	int best = 0;

	for (size_t i = 0; i < json_array_size(list); i++) {
		const json_t *descriptor = json_array_get(list, i), *platform = json_object_get(descriptor, "platform");
		int rank = platform_rank(platform);

		if (!listed_has_tag(descriptor, tag, &tags) && !names_index(tag, i))
			continue;
		add_platform(&platforms, platform);
		if (rank > best) {
			chosen = descriptor;
			best = rank;
			several = false;
		} else if (rank && rank == best && is_top) {
			several |= !!strcmp(text_of(chosen, "digest", ""), text_of(descriptor, "digest", ""));
		}
	}
	if (!chosen && *platforms.text)
		return refuse_platforms(&platforms, error);
	if (!chosen || several)
		return refuse_choice(tag, several, &tags, error);
	return blob_from_descriptor(blob, chosen, true, error);
}

static int find_in_layout(const struct bundle *bundle, const char *tag, struct manifest *manifest,
			  struct vmm_error *error)
{
	struct blob blob = { .name = "index.json" };

	for (int depth = 0; depth < MOST_INDEX_DEPTH; depth++) {
		AUTO_BUNDLE_JSON struct bundle_json file = { 0 };
		int result = bundle_load(bundle, blob.name, blob_digest(&blob), &file, error);
		const json_t *list = json_object_get(file.json, "manifests");

		if (result < 0)
			return result;
		if (depth && !list)
			return read_manifest(file.json, true, manifest, error);
		result = choose(list, depth ? NULL : tag, !depth, &blob, error);
		if (result < 0)
			return result;
	}
	return error_set(error, ELOOP, "its indexes are nested more than %d deep", MOST_INDEX_DEPTH);
}

int manifest_find(const struct bundle *bundle, const char *tag, struct manifest *manifest, struct vmm_error *error)
{
	AUTO_BUNDLE_JSON struct bundle_json file = { 0 };
	int result;

	if (!bundle_has(bundle, "manifest.json"))
		return find_in_layout(bundle, tag, manifest, error);
	result = bundle_load(bundle, "manifest.json", NULL, &file, error);
	if (result < 0)
		return result;
	if (json_is_array(file.json))
		return find_saved(file.json, tag, manifest, error);
	return read_manifest(file.json, false, manifest, error);
}
