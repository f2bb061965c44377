/* The life of a process that runs one VM. Until the guest starts, it does only what cannot wait. */
#include "cli/monitor.h"

#include <malloc.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "api/config.h"
#include "api/document.h"
#include "api/file_use.h"
#include "api/firecracker.h"
#include "api/sandbox.h"
#include "api/server.h"
#include "base/clock.h"
#include "base/unix_socket.h"
#include "cli/monitor_sandbox.h"
#include "cli/process.h"
#include "cli/terminal.h"
#include "jail/landlock.h"
#include "jail/seccomp.h"
#include "jail/startup.h"

/* Static, since the signal handlers and the hooks have no argument for them. */
static struct api api = { .metrics.fd = -1 };
static struct socket_file api_socket;
static bool has_api;

static void remove_traces(int signal)
{
	socket_file_remove(&api_socket);
	socket_file_remove(&api.vsock);
	socket_file_remove(&api.new_vsock);
	metrics_report_signal(&api, signal);
}

static void on_socket_made(UNUSED void *context, const char *path)
{
	socket_file_note(&api.new_vsock, path);
}

/* Ends the process if result is an error. flag may be NULL. */
static void require(int result, const char *flag, const struct vmm_error *error)
{
	if (result >= 0)
		return;
	logger_report("%s%s%s", flag ? flag : "", flag ? ": " : "", error->message);
	process_exit(STATUS_FAILURE);
}

static int confine_metadata_thread(void)
{
	return seccomp_confine(ROLE_METADATA, NULL);
}

/* With no API, nothing can ask for another file. */
static int give_up_files(struct vmm_error *error)
{
	const char *sockets[] = { *api.vsock.path ? api.vsock.path : NULL, NULL };
	int result = landlock_confine(sockets, error);

	if (result != -ENOSYS)
		return result;
	log_info(&process_log, "this kernel has no Landlock, so the process keeps its access to files");
	return 0;
}

/* Puts on the filter that the main thread has until the VM has started. */
static void forbid_helpers(void)
{
	struct vmm_error error;

	if (api.may_run_helpers)
		require(seccomp_confine(ROLE_STARTING, &error), NULL, &error);
	api.may_run_helpers = false;
}

static void on_starting(void)
{
	forbid_helpers();
	terminal_take(TERMINAL_CONSOLE);
}

/* The guest is running by now, so a failure here cannot be taken back. */
static void on_start_ended(bool started)
{
	struct mmds_server_options metadata = { api.vm, &api.metadata, confine_metadata_thread };
	struct vmm_error error;

	if (!started) {
		file_use_close_mistaken();
		terminal_restore();
		return;
	}
	require(mmds_server_start(&metadata, &api.metadata_server, &error), NULL, &error);
	if (!has_api)
		require(give_up_files(&error), NULL, &error);
	require(seccomp_confine(api.may_fork ? ROLE_FORK_CONTROL : ROLE_CONTROL, &error), NULL, &error);
}

/* One that our own log has raised is only counted, or there would be no end to them. */
static void on_broken_pipe(int signal, siginfo_t *info, UNUSED void *context)
{
	api.metrics.broken_pipes++;
	if (info->si_pid != getpid())
		firecracker_log(VMM_LOG_ERROR, "Received signal %d, code %d.", signal, info->si_code);
}

static void prepare_process(void)
{
	uint32_t seed;

	process_catch_signals(remove_traces);
	if (as_firecracker())
		sigaction(SIGPIPE,
			  &(struct sigaction){ .sa_sigaction = on_broken_pipe, .sa_flags = SA_SIGINFO | SA_RESTART },
			  NULL);
	/* After the jailer's fexecve, older kernels name the process by a descriptor's number. */
	prctl(PR_SET_NAME, program_invocation_short_name);
	process_raise_descriptor_limit();
	/* This is glibc's first value. Left alone, it rises to the size of the largest reply, whose memory then stays
	 * with the process for good, maybe as huge pages. */
	mallopt(M_MMAP_THRESHOLD, 128 * KIB);
	/* Left alone, jansson opens /dev/urandom. */
	if (getrandom(&seed, sizeof(seed), GRND_NONBLOCK) == sizeof(seed))
		json_object_seed(seed);
}

