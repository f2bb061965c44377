/*
 * What the host and the agent say to each other, and the code that both sides say it with (protocol/).
 *
 * The agent opens one vsock connection when it has booted; the host opens any others, to AGENT_PORT. Both sides first
 * send HELLO with their features. The host then sends requests, one after another. Requests that are to run at the same
 * time take a connection each, and closing a connection cancels its request.
 *
 * A request is any number of settings (ENV, USER, WORKDIR, ARGUMENT, EXCLUDE, MIRROR, ITEM, PROCESS_ONE), and then one
 * of these. The settings end with the request, so no request depends on another.
 *
 *	request		host sends			agent answers
 *	prepare		MACHINE first, then START	EXIT. Its settings become the defaults of all later requests.
 *	spawn		START				STARTED, the streams, EXIT. With no arguments, only EXIT.
 *	put		COPY_IN, a tree, START		EXIT
 *	get		COPY_OUT			a tree
 *	change		CHANGE				EXIT
 *	sync		SYNC				by closing the connection, so that a snapshot holds none
 *	stop		STOP				EXIT
 *	follow		FOLLOW				as to a spawn, for an inherited command (lineage.h)
 *
 * A guest that has just booted has no root. It serves only sync, until a prepare comes with ROOT before its MACHINE.
 *
 * In prepare, MOUNTS may come before START, and replaces all shares and volumes. A spawn with ITEMs among its settings
 * is a container, or runs in one; a change is described by ITEMs too (items.h).
 *
 * While a command runs, both sides send DATA, CREDIT, END_OF_DATA and NO_READER for its three streams, and the host
 * sends SIGNAL, TERMINATE and RESIZE.
 *
 * A tree is a LINK; or a FILE, its CONTENTS and HOLEs, and an END; or a DIRECTORY, the trees in it and an END. It holds
 * names and never paths. The agent may send FAILURE in place of any frame, which ends the request.
 *
 * Templates keep their agent for ever, so no frame may change. To grow the protocol, add a frame and a feature bit, and
 * send that frame only to a peer that has the bit. An agent with no features serves only one request on a connection.
 *
 * The agent is at the mercy of the command, so the host believes nothing that it reads.
 */
#pragma once

#include <netinet/in.h>
#include <poll.h>
#include <sys/types.h>

#include "base/error.h"

#define AGENT_VERSION 1
#define AGENT_PORT 700 /* below 1024, so that only the guest's root can bind it */

#define FRAME_MAX_BYTES (128 * KIB) /* of a payload; also Linux's limit on one argument */

/* In the library: the initrd whose /init is the agent. It is empty where the agent could not be built. */
extern const char agent_initrd[], agent_initrd_end[];

/* Bits in HELLO. Release 1 sends none. */
enum {
	FEATURE_REQUESTS = 1 << 0, /* several requests on one connection; the details in EXIT and FAILURE */
	FEATURE_HOLES = 1 << 1,
	FEATURE_PATTERNS = 1 << 2, /* EXCLUDE and MIRROR */
	FEATURE_SERVICES = 1 << 3, /* STARTED, TERMINATE and STOP */
	FEATURE_MOUNTS = 1 << 4,
	FEATURE_CONTAINERS = 1 << 5, /* ITEM and CHANGE */
	FEATURE_PROCESS_ONE = 1 << 6,
	FEATURE_FORKS = 1 << 7, /* FOLLOW, and the flags of MACHINE for forks */
	FEATURES_KNOWN = (1 << 8) - 1,
};

