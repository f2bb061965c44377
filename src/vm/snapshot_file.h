/* A snapshot's state file: a header, checksummed records, then the images of ephemeral drives. See
 * docs/snapshots.md. */
#pragma once

#include "state/state.h"
#include "vm/snapshot_memory.h"

/* The "snapshot" section: what is neither configuration nor any one device's. */
struct snapshot_summary {
	struct snapshot_id id;
	const char *written_by;
	const char *cpu_vendor;
	uint64_t created;
	uint32_t tsc_khz;
	uint16_t panic_flag;
	bool pic_only;
	bool diff;
};
extern const struct state_table snapshot_summary_table;

struct snapshot_file {
	int fd;
	uint32_t version;
	struct state_reader records;
	struct snapshot_summary summary;
	struct file_range images;
	void *buffer;
};

/* Each image begins at a multiple of this, so that it can be reflinked. */
#define SNAPSHOT_IMAGE_ALIGNMENT (64 * KIB)

/* Writes the records and, one after another, the images. */
int snapshot_file_write(struct file_draft *draft, struct state_reader records, const struct file_range *images,
			size_t image_count, struct vmm_error *error);

/* Reads and checks the header and the records. Call snapshot_file_close even after a failure. */
int snapshot_file_open(struct snapshot_file *file, const char *path, struct vmm_error *error);
void snapshot_file_close(struct snapshot_file *file);

/* The same for a file whose fd is open already. */
int snapshot_file_read(struct snapshot_file *file, struct vmm_error *error);

/* Takes the next image, of that size, off file->images. Returns false if there is no room for it. */
bool snapshot_file_next_image(struct snapshot_file *file, uint64_t size, struct file_range *image);

/* The "place" section of a device, whose object is a struct device_place. */
extern const struct state_table snapshot_place_table;

/* The "image" section of an ephemeral drive, whose object is a uint64_t: the image's size. */
extern const struct state_table snapshot_image_table;
