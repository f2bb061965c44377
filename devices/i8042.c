/* Every probe gets an answer at once, even a refusal, because a driver that gets none waits for up to a second. */
#include "devices/i8042.h"

#include <string.h>

#define DATA_PORT 0
#define COMMAND_PORT 4

#define STATUS_OUTPUT_FULL 0x01
#define STATUS_SYSTEM 0x04
#define STATUS_UNLOCKED 0x10

#define CONTROL_INTERRUPT 0x01
#define CONTROL_SYSTEM 0x04
#define CONTROL_TRANSLATE 0x40

#define OUTPUT_NOT_RESET 0x01
#define OUTPUT_A20 0x02

enum {
	COMMAND_READ_CONTROL = 0x20,
	COMMAND_WRITE_CONTROL = 0x60,
	COMMAND_TEST_MOUSE = 0xa9,
	COMMAND_TEST_SELF = 0xaa,
	COMMAND_TEST_KEYBOARD = 0xab,
	COMMAND_READ_OUTPUT = 0xd0,
	COMMAND_WRITE_OUTPUT = 0xd1,
	COMMAND_ECHO_KEYBOARD = 0xd2,
	COMMAND_ECHO_MOUSE = 0xd3,
	COMMAND_WRITE_MOUSE = 0xd4,
	COMMAND_RESET = 0xfe,
};

enum { SELF_TEST_PASSED = 0x55, LINE_WORKS = 0x00, LINE_STUCK = 0x01 };
enum { KEYBOARD_IDENTIFY = 0xf2, KEYBOARD_RESET = 0xff, KEYBOARD_ACK = 0xfa, KEYBOARD_PASSED = 0xaa };

static void interrupt_if_full(const struct i8042 *i8042)
{
	if (i8042->queue_count && (i8042->control & CONTROL_INTERRUPT))
		irq_raise(i8042->irq);
}

static bool enqueue(struct i8042 *i8042, const uint8_t *bytes, uint32_t count)
{
	if (!range_fits(i8042->queue_count, count, sizeof(i8042->queue)))
		return false;
	memcpy(i8042->queue + i8042->queue_count, bytes, count);
	i8042->queue_count += count;
	interrupt_if_full(i8042);
	return true;
}

static void reply(struct i8042 *i8042, uint8_t byte)
{
	enqueue(i8042, &byte, 1);
}

static void write_keyboard(struct i8042 *i8042, uint8_t value)
{
	static const uint8_t identity[] = { 0xab, 0x83 };

	reply(i8042, KEYBOARD_ACK);
	if (value == KEYBOARD_IDENTIFY)
		enqueue(i8042, identity, sizeof(identity));
	if (value == KEYBOARD_RESET)
		reply(i8042, KEYBOARD_PASSED);
}

/* Both return whether the write pulls the reset line. */

static bool write_data(struct i8042 *i8042, uint8_t value)
{
	uint8_t command = i8042->command;

	i8042->command = 0;
	switch (command) {
	case COMMAND_WRITE_CONTROL:
		i8042->control = value;
		interrupt_if_full(i8042);
		break;
	case COMMAND_WRITE_OUTPUT:
		i8042->output_port = value;
		return !(value & OUTPUT_NOT_RESET);
	case COMMAND_ECHO_KEYBOARD:
	case COMMAND_ECHO_MOUSE: /* it does not come back as the mouse's, which shows that there is none */
		reply(i8042, value);
		break;
	case COMMAND_WRITE_MOUSE:
		break;
	default:
		write_keyboard(i8042, value);
	}
	return false;
}

static bool write_command(struct i8042 *i8042, uint8_t value)
{
	i8042->command = 0;
	switch (value) {
	case COMMAND_READ_CONTROL:
		reply(i8042, i8042->control);
		break;
	case COMMAND_READ_OUTPUT:
		reply(i8042, i8042->output_port);
		break;
	case COMMAND_TEST_SELF:
		reply(i8042, SELF_TEST_PASSED);
		break;
	case COMMAND_TEST_KEYBOARD:
		reply(i8042, LINE_WORKS);
		break;
	case COMMAND_TEST_MOUSE:
		reply(i8042, LINE_STUCK);
		break;
	case COMMAND_WRITE_CONTROL:
	case COMMAND_WRITE_OUTPUT ... COMMAND_WRITE_MOUSE:
		i8042->command = value;
		break;
	default:
		break;
	}
	return value == COMMAND_RESET;
}

