/* How the process ends. Every way out that can be caught restores the terminal and runs one cleanup function. */
#pragma once

#include <stdnoreturn.h>

enum process_status {
	STATUS_OK = 0,
	STATUS_FAILURE = 1,
	STATUS_GUEST_CRASHED = 3,
	STATUS_FIRECRACKER_BAD_LEVEL = 152,
	STATUS_BAD_FLAG = 153,
};

/* Fills any of descriptors 0 to 2 that is closed, so that no file that we open later can take its place. main calls it
 * for every subcommand. */
void process_open_standard_streams(void);

/* Raises it to the hard limit. Each vsock connection takes a descriptor, and a share keeps files open for its guest. */
void process_raise_descriptor_limit(void);

/* Gives back the pages of the heap and the stack that only the start needed. Main thread only. */
void process_shed_memory(void);

/*
 * Call it on the main thread, before there is another. It ignores SIGPIPE and catches the signals that end a process.
 * Those for which Firecracker has an exit status give that status and a message; the others still end the process by
 * that signal. A caller may then block or catch any of them itself.
 *
 * cleanup may be NULL. It runs once, on the main thread and maybe in a signal handler, with the number of the signal
 * that ends the process, or 0.
 */
void process_catch_signals(void (*cleanup)(int signal));

/* Main thread only. */
noreturn void process_exit(int status);

/* The callback for vmm_options.memory_lost. From any thread, whatever the main thread is doing, it reports the loss,
 * has the main thread clean up, and exits. The calling thread needs ppoll, write, tgkill, futex and exit_group. */
void process_memory_lost(void *context);

/* For vmm_options.drive_failed: ends the process as SIGXFSZ does, if that is the cause. */
void process_drive_failed(void *context, const char *drive_id, int code);
