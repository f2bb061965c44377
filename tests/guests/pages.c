/* A guest whose memory and disk can be changed and checked across snapshots. It takes commands from the console, each
 * a letter and a digit N, and answers "OK" or "WRONG":
 *   wN  fills page set N with N+1      zN  zeroes it       hN  does it hold N+1?      eN  is it empty?
 *   pN  puts N on the first drive      gN  is N there?
 * Each set has a page in each of 64 blocks of 64 KiB from 20 MiB on.
 */
#include <linux/virtio_blk.h>

#include "runtime/virtio.h"

enum { PAGE = 4096, SET_PAGES = 64, FIRST_ADDRESS = 20 << 20, STRIDE = 16 * PAGE };

static struct virtio_device disk;
static struct virtqueue queue;

static bool visit_set(unsigned set, uint64_t value, bool write)
{
	for (uint64_t i = 0; i < SET_PAGES; i++) {
		volatile uint64_t *page = physical(FIRST_ADDRESS + i * STRIDE + (uint64_t)set * PAGE);

		for (size_t word = 0; word < PAGE / sizeof(*page); word += 73) {
			if (write)
				page[word] = value;
			if (page[word] != value)
				return false;
		}
	}
	return true;
}

static bool visit_disk(unsigned value, bool write)
{
	static uint8_t sector[512];
	static struct virtio_blk_outhdr header;
	static volatile uint8_t status;
	const struct virtio_buffer buffers[] = {
		{ &header, sizeof(header), false },
		{ sector, sizeof(sector), !write },
		{ &status, 1, true },
	};

	header.type = write ? VIRTIO_BLK_T_OUT : VIRTIO_BLK_T_IN;
	sector[0] = write ? (uint8_t)value : 0xff;
	virtqueue_transfer(&queue, buffers, COUNT_OF(buffers));
	fence();
	return status == VIRTIO_BLK_S_OK && sector[0] == value;
}

static bool obey(char command, unsigned number)
{
	if (command == 'p' || command == 'g')
		return visit_disk(number, command == 'p');
	return visit_set(number, command == 'w' || command == 'h' ? number + 1 : 0, command == 'w' || command == 'z');
}

void guest_main(void)
{
	if (virtio_find(&disk, VIRTIO_ID_BLOCK, 0)) {
		virtio_negotiate(&disk, 0);
		virtqueue_init(&queue, &disk, 0, 16);
		virtio_start(&disk);
	}
	print("UP\n");
	for (;;) {
		char command = read_char();

		print("%s\n", obey(command, (unsigned)(read_char() - '0')) ? "OK" : "WRONG");
	}
}
