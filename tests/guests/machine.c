/* Reports what the VMM handed over: the command line, the memory map, the initrd and the MPTable. It finds them as
 * FreeBSD does, where that differs from Linux. */
#include "runtime/guest.h"

enum { PAGE = 4096, RAM = 1, SCRATCH_SIZE = 16 * PAGE };
enum { BASE_MEMORY_LAST_KIB = 639 * 1024, MP_PROCESSOR = 0, MP_IOAPIC = 2, MP_INTERRUPT = 3 };

/* MultiProcessor Specification 1.4, 4.1 and 4.2. */
struct mp_pointer {
	char signature[4];
	uint32_t table;
	uint8_t paragraphs, revision, checksum, features[5];
};

struct mp_table {
	char signature[4];
	uint16_t length;
	uint8_t revision, checksum;
	char names[20];
	uint32_t oem_table;
	uint16_t oem_size, entry_count;
	uint32_t lapic;
	uint16_t extended_length;
	uint8_t extended_checksum, reserved;
};

static uint8_t sum(const void *data, size_t size)
{
	uint8_t total = 0;

	for (size_t i = 0; i < size; i++)
		total += ((const uint8_t *)data)[i];
	return total;
}

static const struct pvh_module *module(unsigned index)
{
	return (const struct pvh_module *)physical(guest_start_info->modules) + index;
}

/* FreeBSD takes the pages after the last loaded image for its first page tables, before it reads anything. */
static void use_scratch(void)
{
	memset(guest_end, 0x5a, SCRATCH_SIZE);
	for (unsigned i = 0; i < guest_start_info->module_count; i++) {
		uint64_t end = (module(i)->address + module(i)->size + PAGE - 1) / PAGE * PAGE;

		memset(physical(end), 0x5a, PAGE);
	}
}

static void report_memory(void)
{
	const struct pvh_memory_range *ranges = physical(guest_start_info->memory_map);

	for (unsigned i = 0; i < guest_start_info->memory_map_count; i++) {
		if (ranges[i].type != RAM)
			continue;
		volatile uint64_t *last = physical(ranges[i].address + ranges[i].size - sizeof(*last));
		uint64_t before = *last;

		*last = (uintptr_t)last;
		CHECK(*last == (uintptr_t)last);
		*last = before;
		print("ram %lu %lu\n", ranges[i].address, ranges[i].size);
	}
}

static void report_modules(void)
{
	for (unsigned i = 0; i < guest_start_info->module_count; i++) {
		const uint8_t *data = physical(module(i)->address);
		uint32_t low = 1, high = 0;

		for (uint64_t at = 0; at < module(i)->size; at++) { /* Adler-32 */
			low = (low + data[at]) % 65521;
			high = (high + low) % 65521;
		}
		print("module %lu %lu %u\n", module(i)->address, module(i)->size, high << 16 | low);
	}
}

/* Linux also looks in other places, and walks the table by its length rather than its count. */
static void report_mptable(void)
{
	const struct mp_pointer *pointer = physical(BASE_MEMORY_LAST_KIB);

	for (; memcmp(pointer->signature, "_MP_", 4) != 0; pointer++)
		CHECK((uintptr_t)(pointer + 1) < BASE_MEMORY_LAST_KIB + 1024);
	CHECK(pointer->paragraphs == 1 && pointer->revision == 4 && sum(pointer, sizeof(*pointer)) == 0);

	const struct mp_table *table = physical(pointer->table);
	const uint8_t *entry = (const uint8_t *)(table + 1);
	uint8_t previous_type = 0;

	CHECK(memcmp(table->signature, "PCMP", 4) == 0 && sum(table, table->length) == 0);
	CHECK(table->lapic == 0xfee00000);
	for (unsigned i = 0; i < table->entry_count; i++) {
		CHECK(entry[0] >= previous_type && entry[0] <= 4);
		if (entry[0] == MP_PROCESSOR)
			print("cpu %u %u\n", entry[1], entry[3]);
		if (entry[0] == MP_IOAPIC)
			print("ioapic %u\n", entry[1]);
		if (entry[0] == MP_INTERRUPT)
			print("interrupt %u %u\n", entry[5], entry[7]);
		previous_type = entry[0];
		entry += entry[0] == MP_PROCESSOR ? 20 : 8;
	}
	CHECK(entry == (const uint8_t *)table + table->length);
	print("mptable %u %u\n", pointer->table, table->length);
}

void guest_main(void)
{
	use_scratch();
	CHECK(guest_start_info->magic == 0x336ec578 && guest_start_info->version >= 1 && !guest_start_info->rsdp);
	print("arguments %s\n", command_line());
	report_memory();
	report_modules();
	report_mptable();
}