/* What each frame holds in its value, and in its payload. A string includes its NUL. */
enum frame_type {
	FRAME_HELLO = 1,   /* AGENT_VERSION; a uint64_t of features */
	FRAME_FAILURE,     /* the status to end with, plus 256 times the errno; a string */
	FRAME_MACHINE,     /* MACHINE_...; struct agent_machine */
	FRAME_ENV,         /* the string NAME=VALUE */
	FRAME_USER,        /* the string USER[:GROUP] */
	FRAME_WORKDIR,     /* a string */
	FRAME_ARGUMENT,    /* a string */
	FRAME_COPY_IN,     /* a string: where the tree that follows goes */
	FRAME_START,       /* enum start_mode; struct winsize */
	FRAME_DATA,        /* the stream; bytes */
	FRAME_CREDIT,      /* the stream; a uint32_t: that many more bytes have been written out */
	FRAME_END_OF_DATA, /* the stream */
	FRAME_NO_READER,   /* the stream */
	FRAME_SIGNAL,      /* its number */
	FRAME_RESIZE,      /* struct winsize */
	FRAME_EXIT,        /* the status; a uint32_t of EXIT_... */
	FRAME_COPY_OUT,    /* a string: the tree to send */
	FRAME_SYNC,
	FRAME_DIRECTORY, /* the mode; struct tree_entry, then the name as a string */
	FRAME_FILE,      /* the same */
	FRAME_LINK,      /* the same, then the target as a string */
	FRAME_CONTENTS,  /* bytes */
	FRAME_END,
	FRAME_HOLE,    /* a uint64_t: that many zeros that take no room */
	FRAME_EXCLUDE, /* a string: a pattern */
	FRAME_MIRROR,
	FRAME_STARTED,
	FRAME_TERMINATE, /* a signal's number. When the command exits, all that it started is killed. */
	FRAME_STOP,      /* a uint32_t: the grace period in milliseconds */
	FRAME_MOUNTS,    /* their number; a struct agent_mount for each, in the order of their paths */
	FRAME_ITEM,      /* see items.h */
	FRAME_CHANGE,
	FRAME_PROCESS_ONE, /* a setting: the command gets a PID namespace */
	FRAME_ROOT,        /* struct agent_root. An agent that has booted is this release's, so it needs no feature. */
	FRAME_FOLLOW,
	FRAME_TYPE_LIMIT,
};

enum {
	MACHINE_DROP_WORKDIR = 1 << 0, /* the default one was made only for a base's own use */
	MACHINE_IS_FORK = 1 << 1,      /* commands run on, and MOUNTS only adds and replaces */
	MACHINE_WILL_FOLLOW = 1 << 2,
	MACHINE_NEW_INTERFACE = 1 << 3, /* the host has added one */
};

enum {
	EXIT_LAST = 1 << 0, /* the agent serves no more requests on this connection */
	EXIT_OUT_OF_MEMORY = 1 << 1,
	EXIT_STOPPED = 1 << 2,
};

enum start_mode { START_PIPES, START_TERMINAL, START_BACKGROUND };

struct frame_header {
	uint16_t type;
	uint16_t value;
	uint32_t length;
};

struct tree_entry {
	int64_t modified_s;
	uint64_t modified_ns;
};

/* An address that is all zeros is not set. */
struct agent_network {
	struct in_addr address, netmask, gateway, dns;
	struct in6_addr address6, gateway6, dns6; /* the prefix has 64 bits */
	uint8_t mac[6];
	uint16_t mtu; /* 0: the interface stays down */
};

struct agent_machine {
	uint64_t time_ns;
	uint8_t seed[32];
	char hostname[64];
	struct agent_network network;
};

/* Zeros fill up the strings. */
struct agent_root {
	uint64_t time_ns;
	uint32_t is_container; /* it is a container image, and Docker's rules apply where ours differ */
	uint32_t is_added;     /* its device was not there at the boot */
	char source[64];       /* a device, or a share's tag */
	char type[16];
};

enum mount_kind { MOUNT_DIRECTORY, MOUNT_FILE, MOUNT_VOLUME };

#define MOUNT_ID_BYTES 24

/* Zeros fill up the strings. */
struct agent_mount {
	uint32_t kind;
	uint16_t read_only;
	uint16_t dirsync;
	char id[MOUNT_ID_BYTES]; /* a share's tag, or a drive's serial number */
	char path[1024];
};

/* ---- Frames on a connection ---- */

#define CHANNEL_BYTES (2 * FRAME_MAX_BYTES)

