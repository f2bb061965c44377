/* Real guests, with the same random data sent over each device and compared on its return. Only loopback is used. */
#include <arpa/inet.h>
#include <jansson.h>
#include <poll.h>
#include <stdio.h>

#include "base/clock.h"
#include "base/fd.h"
#include "cli/doctor/internal.h"
#include "cli/doctor/trial.h"
#include "cli/process.h"

#define STATUS_INCOMPLETE 2
#define MIN_RUNS 3
#define MAX_RUNS 21
#define TIMING_NS NS_PER_S /* after this long, MIN_RUNS will do */
#define CONSOLE_BYTES 256

/* Should we be killed, a detached VM still ends. */
#define DETACHED "run", "--detach", "--timeout=10m", "--name"

static int compare_output(struct trial *trial, int result)
{
	return result ?: trial_compare_file(trial, TRIAL_OUTPUT_PATH);
}

/* ---- Sandboxes ---- */

static int try_boot(struct trial *trial)
{
	int result =
		trial_run(trial, "run", "--no-cache", "--cpus=2", "sh", "-c", "taskset 2 echo \"$(nproc) processors\"");

	return result ?: trial_expect(trial, "2 processors");
}

static int try_vsock(struct trial *trial)
{
	return compare_output(trial, trial_run_on_data(trial, "run", "cat"));
}

static int try_disk(struct trial *trial)
{
	int result = trial_run_on_data(trial, "run", "--disk=volume:/v:size=64M", "sh", "-c", "cat >/v/data");

	return compare_output(trial, result ?: trial_run(trial, "run", "--disk=volume:/v:ro", "cat", "/v/data"));
}

static int try_share(struct trial *trial)
{
	int result = trial_run(trial, "run", "--share=tree:/s", "sh", "-c", "cat /s/data | cat >/s/copy");

	return result ?: trial_compare_file(trial, "tree/copy");
}

/* BusyBox is cat under that name. */
static int try_image(struct trial *trial)
{
	int result = trial_run(trial, "run", "--copy-out=/bin/busybox:tree/cat", "true");

	if (!result)
		result = trial_run(trial, "image", "build", "tree", "image");
	if (!result)
		result = trial_run(trial, "run", "--root=image", "--root-device=pmem", "/cat", "/data");
	return compare_output(trial, result);
}

static int try_clone(struct trial *trial)
{
	int result = trial_run(trial, "template", "warm", "--copy-in=tree/data:/dev/shm/data");

	return compare_output(trial, result ?: trial_run(trial, "run", "--template=warm", "cat", "/dev/shm/data"));
}

static int try_fork(struct trial *trial)
{
	int result = trial_run(trial, DETACHED, "parent", "--copy-in=tree/data:/dev/shm/data");

	if (!result)
		result = trial_run(trial, "fork", "parent", "child");
	result = trial_stop(trial, "parent", result);
	if (!result)
		result = trial_run(trial, "exec", "child", "cat", "/dev/shm/data");
	return trial_stop(trial, "child", compare_output(trial, result));
}

static int choose_port(struct trial *trial, struct sockaddr_in *address)
{
	AUTO_CLOSE int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);

	*address = (struct sockaddr_in){ .sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	if (fd < 0 || bind(fd, (struct sockaddr *)address, sizeof(*address)) < 0 ||
	    getsockname(fd, (struct sockaddr *)address, &(socklen_t){ sizeof(*address) }) < 0)
		return error_errno(&trial->error, "cannot find a free port of 127.0.0.1");
	return 0;
}

