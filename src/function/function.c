/* The public face of function guests. */
#include <fcntl.h>

#include "base/clock.h"
#include "base/fd.h"
#include "base/sized.h"
#include "function/poller.h"

#define DEFAULT_AREA_BYTES (64 * KIB)

struct vmm_function {
	struct function_guest guest;
	struct poller poller;
	size_t max_input_size;
	size_t max_output_size;
	bool polled;
};

static size_t or_default(size_t size)
{
	return size ? size : DEFAULT_AREA_BYTES;
}

static int start(struct vmm_function *function, int fd, struct vmm_function_options *options, struct vmm_error *error)
{
	int result;

	function->max_input_size = options->max_input_size = or_default(options->max_input_size);
	function->max_output_size = options->max_output_size = or_default(options->max_output_size);
	options->stack_size = or_default(options->stack_size);
	function->polled = options->poll_us;
	result = guest_create(&function->guest, fd, options, error);
	if (!result)
		result = thread_catch_kicks(error);
	if (!result && function->polled)
		result = poller_start(&function->poller, &function->guest, options, error);
	return error_prefix(error, result, "cannot load the function \"%s\"", options->path);
}

int vmm_function_create(const struct vmm_function_options *options, struct vmm_function **function,
			struct vmm_error *error)
{
	struct vmm_function_options own;
	struct vmm_function *created;
	AUTO_CLOSE int fd = -1;
	int result = sized_copy(&own, sizeof(own), options, "vmm_function_options", error);

	if (result < 0)
		return result;
	if (!own.path)
		return error_field(error, "path", EINVAL, "a function needs the path of its ELF file");
	fd = fd_open_file(own.path, O_RDONLY, error);
	if (fd < 0)
		return error_blame(error, fd, "path");
	created = calloc(1, sizeof(*created));
	if (!created)
		return error_no_memory(error);
	result = start(created, fd, &own, error);
	if (result < 0)
		vmm_function_destroy(created);
	else
		*function = created;
	return result;
}

void vmm_function_destroy(struct vmm_function *function)
{
	if (!function)
		return;
	poller_stop(&function->poller);
	guest_destroy(&function->guest);
	free(function);
}

int vmm_function_reset(struct vmm_function *function, struct vmm_error *error)
{
	return function->polled ? poller_reset(&function->poller, error) : guest_reset(&function->guest, error);
}

int vmm_function_call(struct vmm_function *function, const void *input, size_t input_size, void *output,
		      size_t *output_size, uint32_t budget_us, struct vmm_error *error)
{
	struct function_guest *guest = &function->guest;
	uint64_t budget_ns = budget_us * NS_PER_US;
	int result;

	if (input_size > function->max_input_size)
		return error_set(error, E2BIG,
				 "the input has %zu bytes and the function takes %zu; raise max_input_size", input_size,
				 function->max_input_size);
	if (!budget_us)
		return error_set(error, EINVAL, "a call needs a budget of at least one microsecond");
	result = guest->needs_reset ? vmm_function_reset(function, error) : 0;
	if (result < 0)
		return result;
	guest_submit(guest, input, input_size, output_size ? min_u64(*output_size, function->max_output_size) : 0);
	result = function->polled ? poller_finish(&function->poller, budget_ns, error)
				  : guest_finish(guest, budget_ns, error);
	return result ? result : guest_collect(guest, output, output_size, error);
}
