/* Works on its first drive as the console tells it. A command is a line with a name from the table at the end and up
 * to three numbers; the answer is a line that starts with "=". Data is named by a seed: each 64-bit word holds the
 * seed and its own place on the disk, and seed 0 stands for zeros. */
#include <linux/virtio_blk.h>

#include "runtime/virtio.h"

enum { SECTOR = 512, BLOCK = 4096, DEPTH = 32, SEGMENTS = 128, UNANSWERED = 0xff };

struct request {
	struct virtio_blk_outhdr header;
	uint64_t data[BLOCK / 8];
	uint8_t status;
};

static struct virtio_device disk;
static struct virtqueue queue;
static uint64_t data[SEGMENTS * BLOCK / 8] PAGE_ALIGNED;
static struct request requests[DEPTH];

static uint64_t word(uint64_t seed, uint64_t sector, size_t index)
{
	return seed ? seed << 48 | (sector * SECTOR / 8 + index) : 0;
}

static void fill(uint64_t *words, size_t size, uint64_t sector, uint64_t seed)
{
	for (size_t i = 0; i < size / 8; i++)
		words[i] = word(seed, sector, i);
}

static bool holds(const uint64_t *words, size_t size, uint64_t sector, uint64_t seed)
{
	for (size_t i = 0; i < size / 8; i++)
		if (words[i] != word(seed, sector, i))
			return false;
	return true;
}

static void attach_without(uint64_t declined)
{
	uint64_t known = FEATURE(VIRTIO_BLK_F_SEG_MAX) | FEATURE(VIRTIO_BLK_F_RO) | FEATURE(VIRTIO_BLK_F_FLUSH) |
			 FEATURE(VIRTIO_BLK_F_DISCARD) | FEATURE(VIRTIO_BLK_F_WRITE_ZEROES) |
			 FEATURE(VIRTIO_RING_F_INDIRECT_DESC) | FEATURE(VIRTIO_RING_F_EVENT_IDX);

	virtio_negotiate(&disk, known & ~declined);
	virtqueue_init(&queue, &disk, 0, VIRTQUEUE_MAX);
	virtio_start(&disk);
}

static void attach(void)
{
	attach_without(0);
}

static void decline(const uint64_t *argument)
{
	attach_without(argument[0]);
}

/* One request in the usual layout, on data[]. Returns its status. */
static uint8_t transfer(uint32_t type, uint64_t sector, uint64_t size)
{
	struct virtio_blk_outhdr header = { .type = type, .sector = sector };
	uint8_t status = UNANSWERED;
	struct virtio_buffer buffers[] = {
		{ &header, sizeof(header), false },
		{ data, (uint32_t)size, type == VIRTIO_BLK_T_IN || type == VIRTIO_BLK_T_GET_ID },
		{ &status, 1, true },
	};

	if (!size)
		buffers[1] = buffers[2];
	virtqueue_transfer(&queue, buffers, size ? 3 : 2);
	return status;
}

static void write_sectors(const uint64_t *argument)
{
	fill(data, argument[1] * SECTOR, argument[0], argument[2]);
	print("%u", transfer(VIRTIO_BLK_T_OUT, argument[0], argument[1] * SECTOR));
}

/* Answers with the status, and whether the data has that seed. */
static void read_sectors(const uint64_t *argument)
{
	memset(data, 0x77, argument[1] * SECTOR);
	uint8_t status = transfer(VIRTIO_BLK_T_IN, argument[0], argument[1] * SECTOR);

	print("%u %u", status, holds(data, argument[1] * SECTOR, argument[0], argument[2]));
}

static void clear(uint32_t type, const uint64_t *argument)
{
	struct virtio_blk_discard_write_zeroes range = { argument[0], (uint32_t)argument[1], (uint32_t)argument[2] };

	memcpy(data, &range, sizeof(range));
	print("%u", transfer(type, 0, sizeof(range)));
}

static void discard(const uint64_t *argument)
{
	clear(VIRTIO_BLK_T_DISCARD, argument);
}

