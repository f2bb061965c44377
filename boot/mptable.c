/*
 * Base memory is 640 KiB by the BIOS data area and by the memory map, and there is no extended BIOS data area. So the
 * last KiB of base memory is the same place for a guest that follows chapter 4 and for Linux, which assumes 639 KiB.
 * Only the pointer is there; the table lies in the BIOS's range, which the memory map reserves.
 */
#include "boot/mptable.h"

#include "boot/low_memory.h"

#define MP_REVISION 4
#define LOCAL_APIC_ADDRESS 0xfee00000
#define LOCAL_APIC_VERSION 0x14
#define ALL_LOCAL_APICS 0xff
#define IO_APIC_ADDRESS 0xfec00000
#define IO_APIC_VERSION 0x11
#define IO_APIC_PINS 24
#define CPU_SIGNATURE 0x600 /* family 6; guests ask CPUID for the truth */
#define CPU_FEATURES 0x201  /* an FPU and a local APIC */

enum { MP_PROCESSOR, MP_BUS, MP_IO_APIC, MP_IO_INTERRUPT, MP_LOCAL_INTERRUPT };
enum { MP_ENABLED = 1, MP_BOOT_PROCESSOR = 2 };
enum { MP_INT = 0, MP_NMI = 1, MP_EXTINT = 3 };

struct mp_pointer { /* 4.1 */
	UNTERMINATED char signature[4];
	uint32_t table;
	uint8_t paragraphs;
	uint8_t revision;
	uint8_t checksum;
	uint8_t features[5];
};

struct mp_header { /* 4.2 */
	UNTERMINATED char signature[4];
	uint16_t length;
	uint8_t revision;
	uint8_t checksum;
	UNTERMINATED char oem[8];
	UNTERMINATED char product[12];
	uint32_t oem_table;
	uint16_t oem_table_size;
	uint16_t entry_count;
	uint32_t local_apic;
	uint32_t extended_table;
};

struct mp_processor { /* 4.3.1 */
	uint8_t type;
	uint8_t apic_id;
	uint8_t apic_version;
	uint8_t flags;
	uint32_t signature;
	uint32_t features;
	uint32_t reserved[2];
};

struct mp_bus { /* 4.3.2 */
	uint8_t type;
	uint8_t id;
	UNTERMINATED char name[6];
};

struct mp_io_apic { /* 4.3.3 */
	uint8_t type;
	uint8_t id;
	uint8_t version;
	uint8_t flags;
	uint32_t address;
};

struct mp_interrupt { /* 4.3.4 and 4.3.5 */
	uint8_t type;
	uint8_t kind;
	uint16_t flags; /* 0: as the bus has it, which for ISA is a rising edge */
	uint8_t bus;
	uint8_t line;
	uint8_t apic_id;
	uint8_t pin;
};

struct mp_table {
	struct mp_header header;
	uint8_t entries[VMM_MAX_VCPUS * sizeof(struct mp_processor) + sizeof(struct mp_bus) +
			sizeof(struct mp_io_apic) + (IO_APIC_PINS + 2) * sizeof(struct mp_interrupt)];
};

static uint8_t checksum(const void *data, size_t length)
{
	const uint8_t *bytes = data;
	uint8_t sum = 0;

	for (size_t i = 0; i < length; i++)
		sum -= bytes[i];
	return sum;
}

static void append(struct mp_table *table, const void *entry, size_t size)
{
	memcpy((uint8_t *)table + table->header.length, entry, size);
	table->header.length += (uint16_t)size;
	table->header.entry_count++;
}

#define APPEND(table, type, ...) append(table, &(struct type){ __VA_ARGS__ }, sizeof(struct type))

static void append_entries(struct mp_table *table, uint8_t vcpu_count)
{
	uint8_t io_apic_id = vcpu_count;

	for (uint8_t id = 0; id < vcpu_count; id++)
		APPEND(table, mp_processor, .type = MP_PROCESSOR, .apic_id = id, .apic_version = LOCAL_APIC_VERSION,
		       .flags = id ? MP_ENABLED : MP_ENABLED | MP_BOOT_PROCESSOR, .signature = CPU_SIGNATURE,
		       .features = CPU_FEATURES);
	APPEND(table, mp_bus, .type = MP_BUS, .name = "ISA   ");
	APPEND(table, mp_io_apic, .type = MP_IO_APIC, .id = io_apic_id, .version = IO_APIC_VERSION, .flags = MP_ENABLED,
	       .address = IO_APIC_ADDRESS);
	for (uint8_t line = 0; line < IO_APIC_PINS; line++)
		APPEND(table, mp_interrupt, .type = MP_IO_INTERRUPT, .kind = MP_INT, .line = line,
		       .apic_id = io_apic_id, .pin = line);
	APPEND(table, mp_interrupt, .type = MP_LOCAL_INTERRUPT, .kind = MP_EXTINT, .apic_id = 0, .pin = 0);
	APPEND(table, mp_interrupt, .type = MP_LOCAL_INTERRUPT, .kind = MP_NMI, .apic_id = ALL_LOCAL_APICS, .pin = 1);
}

void mptable_write(struct memory *memory, uint32_t vcpu_count)
{
	uint16_t base_memory_kib = LOW_BASE_MEMORY_END / KIB;
	struct mp_pointer pointer = {
		.signature = "_MP_",
		.table = LOW_MP_TABLE,
		.paragraphs = 1,
		.revision = MP_REVISION,
	};
	struct mp_table table = {
		.header.signature = "PCMP",
		.header.length = sizeof(struct mp_header),
		.header.revision = MP_REVISION,
		.header.oem = "VMM     ",
		.header.product = "MICRO-VM    ",
		.header.local_apic = LOCAL_APIC_ADDRESS,
	};

	append_entries(&table, (uint8_t)vcpu_count);
	table.header.checksum = checksum(&table, table.header.length);
	pointer.checksum = checksum(&pointer, sizeof(pointer));
	low_memory_write(memory, LOW_BASE_MEMORY_KIB, &base_memory_kib, sizeof(base_memory_kib));
	low_memory_write(memory, LOW_MP_POINTER, &pointer, sizeof(pointer));
	low_memory_write(memory, LOW_MP_TABLE, &table, table.header.length);
}
