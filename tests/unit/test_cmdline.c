#include "boot/cmdline.h"
#include "tests/unit/support/expect.h"

static struct cmdline line;
static struct vmm_error error;

static void ours_go_before_the_first_lone_dashes(UNUSED void **state)
{
	static const char *const cases[][2] = {
		{ "", "a=1 b" },
		{ "x", "x a=1 b" },
		{ "x ", "x a=1 b" },
		{ "x --y init=/bin/echo -- --a -- b", "x --y init=/bin/echo a=1 b -- --a -- b" },
		{ "-- c", "a=1 b -- c" },
		{ "x\t--", "x\ta=1 b --" },
		{ "x=\"p -- q\" y-- --  z", "x=\"p -- q\" y-- a=1 b --  z" },
	};

	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		assert_done(cmdline_init(&line, cases[i][0], &error), error);
		assert_done(cmdline_add(&line, &error, "a=%d", 1), error);
		assert_done(cmdline_add(&line, &error, "b"), error);
		assert_string_equal(line.text, cases[i][1]);
	}
}

static void the_last_value_before_the_dashes_is_found(UNUSED void **state)
{
	assert_done(cmdline_init(&line, "panic=1 panic_on=2 quiet panic=3 x=\"y root=a\" -- panic=4 ro", &error),
		    error);
	assert_memory_equal(cmdline_find(&line, "panic"), "3 ", 2);
	assert_int_equal(*cmdline_find(&line, "quiet"), ' ');
	assert_null(cmdline_find(&line, "pan"));
	assert_null(cmdline_find(&line, "root"));
	assert_null(cmdline_find(&line, "ro"));
}

static void the_limit_is_exact_and_a_refusal_changes_nothing(UNUSED void **state)
{
	char text[CMDLINE_BYTES + 1] = { 0 };

	memset(text, 'x', CMDLINE_BYTES);
	assert_refused(cmdline_init(&line, text, &error), E2BIG, error, "2047");
	assert_string_equal(error.field, "boot_args");
	assert_done(cmdline_init(&line, text + 1, &error), error);
	assert_done(cmdline_init(&line, text + 4, &error), error);
	assert_refused(cmdline_add(&line, &error, "abc"), E2BIG, error, "2047");
	assert_refused(cmdline_add(&line, &error, "%s", text), E2BIG, error, "2047");
	assert_string_equal(line.text, text + 4);
	assert_done(cmdline_add(&line, &error, "ab"), error);
	assert_int_equal(strlen(line.text), CMDLINE_BYTES - 1);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(ours_go_before_the_first_lone_dashes),
		cmocka_unit_test(the_last_value_before_the_dashes_is_found),
		cmocka_unit_test(the_limit_is_exact_and_a_refusal_changes_nothing),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
