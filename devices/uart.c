#include "devices/uart.h"

#include <linux/serial_reg.h>
#include <string.h>

#define IER_BITS (UART_IER_RDI | UART_IER_THRI | UART_IER_RLSI | UART_IER_MSI)
#define MCR_BITS (UART_MCR_DTR | UART_MCR_RTS | UART_MCR_OUT1 | UART_MCR_OUT2 | UART_MCR_LOOP)
#define IIR_FIFO_ENABLED 0xc0

void uart_init(struct uart *uart)
{
	*uart = (struct uart){ .lcr = UART_LCR_WLEN8, .mcr = UART_MCR_OUT2, .divisor = { 1, 0 } };
}

static bool has_fifo(const struct uart *uart)
{
	return uart->fcr & UART_FCR_ENABLE_FIFO;
}

static bool store(struct uart *uart, uint8_t byte)
{
	if (uart->fifo_count >= (has_fifo(uart) ? UART_FIFO_BYTES : 1))
		return false;
	uart->fifo[uart->fifo_count++] = byte;
	return true;
}

static uint8_t take(struct uart *uart)
{
	uint8_t byte = uart->fifo[0];

	if (!uart->fifo_count)
		return 0;
	memmove(uart->fifo, uart->fifo + 1, --uart->fifo_count);
	return byte;
}

bool uart_receive(struct uart *uart, uint8_t byte)
{
	return !(uart->mcr & UART_MCR_LOOP) && store(uart, byte);
}

/* The most urgent cause, as IIR shows it. */
static uint8_t interrupt_cause(const struct uart *uart)
{
	static const uint8_t trigger_levels[] = { 1, 4, 8, 14 };

	if ((uart->ier & UART_IER_RLSI) && uart->overrun)
		return UART_IIR_RLSI;
	if ((uart->ier & UART_IER_RDI) && uart->fifo_count)
		return has_fifo(uart) && uart->fifo_count < trigger_levels[UART_FCR_R_TRIG_BITS(uart->fcr)]
			       ? UART_IIR_RX_TIMEOUT
			       : UART_IIR_RDI;
	if ((uart->ier & UART_IER_THRI) && uart->transmitter_emptied)
		return UART_IIR_THRI;
	if ((uart->ier & UART_IER_MSI) && uart->modem_changes)
		return UART_IIR_MSI;
	return UART_IIR_NO_INT;
}

bool uart_interrupting(const struct uart *uart)
{
	return interrupt_cause(uart) != UART_IIR_NO_INT;
}

/* The high half of MSR: a modem that is always ready or, in loopback, our own outputs. */
static uint8_t modem_lines(const struct uart *uart)
{
	uint8_t mcr = uart->mcr;

	if (!(mcr & UART_MCR_LOOP))
		return UART_MSR_DCD | UART_MSR_DSR | UART_MSR_CTS;
	return (uint8_t)((mcr & UART_MCR_RTS ? UART_MSR_CTS : 0) | (mcr & UART_MCR_DTR ? UART_MSR_DSR : 0) |
			 (mcr & UART_MCR_OUT1 ? UART_MSR_RI : 0) | (mcr & UART_MCR_OUT2 ? UART_MSR_DCD : 0));
}

static bool is_divisor(const struct uart *uart, uint32_t port)
{
	return (uart->lcr & UART_LCR_DLAB) && port <= UART_DLM;
}

uint8_t uart_read(struct uart *uart, uint32_t port)
{
	uint8_t value;

	if (is_divisor(uart, port))
		return uart->divisor[port];
	switch (port) {
	case UART_RX:
		return take(uart);
	case UART_IER:
		return uart->ier;
	case UART_IIR:
		value = interrupt_cause(uart);
		if (value == UART_IIR_THRI)
			uart->transmitter_emptied = false;
		return has_fifo(uart) ? value | IIR_FIFO_ENABLED : value;
	case UART_LCR:
		return uart->lcr;
	case UART_MCR:
		return uart->mcr;
	case UART_LSR:
		value = (uint8_t)((uart->fifo_count ? UART_LSR_DR : 0) | (uart->overrun ? UART_LSR_OE : 0));
		uart->overrun = false;
		return value | UART_LSR_THRE | UART_LSR_TEMT;
	case UART_MSR:
		value = modem_lines(uart) | uart->modem_changes;
		uart->modem_changes = 0;
		return value;
	default:
		return uart->scratch;
	}
}

static void write_fcr(struct uart *uart, uint8_t value)
{
	bool enable = value & UART_FCR_ENABLE_FIFO;

	if (enable != has_fifo(uart) || (enable && (value & UART_FCR_CLEAR_RCVR)))
		uart->fifo_count = 0;
	uart->fcr = enable ? value & (UART_FCR_ENABLE_FIFO | UART_FCR_TRIGGER_MASK) : 0;
}

static void write_mcr(struct uart *uart, uint8_t value)
{
	uint8_t before = modem_lines(uart);
	uint8_t changed;

	uart->mcr = value & MCR_BITS;
	changed = before ^ modem_lines(uart);
	if (!(before & UART_MSR_RI)) /* only the end of a ring counts */
		changed &= (uint8_t)~UART_MSR_RI;
	uart->modem_changes |= changed >> 4;
}

bool uart_is_transmit(const struct uart *uart, uint32_t port)
{
	return port == UART_TX && !is_divisor(uart, port);
}

void uart_transmitted(struct uart *uart)
{
	uart->transmitter_emptied = true;
}

bool uart_write(struct uart *uart, uint32_t port, uint8_t value)
{
	if (is_divisor(uart, port)) {
		uart->divisor[port] = value;
		return false;
	}
	switch (port) {
	case UART_TX:
		uart->transmitter_emptied = false;
		if (!(uart->mcr & UART_MCR_LOOP))
			return true;
		uart->overrun |= !store(uart, value);
		break;
	case UART_IER:
		if (value & ~uart->ier & UART_IER_THRI)
			uart->transmitter_emptied = true;
		uart->ier = value & IER_BITS;
		break;
	case UART_FCR:
		write_fcr(uart, value);
		break;
	case UART_LCR:
		uart->lcr = value;
		break;
	case UART_MCR:
		write_mcr(uart, value);
		break;
	case UART_SCR:
		uart->scratch = value;
		break;
	default: /* LSR and MSR are read-only */
		break;
	}
	return false;
}

static const struct state_field uart_fields[] = {
	{ STATE_BYTES("ier", struct uart, ier) },
	{ STATE_BYTES("fcr", struct uart, fcr) },
	{ STATE_BYTES("lcr", struct uart, lcr) },
	{ STATE_BYTES("mcr", struct uart, mcr) },
	{ STATE_BYTES("scratch", struct uart, scratch) },
	{ STATE_BYTES("divisor", struct uart, divisor) },
	{ STATE_BYTES("modem_changes", struct uart, modem_changes) },
	{ STATE_BOOL("overrun", struct uart, overrun) },
	{ STATE_BOOL("transmitter_emptied", struct uart, transmitter_emptied) },
	{ STATE_ARRAY("fifo", struct uart, fifo, fifo_count) },
	{ 0 },
};
const struct state_table uart_table = { uart_fields, NULL };
