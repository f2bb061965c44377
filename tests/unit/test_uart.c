/* The 16550A's registers, and the keyboard controller's. */
#include <linux/serial_reg.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <string.h>

#include <cmocka.h>

#include "devices/i8042.h"
#include "devices/uart.h"

#define FIFO_ON 0xc0

static struct uart uart;
static struct i8042 i8042;
static unsigned resets;

static void count_reset(UNUSED struct i8042 *controller)
{
	resets++;
}

static int set_up(UNUSED void **state)
{
	uart_init(&uart);
	resets = 0;
	return i8042_init(&i8042, count_reset, NULL);
}

static int tear_down(UNUSED void **state)
{
	i8042_destroy(&i8042);
	return 0;
}

static unsigned receive_all(void)
{
	unsigned count = 0;

	while (uart_receive(&uart, (uint8_t)count))
		count++;
	return count;
}

static void the_fifo_holds_sixteen_bytes_or_one(UNUSED void **state)
{
	assert_int_equal(receive_all(), 1);
	uart_write(&uart, UART_FCR, UART_FCR_ENABLE_FIFO);
	assert_int_equal(receive_all(), 16);
	for (unsigned i = 0; i < 16; i++) {
		assert_true(uart_read(&uart, UART_LSR) & UART_LSR_DR);
		assert_int_equal(uart_read(&uart, UART_RX), i);
	}
	assert_false(uart_read(&uart, UART_LSR) & UART_LSR_DR);
}

static void the_divisor_hides_the_data_and_interrupt_registers(UNUSED void **state)
{
	uart_write(&uart, UART_LCR, UART_LCR_DLAB);
	assert_false(uart_write(&uart, UART_DLL, 12));
	uart_write(&uart, UART_DLM, 3);
	assert_int_equal(uart_read(&uart, UART_DLL), 12);
	uart_write(&uart, UART_LCR, 0);
	assert_int_equal(uart_read(&uart, UART_IER), 0);
	assert_true(uart_write(&uart, UART_TX, 'x'));
}

static void causes_come_in_order_of_urgency(UNUSED void **state)
{
	uart_write(&uart, UART_FCR, UART_FCR_ENABLE_FIFO | UART_FCR_TRIGGER_14);
	uart_write(&uart, UART_MCR, UART_MCR_LOOP);
	for (int i = 0; i < 17; i++)
		assert_false(uart_write(&uart, UART_TX, 'x'));
	assert_false(uart_interrupting(&uart));
	uart_write(&uart, UART_IER, 0x0f);

	assert_int_equal(uart_read(&uart, UART_IIR), FIFO_ON | UART_IIR_RLSI);
	assert_true(uart_read(&uart, UART_LSR) & UART_LSR_OE);
	for (int left = 16; left; left--) {
		assert_int_equal(uart_read(&uart, UART_IIR),
				 FIFO_ON | (left >= 14 ? UART_IIR_RDI : UART_IIR_RX_TIMEOUT));
		uart_read(&uart, UART_RX);
	}
	assert_int_equal(uart_read(&uart, UART_IIR), FIFO_ON | UART_IIR_THRI);
	assert_int_equal(uart_read(&uart, UART_IIR), FIFO_ON | UART_IIR_MSI);
	assert_int_equal(uart_read(&uart, UART_MSR), UART_MSR_DCTS | UART_MSR_DDSR | UART_MSR_DDCD);
	assert_false(uart_interrupting(&uart));
}

static void loopback_shuts_the_line_out_and_a_reset_empties_the_fifo(UNUSED void **state)
{
	uart_write(&uart, UART_FCR, UART_FCR_ENABLE_FIFO);
	uart_write(&uart, UART_MCR, UART_MCR_LOOP | UART_MCR_RTS | UART_MCR_OUT2);
	assert_int_equal(uart_read(&uart, UART_MSR) & 0xf0, UART_MSR_CTS | UART_MSR_DCD);
	assert_int_equal(receive_all(), 0);
	uart_write(&uart, UART_TX, 'x');
	uart_write(&uart, UART_FCR, UART_FCR_ENABLE_FIFO | UART_FCR_CLEAR_RCVR);
	uart_write(&uart, UART_MCR, 0);
	assert_int_equal(receive_all(), 16);
}

static void keyboard_write(uint64_t port, uint8_t value)
{
	i8042_bus_range(&i8042, 0x60).write(&i8042, port - 0x60, 1, value);
}

static void expect_keys(const char *bytes)
{
	struct bus_range range = i8042_bus_range(&i8042, 0x60);

	for (; range.read(&i8042, 4, 1) & 1; bytes++)
		assert_int_equal(range.read(&i8042, 0, 1), (uint8_t)*bytes);
	assert_string_equal(bytes, "");
}

static void ctrl_alt_del_follows_the_translation_setting(UNUSED void **state)
{
	assert_true(i8042_press_ctrl_alt_del(&i8042));
	expect_keys("\x14\x11\xe0\x71\xe0\xf0\x71\xf0\x11\xf0\x14");
	keyboard_write(0x64, 0x60);
	keyboard_write(0x60, 0x41);
	assert_true(i8042_press_ctrl_alt_del(&i8042));
	expect_keys("\x1d\x38\xe0\x53\xe0\xd3\xb8\x9d");
	for (int i = 0; i < 5; i++)
		assert_int_equal(i8042_press_ctrl_alt_del(&i8042), i < 4);
}

static void the_reset_line_has_two_handles(UNUSED void **state)
{
	keyboard_write(0x64, 0xd1);
	keyboard_write(0x60, 0xdf);
	keyboard_write(0x60, 0xfe);
	assert_int_equal(resets, 0);
	keyboard_write(0x64, 0xfe);
	keyboard_write(0x64, 0xd1);
	keyboard_write(0x60, 0xde);
	assert_int_equal(resets, 2);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test_setup_teardown(the_fifo_holds_sixteen_bytes_or_one, set_up, tear_down),
		cmocka_unit_test_setup_teardown(the_divisor_hides_the_data_and_interrupt_registers, set_up, tear_down),
		cmocka_unit_test_setup_teardown(causes_come_in_order_of_urgency, set_up, tear_down),
		cmocka_unit_test_setup_teardown(loopback_shuts_the_line_out_and_a_reset_empties_the_fifo, set_up,
						tear_down),
		cmocka_unit_test_setup_teardown(ctrl_alt_del_follows_the_translation_setting, set_up, tear_down),
		cmocka_unit_test_setup_teardown(the_reset_line_has_two_handles, set_up, tear_down),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
