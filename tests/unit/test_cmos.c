/* The calendar, and the clock that shows it to a guest. */
#include "support/expect.h"

#include "base/clock.h"
#include "base/date.h"
#include "devices/cmos.h"

#define LAST_SECOND_OF_2099 UINT64_C(4102444799)

static void dates_are_those_of_the_c_library(UNUSED void **state)
{
	for (time_t seconds = 0; seconds < (time_t)1 << 33; seconds += 86400 * 3 + 4001) {
		struct date date = date_of((uint64_t)seconds);
		struct tm wanted;

		gmtime_r(&seconds, &wanted);
		assert_int_equal(date.year, wanted.tm_year + 1900);
		assert_int_equal(date.month, wanted.tm_mon + 1);
		assert_int_equal(date.day, wanted.tm_mday);
		assert_int_equal(date.weekday, wanted.tm_wday);
		assert_int_equal(date.hour * 3600 + date.minute * 60 + date.second, seconds % 86400);
	}
}

static uint8_t get(struct cmos *cmos, uint8_t index, uint64_t now_ns)
{
	cmos->index = index;
	return cmos_read_at(cmos, now_ns);
}

static void a_slow_reader_gets_one_date(UNUSED void **state)
{
	const uint64_t midnight = (LAST_SECOND_OF_2099 + 1) * NS_PER_S;
	struct cmos cmos = { 0 };

	assert_int_equal(get(&cmos, 0x0a, midnight - NS_PER_MS), 0x26);
	assert_int_equal(get(&cmos, 0x00, midnight - NS_PER_US), 0x59);
	assert_int_equal(get(&cmos, 0x09, midnight + 50 * NS_PER_MS), 0x99);
	assert_int_equal(get(&cmos, 0x32, midnight + 60 * NS_PER_MS), 0x20);
	/* It moves on for a guest that never looks at register A again. */
	assert_int_equal(get(&cmos, 0x09, midnight + NS_PER_S), 0x00);
	assert_int_equal(get(&cmos, 0x32, midnight + NS_PER_S), 0x21);
}

static void an_update_is_announced(UNUSED void **state)
{
	struct cmos cmos = { 0 };

	assert_int_equal(get(&cmos, 0x0a, 5 * NS_PER_S - 100 * NS_PER_US), 0xa6);
	assert_int_equal(get(&cmos, 0x0a, 5 * NS_PER_S), 0x26);
	assert_int_equal(get(&cmos, 0x00, 5 * NS_PER_S), 0x05);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(dates_are_those_of_the_c_library),
		cmocka_unit_test(a_slow_reader_gets_one_date),
		cmocka_unit_test(an_update_is_announced),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
