/*
 * The metadata server, through libmicrohttpd, with the bytes that a guest could send. Its loop runs on this thread, and
 * the guest takes a step whenever that loop would sleep. It must come to rest after every step: a server that keeps
 * running with nothing to do spins at the guest's wish.
 *
 * The input is text to send. The byte ESCAPE ends a piece of it, and the byte after that chooses an action.
 */
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "api/http.h"
#include "api/mmds_server.h"
#include "base/fd.h"
#include "base/thread.h"
#include "tests/fuzz/support/input.h"

#define ESCAPE '^'
#define DOCUMENT "{\"latest\":{\"user-data\":\"text\",\"list\":[\"x\",{\"deep\":null}]}}"
#define MAX_STEPS 64
/* A request takes a few turns of the loop and has a dozen bytes. Below HTTP_MAX_STALLS, a stall counts as a fault. */
#define TURNS_ALLOWED(bytes) (HTTP_MAX_STALLS / 4 + (bytes) / 4)

enum action { NOTHING, FILL, NEXT_CONNECTION, READ, HALF_CLOSE, CLOSE, ACTION_COUNT };

static struct guest {
	struct input input;
	int sockets[VMM_MMDS_CONNECTIONS]; /* -1 for a free place */
	unsigned int current;
	unsigned int steps;
	bool action_due;
	size_t turns;      /* since the last rest */
	size_t text_bytes; /* so far, without the filler */
} guest;

const struct vmm_config *__wrap_vmm_get_config(struct vmm *vm);
int __wrap_vmm_mmds_open(struct vmm *vm, struct vmm_error *error);
int __wrap_thread_spawn(struct thread *thread, struct thread_hook hook, struct vmm_error *error);
int __wrap_thread_await(struct thread *thread, struct vmm_error *error);
int __wrap_poll(struct pollfd *waits, nfds_t count, int timeout_ms);
int __real_poll(struct pollfd *waits, nfds_t count, int timeout_ms);

const struct vmm_config *__wrap_vmm_get_config(UNUSED struct vmm *vm)
{
	static const struct vmm_mmds mmds = { .version = 1 };
	static const struct vmm_config config = { .mmds = &mmds };

	return &config;
}

int __wrap_vmm_mmds_open(UNUSED struct vmm *vm, UNUSED struct vmm_error *error)
{
	for (size_t i = 0; i < ARRAY_SIZE(guest.sockets); i++) {
		int ends[2];

		if (guest.sockets[i] >= 0)
			continue;
		FUZZ_CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
		guest.sockets[i] = ends[0];
		return ends[1];
	}
	return -EAGAIN;
}

int __wrap_thread_spawn(struct thread *thread, UNUSED struct thread_hook hook, UNUSED struct vmm_error *error)
{
	thread->run(thread);
	return 0;
}

int __wrap_thread_await(UNUSED struct thread *thread, UNUSED struct vmm_error *error)
{
	return 0;
}

static void send_text(int socket)
{
	const uint8_t *end = memchr(guest.input.bytes, ESCAPE, guest.input.length);
	size_t length = end ? (size_t)(end - guest.input.bytes) : guest.input.length;

	send(socket, guest.input.bytes, length, MSG_NOSIGNAL);
	guest.text_bytes += length;
	guest.input.bytes += length;
	guest.input.length -= length;
	input_number(&guest.input, 1);
}

/* Lines near the size of the server's buffer would otherwise be too long for the fuzzer to find. */
static void send_filler(int socket)
{
	static char filler[32 * KIB];
	size_t length = input_below(&guest.input, sizeof(filler));
	char byte = (char)input_number(&guest.input, 1);

	memset(filler, byte, length);
	send(socket, filler, length, MSG_NOSIGNAL);
}

static void act(int *socket)
{
	static char replies[64 * KIB];

	switch (input_below(&guest.input, ACTION_COUNT)) {
	case FILL:
		send_filler(*socket);
		break;
	case NEXT_CONNECTION:
		guest.current = (guest.current + 1) % VMM_MMDS_CONNECTIONS;
		break;
	case READ:
		while (read(*socket, replies, sizeof(replies)) > 0)
			continue;
		break;
	case HALF_CLOSE:
		shutdown(*socket, SHUT_WR);
		break;
	case CLOSE:
		fd_close(socket);
		break;
	default:
		break;
	}
}

/* The first of the server's waits is the event that stops it. */
int __wrap_poll(struct pollfd *waits, nfds_t count, int timeout_ms)
{
	int ready = __real_poll(waits, count, 0);

	if (ready || !timeout_ms) {
		FUZZ_CHECK(++guest.turns <= TURNS_ALLOWED(guest.text_bytes));
		return ready;
	}
	guest.turns = 0;
	if (!guest.input.length || ++guest.steps > MAX_STEPS)
		fd_signal(waits[0].fd);
	else if (guest.action_due)
		act(&guest.sockets[guest.current]);
	else
		send_text(guest.sockets[guest.current]);
	guest.action_due = !guest.action_due;
	return __real_poll(waits, count, 0);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	json_auto_t *document = json_loads(DOCUMENT, 0, NULL);
	struct mmds_store store;
	struct mmds_server *server;

	guest = (struct guest){ .input = { data, size } };
	memset(guest.sockets, -1, sizeof(guest.sockets));
	mmds_store_init(&store, MIB);
	FUZZ_CHECK(mmds_store_put(&store, document, NULL) == 0);
	FUZZ_CHECK(mmds_server_start(&(struct mmds_server_options){ .store = &store }, &server, NULL) == 0);
	mmds_server_stop(server);
	for (size_t i = 0; i < ARRAY_SIZE(guest.sockets); i++)
		fd_close(&guest.sockets[i]);
	mmds_store_destroy(&store);
	return 0;
}
