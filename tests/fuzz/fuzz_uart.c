/* The devices on ports: the serial console with input and output, and the keyboard controller. */
#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

#include "devices/i8042.h"
#include "devices/serial.h"
#include "tests/fuzz/support/input.h"

#define SERIAL_PORT 0x3f8
#define I8042_PORT 0x60

struct ports {
	struct input input;
	struct loop loop;
	struct bus bus;
	struct serial serial;
	struct i8042 i8042;
	int console[2]; /* ours, and the device's */
};

static void ignore_reset(UNUSED struct i8042 *i8042)
{
}

static void access_port(struct ports *ports, uint64_t base)
{
	struct input *input = &ports->input;
	uint64_t port = base + input_below(input, 8);
	uint32_t size = input_one_in(input, 16) ? 1U << input_below(input, 3) : 1;
	uint64_t value = input_number(input, size);

	bus_access(&ports->bus, port, &value, size, input_one_in(input, 2));
}

/* Returns false if the damage made a device refuse its state. */
static bool pass_through_snapshot(struct ports *ports)
{
	bool damaged = input_one_in(&ports->input, 2);
	struct state_writer writer = { 0 };
	struct state_reader reader;
	bool loaded;

	serial_save(&ports->serial, &writer);
	state_save(&writer, "i8042", &i8042_table, &ports->i8042);
	FUZZ_CHECK(!writer.failed);
	if (damaged) {
		uint32_t place = input_below(&ports->input, (uint32_t)writer.length);

		writer.bytes[place] = (uint8_t)input_number(&ports->input, 1);
	}
	reader = (struct state_reader){ writer.bytes, writer.length };
	loaded = serial_load(&ports->serial, reader, NULL) == 0 &&
		 state_load(reader, "i8042", &i8042_table, &ports->i8042, NULL) == 0;
	free(writer.bytes);
	FUZZ_CHECK(loaded || damaged);
	if (loaded) {
		serial_resume(&ports->serial);
		i8042_resume(&ports->i8042);
	}
	return loaded;
}

static bool host_step(struct ports *ports)
{
	struct input *input = &ports->input;
	uint8_t bytes[300] = { 0 };

	switch (input_below(input, 8)) {
	case 0 ... 2:
		send(ports->console[0], bytes, input_below(input, sizeof(bytes)), 0);
		loop_run_once(&ports->loop, 0);
		break;
	case 3:
		recv(ports->console[0], bytes, sizeof(bytes), 0);
		break;
	case 4:
		i8042_press_ctrl_alt_del(&ports->i8042);
		break;
	case 5:
		serial_set_limit(&ports->serial,
				 &(struct vmm_token_bucket){ .size = input_below(input, 4), .refill_time = 1000000 });
		break;
	case 6:
		if (input_one_in(input, 8))
			shutdown(ports->console[0], (int)input_below(input, SHUT_RDWR + 1));
		break;
	default:
		return pass_through_snapshot(ports);
	}
	return true;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	static const struct log log;
	static const atomic_bool stop_waiting = true; /* nobody else would read the output */
	struct ports ports = { .input = { data, size } };
	struct serial_host host = { .loop = &ports.loop, .log = &log, .stop_waiting = &stop_waiting };

	signal(SIGPIPE, SIG_IGN);
	FUZZ_CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ports.console) == 0);
	host.input_fd = host.output_fd = ports.console[1];
	FUZZ_CHECK(loop_init(&ports.loop, NULL) == 0 && serial_init(&ports.serial, &host, NULL) == 0 &&
		   i8042_init(&ports.i8042, ignore_reset, NULL) == 0);
	bus_add(&ports.bus, serial_bus_range(&ports.serial, SERIAL_PORT));
	bus_add(&ports.bus, i8042_bus_range(&ports.i8042, I8042_PORT));

	while (ports.input.length) {
		uint32_t choice = input_below(&ports.input, 8);

		if (choice < 7)
			access_port(&ports, choice < 4 ? SERIAL_PORT : I8042_PORT);
		else if (!host_step(&ports))
			break;
		FUZZ_CHECK(ports.serial.uart.fifo_count <= UART_FIFO_BYTES);
		FUZZ_CHECK(ports.i8042.queue_count <= sizeof(ports.i8042.queue));
	}

	i8042_destroy(&ports.i8042);
	serial_destroy(&ports.serial);
	loop_destroy(&ports.loop);
	close(ports.console[0]);
	close(ports.console[1]);
	return 0;
}