/* The sending side stays open, since an older passt mishandles a connection that is half closed. */
static int compare_echo(struct trial *trial, const struct sockaddr_in *address)
{
	AUTO_CLOSE int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
	AUTO_FREE uint8_t *echo = malloc(TRIAL_DATA_BYTES);
	size_t sent = 0, received = 0;

	if (fd < 0 || !echo || connect(fd, (const struct sockaddr *)address, sizeof(*address)) < 0)
		return error_errno(&trial->error, "cannot connect to the published port");
	while (received < TRIAL_DATA_BYTES) {
		struct pollfd wait = { fd, sent < TRIAL_DATA_BYTES ? POLLIN | POLLOUT : POLLIN, 0 };
		bool is_sending;
		ssize_t count;

		if (poll(&wait, 1, TRIAL_WAIT_MS) <= 0)
			break;
		is_sending = wait.revents == POLLOUT;
		if (is_sending)
			count = send(fd, trial->data + sent, TRIAL_DATA_BYTES - sent, MSG_DONTWAIT | MSG_NOSIGNAL);
		else
			count = recv(fd, echo + received, TRIAL_DATA_BYTES - received, MSG_DONTWAIT);
		if (count <= 0)
			break;
		*(is_sending ? &sent : &received) += (size_t)count;
	}
	return trial_compare(trial, echo, received);
}

static int try_network(struct trial *trial)
{
	static const char serve[] = "nc -l -p 7 -e cat </dev/null >/dev/null 2>&1 &"
				    "until netstat -ltn | grep -q ':7 '; do kill -0 $! || exit; usleep 1000; done";
	struct sockaddr_in address;
	char publish[32];
	int result = choose_port(trial, &address);

	if (result < 0)
		return result;
	snprintf(publish, sizeof(publish), "--publish=%u:7", ntohs(address.sin_port));
	result = trial_run(trial, DETACHED, "net", "--net=user", publish);
	if (!result)
		result = trial_run(trial, "exec", "net", "sh", "-c", serve);
	return trial_stop(trial, "net", result ?: compare_echo(trial, &address));
}

/* ---- A plain VM, for the devices that a sandbox does not use ---- */

/* The installed guest is where the library finds it. */
static int write_config(struct trial *trial, const char *script)
{
	struct vmm_sandbox *sandbox = NULL;
	int result = open_default_sandbox(&sandbox, &trial->error);
	const struct vmm_config *guest;
	json_auto_t *config = NULL;

	if (result < 0)
		return result;
	guest = vmm_get_config(vmm_sandbox_vm(sandbox));
	if (*guest->pmems)
		config = json_pack(
			"{s{ss so} s[{ss ss sb sb}] s{} s{si sb}}", "boot-source", "kernel_image_path",
			guest->boot->kernel_image_path, "boot_args",
			json_sprintf("console=ttyS0 quiet reboot=k init=/bin/sh -- -c \"%s; reboot -f\"", script),
			"drives", "drive_id", "root", "path_on_host", guest->pmems[0]->path_on_host, "is_root_device",
			true, "is_read_only", true, "entropy", "balloon", "amount_mib", 16, "deflate_on_oom", false);
	vmm_sandbox_destroy(sandbox);
	if (!config || json_dump_file(config, "vm.json", 0) < 0)
		return error_set(&trial->error, EIO, "cannot write a config file for the installed guest");
	return 0;
}

/* Random bytes do not compress. 16 MiB are 4096 pages. */
static int try_plain_vm(struct trial *trial)
{
	char hex[2 * CONSOLE_BYTES + 1], script[sizeof(hex) + 300];
	int result;

	for (size_t i = 0; i < CONSOLE_BYTES; i++)
		snprintf(hex + 2 * i, 3, "%02x", trial->data[i]);
	snprintf(script, sizeof(script),
		 "mount -t proc proc /proc; echo %s;"
		 "test $(head -c 4096 /dev/hwrng | gzip | wc -c) -gt 4096 && echo entropy works;"
		 "until grep -qx 'balloon_inflate 4096' /proc/vmstat; do usleep 1000; done; echo balloon works; stty "
		 "sane",
		 hex);
	result = write_config(trial, script);
	if (!result)
		result = trial_run(trial, "--config-file=vm.json", "--no-api");
	if (!result)
		result = trial_expect(trial, hex);
	if (!result)
		result = trial_expect(trial, "entropy works\r");
	return result ?: trial_expect(trial, "balloon works\r");
}

/* ---- Timings ---- */

