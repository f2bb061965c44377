/* The commands that change a container which exists. Engines match the words "not running" and "does not exist". */
#include <fcntl.h>
#include <sched.h>
#include <strings.h>
#include <sys/pidfd.h>

#include "base/fd.h"
#include "cli/options.h"
#include "container/cgroups.h"
#include "container/child.h"
#include "container/commands.h"
#include "container/hooks.h"
#include "container/limits.h"
#include "container/network.h"

#define ANSWER_MS 60000
#define LAST_CHANCE_MS 5000 /* for the guest to do a SIGKILL, before the host does */
#define EXIT_MS 30000

static int open_in(struct call *call, struct oci_state *state, enum status wanted, const char *verb)
{
	int result = oci_state_open(state, call->root, call->id, true, &call->error);

	if (result < 0 || state->status == wanted)
		return result;
	return error_set(&call->error, EINVAL, "%scannot %s a container that is %s",
			 state->status == STOPPED ? "container not running: " : "", verb,
			 status_names[state->status].text);
}

/* An engine may make the network as late as this. */
int command_start(struct call *call)
{
	AUTO_STATE struct oci_state state = STATE_NONE;
	struct vmm_container_change change = { .signal = SIGCONT };
	int result = open_in(call, &state, CREATED, "start");

	if (!result)
		result = guest_change(&state, change, oci_state_has_vm(&state), ANSWER_MS, &call->error);
	if (result < 0)
		return result;
	state.status = RUNNING;
	result = oci_state_save(&state, &call->error);
	fd_close(&state.lock);
	return result ?: hooks_run(&state, "poststart", &call->error);
}

/* The guest goes first, so that what the process had mapped or printed still comes out. But it is not trusted. */
static int end_process(const struct oci_state *state, struct vmm_error *error)
{
	struct vmm_container_change change = { .signal = SIGKILL };

	if (oci_state_await_end(state, 0))
		return 0;
	if (state->status != CREATING && state->status != STOPPED &&
	    !guest_change(state, change, false, LAST_CHANCE_MS, error) && oci_state_await_end(state, LAST_CHANCE_MS))
		return 0;
	pidfd_send_signal(state->process, SIGKILL, NULL, 0);
	return oci_state_await_end(state, EXIT_MS) ? 0 : error_set(error, EBUSY, "process %d does not end", state->pid);
}

static int parse_signal(const char *text, uint32_t *signal, struct vmm_error *error)
{
	const char *name = strncasecmp(text, "SIG", strlen("SIG")) ? text : text + strlen("SIG");
	uint64_t number;

	for (*signal = 1; *signal < 32; ++*signal)
		if (!strcasecmp(name, sigabbrev_np((int)*signal)))
			return 0;
	if (options_number(text, 0, (uint64_t)SIGRTMAX, &number, NULL) < 0)
		return error_set(error, EINVAL, "\"%s\" is not a signal", text);
	*signal = (uint32_t)number;
	return 0;
}

int command_kill(struct call *call)
{
	AUTO_STATE struct oci_state state = STATE_NONE;
	struct vmm_container_change change = { .signal_all = call->all };
	int result = parse_signal(*call->rest ?: "TERM", &change.signal, &call->error);

	if (!result)
		result = oci_state_open(&state, call->root, call->id, false, &call->error);
	if (result < 0 || (state.status == STOPPED && call->all))
		return result;
	if (state.status == STOPPED || state.status == CREATING)
		return error_set(&call->error, ESRCH, "container not running");
	/* Nothing in a created container could take a signal yet, and SIGCONT would start it. */
	if (!change.signal || (state.status == CREATED && (change.signal == SIGCONT || change.signal == SIGWINCH)))
		return 0;
	if (change.signal == SIGKILL || state.status == CREATED)
		return end_process(&state, &call->error);
	result = guest_change(&state, change, false, ANSWER_MS, &call->error);
	/* It may have been quicker to end than its guest was to answer. */
	return result < 0 && result != -ESRCH && oci_state_await_end(&state, LAST_CHANCE_MS) ? 0 : result;
}

static int freeze(struct call *call, enum status from, enum status to, const char *verb)
{
	AUTO_STATE struct oci_state state = STATE_NONE;
	const char *const lines[] = { to == PAUSED ? "cgroup.freeze=1" : "cgroup.freeze=0", NULL };
	int result = open_in(call, &state, from, verb);

	if (!result)
		result = guest_change(&state, (struct vmm_container_change){ .limits = lines }, false, ANSWER_MS,
				      &call->error);
	state.status = to;
	return result ?: oci_state_save(&state, &call->error);
}

