#include "cli/image.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "api/document.h"
#include "api/logger.h"
#include "base/fd.h"
#include "cli/options.h"
#include "cli/process.h"
#include "cli/run/values.h"
#include "cli/terminal.h"
#include "image/build.h"
#include "image/cache.h"
#include "image/pull.h"

struct image_options {
	const char *tag;
	uint64_t size, entries;
	bool quiet, json;
};

enum use { BUILD = 1 << 0, PULL = 1 << 1, LIST = 1 << 2, REMOVE = 1 << 3 };

/* clang-format off */
static const struct option_row rows[] = {
	{ "tag", "TAG", "which image, if SOURCE holds several; @0 is the first", OPTION_IN(image_options, tag), .use = BUILD },
	{ "max-size", "SIZE", "refuse an image that unpacks to more (64G)", .key = 1, .use = BUILD | PULL },
	{ "max-entries", "N", "refuse an image with more files and directories (2000000)",
	  OPTION_IN(image_options, entries), .min = 1, .max = IMAGE_MOST_ENTRIES, .use = BUILD | PULL },
	{ "quiet", "", "show no progress", OPTION_IN(image_options, quiet), .letter = 'q', .use = BUILD | PULL },
	{ "json", "", "print JSON", OPTION_IN(image_options, json), .use = LIST },
	{ .name = "" },
};
/* clang-format on */

static int take_size(void *target, UNUSED const struct option_row *row, const char *value, struct vmm_error *error)
{
	return value_size(value, MIB, IMAGE_MOST_SIZE, &((struct image_options *)target)->size, error);
}

static const struct syntax image_syntax = {
	.command = "vmm image",
	.usage = "Usage: vmm image build [OPTION...] SOURCE IMAGE\n"
		 "       vmm image pull [OPTION...] REF...\n"
		 "       vmm image list [--json]\n"
		 "       vmm image remove REF...\n"
		 "\n"
		 "build   makes a root image for vmm run --root. SOURCE is a directory, a tarball of a\n"
		 "        root file system, an OCI layout or the output of docker save; - is stdin.\n"
		 "pull    puts an image into the cache, and prints its file. REF is a name such as\n"
		 "        debian:12, or docker-archive:FILE or another of skopeo's transports.\n"
		 "list    shows the cache.\n"
		 "remove  takes a name or an ID out of the cache.\n",
	.rows = rows,
	.take = take_size,
	.operands = ANY_OPERANDS,
};

static bool shows_progress(const struct image_options *options)
{
	return !options->quiet && isatty(STDERR_FILENO);
}

static int report(const struct vmm_error *error)
{
	logger_report("%s", error->message);
	return STATUS_FAILURE;
}

static bool is_root_directory(const char *path)
{
	AUTO_CLOSE int folder = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);

	return folder >= 0 && faccessat(folder, "index.json", F_OK, 0) < 0 &&
	       faccessat(folder, "manifest.json", F_OK, 0) < 0;
}

/* Takes tar, whose output is our standard input. */
static int await_tar(void *tar, struct vmm_error *error)
{
	char rest[4 * KIB];

	while (read(STDIN_FILENO, rest, sizeof(rest)) > 0)
		;
	return pclose(tar) ? error_set(error, EIO, "tar could not read all of the directory, so no image was made") : 0;
}

/* Only a dynamically linked program sees the owners and devices that fakeroot pretends. After an early failure, tar
 * ends with its pipe, when we exit. */
static int build_through_tar(struct image_build *build, const char *output, struct vmm_error *error)
{
	FILE *tar;

	setenv("VMM_SOURCE", build->source, 1);
	tar = popen("exec tar --create --sort=name --xattrs --xattrs-include='*' --directory \"$VMM_SOURCE\" .", "re");
	if (!tar || dup2(fileno(tar), STDIN_FILENO) < 0)
		return error_errno(error, "cannot run tar");
	build->source = "-";
	build->confirm = await_tar;
	build->context = tar;
	return image_build(build, output, error);
}

static int build(const struct image_options *options, char **operands)
{
	struct image_build build = {
		.source = operands[0],
		.tag = options->tag,
		.limits = { .entries = options->entries, .size = options->size },
		.show_progress = shows_progress(options),
	};
	struct vmm_error error;
	int result;

	if (getenv("FAKEROOTKEY") && is_root_directory(build.source))
		result = build_through_tar(&build, operands[1], &error);
	else
		result = image_build(&build, operands[1], &error);
	return result < 0 ? report(&error) : STATUS_OK;
}