struct frame {
	enum frame_type type;
	uint16_t value;
	uint32_t length;
	const char *payload; /* not aligned; holds until the channel next reads */
};

struct byte_queue {
	size_t start, end;
	char bytes[CHANNEL_BYTES];
};

/* Starts zeroed but for the first members. Its functions return a negative errno: -ECONNRESET when the peer is gone,
 * -EPROTO when it talks nonsense, or what wait returned. */
struct channel {
	int fd; /* a stream socket */
	/* Waits as poll does. It is called before each read and write, so that a busy peer cannot keep it from giving
	 * up, which it does by returning a negative errno. NULL waits for ever. */
	int (*wait)(void *context, struct pollfd *fds, size_t count);
	void *context;
	uint64_t features; /* the peer's */
	struct byte_queue in, out;
};

/* Queues a frame, and waits only if the queue is full. */
MUST_USE int channel_send(struct channel *channel, enum frame_type type, uint16_t value, const void *payload,
			  size_t length);
MUST_USE int channel_send_string(struct channel *channel, enum frame_type type, uint16_t value, const char *string);

/* Writes all that is queued, and waits for the next frame. */
MUST_USE int channel_receive(struct channel *channel, struct frame *frame);

/* Exchanges HELLO and notes the peer's features. Another version gives -EPROTONOSUPPORT. */
MUST_USE int channel_greet(struct channel *channel);

/* Drops what is queued in both directions, for a channel that gets another connection. */
void channel_clear(struct channel *channel);

/* The parts of sending and receiving, for a loop of one's own; none waits but channel_wait. channel_next returns 1 with
 * a frame that has already been read, or 0. After channel_has_room, one frame can be sent and a few small ones too. */
MUST_USE int channel_next(struct channel *channel, struct frame *frame);
MUST_USE int channel_wait(struct channel *channel, struct pollfd *fds, size_t count);
MUST_USE int channel_transfer(struct channel *channel, short events);
bool channel_has_room(const struct channel *channel);

/* The payload, if it is exactly one string; else NULL. */
const char *frame_string(const struct frame *frame);

/* Copies the payload, if it has exactly that size. */
MUST_USE bool frame_copy(const struct frame *frame, void *object, size_t size);

static inline size_t queue_length(const struct byte_queue *queue)
{
	return queue->end - queue->start;
}

/* Returns room for length bytes at the end of a queue that can take them. */
char *queue_reserve(struct byte_queue *queue, size_t length);
void queue_consume(struct byte_queue *queue, size_t length);

/* ---- stdin, stdout and stderr ---- */

#define STREAM_COUNT 3

/* One end of a stream: a source reads fd and sends, a sink receives and writes fd. A source never has more in flight
 * than its sink can hold, so a slow reader holds up its own stream and nothing else. */
struct stream {
	int fd; /* the stream closes it at its end, and sets it to -1 */
	bool is_sink;
	bool drops;      /* sink: it has no fd, and takes all that comes */
	bool ending;     /* sink: END_OF_DATA has come; source: stream_drain was called */
	int error;       /* the errno with which a read or write failed */
	size_t owed;     /* bytes for which CREDIT has yet to be sent (sink) or received (source) */
	size_t leftover; /* source: how much more to read, once ending */
	struct byte_queue queue;
};

/* Waits once, for the channel, the streams and *extra (which may be NULL), and moves what can be moved. */
MUST_USE int streams_serve(struct stream *streams, struct channel *channel, struct pollfd *extra);

/* Acts on the frames that have been read, up to the first that is not for a stream. Returns 1 with that, or 0. */
MUST_USE int streams_next(struct stream *streams, struct channel *channel, struct frame *frame);

/* Makes a stream fit for a new command. */
void stream_init(struct stream *stream, int fd, bool is_sink);

/* Sets its error if that fails: some filesystems report a failed write only then. */
void stream_close(struct stream *stream);

/* Has a non-blocking source send what its descriptor holds now, and then end. */
void stream_drain(struct stream *stream);
