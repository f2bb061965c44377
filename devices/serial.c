/*
 * Output is written by the vCPU that produced it, which waits for a slow reader or for the rate limit. So nothing is
 * lost or buffered, and the descriptor need not be non-blocking, which would affect whoever shares it. A pause ends
 * the wait by a signal and leaves the byte in unsent, where each vCPU can have one.
 *
 * A port that drops waits for nothing. It asks the descriptor for room before each byte, and keeps what finds none in a
 * backlog, which the IO thread sends as the reader goes on. Bytes beyond the backlog or the rate limit are counted.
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

#define BACKLOG_TURN_BYTES 256 /* that the IO thread sends before it serves others */
#define LAST_WAIT_NS (250 * NS_PER_MS)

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

static void note_lost(struct serial *serial, uint32_t count, const char *cause)
{
	if (!atomic_fetch_add(&serial->counters.missed_write_count, count))
		log_warn(serial->host.log, "the console's output is lost: %s", cause);
}

/* Returns false if the byte has to be tried again. */
static bool write_byte(struct serial *serial, uint8_t byte)
{
	if (write(serial->host.output_fd, &byte, 1) == 1)
		counter_add(&serial->counters.write_count, 1);
	else if (errno == EINTR || errno == EAGAIN)
		return false;
	else
		note_lost(serial, 1, error_text(errno));
	return true;
}

/* An error counts as room, since the write then fails at once. */
static bool await_room(const struct serial *serial, uint64_t wait_ns)
{
	struct pollfd reader = { .fd = serial->host.output_fd, .events = POLLOUT };
	struct timespec timeout = clock_timespec(wait_ns);

	return ppoll(&reader, 1, &timeout, NULL) == 1;
}

/* These two are called with output_lock held. The first returns whether a byte has left the backlog. */

static bool send_from_backlog(struct serial *serial, uint64_t wait_ns)
{
	if (!serial->backlog_count || !await_room(serial, wait_ns) ||
	    !write_byte(serial, serial->backlog[serial->backlog_start]))
		return false;
	serial->backlog_start = --serial->backlog_count ? (serial->backlog_start + 1) % SERIAL_BACKLOG_BYTES : 0;
	return true;
}

static void send_or_drop(struct serial *serial, uint8_t byte)
{
	if (pay_for_byte(serial)) {
		counter_add(&serial->counters.rate_limiter_dropped_bytes, 1);
	} else if (serial->backlog_count == SERIAL_BACKLOG_BYTES) {
		note_lost(serial, 1, "its reader does not keep up");
	} else if (serial->backlog_count || !await_room(serial, 0) || !write_byte(serial, byte)) {
		serial->backlog[(serial->backlog_start + serial->backlog_count) % SERIAL_BACKLOG_BYTES] = byte;
		if (!serial->backlog_count++)
			fd_signal(serial->output_wanted.fd);
	}
}

static void send_backlog(struct serial *serial)
{
	pthread_mutex_lock(&serial->output_lock);
	for (uint32_t sent = 0; sent < BACKLOG_TURN_BYTES && send_from_backlog(serial, 0);)
		sent++;
	loop_watch(serial->host.loop, &serial->output, serial->backlog_count ? EPOLLOUT : 0);
	pthread_mutex_unlock(&serial->output_lock);
}

static void on_output(struct loop_watch *watch, UNUSED uint32_t events)
{
	send_backlog(CONTAINER_OF(watch, struct serial, output));
}

static void on_output_wanted(struct loop_watch *watch, UNUSED uint32_t events)
{
	send_backlog(CONTAINER_OF(watch, struct serial, output_wanted));
}

void serial_finish(struct serial *serial)
{
	uint64_t deadline;

	if (!serial->backlog)
		return;
	deadline = clock_now() + LAST_WAIT_NS;
	pthread_mutex_lock(&serial->output_lock);
	while (serial->backlog_count) {
		uint64_t wait_ns = deadline - min_u64(clock_now(), deadline);

		if (!send_from_backlog(serial, wait_ns) && !wait_ns)
			break;
	}
	if (serial->backlog_count)
		note_lost(serial, serial->backlog_count, "its reader does not keep up");
	serial->backlog_count = 0;
	pthread_mutex_unlock(&serial->output_lock);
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

	if (serial->backlog) {
		send_or_drop(serial, byte);
		return true;
	}
	if (!await_token(serial))
		return false;
	while (!write_byte(serial, byte)) {
		if (*serial->host.stop_waiting)
			return false;
		if (errno == EAGAIN)
			ppoll(&reader, 1, NULL, NULL);
	}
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
	while (serial->unsent_count && send_byte(serial, serial->unsent[0]))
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

static int watch_event(struct serial *serial, struct loop_watch *event, struct vmm_error *error)
{
	event->fd = fd_event(NULL);
	if (event->fd < 0 || loop_watch(serial->host.loop, event, EPOLLIN | EPOLLET) < 0)
		return error_errno(error, "cannot watch the console");
	return 0;
}

static int prepare_streams(struct serial *serial, struct vmm_error *error)
{
	int result = serial->host.input_fd < 0 ? 0 : watch_event(serial, &serial->input_wanted, error);

	if (result < 0)
		return result;
	if (serial->host.input_fd >= 0)
		fd_signal(serial->input_wanted.fd);
	if (!serial->host.drops || serial->host.output_fd < 0)
		return 0;
	serial->backlog = malloc(SERIAL_BACKLOG_BYTES);
	return serial->backlog ? watch_event(serial, &serial->output_wanted, error) : error_no_memory(error);
}

int serial_init(struct serial *serial, const struct serial_host *host, struct vmm_error *error)
{
	int result;

	*serial = (struct serial){
		.host = *host,
		.input = { .ready = on_input, .fd = host->input_fd },
		.input_wanted = { .ready = on_input_wanted, .fd = -1 },
		.output = { .ready = on_output, .fd = host->output_fd },
		.output_wanted = { .ready = on_output_wanted, .fd = -1 },
		.lock = PTHREAD_MUTEX_INITIALIZER,
		.output_lock = PTHREAD_MUTEX_INITIALIZER,
	};
	uart_init(&serial->uart);
	serial->irq.fd = fd_event(error);
	if (serial->irq.fd < 0)
		return serial->irq.fd;
	result = prepare_streams(serial, error);
	if (result < 0)
		serial_destroy(serial);
	return result;
}

void serial_destroy(struct serial *serial)
{
	loop_watch(serial->host.loop, &serial->input, 0);
	loop_watch(serial->host.loop, &serial->output, 0);
	loop_close(serial->host.loop, &serial->input_wanted);
	loop_close(serial->host.loop, &serial->output_wanted);
	fd_close(&serial->irq.fd);
	free(serial->backlog);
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