static int pull(const struct image_options *options, char **operands)
{
	struct image_pull pull = {
		.when = IMAGE_PULL_ALWAYS,
		.limits = { .entries = options->entries, .size = options->size },
		.show_progress = shows_progress(options),
	};
	struct image_file file;
	struct vmm_error error;
	int status = STATUS_OK;

	while ((pull.reference = *operands++)) {
		if (image_pull(&pull, &file, &error) < 0)
			status = report(&error);
		else
			puts(file.path);
	}
	return status;
}

static void print_table(const struct cache_row *images, int count)
{
	puts("ID            CONVERTED               SIZE  NAME");
	for (const struct cache_row *row = images; row < images + count; row++) {
		char made[32] = "";
		struct tm parts;

		if (localtime_r(&row->made, &parts))
			strftime(made, sizeof(made), "%F %R", &parts);
		printf("%.12s  %-16s  %6ju MiB  ", row->id, made, (uintmax_t)(row->size / MIB));
		terminal_print(row->name ?: "<none>");
		putchar('\n');
	}
}

static void print_json(const struct cache *cache, const struct cache_row *images, int count)
{
	json_auto_t *list = json_array();
	char path[PATH_MAX];

	for (const struct cache_row *row = images; row < images + count; row++) {
		json_t *object = json_object();

		cache_image_path(cache, row->id, path);
		json_object_set_new(object, "id", json_sprintf("sha256:%s", row->id));
		json_object_set_new(object, "name", row->name ? document_string(row->name) : json_null());
		json_object_set_new(object, "path", document_string(path));
		json_object_set_new(object, "size", document_number(row->size));
		json_object_set_new(object, "converted", document_number((uint64_t)row->made));
		json_array_append_new(list, object);
	}
	json_dumpf(list, stdout, JSON_INDENT(2));
	putchar('\n');
}

static int list(const struct image_options *options, UNUSED char **operands)
{
	struct vmm_error error;
	struct cache_row *images = NULL;
	struct cache cache;
	int count = cache_locate(&cache, &error) ?: cache_list(&cache, &images, &error);

	if (count < 0)
		return report(&error);
	if (options->json)
		print_json(&cache, images, count);
	else
		print_table(images, count);
	cache_rows_free(images, count);
	return STATUS_OK;
}

static int remove_images(UNUSED const struct image_options *options, char **operands)
{
	struct vmm_error error;
	struct cache cache;
	int status = STATUS_OK;

	if (cache_locate(&cache, &error) < 0)
		return report(&error);
	for (; *operands; operands++)
		if (cache_remove(&cache, *operands, &error) < 0)
			status = report(&error);
	return status;
}

static const struct action {
	char name[8];
	int (*run)(const struct image_options *options, char **operands);
	uint8_t use;
	size_t least, most;
	char operands[20];
} actions[] = {
	{ "build", build, BUILD, 2, 2, "SOURCE and IMAGE" },
	{ "pull", pull, PULL, 1, SIZE_MAX, "an image's name" },
	{ "list", list, LIST, 0, 0, "no argument" },
	{ "remove", remove_images, REMOVE, 1, SIZE_MAX, "a name or an ID" },
};

static int refuse(const char *expected)
{
	logger_report("expected %s; see vmm image --help", expected);
	return STATUS_BAD_FLAG;
}

/* action is NULL if none was named. */
static int run_action(const struct action *action, char **argv)
{
	struct image_options options = { .size = IMAGE_DEFAULT_LIMITS.size, .entries = IMAGE_DEFAULT_LIMITS.entries };
	struct syntax syntax = image_syntax;
	struct arguments arguments;
	struct vmm_error error;

	syntax.use = action ? action->use : 0;
	if (options_parse(&syntax, argv, &options, &arguments, &error) < 0) {
		report(&error);
		return STATUS_BAD_FLAG;
	}
	if (arguments.help) {
		options_print_help(&syntax);
		return STATUS_OK;
	}
	if (!action)
		return refuse("build, pull, list or remove");
	if (arguments.operand_count < action->least || arguments.operand_count > action->most)
		return refuse(action->operands);
	return action->run(&options, arguments.operands);
}

int image_build_main(char **argv)
{
	/* Under this name anybody may read a new image, and every failure has the status 1. */
	umask(022);
	return run_action(&actions[0], argv) ? STATUS_FAILURE : STATUS_OK;
}

int image_main(char **argv)
{
	for (size_t i = 0; i < ARRAY_SIZE(actions) && argv[1]; i++)
		if (!strcmp(argv[1], actions[i].name))
			return run_action(&actions[i], argv + 1);
	return run_action(NULL, argv);
}
