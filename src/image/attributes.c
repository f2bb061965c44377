#include "image/attributes.h"

#include <inttypes.h>
#include <string.h>

#include "image/erofs_format.h"

/* The first match counts. Index 0 leaves the attribute out, and so does no match: Linux has no other kinds. */
static const struct prefix {
	char text[28];
	uint8_t index;
} prefixes[] = {
	{ "trusted.overlay.", 0 }, /* the guest's own overlay would obey it */
	{ "security.selinux", 0 }, /* a label of the machine that made the image */
	{ "user.", EROFS_INDEX_USER },
	{ "system.posix_acl_access", EROFS_INDEX_ACL_ACCESS },
	{ "system.posix_acl_default", EROFS_INDEX_ACL_DEFAULT },
	{ "trusted.", EROFS_INDEX_TRUSTED },
	{ "security.", EROFS_INDEX_SECURITY },
};

static const struct prefix *find_prefix(const char *name)
{
	for (size_t i = 0; i < ARRAY_SIZE(prefixes); i++)
		if (!strncmp(name, prefixes[i].text, strlen(prefixes[i].text)))
			return prefixes[i].index ? &prefixes[i] : NULL;
	return NULL;
}

static int compare_names(const void *a, const void *b)
{
	return strcmp(((const struct attribute *)a)->name, ((const struct attribute *)b)->name);
}

/* Returns the size of the record, and writes it unless out is NULL. */
static size_t encode(const struct attribute *attribute, uint8_t *out)
{
	const struct prefix *prefix = find_prefix(attribute->name);
	const char *suffix = attribute->name + strlen(prefix->text);
	struct erofs_attribute header = {
		.name_length = (uint8_t)strlen(suffix),
		.index = prefix->index,
		.value_size = (uint16_t)attribute->size,
	};

	if (out) {
		out = mempcpy(out, &header, sizeof(header));
		out = mempcpy(out, suffix, header.name_length);
		if (attribute->size)
			memcpy(out, attribute->value, attribute->size);
	}
	return align_up(sizeof(header) + header.name_length + attribute->size, EROFS_ATTRIBUTE_UNIT);
}

int attributes_set(struct pool *pool, struct metadata *metadata, struct attribute *attributes, size_t count,
		   struct vmm_error *error)
{
	size_t kept = 0, size = EROFS_ATTRIBUTES_HEADER;
	uint8_t *out;

	qsort(attributes, count, sizeof(*attributes), compare_names);
	for (size_t i = 0; i < count; i++) {
		if (!find_prefix(attributes[i].name) || (kept && !compare_names(&attributes[i], &attributes[kept - 1])))
			continue;
		if (strlen(attributes[i].name) > UINT8_MAX || attributes[i].size > UINT16_MAX)
			return error_set(error, E2BIG, "the attribute \"%.64s\" is too long", attributes[i].name);
		size += encode(&attributes[i], NULL);
		attributes[kept++] = attributes[i];
	}
	if (!kept)
		return 0;
	if (size > IMAGE_MOST_ATTRIBUTES)
		return error_set(error, E2BIG, "its attributes take more than %" PRIu64 " KiB",
				 IMAGE_MOST_ATTRIBUTES / KIB);
	out = pool_allocate(pool, size, error);
	if (!out)
		return -ENOMEM;
	metadata->attributes = out;
	metadata->attributes_size = (uint32_t)size;
	out += EROFS_ATTRIBUTES_HEADER;
	for (size_t i = 0; i < kept; i++)
		out += encode(&attributes[i], out);
	return 0;
}
