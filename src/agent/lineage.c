#include "agent/lineage.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <sys/pidfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/fd.h"

/* The waits last only from a copy's first instruction until its host has spoken, so they poll. */
#define LOOK_AGAIN_US 1000

static uint32_t own_generation;

void lineage_join(const struct lineage *lineage)
{
	own_generation = lineage->generation;
}

void lineage_advance(struct lineage *lineage, uint16_t flags)
{
	if (!(flags & MACHINE_IS_FORK))
		lineage->last_clone = lineage->generation + 1;
	if (!(flags & MACHINE_WILL_FOLLOW)) {
		lineage->first_session = 0;
		lineage->first_state = FIRST_UNSTARTED;
	}
	lineage->offering_session = 0;
	own_generation = ++lineage->generation;
}

void lineage_note_start(struct lineage *lineage)
{
	if (own_generation == lineage->generation &&
	    atomic_compare_exchange_strong(&lineage->first_state, &(enum first_state){ FIRST_UNSTARTED },
					   FIRST_RUNNING))
		lineage->first_session = getpid();
}

static bool runs_first(const struct lineage *lineage)
{
	return lineage->first_state == FIRST_RUNNING && lineage->first_session == getpid();
}

void lineage_note_end(struct lineage *lineage, enum first_state state, uint16_t status, uint32_t details)
{
	if (!runs_first(lineage))
		return;
	lineage->first_status = status;
	lineage->first_details = details;
	lineage->first_state = state;
}

/* Linux leaves this error on a socket when the device resets them all, and none when the host closes one. */
static bool was_copied(int fd)
{
	int code = 0;

	getsockopt(fd, SOL_SOCKET, SO_ERROR, &code, &(socklen_t){ sizeof(code) });
	return code == ECONNRESET;
}

static bool take_offer(struct lineage *lineage, struct channel *channel)
{
	pid_t session = lineage->offering_session;
	AUTO_CLOSE int process = session ? pidfd_open(session, 0) : -1;
	AUTO_CLOSE int fd = process < 0 ? -1 : pidfd_getfd(process, lineage->offered_fd, 0);

	if (fd < 0 || dup3(fd, channel->fd, O_CLOEXEC) < 0) {
		if (session)
			lineage_note_end(lineage, FIRST_LOST, 0, 0);
		return false;
	}
	channel_clear(channel);
	lineage_join(lineage);
	lineage->offering_session = 0;
	return true;
}

enum fate lineage_await_fate(struct lineage *lineage, struct channel *channel)
{
	if (!was_copied(channel->fd))
		return FATE_KILLED;
	while (lineage->generation == own_generation)
		usleep(LOOK_AGAIN_US);
	for (; runs_first(lineage); usleep(LOOK_AGAIN_US))
		if (take_offer(lineage, channel))
			return FATE_FOLLOWED;
	return lineage->last_clone > own_generation ? FATE_KILLED : FATE_LEFT_RUNNING;
}

/* A command may have killed its session. */
static bool is_awaited(const struct lineage *lineage)
{
	AUTO_CLOSE int process = pidfd_open(lineage->first_session, 0);

	return lineage->first_state == FIRST_RUNNING && process >= 0;
}

int lineage_follow(struct lineage *lineage, struct channel *channel, struct vmm_error *error)
{
	int result;

	lineage->offered_fd = channel->fd;
	lineage->offering_session = getpid();
	while (lineage->offering_session && is_awaited(lineage))
		usleep(LOOK_AGAIN_US);
	if (!atomic_exchange(&lineage->offering_session, 0))
		return -ECONNRESET;
	if (lineage->first_state != FIRST_EXITED)
		return error_set(error, ENOENT, "the guest has no first command to follow");
	result = channel_send(channel, FRAME_STARTED, 0, NULL, 0);
	if (result < 0)
		return result;
	return channel_send(channel, FRAME_EXIT, lineage->first_status,
			    &(uint32_t){ lineage->first_details & ~(uint32_t)EXIT_LAST }, sizeof(uint32_t));
}
