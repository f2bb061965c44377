#include "api/routes.h"

#include <stdio.h>
#include <string.h>

#include "api/firecracker.h"
#include "api/fork.h"
#include "api/section.h"

#define MAX_ID_BYTES 128

static handler_t refuse_hotplug;

/* A device's routes are in its section. */
static const struct route routes[] = {
	{ GET, "/", get_instance, ANY_TIME, NO_BODY, "instance_info" },
	{ GET, "/version", get_version, ANY_TIME, NO_BODY, "vmm_version" },
	{ PUT, "/actions", put_action, ANY_TIME, SETTINGS, "actions" },
	{ PATCH, "/vm", patch_vm, AFTER_START, SETTINGS, "" },
	{ GET, "/vm/config", get_config, ANY_TIME, NO_BODY, "" },
	{ PUT, "/vm/config", put_config, BEFORE_START, SETTINGS, "" },
	{ PUT, "/boot-source", put_boot_source, BEFORE_START, SETTINGS, "boot_source" },
	{ GET, "/machine-config", get_machine, ANY_TIME, NO_BODY, "machine_cfg" },
	{ PUT, "/machine-config", put_machine, BEFORE_START, SETTINGS, "machine_cfg" },
	{ PATCH, "/machine-config", patch_machine, BEFORE_START, SETTINGS, "machine_cfg" },
	{ PUT, "/cpu-config", put_cpu, BEFORE_START, SETTINGS, "cpu_cfg" },
	{ PUT, "/serial", put_serial, BEFORE_START, SETTINGS, "serial" },
	{ PATCH, "/serial", patch_serial, AFTER_START, SETTINGS, "serial" },
	{ GET, "/mmds", get_metadata, ANY_TIME, NO_BODY, "mmds" },
	{ PUT, "/mmds", put_metadata, ANY_TIME, DATA, "mmds" },
	{ PATCH, "/mmds", patch_metadata, ANY_TIME, DATA, "mmds" },
	{ PUT, "/mmds/config", put_metadata_config, BEFORE_START, SETTINGS, "mmds" },
	{ PUT, "/snapshot/create", create_snapshot, AFTER_START, SETTINGS, "" },
	{ PUT, "/snapshot/load", load_snapshot, BEFORE_START, SETTINGS, "" },
	{ PUT, "/snapshot/working-set", record_working_set, AFTER_START, SETTINGS, "" },
	{ POST, "/fork", post_fork, AFTER_START, NO_BODY, "" },
	{ PUT, "/logger", put_logger, BEFORE_START, SETTINGS, "logger" },
	{ PUT, "/metrics", put_metrics, BEFORE_START, SETTINGS, "metrics" },
	{ GET, "/prometheus", get_prometheus, ANY_TIME, NO_BODY, "" },
	{ GET, "/hotplug/memory", refuse_hotplug, ANY_TIME, NO_BODY, "" },
	{ PUT, "/hotplug/memory", refuse_hotplug, ANY_TIME, SETTINGS, "" },
	{ PATCH, "/hotplug/memory", refuse_hotplug, ANY_TIME, SETTINGS, "" },
};

static const struct {
	char name[8];
	char group[24];
} methods[] = {
	[GET] = { "GET", "get_api_requests" },
	[PUT] = { "PUT", "put_api_requests" },
	[PATCH] = { "PATCH", "patch_api_requests" },
	[DELETE] = { "DELETE", "" },
	[POST] = { "POST", "" },
};

static int refuse_hotplug(UNUSED struct call *call, struct vmm_error *error)
{
	return error_set(error, ENOTSUP, NO_MEMORY_HOTPLUG);
}

/* Numbers all routes: the ones above, then each section's. Returns NULL after the last. */
static const struct route *route_at(size_t index)
{
	if (index < ARRAY_SIZE(routes))
		return &routes[index];
	index -= ARRAY_SIZE(routes);
	for (size_t i = 0; i < SECTION_COUNT; i++)
		for (const struct route *route = sections[i]->routes; route && route->handle; route++)
			if (!index--)
				return route;
	return NULL;
}

size_t routes_count(void)
{
	size_t count = 0;

	while (route_at(count))
		count++;
	return count;
}

/* Compares segment by segment, so that extra slashes do not matter. */
static bool path_matches(const char *pattern, const char *path, char id[MAX_ID_BYTES])
{
	for (;;) {
		size_t wanted;
		size_t length;

		pattern += strspn(pattern, "/");
		path += strspn(path, "/");
		if (!*pattern || !*path)
			return !*pattern && !*path;
		wanted = strcspn(pattern, "/");
		length = strcspn(path, "/");
		if (*pattern == '{')
			snprintf(id, MAX_ID_BYTES, "%.*s", (int)length, path);
		else if (length != wanted || memcmp(pattern, path, length) != 0)
			return false;
		pattern += wanted;
		path += length;
	}
}

/* Returns the route's number. */
static int find_route(const struct api_request *request, char id[MAX_ID_BYTES], struct vmm_error *error)
{
	const struct route *route;
	char others[32] = "";

	for (int i = 0; (route = route_at((size_t)i)); i++) {
		size_t used = strlen(others);

		if (!path_matches(route->path, request->path, id))
			continue;
		if (strcmp(methods[route->method].name, request->method) == 0)
			return i;
		if (route->handle != refuse_unplug)
			snprintf(others + used, sizeof(others) - used, "%s%s", used ? ", " : "",
				 methods[route->method].name);
	}
	if (*others)
		return error_set(error, EINVAL, "%.128s takes %s, not %.16s", request->path, others, request->method);
	return error_set(error, ENOENT, "there is no route %.128s", request->path);
}