int command_pause(struct call *call)
{
	return freeze(call, RUNNING, PAUSED, "pause");
}

int command_resume(struct call *call)
{
	return freeze(call, PAUSED, RUNNING, "resume");
}

static int check_growth(const struct oci_state *state, const struct resources *resources, struct vmm_error *error)
{
	struct vm_size size = limits_size_vm(resources, &(struct settings){ 0 });

	if (size.memory_mib > state->memory_mib || size.cpus > state->cpus)
		return error_set(error, ERANGE, "a VM cannot grow: this one has %lu MiB and %u processors",
				 state->memory_mib, state->cpus);
	if (!oci_state_has_vm(state) && (resources->cpus || resources->mems))
		return error_set(error, EINVAL, "a container in a pod cannot choose the host's processors");
	return 0;
}

static int change_limits(struct oci_state *state, struct resources *resources, struct reader *reader)
{
	struct vmm_container_change change = { 0 };
	struct vmm_error *error = reader->error;
	int result;

	if (resources->cpu_quota || resources->cpu_period) {
		state->cpu_quota = resources->cpu_quota ?: state->cpu_quota;
		state->cpu_period = resources->cpu_period ?: state->cpu_period;
		resources->cpu_quota = state->cpu_quota;
		resources->cpu_period = state->cpu_period;
	}
	change.limits = limits_for_guest(reader, resources);
	result = reader->result ?: check_growth(state, resources, error);
	if (!result)
		result = guest_change(state, change, false, ANSWER_MS, error);
	/* The VM keeps its size, and the host's limit must go on covering that. */
	resources->memory = 0;
	if (!result && state->cgroup)
		result = cgroups_limit(state->cgroup, resources, error);
	return result < 0 ? result : oci_state_save(state, error);
}

int command_update(struct call *call)
{
	AUTO_STATE struct oci_state state = STATE_NONE;
	AUTO_READER struct reader reader = { 0 };
	struct vmm_error *error = &call->error;
	struct resources resources = { 0 };
	int result;

	if (!call->resources)
		return error_set(error, EINVAL, "give the new limits as --resources FILE, or --resources - for stdin");
	spec_read_resources(&resources,
			    reader_load(&reader, strcmp(call->resources, "-") ? call->resources : "/dev/stdin", error));
	result = reader.result ?: oci_state_open(&state, call->root, call->id, true, error);
	if (result < 0)
		return result;
	if (state.status == STOPPED)
		return error_set(error, ESRCH, "container not running");
	return change_limits(&state, &resources, &reader);
}

static int restore_network(void *path, UNUSED struct vmm_error *error)
{
	AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);

	if (fd >= 0 && !setns(fd, CLONE_NEWNET))
		network_restore();
	return 0;
}

static void release_trees(const struct oci_state *state)
{
	AUTO_STATE struct oci_state vm = STATE_NONE;
	struct vmm_error error;

	if (!state->vm || oci_state_has_vm(state))
		trees_release(state, NULL);
	else if (!oci_state_open_vm(&vm, state, &error))
		trees_release(&vm, state->id);
}

int container_destroy(struct oci_state *state, struct vmm_error *error)
{
	int result = end_process(state, error);

	if (!result && state->cgroup)
		result = cgroups_remove(state->cgroup, error);
	if (!result && state->network_path)
		result = child_call(restore_network, (void *)state->network_path, -1, error);
	if (result < 0)
		return result;
	release_trees(state);
	result = oci_state_remove(state, error);
	state->status = STOPPED;
	fd_close(&state->lock);
	return result ?: hooks_run(state, "poststop", error);
}

int command_delete(struct call *call)
{
	AUTO_STATE struct oci_state state = STATE_NONE;
	int result = oci_state_open(&state, call->root, call->id, true, &call->error);

	if (result < 0)
		return result == -ENOENT && call->force ? 0 : result;
	if ((state.status == RUNNING || state.status == PAUSED) && !call->force)
		return error_set(&call->error, EBUSY, "cannot delete a container that is %s; stop it, or give --force",
				 status_names[state.status].text);
	return container_destroy(&state, &call->error);
}
