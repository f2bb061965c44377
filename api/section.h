/*
 * The API's table of sections. A section is one key of a config file. Its value is the body of a PUT route, or a list
 * of them, and goes through that route's handler.
 *
 * A device's file defines its keys, its routes and its section. One row in SECTIONS then gives it its place in the
 * config file, in /vm/config, among the routes and in `vmm snapshot inspect`.
 */
#pragma once

#include "api/handlers.h"
#include "api/routes.h"

enum method { GET, PUT, PATCH, DELETE, POST };
enum phase { ANY_TIME, BEFORE_START, AFTER_START, IN_SANDBOX };

struct route {
	uint8_t method;
	char path[31]; /* "{key}" at its end is an id, which the body repeats under that key */
	handler_t *handle;
	uint8_t phase;
	uint8_t body;
	char metric[14]; /* counts it as <method>_api_requests.<metric>_count and _fails */
};

/* A device in one line, for people. */
struct summary {
	const char *kind;
	char text[4352];
};

enum section_stage {
	STAGE_SETTINGS, /* only checks and keeps values */
	STAGE_OUTPUT,   /* opens a file of the process's own */
	STAGE_START,    /* starts the VM */
};

struct section {
	const char *key;
	handler_t *put;
	const struct route *routes; /* optional; they end with { 0 } */

	/* What GET /vm/config shows: the member of struct vmm_config at view_offset, through fields or else through
	 * encode. Without either it shows null. encode gets NULL for what is not set, and may return NULL to leave the
	 * key out. In a list, the first field is the id. */
	const struct field *fields;
	json_t *(*encode)(const void *config);
	void (*summarize)(const void *config, struct summary *summary); /* optional */
	uint16_t view_offset;

	uint8_t stage;
	bool is_list;
	bool shown_only_if_set; /* keeps our additions out of replies to those who do not use them */
};

/* Within a stage, sections are applied in this order. */
#define SECTIONS(ROW)                                                                                                  \
	ROW(logger_section)                                                                                            \
	ROW(metrics_section)                                                                                           \
	ROW(machine_section)                                                                                           \
	ROW(cpu_section)                                                                                               \
	ROW(boot_section)                                                                                              \
	ROW(serial_section)                                                                                            \
	ROW(drive_section)                                                                                             \
	ROW(net_section)                                                                                               \
	ROW(vsock_section)                                                                                             \
	ROW(balloon_section)                                                                                           \
	ROW(mmds_section)                                                                                              \
	ROW(entropy_section)                                                                                           \
	ROW(pmem_section)                                                                                              \
	ROW(share_section)                                                                                             \
	ROW(snapshot_section)                                                                                          \
	ROW(sandbox_section)

#define DECLARE_SECTION(name) extern const struct section name;
SECTIONS(DECLARE_SECTION)

#define NUMBER_SECTION(section) NUMBER_OF_##section,
enum { SECTIONS(NUMBER_SECTION) SECTION_COUNT };

extern const struct section *const sections[SECTION_COUNT];

/* The index-th struct that the configuration has for this section. Count up from 0 until it returns NULL. */
const void *section_item(const struct section *section, const struct vmm_config *config, size_t index);

/* The id of an item of a list. */
const char *section_item_id(const struct section *section, const void *item);

/* The item of a list that the request's path names, or NULL. */
const void *section_find(const struct section *section, const struct call *call);

void summary_set(struct summary *summary, const char *kind, const char *format, ...) PRINTF(3, 4);

static inline const char *or_none(const char *text)
{
	return text ? text : "(none)";
}

/* The handler of DELETE on a device. */
handler_t refuse_unplug;
