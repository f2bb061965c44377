/* The routes of the log and the metrics. */
#include "api/file_use.h"
#include "api/handlers.h"
#include "api/logger.h"

int put_logger(struct call *call, struct vmm_error *error)
{
	static const struct field fields[] = {
		FIELD(logger_change, log_path),        FIELD(logger_change, level),  FIELD(logger_change, show_level),
		FIELD(logger_change, show_log_origin), FIELD(logger_change, module), { 0 },
	};
	struct logger_change change = {
		.show_level = logger_settings()->show_level,
		.show_log_origin = logger_settings()->show_log_origin,
	};
	int result = schema_decode(fields, call->body, &change, error);

	if (result < 0)
		return result;
	result = file_use_check_output(call->api->vm, change.log_path, error);
	return result < 0 ? error_blame(error, result, "log_path") : logger_configure(&change, error);
}

int put_metrics(struct call *call, struct vmm_error *error)
{
	static const struct field fields[] = {
		FIELD(metrics_settings, metrics_path, .flags = REQUIRED),
		FIELD(metrics_settings, emit_id, .flags = NOT_NULL),
		FIELD(metrics_settings, properties),
		{ .flags = OTHERS_IGNORED },
	};
	struct metrics_settings settings = { 0 };
	int result = schema_decode(fields, call->body, &settings, error);
	const char *key;
	json_t *value;

	if (result < 0)
		return result;
	if (settings.properties && !json_is_object(settings.properties))
		return schema_within("properties", schema_mismatch("an object", settings.properties, error), error);
	json_object_foreach(settings.properties, key, value) {
		if (!json_is_string(value)) {
			result = schema_within(key, schema_mismatch("a string", value, error), error);
			return schema_within("properties", result, error);
		}
	}
	result = file_use_check_output(call->api->vm, settings.metrics_path, error);
	if (result < 0)
		return error_blame(error, result, "metrics_path");
	return metrics_open(&call->api->metrics, &settings, error);
}

int get_prometheus(struct call *call, struct vmm_error *error)
{
	call->text = metrics_prometheus(call->api);
	return call->text ? 0 : error_no_memory(error);
}
