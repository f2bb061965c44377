/*
 * A guest that breaks the rules: each of the transport's on every device, then each device's own, and then all of them
 * at random. After each offence a second drive must still work, and the offended device must work again once reset.
 *
 * It needs two drives, an interface, vsock with a host that listens on port 52 and never reads, entropy, a balloon with
 * every feature, a writable and a read-only pmem device, and 4 GiB of memory. Each second image starts with "good".
 */
#include <linux/virtio_balloon.h>
#include <linux/virtio_blk.h>
#include <linux/virtio_net.h>
#include <linux/virtio_pmem.h>
#include <linux/virtio_vsock.h>

#include "runtime/virtio.h"

#define HOLE_START (UINT64_C(3) << 30)
#define NOWHERE (UINT64_C(1) << 50)
#define QUEUE_SIZE 16
#define SECTOR_BYTES 512
#define PAGE_BYTES 4096

enum { BLOCK, NET, VSOCK, ENTROPY, BALLOON, PMEM, KINDS };

/* A harmless request for each kind of device is a chain of zeros with streams of these lengths. */
static const struct kind {
	const char *name;
	uint32_t id;
	uint16_t queues, queue;
	uint32_t readable, writable;
} kinds[KINDS] = {
	[BLOCK] = { "block", VIRTIO_ID_BLOCK, 1, 0, sizeof(struct virtio_blk_outhdr), SECTOR_BYTES + 1 },
	[NET] = { "net", VIRTIO_ID_NET, 2, 1, sizeof(struct virtio_net_hdr_v1) + 60, 0 },
	[VSOCK] = { "vsock", VIRTIO_ID_VSOCK, 3, 1, sizeof(struct virtio_vsock_hdr), 0 },
	[ENTROPY] = { "entropy", VIRTIO_ID_RNG, 1, 0, 0, 64 },
	[BALLOON] = { "balloon", VIRTIO_ID_BALLOON, 5, 0, 0, 0 },
	[PMEM] = { "pmem", VIRTIO_ID_PMEM, 1, 0, sizeof(struct virtio_pmem_req), sizeof(struct virtio_pmem_resp) },
};

static const struct kind *kind; /* of the victim */
static struct virtio_device victim, witness;
static struct virtqueue queues[5], witness_queue, *queue;
static uint8_t in[128 * 1024] PAGE_ALIGNED, out[128 * 1024] PAGE_ALIGNED;
static uint64_t read_only_pmem;

#define READABLE(length) ((struct virtio_buffer){ out, length, false })
#define WRITABLE(length) ((struct virtio_buffer){ in, length, true })

static void negotiate(uint64_t features)
{
	virtio_negotiate(&victim, features & ~FEATURE(VIRTIO_RING_F_EVENT_IDX));
	for (uint16_t i = 0; i < kind->queues; i++)
		virtqueue_init(&queues[i], &victim, i, QUEUE_SIZE);
	queue = &queues[kind->queue];
	memset(out, 0, PAGE_BYTES);
}

static void restart(void)
{
	negotiate(UINT64_MAX);
	virtio_start(&victim);
}

static void choose(unsigned index)
{
	if (kind)
		virtio_write(&victim, VIRTIO_MMIO_STATUS, 0);
	kind = &kinds[index];
	CHECK(virtio_find(&victim, kind->id, 0));
	restart();
}

static uint32_t request(uint32_t readable, uint32_t writable)
{
	return virtqueue_transfer(queue, (struct virtio_buffer[]){ READABLE(readable), WRITABLE(writable) }, 2);
}

static void check_witness(void)
{
	static struct virtio_blk_outhdr header;
	static char sector[SECTOR_BYTES + 1];

	memset(sector, 0xff, sizeof(sector));
	virtqueue_transfer(
		&witness_queue,
		(struct virtio_buffer[]){ { &header, sizeof(header), false }, { sector, sizeof(sector), true } }, 2);
	CHECK(memcmp(sector, "good", 4) == 0 && sector[SECTOR_BYTES] == VIRTIO_BLK_S_OK);
}

