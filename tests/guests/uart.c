/* Drives the 16550A in the ways that Linux does not. mode= names a function below. */
#include <linux/serial_reg.h>

#include "runtime/guest.h"

enum { PORT = 0x3f8, LINE = 4, FIFO_SIZE = 16, IIR_CAUSE = 0x0f, IIR_FIFOS_ON = 0xc0 };

static uint8_t get(unsigned reg)
{
	return in8((uint16_t)(PORT + reg));
}

static void set(unsigned reg, unsigned value)
{
	out8((uint16_t)(PORT + reg), (uint8_t)value);
}

static uint8_t letter(uint64_t position)
{
	return (uint8_t)('a' + position % 23);
}

static void registers(void)
{
	set(UART_SCR, 0xa5);
	CHECK(get(UART_SCR) == 0xa5);
	set(UART_IER, 0xf0);
	CHECK(get(UART_IER) == 0);

	set(UART_LCR, UART_LCR_DLAB | UART_LCR_WLEN8);
	set(UART_DLL, 0x34);
	set(UART_DLM, 0x12);
	CHECK(get(UART_DLL) == 0x34 && get(UART_DLM) == 0x12);
	set(UART_LCR, UART_LCR_WLEN8);
	CHECK(get(UART_LCR) == UART_LCR_WLEN8 && get(UART_IER) == 0);

	set(UART_FCR, 0);
	CHECK(get(UART_IIR) == UART_IIR_NO_INT);
	set(UART_FCR, UART_FCR_ENABLE_FIFO);
	CHECK(get(UART_IIR) == (IIR_FIFOS_ON | UART_IIR_NO_INT));

	set(UART_MCR, UART_MCR_LOOP | UART_MCR_RTS | UART_MCR_OUT2);
	uint8_t modem = get(UART_MSR);

	set(UART_MCR, UART_MCR_OUT2);
	CHECK((modem & 0xf0) == (UART_MSR_CTS | UART_MSR_DCD));
}

/* A FIFO's worth for each interrupt, and nothing without one. */
static void interrupts(void)
{
	uint64_t count = option_number("count", 0);

	set(UART_IER, UART_IER_THRI);
	for (uint64_t sent = 0; sent < count;) {
		interrupt_wait();
		if ((get(UART_IIR) & IIR_CAUSE) != UART_IIR_THRI)
			continue;
		for (unsigned i = 0; i < FIFO_SIZE && sent < count; i++)
			set(UART_TX, letter(sent++));
	}
}

static void masked(void)
{
	print("READY\n");
	while (!(get(UART_LSR) & UART_LSR_DR))
		continue;
	interrupt_poll();
	CHECK(guest_interrupts == 0 && (get(UART_IIR) & UART_IIR_NO_INT));
	set(UART_IER, UART_IER_RDI);
	interrupt_wait();
	CHECK(get(UART_IIR) & UART_IIR_RDI);
	print("got %c\n", get(UART_RX));
	CHECK(get(UART_IIR) & UART_IIR_NO_INT);
}

/* FreeBSD sizes the FIFO by overrunning it in loopback, and then empties it through FCR without reading it. */
static void loopback(void)
{
	unsigned sent = 0;

	set(UART_MCR, UART_MCR_LOOP);
	do
		set(UART_TX, letter(sent++));
	while (!(get(UART_LSR) & UART_LSR_OE) && sent < 1024);
	uint8_t first = get(UART_RX);

	set(UART_FCR, UART_FCR_ENABLE_FIFO | UART_FCR_CLEAR_RCVR | UART_FCR_CLEAR_XMIT);
	uint8_t status = get(UART_LSR);

	set(UART_MCR, UART_MCR_OUT2);
	CHECK(sent == FIFO_SIZE + 1 && first == letter(0));
	CHECK(!(status & (UART_LSR_DR | UART_LSR_OE)));
	print("READY\n");
	print("got %c\n", read_char());
}

/* As early boot code does, without looking whether the transmitter has room. */
static void flood(void)
{
	for (uint64_t sent = 0, count = option_number("count", UINT64_MAX); sent < count; sent++)
		set(UART_TX, letter(sent));
}

/* Sleeps between inputs, which it sends back. */
static void echo(void)
{
	set(UART_IER, UART_IER_RDI);
	for (;;) {
		while (get(UART_LSR) & UART_LSR_DR)
			set(UART_TX, get(UART_RX));
		interrupt_wait();
	}
}

void guest_main(void)
{
	static const struct {
		const char *name;
		void (*run)(void);
	} modes[] = {
		{ "registers", registers }, { "interrupts", interrupts }, { "masked", masked },
		{ "loopback", loopback },   { "flood", flood },           { "echo", echo },
	};
	size_t mode = 0;

	while (!option_is("mode", modes[mode].name))
		CHECK(++mode < COUNT_OF(modes));
	/* Turning the FIFOs on empties them, which would lose early input. */
	if (!option_is("mode", "echo"))
		set(UART_FCR, UART_FCR_ENABLE_FIFO);
	set(UART_MCR, UART_MCR_OUT2);
	interrupt_enable(LINE);
	if (option_is("mode", "echo"))
		print("READY\n");
	modes[mode].run();
	print("DONE\n");
}
