/* The user's terminal, if there is one. */
#pragma once

#include <stdbool.h>

enum terminal_mode {
	TERMINAL_CONSOLE, /* every key goes to the guest; our own lines still start at the margin */
	TERMINAL_RAW,     /* output passes untouched too */
};

/* Whether stdin is our terminal while another job has it, so that reading it or changing it would stop us. */
bool terminal_in_background(void);

/* Does nothing unless stdin is a terminal that is ours to change. */
void terminal_take(enum terminal_mode mode);

/* Undoes terminal_take, if that did anything. Safe in a signal handler. Every way out in process.h calls it. */
void terminal_restore(void);

/* Prints text that may be hostile on stdout, with "?" for each control character. */
void terminal_print(const char *text);
