/* Pools that are sized for the worst case, and cost only the pages that are used. */
#pragma once

#include <sys/mman.h>

#include "base/util.h"

/* Returns zeroed memory for sparse_unmap, or NULL. Where huge pages are the host's default, one byte of a pool, or of
 * two that lie side by side, would cost 2 MiB. The advice fails only on a host that has no such pages. */
static inline void *sparse_map(size_t size)
{
	void *pool = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);

	if (pool == MAP_FAILED)
		return NULL;
	(void)madvise(pool, size, MADV_NOHUGEPAGE);
	return pool;
}

static inline void sparse_unmap(void *pool, size_t size)
{
	if (pool)
		munmap(pool, size);
}
