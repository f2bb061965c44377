/*
 * The VM's list of virtio devices, and the table entry that each kind provides from its attach_....c.
 *
 * A device comes to life in three steps. Its configuration is checked, without a look at the host. Then it is opened,
 * which takes what it needs of the host. The start attaches it to a new machine, and a failed start undoes only that.
 * A restore goes through the same steps with the saved configuration, so nothing from a snapshot escapes the checks.
 */
#pragma once

#include "base/file.h"
#include "devices/virtio/device.h"
#include "vm/device_place.h"

struct vmm;
struct vm_device;

#define DEVICE_CHUNK_BYTES (64 * KIB)

struct device_image {
	const char *path;           /* what it was made from, or NULL */
	struct file_range contents; /* what the device works on; fd is -1 until that is open */
	bool is_private;            /* it vanishes with the VM, so a snapshot holds it */
	bool is_writable;
	bool is_direct; /* its writes bypass the page cache */
};

/* One device of a snapshot that is being restored. */
struct saved_device {
	const struct vmm_load_request *request;
	void *config;            /* as it was saved; it may be changed */
	struct file_range image; /* its private image, within the state file; fd is -1 if it has none */
	bool is_forked;          /* then image is a copy of a writable one, or a file of the parent's own */
};

struct device_kind {
	const char *name;                       /* "drive": in messages, and its section's name in a snapshot */
	const char *id_field;                   /* the name of the id member, or NULL if a VM has at most one */
	size_t id_offset;                       /* of that member */
	size_t config_size;                     /* of its struct in vmm.h */
	const struct state_table *config_table; /* every member but size, descriptors and callbacks */
	size_t view_offset;                     /* of its member in struct vmm_config: a list, if it has ids */
	uint32_t limits;                        /* a bit for each enum vmm_limited that throttle serves */
	bool root_comes_first;                  /* the guest names these devices by order, and its root must be first */

	/* Optional. Checks device->config, our own copy, by itself and against the VM's other settings. It opens
	 * nothing. old is the device that it will replace, or NULL. */
	int (*check)(struct vmm *vm, struct vm_device *device, const struct vm_device *old, struct vmm_error *error);

	/* Optional. Takes what the device needs of the host, and may set device->host. Share what it and old both need,
	 * such as a tap, so that either can be closed and leave the other whole. */
	int (*open)(struct vmm *vm, struct vm_device *device, struct vm_device *old, struct vmm_error *error);

	/* Optional. Releases device->host after a successful open. */
	void (*close)(struct vmm *vm, struct vm_device *device);

	/* Creates device->virtio, which the machine destroys through its ops. KVM has not seen the memory yet. */
	int (*attach)(struct vmm *vm, struct vm_device *device, const struct virtio_host *host,
		      struct vmm_error *error);

	/* Optional. Releases what else a successful attach took, once device->virtio has been destroyed. */
	void (*detach)(struct vmm *vm, struct vm_device *device);

	/* Optional. Returns the device's throttle for what, and through config the setting to keep in step. */
	struct throttle *(*throttle)(struct vm_device *device, enum vmm_limited what, struct vmm_rate_limiter **config);

	/* Optional, for a device on a file. */
	struct device_image (*image)(const struct vm_device *device);

	/* Optional; without it, a device with a writable image cannot be forked. Called while the VM is paused. From
	 * then on the device sets a bit for each DEVICE_CHUNK_BYTES of its image that it is about to change. NULL ends
	 * that. */
	void (*watch_writes)(struct vm_device *device, uint64_t *chunks);

	/* With that, and also while paused: returns a negative errno if the host has lost a write to the image. */
	int (*check_writes)(struct vm_device *device);

	/* Optional, for a device with no image. Returns a descriptor for a fork's child to use too, or -1. */
	int (*lend)(const struct vm_device *device);

	/* Optional. Applies the request's overrides, and ends with vm_device_add, which is all that is done otherwise.
	 */
	int (*restore)(struct vmm *vm, const struct saved_device *saved, struct vmm_error *error);

	/* Optional. Once all devices are added, refuses an override for this kind that names none of them: that mistake
	 * could leave two clones on one disk or tap. */
	int (*check_overrides)(struct vmm *vm, const struct vmm_load_request *request, struct vmm_error *error);

	/* Optional. Runs once device->virtio has its saved state. */
	void (*restored)(struct vm_device *device);

	/* Optional. Whether the guest is to mount it as its root. */
	bool (*is_root)(const void *config);
};

struct vm_device {
	const struct device_kind *kind;
	const char *id; /* within config; NULL for a kind without ids */
	void *config;
	void *host;
	bool is_open;
	bool is_added;                /* by a restore, so the snapshot has no state for it */
	struct device_place place;    /* from a snapshot; else zeros, and machine_device_place goes by its index */
	struct virtio_device *virtio; /* from the start on */
};

/* The table of kinds, in the order of the devices' addresses. Older snapshots rely on it: add rows at the end. */
#define DEVICE_KINDS(ROW)                                                                                              \
	ROW(drive_kind)                                                                                                \
	ROW(net_kind)                                                                                                  \
	ROW(pmem_kind)                                                                                                 \
	ROW(vsock_kind)                                                                                                \
	ROW(entropy_kind)                                                                                              \
	ROW(balloon_kind)                                                                                              \
	ROW(share_kind)

#define DECLARE_KIND(kind) extern const struct device_kind kind;
DEVICE_KINDS(DECLARE_KIND)

#define NUMBER_KIND(kind) NUMBER_OF_##kind,
enum { DEVICE_KINDS(NUMBER_KIND) DEVICE_KIND_COUNT };

/* The same as an array, which ends with NULL. */
extern const struct device_kind *const device_kinds[];

/* All that a public setter does: refuses a started VM, checks the struct's size, the id, the number of devices and
 * that there is one root at most, copies config, opens the device, and adds it or replaces the one with its id. */
int vm_device_set(struct vmm *vm, const struct device_kind *kind, const void *config, struct vmm_error *error);

/* The same with a checked struct, and perhaps with a host that open is to find already there. On failure that stays the
 * caller's. */
int vm_device_add(struct vmm *vm, const struct device_kind *kind, const void *config, void *host,
		  struct vmm_error *error);

/* Opens a device that a draft has only checked. */
int vm_device_open(struct vmm *vm, struct vm_device *device, struct vmm_error *error);

/* id is ignored for a kind without ids. Returns NULL if there is no such device. */
struct vm_device *vm_device_find(struct vmm *vm, const struct device_kind *kind, const char *id);

/* The same for a call that needs a started VM, with the error for each case. */
int vm_device_running(struct vmm *vm, const struct device_kind *kind, const char *id, struct vm_device **device,
		      struct vmm_error *error);

/* Fills in the members of vm->view that show devices. */
void vm_device_show(struct vmm *vm);

/* Closes and forgets all devices. */
void vm_device_clear(struct vmm *vm);

/* Keeps two VMs from writing to one image. fd is the image, opened from path. Returns a descriptor to close for
 * unlocking; several devices of one VM may hold one lock. */
int vm_lock_image(struct vmm *vm, const char *path, int fd, struct vmm_error *error);
void vm_unlock_image(struct vmm *vm, int *lock);

/* Takes the locks that were put off while vm->locks_can_wait was set. */
int vm_take_owed_locks(struct vmm *vm, struct vmm_error *error);
