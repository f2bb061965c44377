#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "sandbox/sandbox.h"

#define CONSOLE_LINES 40

void failure_announce(const struct vmm_sandbox *sandbox, const struct failure *failure)
{
	/* It fails only when the socket is full of earlier failures. */
	(void)!write(sandbox->failure_writer, failure, sizeof(*failure));
}

static void quote_console(struct vmm_sandbox *sandbox, char *text, size_t size)
{
	pthread_mutex_lock(&sandbox->lock);
	tail_lines(&sandbox->console, CONSOLE_LINES, text, size);
	pthread_mutex_unlock(&sandbox->lock);
}

void failure_raise(struct vmm_sandbox *sandbox, int result, const struct vmm_error *error, bool by_guest)
{
	struct failure failure = { .code = -result, .is_gentle = by_guest };

	snprintf(failure.field, sizeof(failure.field), "%s", error->field ? error->field : "");
	memcpy(failure.message, error->message, strlen(error->message));
	if (by_guest)
		quote_console(sandbox, failure.console, sizeof(failure.console));
	failure_announce(sandbox, &failure);
}

bool failure_peek(const struct vmm_sandbox *sandbox, struct failure *failure)
{
	ssize_t length = recv(sandbox->failure, failure, sizeof(*failure), MSG_PEEK | MSG_DONTWAIT);

	if (length < 0)
		return false;
	if (length != sizeof(*failure) || failure->code <= 0)
		*failure = (struct failure){ ESHUTDOWN, true, "", "the VM was stopped", "" };
	/* Another process may have written it. */
	failure->message[sizeof(failure->message) - 1] = '\0';
	failure->console[sizeof(failure->console) - 1] = '\0';
	return true;
}

const char *failure_field(const char *name, size_t length)
{
	static const char fields[][8] = { "user", "workdir", "net", "shares", "disks" };

	for (size_t i = 0; i < ARRAY_SIZE(fields); i++)
		if (strlen(fields[i]) == length && !memcmp(fields[i], name, length))
			return fields[i];
	return NULL;
}

int failure_explain(const struct failure *failure, struct vmm_error *error)
{
	const char *field = failure_field(failure->field, strnlen(failure->field, sizeof(failure->field)));

	return error_field(error, field, failure->code, "%s", failure->message);
}

int vmm_sandbox_event_fd(const struct vmm_sandbox *sandbox)
{
	return sandbox->failure;
}

int vmm_sandbox_check(struct vmm_sandbox *sandbox, struct vmm_error *error)
{
	struct failure failure;

	return failure_peek(sandbox, &failure) ? failure_explain(&failure, error) : 0;
}

int vmm_sandbox_network_fd(const struct vmm_sandbox *sandbox)
{
	return sandbox->network.lost;
}

int vmm_sandbox_check_network(const struct vmm_sandbox *sandbox, struct vmm_error *error)
{
	int result = sandbox->network.loss;

	if (result < 0 && error)
		*error = sandbox->network.loss_error;
	return result;
}

void vmm_sandbox_console(struct vmm_sandbox *sandbox, char *text, size_t size)
{
	struct failure failure;

	if (!size)
		return;
	if (failure_peek(sandbox, &failure))
		snprintf(text, size, "%s", failure.console);
	else
		quote_console(sandbox, text, size);
}
