#include "cli/terminal.h"

#include <signal.h>
#include <stdio.h>
#include <termios.h>
#include <unistd.h>

#include "api/logger.h"

static struct termios original;
static volatile sig_atomic_t taken;

bool terminal_in_background(void)
{
	pid_t foreground = tcgetpgrp(STDIN_FILENO);

	return foreground > 0 && foreground != getpgrp();
}

void terminal_take(enum terminal_mode mode)
{
	struct termios raw;

	if (taken || tcgetattr(STDIN_FILENO, &original) < 0 || terminal_in_background())
		return;
	raw = original;
	cfmakeraw(&raw);
	if (mode == TERMINAL_CONSOLE)
		raw.c_oflag = original.c_oflag;
	taken = true;
	tcsetattr(STDIN_FILENO, TCSANOW, &raw);
}

void terminal_restore(void)
{
	if (taken && !terminal_in_background())
		tcsetattr(STDIN_FILENO, TCSANOW, &original);
	taken = false;
}

void terminal_print(const char *text)
{
	for (; *text; text++)
		putchar(starts_control_character(text) ? '?' : *text);
}
