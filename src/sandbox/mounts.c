#include "sandbox/mounts.h"

#include <stdio.h>
#include <string.h>

#include "base/fd.h"
#include "base/place.h"
#include "base/sized.h"
#include "sandbox/ext4.h"

struct request {
	struct vmm_mount given;
	struct agent_mount entry;
};

struct requests {
	size_t count;
	struct request items[VMM_SANDBOX_MAX_MOUNTS];
};

static const char *field_of(const struct agent_mount *entry)
{
	return entry->kind == MOUNT_VOLUME ? "disks" : "shares";
}

/* Leaves out repeated slashes and ".", so that paths can be compared. */
static int take_guest_path(const char *path, struct agent_mount *entry, struct vmm_error *error)
{
	char *end = entry->path;

	if (!path || *path != '/')
		return error_set(error, EINVAL, "\"%s\" is not an absolute path in the guest", path ? path : "");
	if (strlen(path) >= sizeof(entry->path))
		return error_set(error, ENAMETOOLONG, "a path in the guest has at most %zu bytes",
				 sizeof(entry->path) - 1);
	for (const char *part = path + strspn(path, "/"); *part; part += strspn(part, "/")) {
		size_t length = strcspn(part, "/");

		if (length == 2 && !strncmp(part, "..", length))
			return error_set(error, EINVAL, "\"%s\" has \"..\" in it; name the real path", path);
		if (length != 1 || *part != '.')
			end = mempcpy(end, part - 1, length + 1);
		part += length;
	}
	if (!*entry->path || !strcmp(entry->path, "/dev") || !strcmp(entry->path, "/proc") ||
	    !strcmp(entry->path, "/sys"))
		return error_set(error, EINVAL, "nothing can be mounted on \"%s\", which the guest needs as it is",
				 path);
	return 0;
}

static int check_share(struct request *request, struct vmm_error *error)
{
	const char *path = request->given.host_path;
	struct stat status;

	if (request->given.size_mib || request->given.no_dirsync)
		return error_set(error, EINVAL, "only a volume has a size, or can do without dirsync");
	if (stat(path, &status) < 0)
		return error_errno(error, "cannot open \"%s\"", path);
	if (!S_ISDIR(status.st_mode) && !S_ISREG(status.st_mode))
		return error_set(error, EINVAL, "\"%s\" is neither a directory nor a regular file", path);
	request->entry.kind = S_ISDIR(status.st_mode) ? MOUNT_DIRECTORY : MOUNT_FILE;
	return 0;
}

static int check_volume(const struct vmm_mount *volume, struct vmm_error *error)
{
	if (volume->size_mib && (volume->size_mib < EXT4_MIN_BYTES / MIB || volume->size_mib > EXT4_MAX_BYTES / MIB))
		return error_set(error, EINVAL, "%lu MiB is not between %lu and %lu", volume->size_mib,
				 EXT4_MIN_BYTES / MIB, EXT4_MAX_BYTES / MIB);
	return 0;
}

static int take(struct requests *requests, const struct vmm_mount *given, bool is_volume, struct vmm_error *error)
{
	struct request *request = &requests->items[requests->count];
	int result;

	if (requests->count == ARRAY_SIZE(requests->items))
		return error_set(error, EINVAL, "a sandbox has at most %d shares and volumes together",
				 VMM_SANDBOX_MAX_MOUNTS);
	result = sized_copy(&request->given, sizeof(request->given), given, "vmm_mount", error);
	if (result < 0)
		return result;
	request->entry = (struct agent_mount){ .kind = MOUNT_VOLUME, .read_only = request->given.read_only };
	/* SQLite by default commits by deleting its journal, and does not sync the directory after that. */
	request->entry.dirsync = is_volume && !request->given.no_dirsync;
	if (!request->given.host_path || !*request->given.host_path)
		return error_set(error, EINVAL, "the path on the host is missing");
	result = take_guest_path(request->given.guest_path, &request->entry, error);
	if (!result)
		result = place_refuse_links(request->given.host_path, error);
	if (!result)
		result = is_volume ? check_volume(&request->given, error) : check_share(request, error);
	if (result < 0)
		return result;
	for (const struct request *other = requests->items; other < request; other++)
		if (!strcmp(other->entry.path, request->entry.path))
			return error_set(error, EINVAL, "two things are to be mounted on \"%s\"", request->entry.path);
	requests->count++;
	return 0;
}

static int take_all(struct requests *requests, const struct vmm_mount *const *list, bool are_volumes,
		    struct vmm_error *error)
{
	int result = 0;

	for (; list && *list && !result; list++)
		result = take(requests, *list, are_volumes, error);
	return error_blame(error, result, are_volumes ? "disks" : "shares");
}

/* A directory comes before what is inside it. */
static int by_guest_path(const void *a, const void *b)
{
	return strcmp(((const struct request *)a)->entry.path, ((const struct request *)b)->entry.path);
}