static void expect_working(void)
{
	memset(out, 0, PAGE_BYTES);
	queue = &queues[kind->queue];
	CHECK(request(kind->readable, kind->writable) == kind->writable);
	CHECK(!virtio_needs_reset(&victim));
	check_witness();
}

/* If the device never notices, the rule's name is the last thing on the console. */
static void expect_broken(const char *rule)
{
	print("%s: %s\n", kind->name, rule);
	virtqueue_kick(queue);
	while (!virtio_needs_reset(&victim))
		continue;
	check_witness();
	restart();
	expect_working();
}

static void offer_broken(const char *rule, struct vring_desc first, struct vring_desc second)
{
	queue->desc[0] = first;
	queue->desc[1] = second;
	virtqueue_offer(queue, 0);
	expect_broken(rule);
}

static void send_broken(const char *rule, uint32_t readable, uint32_t writable)
{
	virtqueue_add(queue, (struct virtio_buffer[]){ READABLE(readable), WRITABLE(writable) }, 2);
	expect_broken(rule);
}

static void break_chains(void)
{
	enum { NEXT = VRING_DESC_F_NEXT, WRITE = VRING_DESC_F_WRITE, INDIRECT = VRING_DESC_F_INDIRECT };
	const uint64_t good = (uintptr_t)out, second = (uintptr_t)&queue->desc[1];
	const struct vring_desc plain = { good, 8, 0, 0 };
	const struct {
		const char *rule;
		struct vring_desc first, second;
	} chains[] = {
		{ "cycle", { good, 8, NEXT, 1 }, { good, 8, NEXT, 0 } },
		{ "empty cycle", { good, 0, NEXT, 0 }, plain },
		{ "next out of range", { good, 8, NEXT, QUEUE_SIZE }, plain },
		{ "readable last", { good, 8, WRITE | NEXT, 1 }, plain },
		{ "buffer nowhere", { NOWHERE, 8, 0, 0 }, plain },
		{ "buffer wraps", { UINT64_MAX - 3, 8, 0, 0 }, plain },
		{ "buffer in the hole", { HOLE_START - 4, 8, WRITE, 0 }, plain },
		{ "buffer on registers", { victim.base, 8, WRITE, 0 }, plain },
		{ "buffer read-only", { read_only_pmem, 8, WRITE, 0 }, plain },
		{ "4 GiB", { 0, 1U << 31, NEXT, 1 }, { 0, 1U << 31, 0, 0 } },
		{ "table nowhere", { NOWHERE, 16, INDIRECT, 0 }, plain },
		{ "table empty", { second, 0, INDIRECT, 0 }, plain },
		{ "table odd", { second, 17, INDIRECT, 0 }, plain },
		{ "table nested", { second, 16, INDIRECT, 0 }, { second, 16, INDIRECT, 0 } },
		{ "table with next", { second, 16, INDIRECT | NEXT, 1 }, plain },
		{ "table cycle", { second, 16, INDIRECT, 0 }, { good, 8, NEXT, 0 } },
	};

	for (size_t i = 0; i < COUNT_OF(chains); i++)
		offer_broken(chains[i].rule, chains[i].first, chains[i].second);
	negotiate(0);
	virtio_start(&victim);
	offer_broken("table not negotiated", (struct vring_desc){ second, 16, INDIRECT, 0 }, plain);

	virtqueue_offer(queue, QUEUE_SIZE);
	expect_broken("head out of range");
	queue->next_avail += 1000;
	expect_broken("index far ahead");
	queue->next_avail--;
	expect_broken("index goes back");
}