static int by_value(const void *a, const void *b)
{
	return (*(const uint64_t *)a > *(const uint64_t *)b) - (*(const uint64_t *)a < *(const uint64_t *)b);
}

#define time_runs(trial, name, ...) time_list(trial, name, TRIAL_WORDS(__VA_ARGS__))

static int time_list(struct trial *trial, const char *name, const char *const *argv)
{
	uint64_t times[MAX_RUNS], end = clock_now() + TIMING_NS;
	size_t count = 0, middle;
	char text[64];

	/* An odd number of runs has one in the middle. */
	while (count < MIN_RUNS || count % 2 == 0 || (count < MAX_RUNS && clock_now() < end)) {
		int result = trial_run_list(trial, "/dev/null", argv);

		if (result < 0)
			return result;
		times[count++] = trial->elapsed_ns;
	}
	qsort(times, count, sizeof(*times), by_value);
	middle = count / 2;
	snprintf(text, sizeof(text), "%.1f ms, the median of %zu", (double)times[middle] / NS_PER_MS, count);
	report_line("time", name, text);
	return 0;
}

static int try_timings(struct trial *trial)
{
	int result = time_runs(trial, "vmm run --no-cache true", "run", "--no-cache", "true");

	if (!result)
		result = time_runs(trial, "vmm run true", "run", "true");
	if (!result)
		result = trial_run(trial, "template", "plain");
	if (!result)
		result = time_runs(trial, "vmm run --template DIR true", "run", "--template=plain", "true");
	if (result < 0)
		return result;
	result = trial_run(trial, DETACHED, "idle", "--template=plain");
	return trial_stop(trial, "idle", result ?: time_runs(trial, "vmm exec NAME true", "exec", "idle", "true"));
}

/* ---- The whole ---- */

struct part {
	const char *name;
	int (*run)(struct trial *trial);
	int (*check)(struct vmm_error *error); /* optional: whether the host has what the part needs */
};

static int run_part(struct trial *trial, const struct part *part)
{
	int result;

	if (part->check && part->check(&trial->error) < 0) {
		report_line("skipped", part->name, trial->error.message);
		return STATUS_INCOMPLETE;
	}
	result = part->run(trial);
	if (!trial_is_cancelled())
		report(part->name, !result, true, trial->error.message);
	return result < 0 ? STATUS_FAILURE : STATUS_OK;
}

static int run_parts(struct trial *trial)
{
	const struct part parts[] = {
		{ "a boot with two processors", try_boot, NULL },
		{ "data over vsock", try_vsock, NULL },
		{ "data on a volume's disk", try_disk, NULL },
		{ "data in a share", try_share, NULL },
		{ "data in an image, on pmem", try_image, NULL },
		{ "data over the network", try_network, check_user_network },
		{ "data in a clone's memory", try_clone, NULL },
		{ "data in a fork's memory", try_fork, NULL },
		{ "a plain VM's console, entropy and balloon", try_plain_vm, NULL },
		{ "the timed runs", try_timings, NULL },
	};
	size_t counts[STATUS_INCOMPLETE + 1] = { 0 };

	for (size_t i = 0; i < ARRAY_SIZE(parts) && !trial_is_cancelled(); i++) {
		/* Without a boot, each part would fail in the same way, and perhaps as slowly. */
		if (i && !counts[STATUS_OK])
			counts[STATUS_INCOMPLETE]++;
		else
			counts[run_part(trial, &parts[i])]++;
	}
	if (!trial_is_cancelled())
		printf("\nself-test: %zu passed, %zu failed, %zu skipped\n", counts[STATUS_OK], counts[STATUS_FAILURE],
		       counts[STATUS_INCOMPLETE]);
	return counts[STATUS_FAILURE] ? STATUS_FAILURE : counts[STATUS_INCOMPLETE] ? STATUS_INCOMPLETE : STATUS_OK;
}

int self_test(void)
{
	struct trial trial;
	int status = STATUS_FAILURE;

	if (trial_open(&trial) < 0)
		report_line("FAILED", "the self-test", trial.error.message);
	else
		status = run_parts(&trial);
	trial_close(&trial);
	return status;
}
