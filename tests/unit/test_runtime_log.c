/* The file of vmm-runtime --log, which engines parse. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <jansson.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "base/fd.h"
#include "container/log.h"

/* A guest's console can hold such a line. Each of its bytes takes six in JSON. */
static void a_long_line_stays_json(UNUSED void **state)
{
	AUTO_CLOSE int fd = memfd_create("log", MFD_CLOEXEC);
	json_auto_t *line = NULL;
	char path[32], message[KIB] = "";

	memset(message, '\1', sizeof(message) - 1);
	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
	assert_int_equal(runtime_log_open(path, "json", NULL), 0);
	runtime_log("warning", message);
	line = json_load_file(path, 0, NULL);
	assert_non_null(line);
	assert_string_equal(json_string_value(json_object_get(line, "msg")), message);
}

int main(void)
{
	const struct CMUnitTest tests[] = { cmocka_unit_test(a_long_line_stays_json) };

	return cmocka_run_group_tests(tests, NULL, NULL);
}