static void break_rings(void)
{
	static const struct {
		const char *rule;
		unsigned reg;
		uint32_t value;
	} settings[] = {
		{ "size 0", VIRTIO_MMIO_QUEUE_NUM, 0 },
		{ "size odd", VIRTIO_MMIO_QUEUE_NUM, 7 },
		{ "size huge", VIRTIO_MMIO_QUEUE_NUM, 0x10010 },
		{ "ring misaligned", VIRTIO_MMIO_QUEUE_USED_LOW, 0x8001 },
		{ "ring nowhere", VIRTIO_MMIO_QUEUE_AVAIL_HIGH, 0xffff },
		{ "table in the hole", VIRTIO_MMIO_QUEUE_DESC_LOW, HOLE_START - 16 },
		{ "ring in the hole", VIRTIO_MMIO_QUEUE_USED_LOW, HOLE_START - 16 },
	};

	for (size_t i = 0; i < COUNT_OF(settings); i++) {
		negotiate(UINT64_MAX);
		virtio_write(&victim, VIRTIO_MMIO_QUEUE_READY, 0);
		virtio_write(&victim, settings[i].reg, settings[i].value);
		virtio_write(&victim, VIRTIO_MMIO_QUEUE_READY, 1);
		virtio_start(&victim);
		expect_broken(settings[i].rule);
	}
}

/* None of this may do any harm. */
static void abuse_registers(void)
{
	volatile uint8_t *registers = (volatile uint8_t *)victim.base;

	print("%s: registers\n", kind->name);
	virtio_write(&victim, VIRTIO_MMIO_QUEUE_SEL, kind->queue);
	virtio_write(&victim, VIRTIO_MMIO_QUEUE_NUM, 1);
	virtio_write(&victim, VIRTIO_MMIO_QUEUE_USED_HIGH, 0xffff);
	virtio_write(&victim, VIRTIO_MMIO_STATUS, VIRTIO_CONFIG_S_ACKNOWLEDGE);
	virtio_write(&victim, VIRTIO_MMIO_QUEUE_NOTIFY, UINT32_MAX);
	virtio_write(&victim, VIRTIO_MMIO_QUEUE_SEL, UINT32_MAX);
	CHECK(virtio_read(&victim, VIRTIO_MMIO_QUEUE_NUM_MAX) == 0);
	for (unsigned reg = 0; reg < PAGE_BYTES; reg += reg < 2 * VIRTIO_MMIO_CONFIG ? 4 : 0x1fc) {
		if (reg != VIRTIO_MMIO_STATUS)
			virtio_write(&victim, reg, UINT32_MAX);
	}
	registers[VIRTIO_MMIO_STATUS] = 0;
	*(volatile uint64_t *)(registers + VIRTIO_MMIO_STATUS) = 0;
	virtio_write(&victim, PAGE_BYTES - 2, virtio_read(&victim, PAGE_BYTES - 2));
	CHECK(virtio_read(&victim, VIRTIO_MMIO_DEVICE_ID) == kind->id);
	expect_working();

	/* A queue that was stopped stays so until a reset. */
	virtio_write(&victim, VIRTIO_MMIO_QUEUE_SEL, kind->queue);
	virtio_write(&victim, VIRTIO_MMIO_QUEUE_READY, 0);
	virtio_write(&victim, VIRTIO_MMIO_QUEUE_READY, 1);
	CHECK(virtio_read(&victim, VIRTIO_MMIO_QUEUE_READY) == 0);

	virtio_write(&victim, VIRTIO_MMIO_STATUS, 0);
	virtio_write(&victim, VIRTIO_MMIO_STATUS, VIRTIO_CONFIG_S_DRIVER_OK);
	virtio_write(&victim, VIRTIO_MMIO_DRIVER_FEATURES, UINT32_MAX);
	virtio_write(&victim, VIRTIO_MMIO_STATUS, VIRTIO_CONFIG_S_FEATURES_OK);
	CHECK(virtio_read(&victim, VIRTIO_MMIO_STATUS) == 0);
	restart();
}

static uint8_t block_status(uint32_t type, uint64_t sector, uint32_t readable, uint32_t writable)
{
	*(struct virtio_blk_outhdr *)out = (struct virtio_blk_outhdr){ .type = type, .sector = sector };
	in[writable] = 0xff;
	request(readable, writable + 1);
	return in[writable];
}

