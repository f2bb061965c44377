/* op=read, write or flush (a write and then a flush), depth= at a time, each stride= places beyond the last. Each 4 KiB
 * block starts with its own number, and a write puts mark= after that. */
#include <linux/virtio_blk.h>

#include "bench.h"

enum { MAX_DEPTH = 32, BLOCK = 4096, SECTOR = 512 };

static struct request {
	uint64_t data[MAX_SIZE / BLOCK][BLOCK / 8] PAGE_ALIGNED;
	struct virtio_blk_outhdr header;
	uint8_t status;
} requests[MAX_DEPTH];

static struct virtqueue queue;
static struct request *by_head[VIRTQUEUE_MAX];

static void post(struct request *request, uint32_t type, uint64_t sector)
{
	struct virtio_buffer buffers[] = { { &request->header, sizeof(request->header), false },
					   { request->data, size, type == VIRTIO_BLK_T_IN },
					   { &request->status, 1, true } };

	if (type == VIRTIO_BLK_T_FLUSH)
		buffers[1] = buffers[2];
	for (size_t i = 0; i < size / BLOCK; i++)
		request->data[i][0] = type == VIRTIO_BLK_T_OUT ? sector * SECTOR / BLOCK + i : UINT64_MAX;
	request->header = (struct virtio_blk_outhdr){ .type = type, .sector = sector };
	request->status = 0xff;
	by_head[virtqueue_add(&queue, buffers, type == VIRTIO_BLK_T_FLUSH ? 2 : 3)] = request;
}

static void check(const struct request *request)
{
	CHECK(request->status == VIRTIO_BLK_S_OK);
	for (size_t i = 0; request->header.type == VIRTIO_BLK_T_IN && i < size / BLOCK; i++)
		CHECK(request->data[i][0] == request->header.sector * SECTOR / BLOCK + i);
}

void bench_disk(void)
{
	uint32_t type = option_is("op", "read") ? VIRTIO_BLK_T_IN : VIRTIO_BLK_T_OUT;
	uint64_t depth = option_number("depth", 1), mark = option_number("mark", 0), sectors = size / SECTOR;
	uint64_t stride = option_number("stride", 1), capacity, sent = 0;
	bool flushes = option_is("op", "flush");

	CHECK(depth <= MAX_DEPTH && depth <= count);
	attach(VIRTIO_ID_BLOCK, FEATURE(VIRTIO_BLK_F_FLUSH), &queue, 1);
	virtio_read_config(queue.device, 0, &capacity, sizeof(capacity));
	uint64_t places = capacity / sectors;

	for (size_t n = 0; n < depth; n++)
		for (size_t i = 0; i < size / BLOCK; i++)
			requests[n].data[i][1] = mark;
	await_go();

	for (; sent < depth; sent++)
		post(&requests[sent], type, sent * stride % places * sectors);
	while (queue.next_used != queue.next_avail) {
		virtqueue_kick(&queue);
		await_used(&queue, 1);
		for (struct vring_used_elem used; virtqueue_poll(&queue, &used);) {
			struct request *request = by_head[used.id];

			check(request);
			if (flushes && request->header.type == VIRTIO_BLK_T_OUT)
				post(request, VIRTIO_BLK_T_FLUSH, 0);
			else if (sent < count)
				post(request, type, sent++ * stride % places * sectors);
		}
	}
}
