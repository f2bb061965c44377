/* The lines of metrics: their period, and their way through a pipe that is nearly full. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "api/api.h"
#include "base/clock.h"

struct fixture {
	struct api api;
	int reader;
	char text[64 * KIB];
};

static int set_up(void **state)
{
	struct fixture *fixture = calloc(1, sizeof(*fixture));
	struct vmm_error error;
	int ends[2];

	assert_non_null(fixture);
	fixture->api =
		(struct api){ .options.size = sizeof(struct vmm_options), .console_input = -1, .console_output = -1 };
	assert_int_equal(api_open(&fixture->api, 0, &error), 0);
	assert_int_equal(pipe2(ends, O_NONBLOCK), 0);
	fixture->reader = ends[0];
	fixture->api.metrics.fd = ends[1];
	*state = fixture;
	return 0;
}

static int tear_down(void **state)
{
	struct fixture *fixture = *state;

	api_close(&fixture->api);
	close(fixture->reader);
	free(fixture);
	return 0;
}

/* Empties the pipe, which must end with a whole line, and counts the newlines. */
static size_t take_lines(struct fixture *fixture)
{
	ssize_t length = read(fixture->reader, fixture->text, sizeof(fixture->text));
	size_t lines = 0;

	assert_true(length < 0 || fixture->text[length - 1] == '\n');
	for (ssize_t i = 0; i < length; i++)
		lines += fixture->text[i] == '\n';
	return lines;
}

static void a_line_is_due_a_minute_after_the_first(void **state)
{
	struct fixture *fixture = *state;
	uint64_t began = clock_now();

	assert_int_equal(metrics_tick(&fixture->api), -1);
	metrics_flush(&fixture->api);
	assert_in_range(fixture->api.metrics.due - 60 * NS_PER_S, began, clock_now());
	assert_in_range(metrics_tick(&fixture->api), 1, 60001);
	assert_int_equal(take_lines(fixture), 1);

	fixture->api.metrics.due = clock_now();
	assert_int_equal(metrics_tick(&fixture->api), 60001);
	assert_int_equal(take_lines(fixture), 1);
}

static void no_length_of_line_is_ever_cut(void **state)
{
	struct fixture *fixture = *state;
	struct metrics *metrics = &fixture->api.metrics;

	for (size_t padding = 0; padding < 40 * KIB; padding += 701) {
		uint64_t missed = metrics->missed;
		size_t written = 0;
		char byte;

		memset(fixture->text, 'x', padding);
		json_decref(metrics->labels);
		metrics->labels = json_pack("{ss%}", "padding", fixture->text, padding);
		metrics_flush(&fixture->api);
		assert_int_equal(read(fixture->reader, &byte, 1), 1);
		for (; metrics->missed == missed; written++)
			metrics_flush(&fixture->api);
		assert_int_equal(take_lines(fixture), written);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test_setup_teardown(a_line_is_due_a_minute_after_the_first, set_up, tear_down),
		cmocka_unit_test_setup_teardown(no_length_of_line_is_ever_cut, set_up, tear_down),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
