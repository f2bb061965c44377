#include "base/crc32c.h"

#include <nmmintrin.h>

/* Every processor that can run KVM with nested paging has the instruction. */
__attribute__((target("sse4.2"))) uint32_t crc32c(uint32_t crc, const void *bytes, size_t length)
{
	crc = ~crc;
	for (size_t i = 0; i < length; i++)
		crc = _mm_crc32_u8(crc, ((const uint8_t *)bytes)[i]);
	return ~crc;
}
