/* For tests and fuzz targets that look for leaks. */
#pragma once

#include <fcntl.h>

/* Descriptors are given out from the bottom, so a leak soon shows among the first. Not by one poll, which takes an
 * O_PATH descriptor for a closed one. */
static inline int count_descriptors(void)
{
	int count = 0;

	for (int fd = 0; fd < 128; fd++)
		count += fcntl(fd, F_GETFD) >= 0;
	return count;
}