static void open_logger(const struct flags *flags)
{
	struct logger_change change = flags->logger;
	struct vmm_error error;
	int result;

	if (flags->boot_timer && !change.level)
		change.level = "Info";
	logger_set_id(flags->id);
	require(file_use_check_output(NULL, change.log_path, &error), "--log-path", &error);
	result = logger_configure(&change, &error);
	if (result == -EINVAL) {
		logger_report("--level: %s", error.message);
		process_exit(as_firecracker() ? STATUS_FIRECRACKER_BAD_LEVEL : STATUS_BAD_FLAG);
	}
	require(result, "--log-path", &error);
	firecracker_log(VMM_LOG_INFO, "Running Firecracker v" API_LEVEL);
}

static void open_metrics(const struct flags *flags)
{
	struct metrics_settings settings = { .metrics_path = flags->metrics_path };
	struct vmm_error error;

	require(file_use_check_output(NULL, flags->metrics_path, &error), "--metrics-path", &error);
	if (flags->metrics_path)
		require(metrics_open(&api.metrics, &settings, &error), "--metrics-path", &error);
	if (flags->start_time_us) {
		uint64_t now = clock_now() / NS_PER_US;

		api.metrics.startup_us = now - min_u64(flags->start_time_us, now);
	}
	if (flags->start_time_cpu_us) {
		uint64_t used = clock_read(CLOCK_PROCESS_CPUTIME_ID) / NS_PER_US + flags->parent_cpu_time_us;

		api.metrics.startup_cpu_us = used - min_u64(flags->start_time_cpu_us, used);
	}
}

/* A client may write to a pipe only once the jailer has returned. */
static void release_jailer_before(const char *path)
{
	struct stat status;

	if (startup_is_awaited() && stat(path, &status) == 0 && S_ISFIFO(status.st_mode))
		startup_done();
}

static int load_metadata(const struct flags *flags, struct vmm_error *error)
{
	/* The store's limit counts compact JSON, and a file may be laid out for people. */
	size_t limit = min_u64(flags->metadata_limit, GIB) + DOCUMENT_MAX_FILE_BYTES;
	json_auto_t *document = NULL;
	int result = document_load(flags->metadata, limit, DOCUMENT_DATA, &document, error);

	return result < 0 ? result : mmds_store_put(&api.metadata, document, error);
}

static void open_api(const struct flags *flags)
{
	struct vmm_error error;

	api.options = (struct vmm_options){
		.size = sizeof(api.options),
		.log = logger_write,
		.thread_start = seccomp_thread_start,
		.memory_lost = process_memory_lost,
		.file_use = file_use_of,
		.drive_failed = process_drive_failed,
		.absent_reads_zero = as_firecracker(),
		.socket_made = on_socket_made,
	};
	api.console_input = terminal_in_background() ? -1 : STDIN_FILENO;
	api.console_output = STDOUT_FILENO;
	api.boot_timer = flags->boot_timer;
	api.starting = on_starting;
	api.start_ended = on_start_ended;
	api.sandbox_hooks = monitor_sandbox_hooks;
	api.may_run_helpers = true;
	api.may_fork = flags->allow_fork || flags->no_seccomp;
	require(api_open(&api, flags->metadata_limit, &error), NULL, &error);
	open_metrics(flags);
	if (flags->metadata) {
		release_jailer_before(flags->metadata);
		require(load_metadata(flags, &error), "--metadata", &error);
		firecracker_log(VMM_LOG_INFO, "Successfully added metadata to mmds from file");
	}
}

static void confine(const struct flags *flags)
{
	struct vmm_error error;

	if (flags->no_seccomp)
		seccomp_disable();
	if (flags->seccomp_filter)
		require(seccomp_add_file(flags->seccomp_filter, &error), "--seccomp-filter", &error);
	/* No client is served before a config file's VM has started. */
	if (!flags->allow_helpers && !flags->config_file)
		forbid_helpers();
}

static int end_event(void)
{
	if (api.sandbox)
		return vmm_sandbox_event_fd(api.sandbox);
	return api_started(&api) ? vmm_event_fd(api.vm) : -1;
}

