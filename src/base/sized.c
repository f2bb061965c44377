#include "base/sized.h"

#include <string.h>

int sized_copy(void *own, size_t own_size, const void *given, const char *type, struct vmm_error *error)
{
	const uint8_t *bytes = given;
	size_t size;

	if (!given)
		return error_set(error, EINVAL, "struct %s is missing", type);
	memcpy(&size, given, sizeof(size));
	if (size <= sizeof(size) || size % sizeof(size) || size > PAGE_BYTES)
		return error_field(error, "size", EINVAL, "set the size member to sizeof(struct %s)", type);
	for (size_t i = own_size; i < size; i++)
		if (bytes[i])
			return error_set(error, E2BIG, "struct %s sets members that this older library lacks", type);
	memset(own, 0, own_size);
	memcpy(own, given, min_u64(size, own_size));
	memcpy(own, &own_size, sizeof(own_size));
	return 0;
}