static void write_zeroes(const uint64_t *argument)
{
	clear(VIRTIO_BLK_T_WRITE_ZEROES, argument);
}

/* A request of any type, with that many bytes of data. */
static void raw(const uint64_t *argument)
{
	print("%u", transfer((uint32_t)argument[0], 0, argument[1]));
}

/* The capacity, the features, and whether a change of configuration was signalled since the last time. */
static void describe(const uint64_t *argument)
{
	uint32_t changed = virtio_read(&disk, VIRTIO_MMIO_INTERRUPT_STATUS) & VIRTIO_MMIO_INT_CONFIG;
	uint64_t capacity;

	(void)argument;
	virtio_write(&disk, VIRTIO_MMIO_INTERRUPT_ACK, changed);
	virtio_read_config(&disk, offsetof(struct virtio_blk_config, capacity), &capacity, sizeof(capacity));
	print("%lu %lu %u", capacity, disk.features, changed != 0);
}

/* Writes one block and reads it back, with each chain's bytes cut in two at the argument. 0 leaves them whole. */
static void split(const uint64_t *argument)
{
	struct request *request = requests;
	uint32_t cut = (uint32_t)argument[0], whole = sizeof(request->header) + BLOCK;
	const char *header = (const char *)&request->header, *payload = (const char *)request->data;
	struct virtio_buffer out[] = { { header, cut, false },
				       { header + cut, whole - cut, false },
				       { &request->status, 1, true } };

	*request = (struct request){ .header = { .type = VIRTIO_BLK_T_OUT, .sector = 8 }, .status = UNANSWERED };
	fill(request->data, BLOCK, 8, cut + 1);
	CHECK(virtqueue_transfer(&queue, out + !cut, 3 - !cut) == 1 && request->status == VIRTIO_BLK_S_OK);

	uint32_t header_cut = 1 + cut % 15, payload_cut = 1 + cut % BLOCK;
	struct virtio_buffer in[] = { { header, header_cut, false },
				      { header + header_cut, 16 - header_cut, false },
				      { payload, payload_cut, true },
				      { payload + payload_cut, BLOCK + 1 - payload_cut, true } };

	*request = (struct request){ .header = { .type = VIRTIO_BLK_T_IN, .sector = 8 }, .status = UNANSWERED };
	CHECK(virtqueue_transfer(&queue, in, 4) == BLOCK + 1 && request->status == VIRTIO_BLK_S_OK);
	print("%u", holds(request->data, BLOCK, 8, cut + 1));
}

/* Writes from 128 segments in the ring, as FreeBSD does, and reads back into 128 behind an indirect descriptor. Each
 * side takes its blocks in reverse, so that no two can be merged. */
static void segments(const uint64_t *argument)
{
	static struct vring_desc table[SEGMENTS + 2] __attribute__((aligned(16)));
	struct virtio_blk_outhdr header = { .type = VIRTIO_BLK_T_OUT };
	uint8_t status = UNANSWERED;
	struct virtio_buffer buffers[SEGMENTS + 2] = { { &header, sizeof(header), false } };
	struct vring_used_elem used;

	for (size_t i = 0; i < SEGMENTS; i++) {
		uint64_t *block = data + (SEGMENTS - 1 - i) * BLOCK / 8;

		fill(block, BLOCK, i * 8, argument[0]);
		buffers[i + 1] = (struct virtio_buffer){ block, BLOCK, false };
	}
	buffers[SEGMENTS + 1] = (struct virtio_buffer){ &status, 1, true };
	virtqueue_transfer(&queue, buffers, COUNT_OF(buffers));
	CHECK(status == VIRTIO_BLK_S_OK);

	memset(data, 0, sizeof(data));
	header.type = VIRTIO_BLK_T_IN;
	for (size_t i = 0; i < COUNT_OF(table); i++)
		table[i] = (struct vring_desc){ (uintptr_t)buffers[i].data, buffers[i].length,
						(i ? VRING_DESC_F_WRITE : 0) | (i <= SEGMENTS ? VRING_DESC_F_NEXT : 0),
						(uint16_t)(i + 1) };
	queue.desc[virtqueue_add(&queue, &(struct virtio_buffer){ table, sizeof(table), false }, 1)].flags =
		VRING_DESC_F_INDIRECT;
	virtqueue_kick(&queue);
	while (!virtqueue_poll(&queue, &used))
		continue;
	for (size_t i = 0; i < SEGMENTS; i++)
		CHECK(holds(data + (SEGMENTS - 1 - i) * BLOCK / 8, BLOCK, i * 8, argument[0]));
	print("%u %u", status, used.len);
}

