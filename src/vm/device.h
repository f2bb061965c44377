/*
 * The VM's list of virtio devices, and the table entry that each kind provides from its attach_....c.
 *
 * A device lives in two steps. Setting it checks its configuration and opens what it needs of the host. The start then
 * attaches it to a new machine, and a failed start undoes only that. A restore goes through the same two steps with
 * the saved configuration, so nothing from a snapshot escapes the checks.
 */
#pragma once

#include "devices/virtio/device.h"

struct vmm;
struct vm_device;

struct device_kind {
	const char *name;                       /* "drive": in messages, and its section's name in a snapshot */
	const char *id_field;                   /* the name of the id member, or NULL if a VM has at most one */
	size_t id_offset;                       /* of that member */
	size_t config_size;                     /* of its struct in vmm.h */
	const struct state_table *config_table; /* every member but size, descriptors and callbacks */

	/* Optional. Checks device->config, our own copy, and may set device->host. old is the device that it will
	 * replace, or NULL: take over or share what both need, such as a tap, but leave old whole on failure. */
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

	/* Optional. The descriptor of an image that the guest writes to and that outlives the VM, or -1. */
	int (*lasting_image)(const struct vm_device *device);

	/* Optional. Whether the guest is to mount it as its root. */
	bool (*is_root)(const void *config);
};

struct vm_device {
	const struct device_kind *kind;
	const char *id; /* within config; NULL for a kind without ids */
	void *config;
	void *host;
	struct virtio_device *virtio; /* from the start on */
};

extern const struct device_kind drive_kind, net_kind, vsock_kind, entropy_kind, balloon_kind, pmem_kind;

/* Every kind, in the order of the devices' addresses, which snapshots rely on. Ends with NULL. */
extern const struct device_kind *const device_kinds[];

/* All that a public setter does: refuses a started VM, checks the struct's size, the id, the number of devices and
 * that there is one root at most, copies config, opens the device, and adds it or replaces the one with its id. */
int vm_device_set(struct vmm *vm, const struct device_kind *kind, const void *config, struct vmm_error *error);

/* The same with a checked struct, and perhaps with a host that open is to find already there. On failure that stays the
 * caller's. */
int vm_device_add(struct vmm *vm, const struct device_kind *kind, const void *config, void *host,
		  struct vmm_error *error);

/* id is ignored for a kind without ids. Returns NULL if there is no such device. */
struct vm_device *vm_device_find(struct vmm *vm, const struct device_kind *kind, const char *id);

/* The same for a call that needs a started VM, with the error for each case. */
int vm_device_running(struct vmm *vm, const struct device_kind *kind, const char *id, struct vm_device **device,
		      struct vmm_error *error);

/* Closes and forgets all devices. */
void vm_device_clear(struct vmm *vm);

/* Keeps two VMs from writing to one image. fd is the image, opened from path. Returns a descriptor to close for
 * unlocking; several devices of one VM may hold one lock. */
int vm_lock_image(struct vmm *vm, const char *path, int fd, struct vmm_error *error);
void vm_unlock_image(struct vmm *vm, int *lock);