/* FNV-1a. A drive's id is its serial number, of at most 20 bytes. */
static void name_entry(struct agent_mount *entry)
{
	uint64_t hash = UINT64_C(0xcbf29ce484222325);

	for (const char *byte = entry->path; *byte; byte++)
		hash = (hash ^ (uint8_t)*byte) * UINT64_C(0x100000001b3);
	snprintf(entry->id, sizeof(entry->id), "%c%c%016lx", "dfv"[entry->kind], entry -> read_only ? 'r' : 'w', hash);
}

static int add(struct mounts *mounts, const struct request *request, struct vmm_error *error)
{
	struct agent_mount *entry = &mounts->table[mounts->count];
	struct mount *mount = &mounts->items[mounts->count];

	*entry = request->entry;
	name_entry(entry);
	*mount = (struct mount){ .host_path = strdup(request->given.host_path),
				 .size_mib = request->given.size_mib,
				 .volume = { -1, -1 } };
	if (!mount->host_path)
		return error_no_memory(error);
	mounts->count++;
	mount->share = (struct vmm_share){ .size = sizeof(mount->share),
					   .id = entry->id,
					   .path_on_host = mount->host_path,
					   .read_only = entry->read_only,
					   .detach_on_restore = true,
					   .refuse_links = true };
	mount->drive = (struct vmm_drive){
		.size = sizeof(mount->drive), .drive_id = entry->id, .fd = -1, .is_read_only = entry->read_only
	};
	return 0;
}

static void list_devices(struct mounts *mounts)
{
	const struct vmm_share **share = mounts->shares;
	const struct vmm_drive **drive = mounts->drives;

	for (size_t i = 0; i < mounts->count; i++) {
		if (mounts->table[i].kind == MOUNT_VOLUME)
			*drive++ = &mounts->items[i].drive;
		else
			*share++ = &mounts->items[i].share;
	}
}

int mounts_plan(struct mounts *mounts, const struct vmm_sandbox_options *options, struct vmm_error *error)
{
	struct requests requests;
	int result;

	requests.count = 0;
	if (options->for_template && options->disks && *options->disks)
		return error_field(error, "disks", EINVAL, "a template cannot hold a volume; give one to each clone");
	result = take_all(&requests, options->shares, false, error);
	if (!result)
		result = take_all(&requests, options->disks, true, error);
	qsort(requests.items, requests.count, sizeof(*requests.items), by_guest_path);
	for (size_t i = 0; i < requests.count && !result; i++)
		result = add(mounts, &requests.items[i], error);
	list_devices(mounts);
	return result;
}

static int open_volumes(struct mounts *mounts, bool may_make, struct vmm_error *error)
{
	int result = 0;

	for (size_t i = 0; i < mounts->count && !result; i++) {
		struct mount *mount = &mounts->items[i];
		const struct vmm_mount volume = { .host_path = mount->host_path,
						  .size_mib = mount->size_mib,
						  .read_only = mount->drive.is_read_only };

		if (mounts->table[i].kind != MOUNT_VOLUME || mount->volume.data >= 0)
			continue;
		result = volume_open(&volume, may_make, &mount->volume, error);
		/* The very file that was checked and locked, whatever its path leads to by now. */
		mount->drive.fd = mount->volume.data;
	}
	return error_blame(error, result, "disks");
}

int mounts_open(struct mounts *mounts, struct vmm_error *error)
{
	return open_volumes(mounts, false, error) ?: open_volumes(mounts, true, error);
}

void mounts_close(struct mounts *mounts)
{
	while (mounts->inherited_count)
		fd_close(&mounts->inherited_locks[--mounts->inherited_count]);
	while (mounts->count) {
		struct mount *mount = &mounts->items[--mounts->count];

		volume_close(&mount->volume);
		free(mount->host_path);
	}
}

int mounts_configure(const struct mounts *mounts, struct vmm *vm, struct vmm_error *error)
{
	int result = 0;

	for (size_t i = 0; i < mounts->count && !result; i++) {
		if (mounts->table[i].kind == MOUNT_VOLUME)
			result = vmm_set_drive(vm, &mounts->items[i].drive, error);
		else
			result = vmm_set_share(vm, &mounts->items[i].share, error);
		error_blame(error, result, field_of(&mounts->table[i]));
	}
	return result;
}

int mounts_check_image(const struct mounts *mounts, const struct stat *image, struct vmm_error *error)
{
	for (const struct mount *mount = mounts->items; mount < mounts->items + mounts->count; mount++)
		if (!mount->drive.is_read_only && volume_is(&mount->volume, image))
			return error_field(error, "disks", EBUSY, "\"%s\" is the root image, which is never written",
					   mount->host_path);
	return 0;
}

bool mounts_need_agent(const struct mounts *mounts, struct vmm *vm)
{
	for (const struct vmm_share *const *share = vmm_get_config(vm)->shares; *share; share++)
		if ((*share)->detach_on_restore)
			return true;
	return mounts->count;
}

const char *mounts_find_volume(const struct mounts *mounts, const char *drive_id)
{
	for (size_t i = 0; i < mounts->count; i++)
		if (mounts->table[i].kind == MOUNT_VOLUME && !strcmp(mounts->table[i].id, drive_id))
			return mounts->items[i].host_path;
	return NULL;
}
