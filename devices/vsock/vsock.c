/*
 * The vsock device's three queues.
 *
 * Connections that have something for the guest take turns, one packet or one read each. A read goes straight into
 * guest memory and, since Linux posts buffers of one page, into several chains at once.
 *
 * A snapshot holds no connections, so a restored device tells the driver that its own are gone (5.10.6.7). Linux
 * handles that event apart from packets, and would sweep away a new connection that overtook it. We therefore send
 * nothing until the driver has posted the event's buffer again, which it does after the sweep. The sweep also misses a
 * connection that the snapshot caught half made, so each one that there was gets a reset of its own afterwards.
 */
#include <linux/virtio_ids.h>

#include "base/unix_socket.h"
#include "devices/vsock/internal.h"

enum { QUEUE_RX, QUEUE_TX, QUEUE_EVENT, QUEUE_COUNT };

#define HEADER_BYTES sizeof(struct virtio_vsock_hdr)
#define READ_MAX_CHAINS 16
#define READ_MAX_BYTES (64 * KIB)

/* The chains that one read fills. It has room for any one chain, and takes further ones while they fit. */
struct read_batch {
	uint32_t count;
	struct {
		struct iov header;
		uint32_t room;
		uint16_t head;
	} packets[READ_MAX_CHAINS];
	struct iov payload;
	struct iovec header_segments[READ_MAX_CHAINS][HEADER_BYTES];
	struct iovec payload_segments[VIRTQ_MAX_SIZE];
};

static struct vsock *vsock_of(struct virtio_device *device)
{
	return CONTAINER_OF(device, struct vsock, virtio);
}

/* ---- To the guest ---- */

static bool vsock_pop_buffer(struct vsock *vsock, struct virtq_chain *chain)
{
	if (!virtq_pop(&vsock->virtio.queues[QUEUE_RX], chain))
		return false;
	if (chain->writable.length > HEADER_BYTES)
		return true;
	virtio_fail(&vsock->virtio, "a receive buffer has room for only %zu bytes", chain->writable.length);
	return false;
}

/* Completes a header of which the operation, its length and flags, and the count of forwarded bytes are set. */
static void vsock_push(struct vsock *vsock, uint16_t head, struct iov *buffer, struct vsock_ports ports,
		       struct virtio_vsock_hdr header)
{
	header.src_cid = VSOCK_HOST_CID;
	header.dst_cid = vsock->guest_cid;
	header.src_port = ports.host;
	header.dst_port = ports.guest;
	header.type = VIRTIO_VSOCK_TYPE_STREAM;
	header.buf_alloc = VSOCK_WINDOW;
	if (iov_write(buffer, &header, sizeof(header)))
		virtq_push(&vsock->virtio.queues[QUEUE_RX], head, (uint32_t)sizeof(header) + header.len);
	counter_add(&vsock->counters.rx_packets_count, 1);
	counter_add(&vsock->counters.rx_bytes_count, header.len);
}

/* Adds at most limit bytes of a chain's payload, which is not empty. */
static void batch_add(struct read_batch *batch, struct virtq_chain *chain, size_t limit)
{
	struct iov *payload = &batch->payload;
	struct iov header = chain->writable;

	/* No segment is empty, so this many hold the header. */
	header.count = (uint32_t)min_u64(header.count, HEADER_BYTES);
	batch->packets[batch->count].header = iov_clone(&header, batch->header_segments[batch->count]);
	batch->packets[batch->count].header.length = HEADER_BYTES;

	iov_skip(&chain->writable, HEADER_BYTES);
	iov_truncate(&chain->writable, limit);
	payload->count += iov_clone(&chain->writable, payload->segments + payload->count).count;
	payload->length += chain->writable.length;
	batch->packets[batch->count].room = (uint32_t)chain->writable.length;
	batch->packets[batch->count++].head = chain->head;
}

/* Starts from a chain that is already taken. A connection that trickles needs no more than that one. */
static void batch_gather(struct read_batch *batch, struct connection *connection, struct virtq_chain *chain)
{
	struct vsock *vsock = connection->vsock;
	size_t limit = min_u64(connection_credit(connection), READ_MAX_BYTES);

	batch->count = 0;
	batch->payload = (struct iov){ .segments = batch->payload_segments };
	batch_add(batch, chain, limit);
	while (connection->streaming && batch->count < READ_MAX_CHAINS && batch->payload.length < limit &&
	       vsock_pop_buffer(vsock, chain)) {
		if (chain->writable.count > ARRAY_SIZE(batch->payload_segments) - batch->payload.count) {
			virtq_unpop(&vsock->virtio.queues[QUEUE_RX], chain->head);
			break;
		}
		batch_add(batch, chain, limit - batch->payload.length);
	}
}

