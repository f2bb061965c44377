/*
 * The registers of a 16550A, with no host side and no lock: serial.c gives it both.
 *
 * The line is infinitely fast. A byte has left by the time the write of it returns, so the transmitter is always empty,
 * and a receive FIFO that is below its trigger level has already timed out.
 */
#pragma once

#include "state/state.h"

#define UART_PORTS 8
#define UART_FIFO_BYTES 16

struct uart {
	uint8_t ier;
	uint8_t fcr;
	uint8_t lcr;
	uint8_t mcr;
	uint8_t scratch;
	uint8_t divisor[2];
	uint8_t modem_changes; /* the low half of MSR */
	bool overrun;
	bool transmitter_emptied; /* and the guest has not been told */
	uint8_t fifo[UART_FIFO_BYTES];
	uint32_t fifo_count;
};

extern const struct state_table uart_table;

void uart_init(struct uart *uart);
uint8_t uart_read(struct uart *uart, uint32_t port);

/* Returns true if value is a byte for the line. Call uart_transmitted after every write for which
 * uart_is_transmit held. */
bool uart_write(struct uart *uart, uint32_t port, uint8_t value);
bool uart_is_transmit(const struct uart *uart, uint32_t port);
void uart_transmitted(struct uart *uart);

/* Offers a byte from the line. Returns false if there is no room for it now. */
bool uart_receive(struct uart *uart, uint8_t byte);

/* The level of the interrupt pin. */
bool uart_interrupting(const struct uart *uart);
