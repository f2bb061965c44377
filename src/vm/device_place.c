#include "vm/device_place.h"

#include "devices/virtio/device.h"
#include "vm/boot_timer.h"

#define FIRST_DEVICE_ADDRESS (BOOT_TIMER_ADDRESS + PAGE_BYTES)
#define FIRST_DEVICE_LINE 5
#define PIC_LINES 16
#define IOAPIC_LINES 24
#define IOAPIC_ADDRESS 0xfec00000U

/* Virtio drivers share a line without trouble: each looks at its own device's status. Snapshots of release 1 record no
 * places, and so rely on these. */
struct device_place device_place_usual(uint32_t index, bool pic_only)
{
	uint32_t line = pic_only ? index % (PIC_LINES - FIRST_DEVICE_LINE) : index;

	return (struct device_place){ FIRST_DEVICE_ADDRESS + index * VIRTIO_MMIO_BYTES, FIRST_DEVICE_LINE + line };
}

const char *device_place_check(struct device_place place)
{
	if (place.address < FIRST_DEVICE_ADDRESS || place.address >= IOAPIC_ADDRESS ||
	    place.address % VIRTIO_MMIO_BYTES)
		return "no device can be at its address";
	if (place.line < FIRST_DEVICE_LINE || place.line >= IOAPIC_LINES)
		return "no device can have its interrupt line";
	return NULL;
}
