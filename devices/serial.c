/*
 * Output is written by the vCPU that produced it, which waits for a slow reader or for the rate limit. So nothing is
 * lost or buffered, and the descriptor need not be non-blocking, which would affect whoever shares it. A pause ends
 * the wait by a signal and leaves the byte in unsent, where each vCPU can have one.
 *
 * Input is read by the IO thread, a little at a time and only when the guest has taken the last of it.
 */
#include "devices/serial.h"

#include <poll.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"

/* How often a throttled vCPU looks whether the limit has changed. */
#define LONGEST_NAP_NS NS_PER_S

/* With the lock held, after anything that may have changed the UART. */
static void update(struct serial *serial)
{
	bool was_interrupting = serial->interrupting;

	while (serial->typed_start < serial->typed_end &&
	       uart_receive(&serial->uart, serial->typed[serial->typed_start])) {
		counter_add(&serial->counters.read_count, 1);
		if (++serial->typed_start == serial->typed_end)
			fd_signal(serial->input_wanted.fd);
	}
	serial->interrupting = uart_interrupting(&serial->uart);
	if (serial->interrupting && !was_interrupting)
		irq_raise(serial->irq);
}

/* The pin drops when a byte is taken, even if the next one follows at once, and that makes a new edge. */
static void note_drop(struct serial *serial)
{
	serial->interrupting &= uart_interrupting(&serial->uart);
}

static void on_input(struct loop_watch *watch, UNUSED uint32_t events)
{
	struct serial *serial = CONTAINER_OF(watch, struct serial, input);
	uint8_t bytes[sizeof(serial->typed)];
	ssize_t length = read(watch->fd, bytes, sizeof(bytes));

	if (length < 0 && (errno == EAGAIN || errno == EINTR))
		return;
	loop_watch(serial->host.loop, watch, 0);
	if (length <= 0) /* the end: nothing will ask for more */
		return;
	pthread_mutex_lock(&serial->lock);
	memcpy(serial->typed, bytes, (size_t)length);
	serial->typed_start = 0;
	serial->typed_end = (uint32_t)length;
	update(serial);
	pthread_mutex_unlock(&serial->lock);
}

static void on_input_wanted(struct loop_watch *watch, UNUSED uint32_t events)
{
	struct serial *serial = CONTAINER_OF(watch, struct serial, input_wanted);

	/* Regular files and /dev/null cannot be watched, and never block. */
	if (loop_watch(serial->host.loop, &serial->input, EPOLLIN) == -EPERM)
		on_input(&serial->input, EPOLLIN);
}

/* Returns how long to wait for the limiter; with 0, one byte has been paid for. */
static uint64_t pay_for_byte(struct serial *serial)
{
	uint64_t wait = 0;

	pthread_mutex_lock(&serial->lock);
	if (token_bucket_enabled(&serial->bucket.config))
		wait = token_bucket_wait(&serial->bucket, clock_now());
	if (!wait)
		token_bucket_charge(&serial->bucket, 1);
	pthread_mutex_unlock(&serial->lock);
	return wait;
}

/* Each of these returns false if a pause came first. */

static bool await_token(struct serial *serial)
{
	uint64_t wait;

	while ((wait = pay_for_byte(serial))) {
		_Atomic uint32_t never = 0;

		if (*serial->host.stop_waiting)
			return false;
		counter_add(&serial->counters.rate_limiter_throttled_events, 1);
		futex_wait(&never, 0, min_u64(wait, LONGEST_NAP_NS));
	}
	return true;
}

static bool send_byte(struct serial *serial, uint8_t byte)
{
	struct pollfd reader = { .fd = serial->host.output_fd, .events = POLLOUT };

	while (write(reader.fd, &byte, 1) < 0) {
		int cause = errno;

		if (cause != EINTR && cause != EAGAIN) {
			if (!serial->counters.missed_write_count++)
				log_warn(serial->host.log, "the console's output is lost: %s", error_text(cause));
			return true;
		}
		if (*serial->host.stop_waiting)
			return false;
		if (cause == EAGAIN)
			ppoll(&reader, 1, NULL, NULL);
	}
	counter_add(&serial->counters.write_count, 1);
	return true;
}