static void break_block(void)
{
	const uint32_t header = sizeof(struct virtio_blk_outhdr);
	struct virtio_blk_discard_write_zeroes *range = (void *)(out + header);
	uint16_t head;

	choose(BLOCK);
	CHECK(block_status(99, 0, header, 0) == VIRTIO_BLK_S_UNSUPP);
	CHECK(block_status(VIRTIO_BLK_T_IN, 0, header - 1, SECTOR_BYTES) == VIRTIO_BLK_S_IOERR);
	CHECK(block_status(VIRTIO_BLK_T_IN, 0, header, SECTOR_BYTES - 1) == VIRTIO_BLK_S_IOERR);
	CHECK(block_status(VIRTIO_BLK_T_GET_ID, 0, header, 1) == VIRTIO_BLK_S_IOERR);
	CHECK(block_status(VIRTIO_BLK_T_OUT, 1 << 20, header + SECTOR_BYTES, 0) == VIRTIO_BLK_S_IOERR);
	CHECK(block_status(VIRTIO_BLK_T_OUT, UINT64_C(1) << 55, header + SECTOR_BYTES, 0) == VIRTIO_BLK_S_IOERR);
	*range = (struct virtio_blk_discard_write_zeroes){ .sector = UINT64_MAX, .num_sectors = 2 };
	CHECK(block_status(VIRTIO_BLK_T_WRITE_ZEROES, 0, header + sizeof(*range), 0) == VIRTIO_BLK_S_IOERR);
	expect_working();
	send_broken("no status", header, 0);
	head = virtqueue_add(queue, (struct virtio_buffer[]){ READABLE(header), WRITABLE(SECTOR_BYTES + 1) }, 2);
	virtqueue_offer(queue, head);
	expect_broken("head posted twice");

	/* Once a reset has returned, the buffers are ours again. */
	for (int i = 0; i < QUEUE_SIZE / 2; i++)
		virtqueue_add(queue, (struct virtio_buffer[]){ READABLE(header), WRITABLE(sizeof(in) / 2 + 1) }, 2);
	virtqueue_kick(queue);
	virtio_write(&victim, VIRTIO_MMIO_STATUS, 0);
	in[0] = in[sizeof(in) / 2] = 0x55;
	check_witness();
	CHECK(in[0] == 0x55 && in[sizeof(in) / 2] == 0x55);
}

static void break_net(void)
{
	choose(NET);
	request(1, 0);
	request(sizeof(out), 0);
	memset(out, 0xff, sizeof(struct virtio_net_hdr_v1)); /* offloads that make no sense */
	request(1000, 0);
	expect_working();
	print("SEND A FRAME\n");
	queue = &queues[0];
	send_broken("tiny receive buffer", 0, 1);
}

static struct virtio_vsock_hdr *vsock_packet(uint16_t operation, uint32_t port, uint32_t length)
{
	struct virtio_vsock_hdr *header = (void *)out;

	*header = (struct virtio_vsock_hdr){ 3, 2, port, 52, length, VIRTIO_VSOCK_TYPE_STREAM, operation, 0, 0, 0 };
	return header;
}

static uint16_t vsock_receive(void)
{
	virtqueue_transfer(&queues[0], &WRITABLE(PAGE_BYTES), 1);
	return ((struct virtio_vsock_hdr *)in)->op;
}

static void break_vsock(void)
{
	const uint32_t header = sizeof(struct virtio_vsock_hdr);

	choose(VSOCK);
	vsock_packet(VIRTIO_VSOCK_OP_REQUEST, 1, 0)->type = 99;
	request(header, 0);
	CHECK(vsock_receive() == VIRTIO_VSOCK_OP_RST);

	/* 2 MiB, with no regard for credit. */
	vsock_packet(VIRTIO_VSOCK_OP_REQUEST, 1, 0);
	request(header, 0);
	CHECK(vsock_receive() == VIRTIO_VSOCK_OP_RESPONSE);
	vsock_packet(VIRTIO_VSOCK_OP_RW, 1, sizeof(out) / 2);
	for (int i = 0; i < 32; i++)
		request(header + sizeof(out) / 2, 0);
	CHECK(vsock_receive() == VIRTIO_VSOCK_OP_RST);

	/* More connections than there may be, and no buffer for the answers. */
	for (uint32_t port = 2; port < 1100; port++) {
		vsock_packet(VIRTIO_VSOCK_OP_REQUEST, port, 0);
		request(header, 0);
	}
	expect_working();
	queue = &queues[0];
	send_broken("tiny receive buffer", 0, header);
	send_broken("short header", header - 1, 0);
	vsock_packet(VIRTIO_VSOCK_OP_RW, 1, UINT32_MAX);
	send_broken("short payload", header + 8, 0);
}