/* Returns the number of chains that it used. */
static uint32_t vsock_send_data(struct vsock *vsock, struct connection *connection, struct virtq_chain *chain)
{
	struct read_batch batch;
	uint32_t used = 0;
	ssize_t length;

	batch_gather(&batch, connection, chain);
	length = connection_read(connection, &batch.payload);
	for (ssize_t left = length; left > 0 && used < batch.count; used++) {
		struct virtio_vsock_hdr header = {
			.op = VIRTIO_VSOCK_OP_RW,
			.len = (uint32_t)min_u64((uint64_t)left, batch.packets[used].room),
			.fwd_cnt = connection->forwarded,
		};

		vsock_push(vsock, batch.packets[used].head, &batch.packets[used].header, connection->ports, header);
		left -= header.len;
	}
	while (batch.count > used)
		virtq_unpop(&vsock->virtio.queues[QUEUE_RX], batch.packets[--batch.count].head);
	if (length >= 0)
		connection_update(connection);
	return used;
}

/* Gives the first connection in line its turn. Returns the number of chains that it used. */
static uint32_t vsock_send_next(struct vsock *vsock, struct virtq_chain *chain)
{
	struct connection *connection = TAILQ_FIRST(&vsock->ready);
	struct virtio_vsock_hdr header = { .op = connection_next(connection), .fwd_cnt = connection->forwarded };

	table_move(connection, &vsock->ready);
	if (header.op == VIRTIO_VSOCK_OP_RW)
		return vsock_send_data(vsock, connection, chain);
	if (header.op == VIRTIO_VSOCK_OP_SHUTDOWN)
		header.flags = connection->host_shutdown;
	vsock_push(vsock, chain->head, &chain->writable, connection->ports, header);
	connection_sent(connection, header.op);
	return 1;
}

static void vsock_serve_rx(struct vsock *vsock)
{
	const struct virtio_vsock_hdr reset = { .op = VIRTIO_VSOCK_OP_RST };
	struct virtq_chain chain;

	for (uint64_t spent = 0; spent < VIRTIO_BUDGET;) {
		if ((!vsock->resets_count && TAILQ_EMPTY(&vsock->ready)) || !vsock_pop_buffer(vsock, &chain))
			return;
		if (vsock->resets_count) {
			vsock_push(vsock, chain.head, &chain.writable, table_take_reset(vsock), reset);
			spent++;
		} else {
			spent += max_u64(vsock_send_next(vsock, &chain), 1);
		}
	}
	virtio_schedule(&vsock->virtio);
}

/* ---- From the guest ---- */

/* *unflushed is the connection that took the packet before, and then the one that took this, or NULL. */
static void vsock_receive(struct vsock *vsock, const struct virtio_vsock_hdr *header, struct iov *payload,
			  struct connection **unflushed)
{
	struct vsock_ports ports = { .host = header->dst_port, .guest = header->src_port };
	bool is_stream = header->type == VIRTIO_VSOCK_TYPE_STREAM;
	struct connection *connection = is_stream ? table_find(vsock, ports) : NULL;

	if (*unflushed && *unflushed != connection)
		connection_flush(*unflushed);
	*unflushed = NULL;

	if (is_stream && header->op == VIRTIO_VSOCK_OP_REQUEST) {
		/* The guest has forgotten any earlier connection between these ports. */
		if (connection)
			connection_drop(connection, false);
		host_connect(vsock, ports, header);
	} else if (connection && connection->state >= CONNECTION_REQUESTED) {
		if (connection_receive(connection, header, payload))
			*unflushed = connection;
	} else if (header->op != VIRTIO_VSOCK_OP_RST) {
		table_queue_reset(vsock, ports);
	}
}

static void vsock_serve_tx(struct vsock *vsock)
{
	struct virtq *queue = &vsock->virtio.queues[QUEUE_TX];
	struct connection *unflushed = NULL;
	struct virtq_chain chain;
	uint32_t turn;

	for (turn = 0; turn < VIRTIO_BUDGET && virtq_pop(queue, &chain); turn++) {
		struct virtio_vsock_hdr header;

		if (!iov_read(&chain.readable, &header, sizeof(header)) || header.len > chain.readable.length) {
			virtio_fail(&vsock->virtio, "a packet is cut short");
			break;
		}
		iov_truncate(&chain.readable, header.len);
		if (header.src_cid == vsock->guest_cid && header.dst_cid == VSOCK_HOST_CID)
			vsock_receive(vsock, &header, &chain.readable, &unflushed);
		else
			counter_add(&vsock->counters.tx_queue_event_fails, 1);
		virtq_push(queue, chain.head, 0);
		counter_add(&vsock->counters.tx_packets_count, 1);
	}
	if (unflushed)
		connection_flush(unflushed);
	if (turn == VIRTIO_BUDGET)
		virtio_schedule(&vsock->virtio);
}

/* ---- The transport reset ---- */

