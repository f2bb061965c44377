#include "api/mmds_server.h"

#include <poll.h>
#include <sys/socket.h>

#include "api/http.h"
#include "api/mmds_http.h"
#include "base/clock.h"
#include "base/fd.h"
#include "base/thread.h"

#define CONNECTION_BYTES (16 * KIB) /* bounds a request's headers */
#define RETRY_MS 1000               /* after a socket could not be had */

struct mmds_server {
	struct mmds_server_options options;
	struct mmds_http http;
	struct MHD_Daemon *daemon;
	struct http_clients clients;
	struct thread thread;
	int stop;
};

/* libmicrohttpd calls once for the headers, again for each piece of a body, which we ignore, and a last time. */
static enum MHD_Result on_request(void *context, struct MHD_Connection *connection, const char *url, const char *method,
				  UNUSED const char *version, UNUSED const char *body, size_t *body_size, void **begun)
{
	struct mmds_server *server = context;

	http_note_progress(&server->clients);
	if (*begun && !*body_size)
		return mmds_http_answer(&server->http, connection, method, url);
	*begun = context;
	*body_size = 0;
	return MHD_YES;
}

/* Keeps a socket ready for every connection that the guest may have. Returns whether that worked. The daemon counts
 * new ones only at its next run. */
static bool replenish(struct mmds_server *server)
{
	const struct sockaddr peer = { .sa_family = AF_UNIX };
	unsigned int count = MHD_get_daemon_info(server->daemon, MHD_DAEMON_INFO_CURRENT_CONNECTIONS)->num_connections;

	for (; count < VMM_MMDS_CONNECTIONS; count++) {
		int socket = vmm_mmds_open(server->options.vm, NULL);

		if (socket < 0 || MHD_add_connection(server->daemon, socket, &peer, sizeof(peer)) != MHD_YES)
			return false;
	}
	return true;
}

static void serve(struct thread *thread)
{
	struct mmds_server *server = CONTAINER_OF(thread, struct mmds_server, thread);
	struct pollfd waits[] = {
		{ .fd = server->stop, .events = POLLIN },
		{ .fd = MHD_get_daemon_info(server->daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd, .events = POLLIN },
	};

	while (!waits[0].revents) {
		int timeout_ms = replenish(server) ? -1 : RETRY_MS;
		MHD_UNSIGNED_LONG_LONG due_ms;

		if (MHD_get_timeout(server->daemon, &due_ms) == MHD_YES)
			timeout_ms = (int)min_u64(due_ms, RETRY_MS);
		poll(waits, ARRAY_SIZE(waits), timeout_ms);
		http_run(server->daemon, &server->clients);
	}
}

static int confine(void *context, UNUSED enum vmm_thread role)
{
	const struct mmds_server_options *options = context;

	return options->thread_start ? options->thread_start() : 0;
}

static int launch(struct mmds_server *server, struct vmm_error *error)
{
	/* No Date header: to make one, the C library opens the time zone's file. */
	const unsigned int flags = MHD_USE_EPOLL | MHD_USE_NO_LISTEN_SOCKET | MHD_USE_SUPPRESS_DATE_NO_CLOCK;
	int result = mmds_token_make_key(&server->http.key, error);

	if (result < 0)
		return result;
	result = fd_event(error);
	if (result < 0)
		return result;
	server->stop = result;
	server->daemon = MHD_start_daemon(flags, 0, NULL, NULL, on_request, server, MHD_OPTION_CONNECTION_MEMORY_LIMIT,
					  (size_t)CONNECTION_BYTES, HTTP_OPTIONS(&server->clients), MHD_OPTION_END);
	if (!server->daemon)
		return error_errno(error, "cannot start the metadata service's HTTP server");
	result = thread_spawn(&server->thread, (struct thread_hook){ confine, &server->options }, error);
	return result < 0 ? result : thread_await(&server->thread, error);
}

int mmds_server_start(const struct mmds_server_options *options, struct mmds_server **server, struct vmm_error *error)
{
	const struct vmm_mmds *config = vmm_get_config(options->vm)->mmds;
	struct mmds_server *created;
	int result;

	*server = NULL;
	if (!config)
		return 0;
	created = malloc(sizeof(*created));
	if (!created)
		return error_no_memory(error);
	*created = (struct mmds_server){
		.options = *options,
		.http = { options->store, .needs_token = config->version == 2, .imds_compat = config->imds_compat,
			  .epoch = clock_now() },
		.thread = { .name = "vmm_mmds", .role = VMM_THREAD_WORKER, .run = serve },
		.stop = -1,
	};
	result = launch(created, error);
	if (result < 0) {
		mmds_server_stop(created);
		return result;
	}
	*server = created;
	return 0;
}

void mmds_server_stop(struct mmds_server *server)
{
	if (!server)
		return;
	if (server->stop >= 0)
		fd_signal(server->stop);
	thread_join(&server->thread);
	if (server->daemon)
		MHD_stop_daemon(server->daemon);
	fd_close(&server->stop);
	free(server);
}

void mmds_server_read_counters(struct mmds_server *server,
			       void (*visit)(void *context, const struct vmm_counter *counter), void *context)
{
	if (!server)
		return;
	visit(context, &(struct vmm_counter){ "mmds", NULL, "rx_invalid_token", server->http.rx_invalid_token });
	visit(context, &(struct vmm_counter){ "mmds", NULL, "rx_no_token", server->http.rx_no_token });
}
