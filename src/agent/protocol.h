/*
 * What the host and the agent say to each other, and the code that both sides say it with (protocol/).
 *
 * One vsock connection carries one session, as a series of frames. The agent opens the first one when it has booted;
 * the host opens any others, to AGENT_PORT. A session goes:
 *
 *	both	HELLO
 *	host	MACHINE, if the VM is new or a new clone
 *	host	any of ENV, USER and WORKDIR; then ARGUMENT for each word, and COPY_IN with a tree for each copy
 *	host	START; with no arguments, nothing is run and the status is 0
 *	both	DATA, CREDIT, END_OF_DATA and NO_READER for the three streams; from the host, SIGNAL and RESIZE
 *	agent	EXIT
 *	host	COPY_OUT for each copy, which the agent answers with a tree
 *	host	SYNC before a snapshot, which the agent answers by closing the connection
 *
 * A tree is a LINK; or a FILE, its CONTENTS and an END; or a DIRECTORY, the trees in it and an END. It holds names and
 * never paths. The agent may send FAILURE in place of any frame. Within a tree that ends the tree, else the session.
 *
 * The agent is at the mercy of the command, so the host believes nothing that it reads.
 */
#pragma once

#include <netinet/in.h>
#include <poll.h>
#include <sys/types.h>

#include "base/error.h"

#define AGENT_VERSION 1 /* changes with anything below: templates and detached VMs hold an older agent */
#define AGENT_PORT 700  /* below 1024, so that only the guest's root can bind it */

#define FRAME_MAX_BYTES (128 * KIB) /* of a payload; also Linux's limit on one argument */

/* In the executable: the initrd whose /init is the agent. */
extern const char agent_initrd[], agent_initrd_end[];

/* Exit statuses, as timeout(1) and the shells have them. */
enum {
	RUN_TIMED_OUT = 124,
	RUN_FAILED = 125,
	RUN_CANNOT_EXECUTE = 126,
	RUN_NOT_FOUND = 127,
	RUN_SIGNALLED = 128,
};

/* What each frame holds in its value, and in its payload. A string includes its NUL. */
enum frame_type {
	FRAME_HELLO = 1,   /* AGENT_VERSION */
	FRAME_FAILURE,     /* the status to end with; a string */
	FRAME_MACHINE,     /* struct agent_machine */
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
	FRAME_EXIT,        /* the status */
	FRAME_COPY_OUT,    /* a string: the tree to send */
	FRAME_SYNC,
	FRAME_DIRECTORY, /* the mode; struct tree_entry, then the name as a string */
	FRAME_FILE,      /* the same */
	FRAME_LINK,      /* the same, then the target as a string */
	FRAME_CONTENTS,  /* bytes */
	FRAME_END,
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
	struct byte_queue in, out;
};

/* Queues a frame, and waits only if the queue is full. */
MUST_USE int channel_send(struct channel *channel, enum frame_type type, uint16_t value, const void *payload,
			  size_t length);
MUST_USE int channel_send_string(struct channel *channel, enum frame_type type, uint16_t value, const char *string);

/* Waits until all that is queued has been written. */
MUST_USE int channel_flush(struct channel *channel);

/* Flushes, and waits for the next frame. */
MUST_USE int channel_receive(struct channel *channel, struct frame *frame);

/* Exchanges HELLO. Another version gives -EPROTONOSUPPORT. */
MUST_USE int channel_greet(struct channel *channel);

/* The parts of those, for a loop of one's own; none waits but channel_wait. channel_next returns 1 with a frame that
 * has already been read, or 0. After channel_has_room, one frame can be sent and a few small ones too. */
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

/* Has a non-blocking source send what its descriptor holds now, and then end. */
void stream_drain(struct stream *stream);

/* ---- Files ---- */

/* A directory that is open, and one name in it. */
struct place {
	int parent;
	char name[256];
	const char *path; /* for messages */
	bool follow;      /* the name may be a symbolic link to what is meant */
};

enum {
	PLACE_CREATE = 1, /* make the directories above it that are missing */
	PLACE_FOLLOW = 2, /* else no link below the current directory is followed: an earlier guest may have left it */
};
int place_open(struct place *place, const char *path, unsigned int flags, struct vmm_error *error);

/* Sends directories, regular files and symbolic links, and leaves out the rest. */
int tree_send(struct channel *channel, const struct place *place, struct vmm_error *error);

struct tree_rules {
	uint64_t budget;    /* bytes that may still be written; each entry costs TREE_ENTRY_COST more */
	mode_t permissions; /* those that an entry may have */
	uid_t uid;          /* the owner of what is made; -1 for the caller */
	gid_t gid;
};
#define TREE_ENTRY_COST (4 * KIB)
#define TREE_MAX_DEPTH 128

/* Writes the next tree at place and nowhere else. Returns -EREMOTE if the sender failed, after which the channel can
 * still be used, and -EMSGSIZE at the end of the budget. */
int tree_receive(struct channel *channel, const struct place *place, struct tree_rules *rules, struct vmm_error *error);
