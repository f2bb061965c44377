#include <string.h>

#include "agent/container.h"

int items_append(struct item **list, const struct frame *frame, struct vmm_error *error)
{
	size_t length = frame->length - sizeof(struct item_numbers);
	struct item *item;
	const char *string;

	if (frame->length < sizeof(struct item_numbers))
		return -EPROTO;
	/* The zeros at the end stand for the strings that it lacks. */
	item = calloc(1, sizeof(*item) + length + ITEM_MAX_STRINGS);
	if (!item)
		return error_no_memory(error);
	item->kind = frame->value;
	item->length = length;
	memcpy(item->n, frame->payload, sizeof(item->n));
	memcpy(item->bytes, frame->payload + sizeof(item->n), length);
	string = item->bytes;
	for (size_t i = 0; i < ITEM_MAX_STRINGS; i++) {
		item->strings[i] = string;
		string += strlen(string) + 1;
	}
	while (*list)
		list = &(*list)->next;
	*list = item;
	return 0;
}

struct item *items_find(struct item *list, enum item_kind kind)
{
	while (list && list->kind != kind)
		list = list->next;
	return list;
}

void items_free(struct item *list)
{
	while (list) {
		struct item *next = list->next;

		free(list);
		list = next;
	}
}
