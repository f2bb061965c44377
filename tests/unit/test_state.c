/* Field tables: what a later release may add, and what a hostile file may not do. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <string.h>

#include <cmocka.h>

#include "state/state.h"

struct thing {
	uint32_t number;
	bool flag;
	const char *name;
	uint16_t list[4];
	uint32_t count;
	uint64_t added;
};

#define FIRST_FIELDS                                                                                                   \
	{ STATE_BYTES("number", struct thing, number) }, { STATE_BOOL("flag", struct thing, flag) },                   \
		{ STATE_STRING("name", struct thing, name) },                                                          \
	{                                                                                                              \
		STATE_ARRAY("list", struct thing, list, count)                                                         \
	}

static const char *refuse_13(const void *object)
{
	return ((const struct thing *)object)->number == 13 ? "unlucky" : NULL;
}

static const struct state_field first_fields[] = { FIRST_FIELDS, { 0 } };
static const struct state_field later_fields[] = { FIRST_FIELDS,
						   { STATE_BYTES("added", struct thing, added), STATE_OPTIONAL },
						   { 0 } };
static const struct state_table first = { first_fields, refuse_13 };
static const struct state_table later = { later_fields, NULL };

static const struct thing sample = { 42, true, "name", { 1, 2, 3 }, 3, 99 };
static struct state_writer writer;
static struct thing loaded;
static struct vmm_error error;

static int set_up(UNUSED void **state)
{
	writer = (struct state_writer){ 0 };
	loaded = (struct thing){ .added = 7 };
	return 0;
}

static int tear_down(UNUSED void **state)
{
	free(writer.bytes);
	return 0;
}

static int load(const struct state_table *table)
{
	return state_load((struct state_reader){ writer.bytes, writer.length }, "thing", table, &loaded, &error);
}

static void a_later_release_reads_an_earlier_file(UNUSED void **state)
{
	state_save(&writer, "thing", &first, &sample);
	assert_int_equal(load(&later), 0);
	assert_int_equal(loaded.number, 42);
	assert_true(loaded.flag);
	assert_string_equal(loaded.name, "name");
	assert_int_equal(loaded.count, 3);
	assert_memory_equal(loaded.list, sample.list, sizeof(sample.list));
	assert_int_equal(loaded.added, 7);
}

static void an_earlier_release_names_the_field_that_it_lacks(UNUSED void **state)
{
	state_save(&writer, "thing", &later, &sample);
	assert_int_equal(load(&first), -EBADMSG);
	assert_non_null(strstr(error.message, "\"added\" is unknown"));
}

static void the_validator_has_the_last_word(UNUSED void **state)
{
	state_save(&writer, "thing", &first, &(struct thing){ .number = 13 });
	assert_int_equal(load(&first), -EBADMSG);
	assert_string_equal(error.message, "saved thing: unlucky");
}

static void an_array_cannot_outgrow_its_member(UNUSED void **state)
{
	struct thing overlong = sample;

	overlong.count = 5;
	state_save(&writer, "thing", &first, &overlong);
	assert_int_equal(load(&first), -EBADMSG);
	assert_int_equal(loaded.count, 0);
}

static void no_change_of_one_byte_gives_an_unsound_object(UNUSED void **state)
{
	unsigned refused = 0;

	state_save(&writer, "thing", &first, &sample);
	for (size_t i = 0; i < 256 * writer.length; i++) {
		writer.bytes[i / 256]++;
		if (load(&first) < 0) {
			refused++;
			continue;
		}
		assert_in_range(*(uint8_t *)&loaded.flag, 0, 1);
		assert_in_range(loaded.count, 0, 4);
		assert_int_equal(strlen(loaded.name), 4);
	}
	assert_true(refused > 256 * 40);
	while (writer.length--)
		assert_int_equal(load(&first), -EBADMSG);
}

static void a_clone_owns_its_strings(UNUSED void **state)
{
	char name[] = "before";
	AUTO_FREE struct thing *copy = state_clone(&first, &(struct thing){ .name = name }, sizeof(*copy));

	name[0] = 'X';
	assert_string_equal(copy->name, "before");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test_setup_teardown(a_later_release_reads_an_earlier_file, set_up, tear_down),
		cmocka_unit_test_setup_teardown(an_earlier_release_names_the_field_that_it_lacks, set_up, tear_down),
		cmocka_unit_test_setup_teardown(the_validator_has_the_last_word, set_up, tear_down),
		cmocka_unit_test_setup_teardown(an_array_cannot_outgrow_its_member, set_up, tear_down),
		cmocka_unit_test_setup_teardown(no_change_of_one_byte_gives_an_unsound_object, set_up, tear_down),
		cmocka_unit_test_setup_teardown(a_clone_owns_its_strings, set_up, tear_down),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