static void break_entropy(void)
{
	choose(ENTROPY);
	send_broken("readable request", 8, 8);
	send_broken("empty request", 0, 0);
	offer_broken("huge request", (struct vring_desc){ 1U << 30, 1U << 30, VRING_DESC_F_WRITE, 0 },
		     (struct vring_desc){ 0 });
}

static void break_balloon(void)
{
	choose(BALLOON);
	send_broken("odd list", 5, 0);
	send_broken("long list", sizeof(out), 0);
	*(uint32_t *)out = HOLE_START / PAGE_BYTES;
	send_broken("page in the hole", 4, 0);
	*(uint32_t *)out = (uint32_t)(read_only_pmem / PAGE_BYTES);
	send_broken("page of pmem", 4, 0);
	queue = &queues[3];
	send_broken("short hinting command", 3, 0);

	virtqueue_add(&queues[2], &READABLE(sizeof(out) - 1), 1);
	virtqueue_kick(&queues[2]);
	virtqueue_transfer(&queues[4], &(struct virtio_buffer){ physical(1U << 30), 1U << 31, true }, 1);
	expect_working();
}

static void break_pmem(void)
{
	volatile uint32_t *first = physical(read_only_pmem);
	uint32_t before = *first;

	choose(PMEM);
	out[0] = 99;
	CHECK(request(4, 4) == 4 && in[0] != 0);
	send_broken("no type", 3, 4);
	send_broken("no room for the answer", 4, 3);
	*first = ~before;
	CHECK(*first == before && memcmp(&before, "good", 4) == 0);
}

static uint32_t random_below(uint32_t limit)
{
	static uint64_t state = 1;

	state = state * 6364136223846793005U + 1442695040888963407U;
	return (uint32_t)(state >> 32) % limit;
}

/* Chains that are well enough formed to get through to the device, with nonsense in them. */
static void storm(void)
{
	for (unsigned round = 0; round < 120; round++) {
		choose(round % KINDS);
		for (size_t i = 0; i < PAGE_BYTES; i++)
			out[i] = (uint8_t)(1 + random_below(255));
		for (uint16_t i = 0; i < kind->queues; i++) {
			for (unsigned count = random_below(QUEUE_SIZE / 2); count; count--) {
				struct virtio_buffer chain[] = { READABLE(random_below(2) * random_below(PAGE_BYTES)),
								 WRITABLE(random_below(2) * random_below(PAGE_BYTES)) };

				virtqueue_add(&queues[i], chain, 2);
			}
			queues[i].desc[random_below(QUEUE_SIZE)].flags = (uint16_t)random_below(8);
			virtqueue_kick(&queues[i]);
		}
		virtio_write(&victim, 4 * random_below(PAGE_BYTES / 4), random_below(UINT32_MAX));
		check_witness();
	}
}

void guest_main(void)
{
	CHECK(virtio_find(&witness, VIRTIO_ID_PMEM, 1));
	virtio_read_config(&witness, offsetof(struct virtio_pmem_config, start), &read_only_pmem,
			   sizeof(read_only_pmem));
	CHECK(virtio_find(&witness, VIRTIO_ID_BLOCK, 1));
	virtio_negotiate(&witness, 0);
	virtqueue_init(&witness_queue, &witness, 0, QUEUE_SIZE);
	virtio_start(&witness);
	print("READY\n");
	read_char();

	for (unsigned i = 0; i < KINDS; i++) {
		choose(i);
		break_chains();
		break_rings();
		abuse_registers();
	}
	break_block();
	break_net();
	break_vsock();
	break_entropy();
	break_balloon();
	break_pmem();
	print("RULES DONE\n");
	while (read_char() == 's') {
		storm();
		print("STORM DONE\n");
	}
	for (unsigned i = 0; i < KINDS; i++) {
		choose(i);
		expect_working();
	}
	print("ALL WORK\n");
}