enum body_kind routes_body_kind(const struct api_request *request)
{
	char id[MAX_ID_BYTES];
	int number = find_route(request, id, NULL);

	return number < 0 ? NO_BODY : route_at((size_t)number)->body;
}

static int read_body(const struct route *route, const struct api_request *request, json_t **body,
		     struct vmm_error *error)
{
	if ((route->body == NO_BODY || route->body == QUERY) && request->length)
		return error_set(error, EINVAL, "%s %s takes no body", request->method, route->path);
	if (route->body == QUERY || route->body == RAW) {
		*body = request->query ? json_incref(request->query) : json_object();
		return *body ? 0 : error_no_memory(error);
	}
	if (request->length)
		return document_parse("body", request->body, request->length,
				      route->body == DATA ? DOCUMENT_DATA : DOCUMENT_SETTINGS, body, error);
	if (route->body == SETTINGS || route->body == DATA)
		return error_set(error, EINVAL, "%s %s needs a JSON body", request->method, route->path);
	return 0;
}

static int check_id(const struct route *route, const struct call *call, struct vmm_error *error)
{
	const char *brace = strchr(route->path, '{');
	const char *given;

	if (!brace)
		return 0;
	given = json_string_value(json_object_getn(call->body, brace + 1, strcspn(brace + 1, "}")));
	if (given && strcmp(given, call->id) != 0)
		return error_set(error, EINVAL, "the id is \"%s\" in the path but \"%.128s\" in the body", call->id,
				 given);
	return 0;
}

static int run_route(const struct route *route, const struct api_request *request, struct call *call,
		     struct vmm_error *error)
{
	json_auto_t *body = NULL;
	int result = read_body(route, request, &body, error);

	if (result < 0)
		return result;
	if (route->phase == BEFORE_START && api_started(call->api))
		return error_set(error, EINVAL, "%s %s is possible only before the VM starts%s", request->method,
				 route->path, *call->id ? "; PCI hot-plug is not supported" : "");
	if (route->phase == AFTER_START && !api_started(call->api))
		return error_set(error, EINVAL, "%s %s needs a VM that has started", request->method, route->path);
	if (route->phase == IN_SANDBOX && !call->api->sandbox)
		return error_set(error, EINVAL, "%s %s needs a VM that PUT /sandbox has started", request->method,
				 route->path);
	/* The guest is unmounting its volumes, so a write would miss them. */
	if (route->phase == IN_SANDBOX && call->api->sandbox_stop && route->method != DELETE)
		return error_set(error, ESHUTDOWN, "the sandbox is stopping");
	call->body = body;
	result = check_id(route, call, error);
	return result < 0 ? result : route->handle(call, error);
}

static struct api_reply json_reply(unsigned int status, json_t *value)
{
	char *body = json_dumps(value, JSON_COMPACT | JSON_ENCODE_ANY);

	json_decref(value);
	return (struct api_reply){ .status = body ? status : 500, .content_type = "application/json", .body = body };
}

struct api_reply routes_refuse(unsigned int status, const char *message)
{
	return json_reply(status, json_pack("{so}", "fault_message", document_string(message)));
}

struct api_reply routes_serve(struct api *api, const struct api_request *request)
{
	char id[MAX_ID_BYTES] = "";
	struct call call = { .api = api, .id = id, .connection = request->connection };
	struct api_reply reply = { .status = 204 };
	struct vmm_error error;
	int result = find_route(request, id, &error);

	api_resume_if_owed(api);
	firecracker_log_request(request);
	if (result >= 0) {
		struct route_counts *counts = &api->route_counts[result];

		counts->requests++;
		result = schema_name_field(run_route(route_at((size_t)result), request, &call, &error), &error);
		counts->failures += result < 0;
	}
	if (result < 0)
		reply = routes_refuse(call.too_large ? 413 : 400, error.message);
	else if (call.exchange)
		reply = (struct api_reply){ .status = 202, .exchange = call.exchange };
	else if (call.reply)
		reply = json_reply(200, call.reply);
	else if (call.text)
		reply = (struct api_reply){ .status = 200,
					    .content_type = "text/plain; version=0.0.4",
					    .body = call.text };
	reply.deprecated = call.deprecated;
	api->metrics.deprecated_calls += call.deprecated;

	if (as_firecracker())
		firecracker_log_reply(request, &reply, result < 0 ? error.message : NULL);
	else
		log_info(&process_log, "%.16s %.128s: %u%s%s", request->method, request->path, reply.status,
			 result < 0 ? " " : "", result < 0 ? error.message : "");
	return reply;
}

void routes_read_counters(const struct api *api, void (*visit)(void *context, const struct vmm_counter *counter),
			  void *context)
{
	const struct route *route;

	for (size_t i = 0; (route = route_at(i)); i++) {
		char name[32];
		struct vmm_counter counter = { .group = methods[route->method].group, .name = name };

		if (!*route->metric)
			continue;
		snprintf(name, sizeof(name), "%s_count", route->metric);
		counter.value = api->route_counts[i].requests;
		visit(context, &counter);
		snprintf(name, sizeof(name), "%s_fails", route->metric);
		counter.value = api->route_counts[i].failures;
		visit(context, &counter);
	}
}