/* Puts requests[index] on the ring, for that block. */
static void post(size_t index, size_t block, uint32_t type, uint64_t seed)
{
	struct request *request = &requests[index];
	struct virtio_buffer buffers[] = { { &request->header, sizeof(request->header), false },
					   { request->data, BLOCK, type == VIRTIO_BLK_T_IN },
					   { &request->status, 1, true } };

	if (type == VIRTIO_BLK_T_FLUSH)
		buffers[1] = buffers[2];
	request->header = (struct virtio_blk_outhdr){ .type = type, .sector = block * 8 };
	request->status = UNANSWERED;
	fill(request->data, BLOCK, block * 8, seed);
	virtqueue_add(&queue, buffers, type == VIRTIO_BLK_T_FLUSH ? 2 : 3);
}

/* Puts a request for each of the first DEPTH blocks on the ring. */
static void post_all(uint32_t type, uint64_t seed)
{
	for (size_t i = 0; i < DEPTH; i++)
		post(i, i, type, seed);
}

/* Waits until everything on the ring is used, each head once. Returns how many of requests[] failed. */
static unsigned collect_all(void)
{
	bool seen[VIRTQUEUE_MAX] = { false };
	struct vring_used_elem used;
	unsigned failed = 0;

	virtqueue_kick(&queue);
	while (queue.next_used != queue.next_avail) {
		if (!virtqueue_poll(&queue, &used))
			continue;
		CHECK(!seen[used.id]);
		seen[used.id] = true;
	}
	for (size_t i = 0; i < DEPTH; i++) {
		CHECK(requests[i].status != UNANSWERED);
		failed += requests[i].status != VIRTIO_BLK_S_OK;
	}
	return failed;
}

static void burst(const uint64_t *argument)
{
	post_all(VIRTIO_BLK_T_OUT, argument[0]);
	print("%u", collect_all());
}

/* Starts that many requests of a type, on blocks that are not neighbours, and does not wait for them. */
static void start(const uint64_t *argument)
{
	if (queue.next_used == queue.next_avail)
		memset(requests, 0, sizeof(requests));
	for (uint64_t i = 0; i < argument[1]; i++) {
		size_t index = (uint16_t)(queue.next_avail - queue.next_used);

		post(index, 2 * index, (uint32_t)argument[0], argument[2]);
	}
	virtqueue_kick(&queue);
}

/* How many of the started requests have an answer, once at least that many have. */
static void count_answered(const uint64_t *argument)
{
	while ((uint16_t)(queue.used.idx - queue.next_used) < argument[0])
		continue;
	print("%u", (uint16_t)(queue.used.idx - queue.next_used));
}

static void collect(const uint64_t *argument)
{
	(void)argument;
	print("%u", collect_all());
}

/* Takes the queue back, as Linux does. Answers with QueueReady, and how many started requests had an answer by then. */
static void stop_queue(const uint64_t *argument)
{
	(void)argument;
	print("STOPPING");
	virtio_write(&disk, VIRTIO_MMIO_QUEUE_READY, 0);
	uint16_t answered = queue.used.idx - queue.next_used;

	print(" %u %u", virtio_read(&disk, VIRTIO_MMIO_QUEUE_READY), answered);
	attach();
}

