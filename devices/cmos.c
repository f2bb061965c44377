/*
 * A driver waits until register A shows no update in progress, and then has 244 microseconds to read the date. A vCPU
 * can lose its processor for far longer than that, so the date stands still for a while after each such look.
 */
#include "devices/cmos.h"

#include "base/clock.h"
#include "base/date.h"

#define INDEX_PORT 0
#define DATA_PORT 1
#define INDEX_MASK 0x7f /* the top bit masks NMIs on a PC */

#define UPDATE_WARNING_NS (244 * NS_PER_US)
#define STANDSTILL_NS (200 * NS_PER_MS)

enum {
	REGISTER_SECOND = 0x00,
	REGISTER_MINUTE = 0x02,
	REGISTER_HOUR = 0x04,
	REGISTER_WEEKDAY = 0x06,
	REGISTER_DAY = 0x07,
	REGISTER_MONTH = 0x08,
	REGISTER_YEAR = 0x09,
	REGISTER_A = 0x0a,
	REGISTER_B = 0x0b,
	REGISTER_D = 0x0d,
	REGISTER_CENTURY = 0x32,
};

#define A_UPDATING 0x80
#define A_RUNNING 0x26 /* from a crystal of 32,768 Hz, as a PC's firmware leaves it */
#define B_24_HOURS 0x02
#define D_VALID 0x80

static uint8_t bcd(uint32_t value)
{
	return (uint8_t)(value / 10 % 10 << 4 | value % 10);
}

uint8_t cmos_read_at(struct cmos *cmos, uint64_t now_ns)
{
	uint64_t checked_ns = cmos->checked_ns;
	struct date date = date_of((now_ns - checked_ns < STANDSTILL_NS ? checked_ns : now_ns) / NS_PER_S);

	switch (cmos->index & INDEX_MASK) {
	case REGISTER_SECOND:
		return bcd(date.second);
	case REGISTER_MINUTE:
		return bcd(date.minute);
	case REGISTER_HOUR:
		return bcd(date.hour);
	case REGISTER_WEEKDAY:
		return bcd(date.weekday + 1U);
	case REGISTER_DAY:
		return bcd(date.day);
	case REGISTER_MONTH:
		return bcd(date.month);
	case REGISTER_YEAR:
		return bcd(date.year);
	case REGISTER_CENTURY:
		return bcd(date.year / 100);
	case REGISTER_A:
		cmos->checked_ns = now_ns;
		return A_RUNNING | (now_ns % NS_PER_S >= NS_PER_S - UPDATE_WARNING_NS ? A_UPDATING : 0);
	case REGISTER_B:
		return B_24_HOURS;
	case REGISTER_D:
		return D_VALID;
	default:
		return 0;
	}
}

static uint64_t cmos_read(void *context, uint64_t offset, UNUSED uint32_t size)
{
	struct cmos *cmos = context;

	return offset == DATA_PORT ? cmos_read_at(cmos, clock_read(CLOCK_REALTIME)) : cmos->index;
}

static void cmos_write(void *context, uint64_t offset, UNUSED uint32_t size, uint64_t value)
{
	struct cmos *cmos = context;

	if (offset == INDEX_PORT)
		cmos->index = (uint8_t)value;
}

struct bus_range cmos_bus_range(struct cmos *cmos, uint64_t base)
{
	return (struct bus_range){ base, DATA_PORT + 1, cmos, cmos_read, cmos_write };
}

static const struct state_field cmos_fields[] = {
	{ STATE_BYTES("index", struct cmos, index) },
	{ 0 },
};
const struct state_table cmos_table = { cmos_fields, NULL };
