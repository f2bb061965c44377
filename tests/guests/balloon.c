/* Fills 4 MiB, changes half of it, gives it all to the balloon and reads it back. A key press starts each step. */
#include "runtime/virtio.h"

enum { PAGE_BYTES = 4096, PAGES = 1024, PAGES_AT_ONCE = 256, FIRST_PAGE = 0x4000 };

static struct virtqueue inflate;

static volatile uint8_t *page(uint32_t index)
{
	return physical((uint64_t)(FIRST_PAGE + index) * PAGE_BYTES);
}

static void finish_step(const char *name)
{
	print("%s\n", name);
	read_char();
}

void guest_main(void)
{
	struct virtio_device device;
	uint32_t list[PAGES_AT_ONCE];

	CHECK(virtio_find(&device, VIRTIO_ID_BALLOON, 0));
	virtio_negotiate(&device, 0);
	virtqueue_init(&inflate, &device, 0, 8);
	virtio_start(&device);
	for (uint32_t i = 0; i <= PAGES; i++)
		*page(i) = 1;
	finish_step("FILLED");

	for (uint32_t i = 0; i < PAGES; i++) {
		CHECK(*page(i) == 1);
		if (i % 2)
			*page(i) = 2;
	}
	finish_step("TOUCHED");

	for (uint32_t first = 0; first < PAGES; first += PAGES_AT_ONCE) {
		for (uint32_t i = 0; i < PAGES_AT_ONCE; i++)
			list[i] = FIRST_PAGE + first + i;
		virtqueue_transfer(&inflate, &(struct virtio_buffer){ list, sizeof(list), false }, 1);
	}
	finish_step("INFLATED");

	for (uint32_t i = 0; i <= PAGES; i++)
		CHECK(*page(i) == (i == PAGES));
	print("ZERO\n");
}
