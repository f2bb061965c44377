#include "cli/run/manage.h"

#include "cli/run/options.h"

int manage_parse(const struct syntax *syntax, char **argv, void *settings, struct arguments *arguments)
{
	struct vmm_error error;
	int result = options_parse(syntax, argv, settings, arguments, &error);

	if (!result && arguments->help) {
		options_print_help(syntax);
		return 0;
	}
	if (!result && syntax->operands && !arguments->operand_count)
		result = error_set(&error, EINVAL, "%s needs the name of a VM; see `%s --help`", argv[0],
				   syntax->command);
	if (!result && *arguments->rest)
		result = error_set(&error, EINVAL, "\"%s\" is one word too many; see `%s --help`", *arguments->rest,
				   syntax->command);
	return result < 0 ? run_report(&error) : -1;
}

int manage_look_up(struct named_vm *vm, const char *name, struct vmm_error *error)
{
	int result = names_find(&vm->paths, name, error) ?: names_look_up(&vm->paths, &vm->record, error);

	vm->is_running = result > 0;
	return result < 0 ? result : 0;
}
