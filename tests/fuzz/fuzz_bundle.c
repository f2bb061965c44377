/* A bundle's config.json, from its bytes to what would be sent to the guest. No path in it is opened. */
#include "api/document.h"
#include "container/limits.h"
#include "sandbox/container.h"
#include "tests/fuzz/support/input.h"

static void check_lines(const char *const *lines)
{
	for (; lines && *lines; lines++)
		FUZZ_CHECK(strcspn(*lines, "=") < strcspn(*lines, "/"));
}

static void use(struct spec *spec, struct reader *reader, const struct settings *settings)
{
	struct vm_size size =
		limits_size_vm(spec->role == POD_SANDBOX ? &spec->pod_resources : &spec->resources, settings);
	struct items items = { 0 };

	FUZZ_CHECK(size.memory_mib && size.cpus && size.cpus <= VMM_MAX_VCPUS);
	FUZZ_CHECK(**spec->process.argv && *spec->process.cwd == '/');
	FUZZ_CHECK(!spec->pod || !strchr(spec->pod, '/'));
	spec->container.id = "id";
	spec->container.limits = limits_for_guest(reader, &spec->resources);
	check_lines(spec->container.limits);
	check_lines(limits_for_host(reader, &spec->resources, false));
	check_lines(limits_for_host(reader, &spec->resources, true));
	container_describe(&items, &spec->container, reader->error);
	container_forget(&items);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	const struct settings settings = { .path = "settings", .memory_mib = 128, .cpus = 1 };
	AUTO_READER struct reader reader = { 0 };
	struct vmm_error error = { 0 };
	json_t *document;
	struct spec spec;

	if (document_parse("config.json", (const char *)data, size, DOCUMENT_UNSIGNED, &document, &error) < 0)
		return 0;
	spec_read(&spec, reader_adopt(&reader, "config.json", document, &error), &settings);
	FUZZ_CHECK(!reader.result == !*error.message);
	if (!reader.result)
		use(&spec, &reader, &settings);
	return 0;
}
