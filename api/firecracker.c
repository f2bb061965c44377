#include "api/firecracker.h"

#include "api/document.h"
#include "api/routes.h"

#define MAX_BODY_SHOWN 400

static const struct {
	char path[16];
	char notice[64];
} deprecations[] = {
	{ "/machine-config", "cpu_template field is deprecated." },
	{ "/mmds/config", "V1 is deprecated. Use V2 instead." },
	{ "/snapshot/load", "mem_file_path and enable_diff_snapshots fields are deprecated." },
	{ "/vsock", "vsock_id field is deprecated." },
};

const struct log *firecracker_only(void)
{
	static const struct log silence;

	return as_firecracker() ? &process_log : &silence;
}

/* The metadata holds secrets, and so may a request to a route that Firecracker lacks. */
static bool shows_body(const struct api_request *request)
{
	return request->length && !strstr(request->path, "mmds") && !strstr(request->path, "sandbox");
}

/* As a string in quotes, from malloc; NULL if there is no memory. */
static char *quote_body(const struct api_request *request)
{
	AUTO_FREE char *start = strndup(request->body, min_u64(request->length, MAX_BODY_SHOWN));
	json_auto_t *string = start ? document_string(start) : NULL;

	return json_dumps(string, JSON_ENCODE_ANY);
}

static const char *method_name(const char *method)
{
	static const char names[][8] = { "Get", "Put", "Patch", "Delete" };

	for (size_t i = 0; i < ARRAY_SIZE(names); i++)
		if (strcasecmp(method, names[i]) == 0)
			return names[i];
	return method;
}

void firecracker_log_request(const struct api_request *request)
{
	AUTO_FREE char *body = as_firecracker() && shows_body(request) ? quote_body(request) : NULL;

	firecracker_log(VMM_LOG_INFO, "The API server received a %.16s request on \"%.128s\"%s%s.",
			method_name(request->method), request->path, body ? " with body " : "", body ? body : "");
}

void firecracker_log_reply(const struct api_request *request, const struct api_reply *reply, const char *fault)
{
	if (fault)
		firecracker_log(VMM_LOG_ERROR, "Received Error. Status code: %s. Message: %s",
				reply->status == 413 ? "413 Payload too large" : "400 Bad Request", fault);
	else
		firecracker_log(VMM_LOG_INFO, "The request was executed successfully. Status code: %s.",
				reply->status == 200 ? "200 OK" : "204 No Content");
	for (size_t i = 0; i < ARRAY_SIZE(deprecations) && reply->deprecated; i++)
		if (strstr(request->path, deprecations[i].path))
			firecracker_log(VMM_LOG_WARN, "%s %s: %s", request->method, deprecations[i].path,
					deprecations[i].notice);
}

void firecracker_log_exit(int status)
{
	if (status)
		firecracker_log(VMM_LOG_ERROR, "Firecracker exiting with error. exit_code=%d", status);
	else
		firecracker_log(VMM_LOG_INFO, "Firecracker exiting successfully. exit_code=0");
}
