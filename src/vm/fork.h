/*
 * What a fork holds. It is a parcel (base/parcel.h) with two records: "vm", which has a snapshot's records, and "fork".
 * Its descriptors are the layers of memory, and then the files that hold the devices' images.
 */
#pragma once

#include "base/parcel.h"
#include "memory/layout.h"
#include "vm/machine.h"
#include "vm/snapshot_load.h"

#define FORK_KIND "a fork of a plain VM"
#define FORK_NO_FILE UINT64_MAX

struct fork_image {
	uint64_t file; /* among the parcel's descriptors, or FORK_NO_FILE */
	uint64_t offset;
	uint64_t length;
};

/* The "fork" section. */
struct fork_contents {
	uint32_t layer_count;
	uint32_t image_count; /* one for each device, in their order */
	uint32_t run_count;
	struct fork_image images[VMM_MAX_DEVICES];
	struct layout_run runs[LAYOUT_MAX_RUNS];
};
extern const struct state_table fork_table;

/* ---- fork_images.c: copies the writable images into one file, in the steps of memory/capture.h. ---- */

struct fork_images {
	struct vmm *vm;
	int file;
	struct image_copy {
		struct vm_device *device;
		struct file_range from;
		uint64_t offset;
		bool is_copied;
		uint64_t *written; /* a bit for each DEVICE_CHUNK_BYTES, which the device sets */
		uint64_t *pending;
	} copies[VMM_MAX_DEVICES];
	uint32_t count;
};

/* scratch_fd may be -1. Whatever it returns, fork_images_close is to follow. */
int fork_images_open(struct fork_images *images, struct vmm *vm, int scratch_fd, struct vmm_error *error);
void fork_images_close(struct fork_images *images);

/* Only while the VM is paused. The second returns the number of bytes. */
void fork_images_watch(struct fork_images *images, bool on);
uint64_t fork_images_take_written(struct fork_images *images);

/* Copies what has not been copied yet, and what was taken. */
int fork_images_copy(struct fork_images *images, bool is_paused, struct vmm_error *error);

/* Fails if the host has lost a write to an image, so that its copy may hold old data. Only while paused. */
int fork_images_check(const struct fork_images *images, struct vmm_error *error);

/* As file_share_or_copy, but it returns -ENOSPC before it takes the room that running guests need for their disks. */
int fork_copy_image(struct file_range from, int to, uint64_t to_offset);

/* Lists every device's image, and lends their descriptors to the parcel. */
void fork_images_list(const struct fork_images *images, struct fork_contents *contents, struct parcel *parcel);

/* ---- fork_load.c ---- */

/* Finds the parts of an open parcel. source points into contents and the parcel. */
int fork_read(struct fork_source *source, struct fork_contents *contents, const struct parcel *parcel,
	      struct vmm_error *error);

/* ---- snapshot_create.c ---- */

/* Saves all but the memory and the images of a paused machine. */
int snapshot_save_records(struct machine *machine, struct state_writer *writer, struct vmm_error *error);
