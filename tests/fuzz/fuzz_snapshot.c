/*
 * A snapshot's state file, through vmm_snapshot_inspect, which opens nothing that the file names. The input describes a
 * VM, and then damages its records under a true checksum, or the file as a whole. Each device's own target damages
 * that device's state.
 */
#include <sys/mman.h>
#include <unistd.h>

#include "tests/fuzz/support/input.h"
#include "vm/snapshot_file.h"
#include "vm/vm.h"

#define MAX_DAMAGE 8

static const char *any_string(struct input *input, const char *usual)
{
	static const char *const strings[] = {
		NULL, "", "b", "c", "a,b", "a b", "06:00:00:00:00:01", "169.254.77.77", "\xff\n\"",
	};

	return input_one_in(input, 4) ? strings[input_below(input, ARRAY_SIZE(strings))] : usual;
}

/* Saves a section whose fields are mostly those of a valid object. */
static void save(struct state_writer *writer, struct input *input, const char *name, const struct state_table *table,
		 void *object)
{
	for (const struct state_field *field = table->fields; *field->name; field++) {
		void *member = (char *)object + field->offset;
		uint64_t number;

		if (field->type == STATE_TYPE_STRING) {
			*(const char **)member = any_string(input, *(const char **)member);
		} else if (field->type == STATE_TYPE_BOOL) {
			*(bool *)member = input_one_in(input, 4);
		} else if (field->type == STATE_TYPE_BYTES && input_one_in(input, 8)) {
			number = input_edge(input);
			memcpy(member, &number, min_u64(field->size, sizeof(number)));
		}
	}
	state_save(writer, name, table, object);
}

static void save_device(struct state_writer *writer, struct input *input, bool placed)
{
	const struct {
		const struct device_kind *kind;
		void *config;
	} devices[] = {
		{ &drive_kind, &(struct vmm_drive){ .drive_id = "a", .path_on_host = "disk" } },
		{ &net_kind, &(struct vmm_net){ .iface_id = "a", .host_dev_name = "tap" } },
		{ &pmem_kind, &(struct vmm_pmem){ .id = "a", .path_on_host = "image" } },
		{ &vsock_kind, &(struct vmm_vsock){ .guest_cid = 3 } },
		{ &entropy_kind, &(struct vmm_entropy){ 0 } },
		{ &balloon_kind, &(struct vmm_balloon){ 0 } },
	};
	uint32_t choice = input_below(input, ARRAY_SIZE(devices));
	const struct device_kind *kind = devices[choice].kind;
	size_t section = state_begin(writer, kind->name);

	save(writer, input, "config", kind->config_table, devices[choice].config);
	if (kind == &drive_kind && ((struct vmm_drive *)devices[choice].config)->ephemeral)
		save(writer, input, "image", &snapshot_image_table, &(uint64_t){ 0 });
	if (placed) {
		struct device_place place = { 0xc0001000 + input_below(input, 64) * PAGE_BYTES, 5 };

		save(writer, input, "place", &snapshot_place_table, &place);
	}
	state_end(writer, section);
}

static void save_vm(struct state_writer *writer, struct input *input)
{
	struct snapshot_summary summary = { .id.bytes = { 1 }, .written_by = "1.0.0", .cpu_vendor = "vendor" };
	bool placed = input_one_in(input, 2);

	save(writer, input, "snapshot", &snapshot_summary_table, &summary);
	save(writer, input, "machine", &machine_config_table,
	     &(struct vmm_machine){ .mem_size_mib = 128, .vcpu_count = 2 });
	save(writer, input, "boot", &boot_config_table, &(struct vmm_boot){ .kernel_image_path = "vmlinux" });
	if (input_one_in(input, 2))
		save(writer, input, "mmds", &mmds_config_table,
		     &(struct vmm_mmds){ .network_interfaces = "a", .ipv4_address = "169.254.77.77", .version = 2 });
	for (uint32_t count = input_below(input, VMM_MAX_DEVICES + 3); count; count--)
		save_device(writer, input, placed);
	FUZZ_CHECK(!writer->failed);
}

static void damage_file(int fd, struct input *input)
{
	static const uint32_t header_bytes = 32;
	uint64_t value = input_edge(input);
	uint32_t place = input_below(input, header_bytes);

	if (input_one_in(input, 4))
		FUZZ_CHECK(ftruncate(fd, (off_t)(value % (2 * SNAPSHOT_IMAGE_ALIGNMENT))) == 0);
	else
		FUZZ_CHECK(fd_write_at(fd, &value, 1 + input_below(input, sizeof(value)), place) == 0);
}

/* Reads what `vmm snapshot inspect` relies on being there. */
static void visit(void *context, const struct vmm_snapshot_info *info)
{
	const struct vmm_config *config = info->config;
	size_t *letters = context;

	*letters = strlen(info->id) + strlen(info->written_by) + strlen(info->cpu_vendor) +
		   strlen(config->boot->kernel_image_path);
	FUZZ_CHECK(config->machine->vcpu_count >= 1 && config->machine->vcpu_count <= VMM_MAX_VCPUS);
	for (const struct vmm_drive *const *drive = config->drives; *drive; drive++)
		*letters += strlen((*drive)->drive_id);
	for (const struct vmm_net *const *net = config->nets; *net; net++)
		*letters += strlen((*net)->iface_id);
	for (const struct vmm_pmem *const *pmem = config->pmems; *pmem; pmem++)
		*letters += strlen((*pmem)->id);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct input input = { data, size };
	struct file_draft draft = { .fd = memfd_create("state", MFD_CLOEXEC) };
	struct file_range image = { .fd = draft.fd };
	struct state_writer writer = { 0 };
	struct vmm_error error = { 0 };
	size_t letters = 0;
	char path[32];

	FUZZ_CHECK(draft.fd >= 0);
	save_vm(&writer, &input);
	for (uint32_t damage = input_one_in(&input, 2) ? input_below(&input, MAX_DAMAGE) : 0; damage; damage--) {
		uint32_t place = input_below(&input, (uint32_t)writer.length);

		writer.bytes[place] = (uint8_t)input_number(&input, 1);
	}
	FUZZ_CHECK(snapshot_file_write(&draft, (struct state_reader){ writer.bytes, writer.length }, &image,
				       input_below(&input, 2), NULL) == 0);
	if (input_one_in(&input, 8))
		damage_file(draft.fd, &input);

	snprintf(path, sizeof(path), "/proc/self/fd/%d", draft.fd);
	if (vmm_snapshot_inspect(path, visit, &letters, &error) == 0)
		FUZZ_CHECK(letters);
	else
		FUZZ_CHECK(!letters && *error.message);
	free(writer.bytes);
	close(draft.fd);
	return 0;
}