static uint64_t i8042_read(void *context, uint64_t offset, UNUSED uint32_t size)
{
	struct i8042 *i8042 = context;
	uint8_t value = 0;

	pthread_mutex_lock(&i8042->lock);
	counter_add(&i8042->counters.read_count, 1);
	if (offset == COMMAND_PORT) {
		value = STATUS_SYSTEM | STATUS_UNLOCKED | (i8042->queue_count ? STATUS_OUTPUT_FULL : 0);
	} else if (offset == DATA_PORT && i8042->queue_count) {
		value = i8042->queue[0];
		memmove(i8042->queue, i8042->queue + 1, --i8042->queue_count);
		interrupt_if_full(i8042);
	}
	pthread_mutex_unlock(&i8042->lock);
	return value;
}

static void i8042_write(void *context, uint64_t offset, UNUSED uint32_t size, uint64_t value)
{
	struct i8042 *i8042 = context;
	bool reset = false;

	pthread_mutex_lock(&i8042->lock);
	counter_add(&i8042->counters.write_count, 1);
	if (offset == COMMAND_PORT)
		reset = write_command(i8042, (uint8_t)value);
	else if (offset == DATA_PORT)
		reset = write_data(i8042, (uint8_t)value);
	counter_add(&i8042->counters.reset_count, reset);
	pthread_mutex_unlock(&i8042->lock);
	if (reset)
		i8042->reset(i8042);
}

bool i8042_press_ctrl_alt_del(struct i8042 *i8042)
{
	/* Down, then up again in reverse order. */
	static const uint8_t set_1[] = { 0x1d, 0x38, 0xe0, 0x53, 0xe0, 0xd3, 0xb8, 0x9d };
	static const uint8_t set_2[] = { 0x14, 0x11, 0xe0, 0x71, 0xe0, 0xf0, 0x71, 0xf0, 0x11, 0xf0, 0x14 };
	bool pressed;

	pthread_mutex_lock(&i8042->lock);
	if (i8042->control & CONTROL_TRANSLATE)
		pressed = enqueue(i8042, set_1, sizeof(set_1));
	else
		pressed = enqueue(i8042, set_2, sizeof(set_2));
	pthread_mutex_unlock(&i8042->lock);
	return pressed;
}

void i8042_resume(struct i8042 *i8042)
{
	pthread_mutex_lock(&i8042->lock);
	interrupt_if_full(i8042);
	pthread_mutex_unlock(&i8042->lock);
}

struct bus_range i8042_bus_range(struct i8042 *i8042, uint64_t base)
{
	return (struct bus_range){ base, COMMAND_PORT + 1, i8042, i8042_read, i8042_write };
}

struct counters i8042_counters(const struct i8042 *i8042)
{
	static const char *const names[] = { I8042_COUNTERS(COUNTER_NAME) NULL };

	return (struct counters){ "i8042", names, &i8042->counters };
}

int i8042_init(struct i8042 *i8042, void (*reset)(struct i8042 *i8042), struct vmm_error *error)
{
	*i8042 = (struct i8042){
		.irq.fd = fd_event(error),
		.reset = reset,
		.lock = PTHREAD_MUTEX_INITIALIZER,
		.control = CONTROL_INTERRUPT | CONTROL_SYSTEM,
		.output_port = OUTPUT_NOT_RESET | OUTPUT_A20,
	};
	return i8042->irq.fd < 0 ? i8042->irq.fd : 0;
}

void i8042_destroy(struct i8042 *i8042)
{
	fd_close(&i8042->irq.fd);
}

static const struct state_field i8042_fields[] = {
	{ STATE_BYTES("control", struct i8042, control) },
	{ STATE_BYTES("output_port", struct i8042, output_port) },
	{ STATE_BYTES("command", struct i8042, command) },
	{ STATE_ARRAY("queue", struct i8042, queue, queue_count) },
	{ 0 },
};
const struct state_table i8042_table = { i8042_fields, NULL };