/* One chain on a device other than the first drive, which is set up for the purpose. */
static void ask_other(uint32_t id, unsigned nth, const struct virtio_buffer *buffers, size_t count)
{
	static struct virtio_device device;
	static struct virtqueue other_queue;

	CHECK(virtio_find(&device, id, nth));
	virtio_negotiate(&device, id == VIRTIO_ID_BLOCK ? FEATURE(VIRTIO_BLK_F_FLUSH) : 0);
	virtqueue_init(&other_queue, &device, 0, VIRTQUEUE_MAX);
	virtio_start(&device);
	virtqueue_transfer(&other_queue, buffers, count);
}

/* A request of a type, for the first block of the nth drive. */
static void use_other_drive(const uint64_t *argument)
{
	struct virtio_blk_outhdr header = { .type = (uint32_t)argument[1] };
	uint8_t status = UNANSWERED;
	const struct virtio_buffer buffers[] = { { &header, sizeof(header), false },
						 { data, BLOCK, header.type == VIRTIO_BLK_T_IN },
						 { &status, 1, true } };

	ask_other(VIRTIO_ID_BLOCK, (unsigned)argument[0], buffers, COUNT_OF(buffers));
	print("%u", status);
}

static void flush_pmem(const uint64_t *argument)
{
	uint32_t type = 0, status = UNANSWERED;
	const struct virtio_buffer buffers[] = { { &type, sizeof(type), false }, { &status, sizeof(status), true } };

	(void)argument;
	ask_other(VIRTIO_ID_PMEM, 0, buffers, COUNT_OF(buffers));
	print("%u", status);
}

/* Reads DEPTH blocks at a time until a round finds only the second seed. Until then each has one seed or the other. */
static void load(const uint64_t *argument)
{
	for (unsigned round = 0, changed = 0; changed < DEPTH; round++) {
		post_all(VIRTIO_BLK_T_IN, 0);
		CHECK(collect_all() == 0);
		changed = 0;
		for (size_t i = 0; i < DEPTH; i++) {
			changed += holds(requests[i].data, BLOCK, i * 8, argument[1]);
			CHECK(holds(requests[i].data, BLOCK, i * 8, argument[0]) ||
			      holds(requests[i].data, BLOCK, i * 8, argument[1]));
		}
		if (round == 0)
			print("%u\n=", changed);
	}
	print("%u", DEPTH);
}

/* Once the reset has returned, the buffers and the ring are the driver's again. */
static void reset_in_flight(const uint64_t *argument)
{
	(void)argument;
	post_all(VIRTIO_BLK_T_IN, 0);
	virtqueue_kick(&queue);
	virtio_write(&disk, VIRTIO_MMIO_STATUS, 0);
	uint16_t used = queue.used.idx;

	memset(requests, 0, sizeof(requests));
	for (uint64_t began = cycles(); cycles() - began < 100000000;)
		CHECK(virtio_read(&disk, VIRTIO_MMIO_STATUS) == 0);
	CHECK(queue.used.idx == used && virtio_read(&disk, VIRTIO_MMIO_QUEUE_READY) == 0);
	for (size_t i = 0; i < DEPTH; i++)
		CHECK(holds(requests[i].data, BLOCK, 0, 0));
	attach();
}

static void resize_live_queue(const uint64_t *argument)
{
	virtio_write(&disk, VIRTIO_MMIO_QUEUE_NUM, (uint32_t)argument[0]);
	virtio_write(&disk, VIRTIO_MMIO_QUEUE_USED_LOW, (uint32_t)(uintptr_t)data);
}

/* How many interrupts one read brings, when the driver asks for one only that many requests later. */
static void count_interrupts(const uint64_t *argument)
{
	interrupt_enable(disk.irq);
	interrupt_poll();
	virtio_write(&disk, VIRTIO_MMIO_INTERRUPT_ACK, VIRTIO_MMIO_INT_VRING);
	guest_interrupts = 0;
	queue.avail.ring[queue.size] = (uint16_t)(queue.next_used + argument[0]);
	CHECK(transfer(VIRTIO_BLK_T_IN, 0, SECTOR) == VIRTIO_BLK_S_OK);
	if (argument[0] == 0)
		interrupt_wait();
	for (uint64_t began = cycles(); cycles() - began < 100000000;)
		interrupt_poll();
	print("%lu", guest_interrupts);
}

