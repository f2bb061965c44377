/*
 * The API's bodies and, through PUT /vm/config, the config file. Each line of the input is "METHOD PATH BODY".
 *
 * The input names paths, so it is kept from the filesystem: "disk" opens a file in memory, and nothing else exists.
 * That includes /dev/kvm, so no guest starts.
 */
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "api/config.h"
#include "api/line_file.h"
#include "api/logger.h"
#include "api/routes.h"
#include "base/fd.h"
#include "tests/fuzz/support/input.h"

#define METADATA_LIMIT 512

int __wrap_open(const char *path, int flags, mode_t mode);
int __real_open(const char *path, int flags, mode_t mode);
int __wrap_unlink(const char *path);
int __real_unlink(const char *path);
int __wrap_unix_listen(const char *path, struct vmm_error *error);

static bool serving; /* at other times the calls are libFuzzer's own */

int __wrap_open(const char *path, int flags, mode_t mode)
{
	if (!serving)
		return __real_open(path, flags, mode);
	if (strcmp(path, "disk") == 0)
		return memfd_create(path, MFD_CLOEXEC);
	errno = ENOENT;
	return -1;
}

int __wrap_unlink(const char *path)
{
	return serving ? 0 : __real_unlink(path);
}

/* Any other path is taken, so that a draft fails while it is being opened. */
int __wrap_unix_listen(const char *path, struct vmm_error *error)
{
	return strcmp(path, "vsock") == 0 ? fd_event(error) : error_set(error, EADDRINUSE, "taken");
}

static void ignore_start(void)
{
}

static void check_not_started(bool started)
{
	FUZZ_CHECK(!started);
}

static json_t *describe(struct api *api)
{
	return json_pack("[o o?]", config_encode(vmm_get_config(api->vm)), mmds_store_get(&api->metadata));
}

static void serve(struct api *api, char *line)
{
	struct api_request request = { .method = strsep(&line, " ") };
	json_auto_t *before = describe(api);
	json_auto_t *after = NULL;
	json_auto_t *parsed = NULL;
	struct api_reply reply;

	request.path = line ? strsep(&line, " ") : "";
	request.body = line;
	request.length = line ? strlen(line) : 0;
	reply = routes_serve(api, &request);
	after = describe(api);

	if (reply.body && strcmp(reply.content_type, "application/json") == 0) {
		parsed = json_loads(reply.body, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
		FUZZ_CHECK(parsed);
	}
	if (reply.status >= 400) {
		FUZZ_CHECK(json_string_length(json_object_get(parsed, "fault_message")));
		FUZZ_CHECK(json_equal(before, after));
	}
	free(reply.body);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	AUTO_FREE char *text = strndup((const char *)data, size);
	struct api api = {
		.options.size = sizeof(api.options),
		.console_input = -1,
		.console_output = -1,
		.starting = ignore_start,
		.start_ended = check_not_started,
	};
	struct vmm_error error;

	serving = true;
	logger_adopt(&(struct logger_settings){ .fd = line_file_open("disk", &error), .level = VMM_LOG_INFO });
	FUZZ_CHECK(api_open(&api, METADATA_LIMIT, &error) == 0);
	for (char *rest = text; rest;)
		serve(&api, strsep(&rest, "\n"));
	metrics_flush(&api);
	api_close(&api);
	serving = false;
	return 0;
}