/* Sends what is unsent, and then byte unless that is NULL. */
static void transmit(struct serial *serial, const uint8_t *byte)
{
	if (serial->host.output_fd < 0)
		return;
	pthread_mutex_lock(&serial->output_lock);
	if (byte && serial->unsent_count < sizeof(serial->unsent))
		serial->unsent[serial->unsent_count++] = *byte;
	while (serial->unsent_count && await_token(serial) && send_byte(serial, serial->unsent[0]))
		memmove(serial->unsent, serial->unsent + 1, --serial->unsent_count);
	pthread_mutex_unlock(&serial->output_lock);
}

static uint64_t serial_read(void *context, uint64_t offset, UNUSED uint32_t size)
{
	struct serial *serial = context;
	uint8_t value;

	pthread_mutex_lock(&serial->lock);
	value = uart_read(&serial->uart, (uint32_t)offset);
	note_drop(serial);
	update(serial);
	pthread_mutex_unlock(&serial->lock);
	return value;
}

static void serial_write(void *context, uint64_t offset, UNUSED uint32_t size, uint64_t value)
{
	struct serial *serial = context;
	uint8_t byte = (uint8_t)value;
	bool for_line;

	pthread_mutex_lock(&serial->lock);
	for_line = uart_write(&serial->uart, (uint32_t)offset, byte);
	note_drop(serial);
	if (uart_is_transmit(&serial->uart, (uint32_t)offset))
		uart_transmitted(&serial->uart);
	update(serial);
	pthread_mutex_unlock(&serial->lock);
	if (for_line)
		transmit(serial, &byte);
}

void serial_resume(struct serial *serial)
{
	pthread_mutex_lock(&serial->lock);
	serial->interrupting = false; /* a snapshot may have caught the last edge on its way */
	update(serial);
	pthread_mutex_unlock(&serial->lock);
	transmit(serial, NULL);
}

void serial_set_limit(struct serial *serial, const struct vmm_token_bucket *config)
{
	pthread_mutex_lock(&serial->lock);
	token_bucket_configure(&serial->bucket, config, clock_now());
	pthread_mutex_unlock(&serial->lock);
}

struct bus_range serial_bus_range(struct serial *serial, uint64_t base)
{
	return (struct bus_range){ base, UART_PORTS, serial, serial_read, serial_write };
}

struct counters serial_counters(const struct serial *serial)
{
	static const char *const names[] = { SERIAL_COUNTERS(COUNTER_NAME) NULL };

	return (struct counters){ "uart", names, &serial->counters };
}

int serial_init(struct serial *serial, const struct serial_host *host, struct vmm_error *error)
{
	*serial = (struct serial){
		.host = *host,
		.input = { .ready = on_input, .fd = host->input_fd },
		.input_wanted = { .ready = on_input_wanted, .fd = -1 },
		.lock = PTHREAD_MUTEX_INITIALIZER,
		.output_lock = PTHREAD_MUTEX_INITIALIZER,
	};
	uart_init(&serial->uart);
	serial->irq.fd = fd_event(error);
	if (serial->irq.fd < 0)
		return serial->irq.fd;
	if (host->input_fd < 0)
		return 0;
	serial->input_wanted.fd = fd_event(NULL);
	if (serial->input_wanted.fd < 0 || loop_watch(host->loop, &serial->input_wanted, EPOLLIN | EPOLLET) < 0) {
		serial_destroy(serial);
		return error_errno(error, "cannot watch the console's input");
	}
	fd_signal(serial->input_wanted.fd);
	return 0;
}

void serial_destroy(struct serial *serial)
{
	loop_watch(serial->host.loop, &serial->input, 0);
	loop_close(serial->host.loop, &serial->input_wanted);
	fd_close(&serial->irq.fd);
}

static const struct state_field serial_fields[] = {
	{ STATE_ARRAY("unsent", struct serial, unsent, unsent_count) },
	{ 0 },
};
static const struct state_table serial_table = { serial_fields, NULL };

void serial_save(const struct serial *serial, struct state_writer *writer)
{
	state_save(writer, "uart", &uart_table, &serial->uart);
	state_save(writer, "serial", &serial_table, serial);
}

int serial_load(struct serial *serial, struct state_reader reader, struct vmm_error *error)
{
	int result = state_load(reader, "uart", &uart_table, &serial->uart, error);

	return result < 0 ? result : state_load(reader, "serial", &serial_table, serial, error);
}
