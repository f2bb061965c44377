/* A virtio device in a snapshot: the transport's registers, and then the device's own state. */
#include "devices/virtio/device.h"

static const struct state_field register_fields[] = {
	{ STATE_BYTES("status", struct virtio_registers, status) },
	{ STATE_BYTES("device_features_select", struct virtio_registers, device_features_select) },
	{ STATE_BYTES("driver_features_select", struct virtio_registers, driver_features_select) },
	{ STATE_BYTES("queue_select", struct virtio_registers, queue_select) },
	{ STATE_BYTES("config_generation", struct virtio_registers, config_generation) },
	{ STATE_BYTES("driver_features", struct virtio_registers, driver_features) },
	{ STATE_BYTES("queues", struct virtio_registers, queues) },
	{ STATE_BYTES("queue_index", struct virtio_registers, queue_index) },
	{ STATE_BYTES("interrupt_status", struct virtio_registers, interrupt_status) },
	{ STATE_BYTES("config", struct virtio_registers, config) },
	{ 0 },
};
static const struct state_table register_table = { register_fields, NULL };

int virtio_sync(struct virtio_device *device)
{
	return device->ops->sync ? device->ops->sync(device) : 0;
}

static int save_by_hand(struct virtio_device *device, struct state_writer *writer, struct vmm_error *error)
{
	size_t section = state_begin(writer, "state");
	int result = device->ops->save(device, writer, error);

	state_end(writer, section);
	return error_prefix(error, result, "%s", device->name);
}

static int load_by_hand(struct virtio_device *device, struct state_reader reader, struct vmm_error *error)
{
	struct state_reader section = { 0 };

	state_find(reader, "state", 0, &section);
	return device->ops->load(device, section, error);
}

int virtio_save(struct virtio_device *device, struct state_writer *writer, struct vmm_error *error)
{
	struct virtio_registers registers = device->registers;

	for (uint32_t i = 0; i < device->queue_count; i++)
		registers.queue_index[i] = device->queues[i].next_used;
	registers.interrupt_status |= device->unread_causes;
	state_save(writer, "transport", &register_table, &registers);
	if (device->ops->state)
		state_save(writer, "state", device->ops->state, device);
	return device->ops->save ? save_by_hand(device, writer, error) : 0;
}

static bool has_state(const struct virtio_device *device, struct state_reader reader)
{
	struct state_reader found;

	return device->ops->state && (!device->ops->state_is_optional || state_find(reader, "state", 0, &found));
}

int virtio_load(struct virtio_device *device, struct state_reader reader, struct vmm_error *error)
{
	struct virtio_registers *registers = &device->registers;
	const char *problem = NULL;
	int result = state_load(reader, "transport", &register_table, registers, error);

	if (!result && has_state(device, reader))
		result = state_load(reader, "state", device->ops->state, device, error);
	if (!result && device->ops->load)
		result = load_by_hand(device, reader, error);
	if (result < 0)
		return error_prefix(error, result, "%s", device->name);

	device->paused = true;
	device->probed = registers->status;
	device->unread_causes = registers->interrupt_status;
	device->handed_over = registers->status & VIRTIO_CONFIG_S_DRIVER_OK;
	device->broken = device->handed_over && (registers->status & VIRTIO_CONFIG_S_NEEDS_RESET);
	if ((registers->status & (VIRTIO_CONFIG_S_FEATURES_OK | VIRTIO_CONFIG_S_DRIVER_OK)) &&
	    (registers->driver_features & ~device->offered))
		problem = "its driver uses features that it does not offer here";
	else if (device->handed_over && !device->broken)
		problem = virtio_activate(device, true);
	return problem ? error_set(error, EBADMSG, "%s: %s", device->name, problem) : 0;
}