/* Running the queue dry also gets us called when the driver adds to it. */
static uint32_t count_chains(struct virtq *queue)
{
	uint16_t heads[VIRTQ_MAX_SIZE];
	struct virtq_chain chain;
	uint32_t count = 0;

	while (count < ARRAY_SIZE(heads) && virtq_pop(queue, &chain))
		heads[count++] = chain.head;
	for (uint32_t i = count; i > 0; i--)
		virtq_unpop(queue, heads[i - 1]);
	return count;
}

static void vsock_send_event(struct vsock *vsock, struct virtq *queue)
{
	const struct virtio_vsock_event event = { .id = VIRTIO_VSOCK_EVENT_TRANSPORT_RESET };
	uint32_t posted = count_chains(queue);
	struct virtq_chain chain;

	if (!virtq_pop(queue, &chain))
		return;
	if (!iov_write(&chain.writable, &event, sizeof(event))) {
		virtio_fail(&vsock->virtio, "an event buffer is too small");
		return;
	}
	virtq_push(queue, chain.head, sizeof(event));
	vsock->event_owed = false;
	/* If the snapshot caught an earlier event on its way, we wait for both. */
	if (!vsock->event_buffers)
		vsock->event_buffers = posted;
}

static void vsock_serve(struct virtio_device *device)
{
	struct vsock *vsock = vsock_of(device);
	struct virtq *events = &device->queues[QUEUE_EVENT];

	if (vsock->event_owed)
		vsock_send_event(vsock, events);
	if (vsock->event_buffers && count_chains(events) >= vsock->event_buffers)
		vsock->event_buffers = 0;
	vsock_serve_tx(vsock);
	if (!vsock->event_buffers)
		vsock_serve_rx(vsock);
}

/* ---- The device ---- */

static void vsock_activate(struct virtio_device *device, bool restored)
{
	struct vsock *vsock = vsock_of(device);

	vsock->event_owed = restored;
	if (restored)
		table_reset_saved(vsock);
	host_listen(vsock);
}

/* Connections that the driver has not heard of wait for the next one. */
static void vsock_reset(struct virtio_device *device)
{
	struct vsock *vsock = vsock_of(device);

	for (uint32_t i = 0; i < vsock->connections_touched; i++) {
		if (vsock->pool->connections[i].state >= CONNECTION_REQUESTED)
			connection_drop(&vsock->pool->connections[i], false);
	}
	vsock->resets_count = 0;
	vsock->event_buffers = 0;
}

static void vsock_destroy(struct virtio_device *device)
{
	struct vsock *vsock = vsock_of(device);

	loop_disarm(device->host.loop, &vsock->retry);
	loop_watch(device->host.loop, &vsock->listener, 0);
	table_destroy(vsock);
	virtio_destroy(device);
	free(vsock);
}

static const char *vsock_validate(const void *object)
{
	const struct vsock *vsock = object;

	return vsock->event_buffers <= VIRTQ_MAX_SIZE ? NULL : "it waits for more event buffers than a queue holds";
}

static const struct state_field vsock_fields[] = {
	{ STATE_BYTES("next_port", struct vsock, next_port) },
	{ STATE_BYTES("event_buffers", struct vsock, event_buffers) },
	{ STATE_ARRAY("connections", struct vsock, names, names_count), STATE_OPTIONAL },
	{ 0 },
};

static const struct state_table vsock_state = { .fields = vsock_fields, .validate = vsock_validate };

static const struct virtio_ops vsock_ops = {
	.id = VIRTIO_ID_VSOCK,
	.state = &vsock_state,
	.polled = true,
	.serve = vsock_serve,
	.activate = vsock_activate,
	.reset = vsock_reset,
	.destroy = vsock_destroy,
};

int vsock_create(const struct virtio_host *host, const struct vmm_vsock *config, int listener,
		 struct virtio_device **device, struct vmm_error *error)
{
	static const char *const names[] = { VSOCK_COUNTERS(COUNTER_NAME) NULL };
	const struct virtio_vsock_config space = { .guest_cid = config->guest_cid };
	struct vsock *vsock = calloc(1, sizeof(*vsock));
	int result;

	if (!vsock)
		return error_no_memory(error);
	vsock->guest_cid = config->guest_cid;
	vsock->virtio = (struct virtio_device){
		.ops = &vsock_ops,
		.name = "vsock",
		.queue_count = QUEUE_COUNT,
		.counters = { "vsock", names, &vsock->counters },
	};
	host_init(vsock, listener);

	result = config->uds_path ? unix_address(config->uds_path, &vsock->address, error) : 0;
	if (!result)
		result = table_create(vsock, error);
	if (!result)
		result = virtio_init(&vsock->virtio, host, error);
	if (result < 0) {
		if (vsock->pool)
			table_destroy(vsock);
		free(vsock);
		return result;
	}
	virtio_config_write(&vsock->virtio, 0, &space, sizeof(space));
	*device = &vsock->virtio;
	return 0;
}