/* The interrupt status before and after that many acknowledgements. */
static void acknowledge(const uint64_t *argument)
{
	print("%u ", virtio_read(&disk, VIRTIO_MMIO_INTERRUPT_STATUS));
	for (uint64_t i = 0; i < argument[0]; i++)
		virtio_write(&disk, VIRTIO_MMIO_INTERRUPT_ACK, VIRTIO_MMIO_INT_VRING);
	print("%u", virtio_read(&disk, VIRTIO_MMIO_INTERRUPT_STATUS));
}

enum fault { CYCLIC_CHAIN, INDEX_FAR_AHEAD, HEAD_TWICE, HEAD_OUT_OF_RANGE, RING_ACROSS };

/* Waits until the device needs a reset, and gives it one. RING_ACROSS takes the address at which RAM ends. */
static void break_ring(const uint64_t *argument)
{
	if (argument[0] == RING_ACROSS) {
		virtio_negotiate(&disk, 0);
		virtqueue_init(&queue, &disk, 0, VIRTQUEUE_MAX);
		virtio_write(&disk, VIRTIO_MMIO_QUEUE_READY, 0);
		virtio_write(&disk, VIRTIO_MMIO_QUEUE_USED_LOW, (uint32_t)argument[1] - 64);
		virtio_write(&disk, VIRTIO_MMIO_QUEUE_READY, 1);
		virtio_start(&disk);
	}
	post_all(VIRTIO_BLK_T_OUT, 1);
	uint16_t head = queue.avail.ring[(queue.next_avail - 1) % queue.size];

	if (argument[0] == CYCLIC_CHAIN)
		queue.desc[queue.desc[head].next].next = head;
	if (argument[0] == INDEX_FAR_AHEAD)
		queue.next_avail += 1000;
	if (argument[0] == HEAD_TWICE) /* in one batch, or the first could be complete by the time of the second */
		queue.avail.ring[(queue.next_avail - 2) % queue.size] = head;
	if (argument[0] == HEAD_OUT_OF_RANGE)
		virtqueue_offer(&queue, VIRTQUEUE_MAX);
	virtqueue_kick(&queue);
	while (!virtio_needs_reset(&disk))
		continue;
	attach();
}

static const struct {
	const char *name;
	void (*run)(const uint64_t *argument);
} commands[] = {
	{ "write ", write_sectors },
	{ "read ", read_sectors },
	{ "discard ", discard },
	{ "zero ", write_zeroes },
	{ "raw ", raw },
	{ "describe ", describe },
	{ "split ", split },
	{ "segments ", segments },
	{ "burst ", burst },
	{ "decline ", decline },
	{ "start ", start },
	{ "answered ", count_answered },
	{ "collect ", collect },
	{ "stop ", stop_queue },
	{ "other ", use_other_drive },
	{ "pmem ", flush_pmem },
	{ "load ", load },
	{ "reset ", reset_in_flight },
	{ "resize ", resize_live_queue },
	{ "interrupts ", count_interrupts },
	{ "acknowledge ", acknowledge },
	{ "break ", break_ring },
};

static void obey(const char *line)
{
	uint64_t argument[3] = { 0 };
	size_t command = 0;

	for (; strstr(line, commands[command].name) != line; command++)
		CHECK(command + 1 < COUNT_OF(commands));
	line = strstr(line, " ");
	for (size_t i = 0; i < COUNT_OF(argument) && *line++ == ' '; i++)
		argument[i] = parse_number(&line);
	print("=");
	commands[command].run(argument);
	print("\n");
}

void guest_main(void)
{
	CHECK(virtio_find(&disk, VIRTIO_ID_BLOCK, 0));
	attach();
	print("READY\n");
	for (;;) {
		char line[80] = { 0 };

		for (size_t length = 0; (line[length] = read_char()) != '\n'; length++)
			CHECK(length + 2 < sizeof(line));
		obey(line);
	}
}
