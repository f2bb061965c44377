#include "bus/bus.h"

#include <string.h>

void bus_add(struct bus *bus, struct bus_range range)
{
	bus->ranges[bus->count++] = range;
}

bool bus_access(const struct bus *bus, uint64_t address, void *data, uint32_t size, bool is_write)
{
	for (uint32_t i = 0; i < bus->count && size <= sizeof(uint64_t); i++) {
		const struct bus_range *range = &bus->ranges[i];
		uint64_t value = 0;

		if (address < range->base || !range_fits(address - range->base, size, range->length))
			continue;
		if (is_write) {
			memcpy(&value, data, size);
			range->write(range->device, address - range->base, size, value);
		} else {
			value = range->read(range->device, address - range->base, size);
			memcpy(data, &value, size);
		}
		return true;
	}
	if (!is_write)
		memset(data, bus->absent_reads_zero ? 0 : 0xff, size);
	return false;
}
