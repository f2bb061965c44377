#include "base/sparse.h"
#include "devices/vsock/internal.h"

/* The host's ports for the connections that it makes lie far above any that a service would use. */
#define FIRST_PORT (UINT32_C(1) << 30)

/* VMADDR_PORT_ANY, which no socket has. */
#define NO_PORTS ((struct vsock_ports){ UINT32_MAX, UINT32_MAX })

static struct vsock_ports *name_of(const struct connection *connection)
{
	return &connection->vsock->names[connection - connection->vsock->pool->connections];
}

int table_create(struct vsock *vsock, struct vmm_error *error)
{
	vsock->pool = sparse_map(sizeof(*vsock->pool));
	if (!vsock->pool)
		return error_errno(error, "cannot reserve the vsock device's buffers");
	TAILQ_INIT(&vsock->free);
	TAILQ_INIT(&vsock->ready);
	TAILQ_INIT(&vsock->awaiting);
	TAILQ_INIT(&vsock->dialing);
	return 0;
}

void table_destroy(struct vsock *vsock)
{
	for (uint32_t i = 0; i < vsock->connections_touched; i++)
		loop_close(vsock->virtio.host.loop, &vsock->pool->connections[i].socket);
	sparse_unmap(vsock->pool, sizeof(*vsock->pool));
}

bool table_is_full(const struct vsock *vsock)
{
	return TAILQ_EMPTY(&vsock->free) && vsock->connections_touched == VSOCK_MAX_CONNECTIONS;
}

struct connection *table_add(struct vsock *vsock, enum connection_state state, int fd)
{
	struct connection *connection = TAILQ_FIRST(&vsock->free);

	if (connection)
		table_move(connection, NULL);
	else
		connection = &vsock->pool->connections[vsock->connections_touched++];
	*connection = (struct connection){ .vsock = vsock, .state = state, .socket.fd = fd };
	*name_of(connection) = NO_PORTS;
	vsock->names_count = vsock->connections_touched;
	counter_add(&vsock->counters.conns_added, 1);
	return connection;
}

void table_remove(struct connection *connection)
{
	struct vsock *vsock = connection->vsock;

	loop_close(vsock->virtio.host.loop, &connection->socket);
	if (connection->backlog_touched)
		(void)madvise(table_backlog(connection), VSOCK_WINDOW, MADV_DONTNEED);
	table_unname(connection);
	table_move(connection, &vsock->free);
	connection->state = CONNECTION_FREE;
	counter_add(&vsock->counters.conns_removed, 1);
}

static uint32_t bucket_of(struct vsock_ports ports)
{
	return (ports.host + 31 * ports.guest) % VSOCK_BUCKETS;
}

void table_name(struct connection *connection, struct vsock_ports ports)
{
	connection->ports = *name_of(connection) = ports;
	connection->named = true;
	LIST_INSERT_HEAD(&connection->vsock->buckets[bucket_of(ports)], connection, bucket);
}

/* Ports are not reused soon, nor after a restore: the guest may still hold a dead socket with the same pair. */
void table_name_outgoing(struct connection *connection, uint32_t guest_port)
{
	struct vsock_ports ports = { .guest = guest_port };

	do
		ports.host = FIRST_PORT + connection->vsock->next_port++ % FIRST_PORT;
	while (table_find(connection->vsock, ports));
	table_name(connection, ports);
}

void table_unname(struct connection *connection)
{
	if (connection->named)
		LIST_REMOVE(connection, bucket);
	connection->named = false;
	*name_of(connection) = NO_PORTS;
}

struct connection *table_find(struct vsock *vsock, struct vsock_ports ports)
{
	struct connection *connection;

	LIST_FOREACH(connection, &vsock->buckets[bucket_of(ports)], bucket) {
		if (connection->ports.host == ports.host && connection->ports.guest == ports.guest)
			break;
	}
	return connection;
}

void table_move(struct connection *connection, struct connection_list *list)
{
	if (connection->list)
		TAILQ_REMOVE(connection->list, connection, link);
	connection->list = list;
	if (list)
		TAILQ_INSERT_TAIL(list, connection, link);
}

uint8_t *table_backlog(const struct connection *connection)
{
	struct vsock_pool *pool = connection->vsock->pool;

	return pool->backlogs[connection - pool->connections];
}

/* A driver that takes none of them loses the later ones. To stop taking its packets instead could deadlock, since
 * Linux stops receiving while its own replies are stuck. */
void table_queue_reset(struct vsock *vsock, struct vsock_ports ports)
{
	if (vsock->resets_count < VSOCK_MAX_RESETS)
		vsock->pool->resets[(vsock->resets_start + vsock->resets_count++) % VSOCK_MAX_RESETS] = ports;
	virtio_schedule(&vsock->virtio);
}

struct vsock_ports table_take_reset(struct vsock *vsock)
{
	struct vsock_ports ports = vsock->pool->resets[vsock->resets_start];

	vsock->resets_count--;
	vsock->resets_start = vsock->resets_count ? (vsock->resets_start + 1) % VSOCK_MAX_RESETS : 0;
	return ports;
}

void table_reset_saved(struct vsock *vsock)
{
	for (uint32_t i = 0; i < vsock->names_count; i++) {
		if (vsock->names[i].guest != NO_PORTS.guest)
			table_queue_reset(vsock, vsock->names[i]);
	}
}
