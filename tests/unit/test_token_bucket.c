/* The rate limiter's arithmetic, against a clock that the tests move. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <string.h>

#include <cmocka.h>

#include "base/clock.h"
#include "base/token_bucket.h"
#include "base/util.h"

static struct token_bucket bucket;
static uint64_t now;

static void configure(uint64_t size, uint64_t burst, uint64_t refill_ms)
{
	bucket = (struct token_bucket){ 0 };
	now = 12345;
	token_bucket_configure(&bucket, &(struct vmm_token_bucket){ size, burst, refill_ms }, now);
}

/* Waits as long as the bucket says, plus late, and then takes the tokens. Returns the wait. */
static uint64_t pass(uint64_t tokens, uint64_t late)
{
	uint64_t wait = token_bucket_wait(&bucket, now);

	if (wait) {
		assert_int_equal(token_bucket_wait(&bucket, now + wait - 1), 1);
		now += wait + late;
		assert_int_equal(token_bucket_wait(&bucket, now), 0);
	}
	token_bucket_charge(&bucket, tokens);
	return wait;
}

static void a_zero_turns_it_off(UNUSED void **state)
{
	configure(0, 5, 100);
	assert_int_equal(pass(UINT64_MAX, 0) + pass(1, 0), 0);
	configure(100, 5, 0);
	assert_int_equal(pass(UINT64_MAX, 0) + pass(1, 0), 0);
}

static void one_token_in_ten_seconds(UNUSED void **state)
{
	configure(1, 0, 10000);
	assert_int_equal(pass(1, 0), 0);
	for (int i = 0; i < 5; i++)
		assert_int_equal(pass(1, 0), 10 * NS_PER_S);
}

static void a_request_larger_than_the_bucket_passes_and_is_paid_for(UNUSED void **state)
{
	configure(1000, 0, 1000);
	assert_int_equal(pass(5999, 0), 0);
	assert_int_equal(pass(1, 0), 5 * NS_PER_S);
}

static void a_rate_that_does_not_divide_does_not_drift(UNUSED void **state)
{
	uint64_t began;

	configure(7, 0, 1);
	pass(7, 0);
	began = now;
	for (int i = 0; i < 700000; i++)
		pass(1, (uint64_t)i % 1000);
	assert_in_range(now - began, 100 * NS_PER_S, 100 * NS_PER_S + 1000);
}

static void the_burst_is_spent_first_and_only_once(UNUSED void **state)
{
	configure(10, 100, 1000);
	for (int round = 0; round < 2; round++) {
		int free_tokens = 0;

		while (!pass(1, 0))
			free_tokens++;
		assert_int_equal(free_tokens, round ? 10 : 110);
		now += 3600 * NS_PER_S;
	}
}

static void the_same_settings_keep_the_level_and_others_fill_it(UNUSED void **state)
{
	configure(10, 0, 1000);
	pass(10, 0);
	token_bucket_configure(&bucket, &(struct vmm_token_bucket){ 10, 0, 1000 }, now);
	assert_int_equal(token_bucket_wait(&bucket, now), 100 * NS_PER_MS);
	token_bucket_configure(&bucket, &(struct vmm_token_bucket){ 20, 0, 1000 }, now);
	assert_int_equal(token_bucket_wait(&bucket, now), 0);
}

static void extreme_settings_do_not_overflow(UNUSED void **state)
{
	configure(UINT64_MAX, 0, UINT64_MAX);
	assert_int_equal(pass(UINT32_MAX, 0) + pass(1, 0), 0);
	configure(1, 0, UINT64_MAX);
	for (int i = 0; i < 100; i++)
		token_bucket_charge(&bucket, UINT64_MAX);
	assert_in_range(token_bucket_wait(&bucket, now), 3600 * NS_PER_S, INT64_MAX);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_zero_turns_it_off),
		cmocka_unit_test(one_token_in_ten_seconds),
		cmocka_unit_test(a_request_larger_than_the_bucket_passes_and_is_paid_for),
		cmocka_unit_test(a_rate_that_does_not_divide_does_not_drift),
		cmocka_unit_test(the_burst_is_spent_first_and_only_once),
		cmocka_unit_test(the_same_settings_keep_the_level_and_others_fill_it),
		cmocka_unit_test(extreme_settings_do_not_overflow),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
