/* Starting a child. Its fork is checked as a snapshot is. */
#include <string.h>
#include <vmm_fork.h>

#include "vm/fork.h"

static bool take_images(struct fork_source *source, const struct fork_contents *contents, const struct parcel *parcel)
{
	for (uint32_t i = 0; i < VMM_MAX_DEVICES; i++) {
		const struct fork_image *image = &contents->images[i];

		source->images[i].fd = -1;
		if (i >= contents->image_count || image->file == FORK_NO_FILE)
			continue;
		if (image->file >= parcel->fd_count || !range_fits(image->offset, image->length, INT64_MAX))
			return false;
		source->images[i] = (struct file_range){ parcel->fds[image->file], image->offset, image->length };
	}
	return true;
}

int fork_read(struct fork_source *source, struct fork_contents *contents, const struct parcel *parcel,
	      struct vmm_error *error)
{
	struct state_reader records = { parcel->bytes, parcel->length };
	int result = state_load(records, "fork", &fork_table, contents, error);

	if (result < 0)
		return result;
	if (!state_find(records, "vm", 0, &source->records) || !take_images(source, contents, parcel) ||
	    contents->layer_count > min_u64(parcel->fd_count, LAYOUT_MAX_LAYERS - 1))
		return error_set(error, EBADMSG, "the fork is damaged: a part of it is missing");
	source->layout = (struct layout){ .layer_count = contents->layer_count,
					  .run_count = contents->run_count,
					  .runs = contents->runs };
	memcpy(source->layout.layers, parcel->fds, contents->layer_count * sizeof(*parcel->fds));
	return 0;
}

int vmm_fork_load(struct vmm *vm, int fork, const struct vmm_load_request *request, struct vmm_error *error)
{
	AUTO_FREE struct fork_contents *contents = malloc(sizeof(*contents));
	AUTO_PARCEL struct parcel parcel = { 0 };
	struct fork_source source;
	int result = contents ? parcel_open(&parcel, fork, FORK_KIND, error) : error_no_memory(error);

	if (!result)
		result = fork_read(&source, contents, &parcel, error);
	return result < 0 ? result : snapshot_restore(vm, request, &source, error);
}
