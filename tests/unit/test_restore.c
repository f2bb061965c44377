/* What a restore refuses before it builds a machine. The fork is made up, and has only a configuration. */
#include <sys/mman.h>
#include <vmm_fork.h>

#include "tests/unit/support/expect.h"
#include "vm/fork.h"

static void save_configuration(struct state_writer *writer)
{
	const struct snapshot_summary summary = { .id.bytes = { 1 }, .written_by = "1.0.0", .cpu_vendor = "vendor" };
	const struct vmm_pmem pmem = { .id = "image", .path_on_host = "image", .read_only = true };
	size_t vm = state_begin(writer, "vm");
	size_t device;

	state_save(writer, "snapshot", &snapshot_summary_table, &summary);
	state_save(writer, "machine", &machine_config_table,
		   &(struct vmm_machine){ .mem_size_mib = 2, .vcpu_count = 1 });
	state_save(writer, "boot", &boot_config_table, &(struct vmm_boot){ .kernel_image_path = "vmlinux" });
	device = state_begin(writer, pmem_kind.name);
	state_save(writer, "config", pmem_kind.config_table, &pmem);
	state_end(writer, device);
	state_end(writer, vm);
}

static int make_fork(void)
{
	static const struct fork_contents contents = { .image_count = 1 };
	AUTO_PARCEL struct parcel parcel = { .fds = { memfd_create("image", MFD_CLOEXEC) }, .fd_count = 1 };
	struct state_writer writer = { 0 };

	save_configuration(&writer);
	state_save(&writer, "fork", &fork_table, &contents);
	parcel.bytes = writer.bytes;
	parcel.length = writer.length;
	return parcel_make(&parcel, FORK_KIND, NULL);
}

static void neither_a_closed_draft_nor_its_vm_can_load(UNUSED void **state)
{
	const struct vmm_load_request request = { .size = sizeof(request) };
	const struct vmm_load_request files = { .size = sizeof(files), .snapshot_path = "absent" };
	AUTO_CLOSE int fork = make_fork();
	struct vmm *vm, *draft;
	struct vmm_error error;

	assert_done(vmm_create(NULL, &vm, &error), error);
	assert_done(vmm_draft_create(vm, &draft, &error), error);
	assert_refused(vmm_fork_load(draft, fork, &request, &error), EINVAL, error, "vmm_draft_open");
	assert_refused(vmm_snapshot_load(draft, &files, &error), EINVAL, error, "vmm_draft_open");
	assert_refused(vmm_snapshot_load(vm, &files, &error), EBUSY, error, "has a draft");
	vmm_destroy(draft);
	vmm_destroy(vm);
}

static void two_added_shares_cannot_have_one_id(UNUSED void **state)
{
	const struct vmm_share share = { .size = sizeof(share), .id = "a", .detach_on_restore = true };
	const struct vmm_load_request request = { .size = sizeof(request),
						  .added_shares =
							  (const struct vmm_share *[]){ &share, &share, NULL } };
	AUTO_CLOSE int fork = make_fork();
	struct vmm_error error;
	struct vmm *vm;

	assert_done(vmm_create(NULL, &vm, &error), error);
	assert_refused(vmm_fork_load(vm, fork, &request, &error), EINVAL, error, "an id of its own");
	assert_string_equal(error.field, "added_shares");
	vmm_destroy(vm);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(neither_a_closed_draft_nor_its_vm_can_load),
		cmocka_unit_test(two_added_shares_cannot_have_one_id),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
