/* Drafts, as an embedder uses them. tests/system/test_refusals.py has taps and real guests. */
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include "base/fd.h"
#include "tests/unit/support/expect.h"

static char folder[] = "/tmp/vmm-draft-XXXXXX";

static int set_up(UNUSED void **state)
{
	AUTO_CLOSE int disk = mkdtemp(folder) && !chdir(folder) ? creat("disk", 0600) : -1;

	return disk < 0;
}

static int tear_down(UNUSED void **state)
{
	return unlink("disk") || rmdir(folder);
}

static bool is_locked(void)
{
	AUTO_CLOSE int fd = open("disk", O_RDONLY | O_CLOEXEC);

	return flock(fd, LOCK_EX | LOCK_NB) < 0;
}

static bool has_socket(void)
{
	return access("vsock", F_OK) == 0;
}

static void configure(struct vmm *vm)
{
	const struct vmm_boot boot = { .size = sizeof(boot), .kernel_image_path = "disk" };
	const struct vmm_drive drive = { .size = sizeof(drive), .drive_id = "a", .path_on_host = "disk" };
	const struct vmm_vsock vsock = { .size = sizeof(vsock), .uds_path = "vsock", .guest_cid = 3 };

	assert_int_equal(vmm_set_boot(vm, &boot, NULL), 0);
	assert_int_equal(vmm_set_drive(vm, &drive, NULL), 0);
	assert_int_equal(vmm_set_vsock(vm, &vsock, NULL), 0);
}

static void a_draft_takes_nothing_until_it_is_opened(UNUSED void **state)
{
	const struct vmm_drive absent = { .size = sizeof(absent), .drive_id = "b", .path_on_host = "absent" };
	const struct vmm_drive wrong = { .size = sizeof(wrong), .drive_id = "b", .direct = true };
	struct vmm *vm, *draft, *second;
	struct vmm_error error;
	const void *at_fault;

	assert_int_equal(vmm_create(NULL, &vm, NULL), 0);
	assert_int_equal(vmm_draft_create(vm, &draft, NULL), 0);
	assert_int_equal(vmm_draft_create(vm, &second, NULL), -EBUSY);
	assert_int_equal(vmm_draft_create(draft, &second, NULL), -EBUSY);
	configure(draft);
	assert_int_equal(vmm_set_drive(draft, &wrong, NULL), -EINVAL);
	assert_int_equal(vmm_set_drive(draft, &absent, NULL), 0);
	assert_refused(vmm_start(draft, &error), EINVAL, error, "vmm_draft_open");
	assert_false(is_locked() || has_socket());

	assert_int_equal(vmm_draft_open(draft, &at_fault, &error), -ENOENT);
	assert_ptr_equal(at_fault, vmm_get_config(draft)->drives[1]);
	assert_string_equal(error.field, "path_on_host");
	vmm_destroy(draft);
	assert_false(is_locked() || has_socket());
	vmm_destroy(vm);
}

static void either_of_the_two_can_go_first(UNUSED void **state)
{
	for (size_t first = 0; first < 2; first++) {
		struct vmm *both[2], *next;

		assert_int_equal(vmm_create(NULL, &both[0], NULL), 0);
		configure(both[0]);
		assert_int_equal(vmm_draft_create(both[0], &both[1], NULL), 0);
		configure(both[1]);
		assert_int_equal(vmm_draft_open(both[1], NULL, NULL), 0);
		assert_int_equal(vmm_start(both[0], NULL), -EBUSY);

		vmm_destroy(both[first]);
		assert_true(is_locked() && has_socket());
		assert_int_equal(vmm_draft_create(both[!first], &next, NULL), 0);
		vmm_destroy(both[!first]);
		assert_false(is_locked() || has_socket());
		vmm_destroy(next);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_draft_takes_nothing_until_it_is_opened),
		cmocka_unit_test(either_of_the_two_can_go_first),
	};

	return cmocka_run_group_tests(tests, set_up, tear_down);
}
