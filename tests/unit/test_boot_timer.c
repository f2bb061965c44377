#include "tests/unit/support/expect.h"
#include "vm/boot_timer.h"

static void count_line(void *context, const struct vmm_log_entry *entry)
{
	assert_non_null(strstr(entry->message, "Guest-boot-time = "));
	++*(uint32_t *)context;
}

static void write_byte(const struct bus *bus, uint8_t byte)
{
	assert_true(bus_access(bus, 0xc0000000, &byte, 1, true));
}

static void only_the_first_123_is_logged(UNUSED void **state)
{
	uint32_t lines = 0;
	const struct log log = { count_line, &lines };
	struct boot_timer timer = { 0 };
	struct bus bus = { 0 };

	bus_add(&bus, boot_timer_start(&timer, &log));
	write_byte(&bus, 122);
	assert_int_equal(lines, 0);
	write_byte(&bus, 123);
	write_byte(&bus, 123);
	assert_int_equal(lines, 1);
}

int main(void)
{
	const struct CMUnitTest tests[] = { cmocka_unit_test(only_the_first_123_is_logged) };

	return cmocka_run_group_tests(tests, NULL, NULL);
}