/* A guest may end at once, and the reply that says that it has started is still sent. */
static void serve_until_the_end(struct server *server)
{
	enum { END, STOP, SIGNAL, NETWORK, TORN_LOG, WAIT_COUNT };
	struct vmm_error error;
	bool has_ended = false, has_shed = false;

	while (!has_ended) {
		int timeout = metrics_tick(&api);
		struct pollfd waits[WAIT_COUNT] = {
			[END] = { end_event(), POLLIN, 0 },
			[STOP] = { api.sandbox_stop ? vmm_sandbox_job_fd(api.sandbox_stop) : -1, POLLIN, 0 },
			[SIGNAL] = { monitor_sandbox_signal_event(), POLLIN, 0 },
			[NETWORK] = { api.sandbox && !api.sandbox_stop ? vmm_sandbox_network_fd(api.sandbox) : -1,
				      POLLIN, 0 },
			[TORN_LOG] = { logger_mend_event(), POLLIN, 0 },
		};

		if (!has_shed && api_started(&api)) {
			process_shed_memory();
			has_shed = true;
		}
		require(server_turn(server, waits, WAIT_COUNT, timeout, &error), NULL, &error);
		if (waits[TORN_LOG].revents && eventfd_read(waits[TORN_LOG].fd, &(eventfd_t){ 0 }) == 0)
			logger_mend();
		if (waits[SIGNAL].revents)
			require(monitor_sandbox_stop(&api, &error), NULL, &error);
		if (waits[NETWORK].revents)
			require(sandbox_begin_stop(&api, DEFAULT_GRACE_MS, &error), NULL, &error);
		has_ended = waits[END].revents || waits[STOP].revents;
	}
	require(server_finish(server, &error), NULL, &error);
}

static enum process_status status_of(enum vmm_exit_reason reason)
{
	if (reason == VMM_EXIT_REBOOT || reason == VMM_EXIT_POWER_OFF)
		return STATUS_OK;
	return reason == VMM_EXIT_FAILURE ? STATUS_FAILURE : STATUS_GUEST_CRASHED;
}

static enum process_status conclude(void)
{
	struct vmm_exit end = { .reason = VMM_EXIT_FAILURE };

	vmm_wait(api.vm, 0, &end);
	if (status_of(end.reason) == STATUS_OK)
		log_info(&process_log, "%s", end.message);
	else
		logger_report("%s", end.message);
	return status_of(end.reason);
}

static int listen_for_api(const char *path)
{
	struct vmm_error error;
	sigset_t earlier = socket_file_hold_signals();
	int listener = unix_listen(path, &error);

	if (listener >= 0)
		socket_file_note(&api_socket, path);
	socket_file_release_signals(&earlier);
	require(listener, "--api-sock", &error);
	firecracker_log(VMM_LOG_INFO, "Listening on API socket (\"%s\").", path);
	return listener;
}

static void run_config_file(const struct flags *flags)
{
	json_auto_t *config = NULL;
	struct vmm_error error;

	release_jailer_before(flags->config_file);
	require(document_load(flags->config_file, DOCUMENT_MAX_FILE_BYTES, DOCUMENT_SETTINGS, &config, &error), NULL,
		&error);
	if (!config_has_sandbox(config))
		forbid_helpers();
	else if (flags->no_api)
		require(error_set(&error, EINVAL, "a sandbox takes its commands from the API; or use `vmm run`"),
			"--no-api", &error);
	require(config_run_file(&api, flags->config_file, config, &error), NULL, &error);
	if (flags->no_api && vmm_get_config(api.vm)->state == VMM_PAUSED)
		require(error_set(&error, EINVAL, "nothing could resume the VM; set snapshot.resume_vm"), "--no-api",
			&error);
	firecracker_log(VMM_LOG_INFO, "Successfully started microvm that was configured from one single json");
}

void monitor_run(const struct flags *flags)
{
	struct server server = { .api = &api, .payload_limit = flags->payload_limit, .listener = -1, .refused = -1 };

	prepare_process();
	file_use_watch(&api, (struct flag_files){ flags->config_file, flags->metadata, flags->seccomp_filter });
	open_logger(flags);
	has_api = !flags->no_api;
	if (has_api)
		server.listener = listen_for_api(flags->api_sock);
	open_api(flags);
	confine(flags);
	if (has_api)
		firecracker_log(VMM_LOG_INFO, "API server started.");
	if (flags->config_file)
		run_config_file(flags);
	startup_done();
	log_info(&process_log, "vmm %s is %s", vmm_version(), flags->config_file ? "running" : "waiting for the API");

	serve_until_the_end(&server);
	firecracker_log(VMM_LOG_INFO, "Vmm is stopping.");
	/* This finishes the disk requests. The kernel frees the rest faster than we could, piece by piece. */
	vmm_pause(api.vm, NULL);
	metrics_flush(&api);
	process_exit((int)(api.sandbox ? monitor_sandbox_conclude(&api) : conclude()));
}
