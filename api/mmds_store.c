#include "api/mmds_store.h"

void mmds_store_init(struct mmds_store *store, size_t limit)
{
	*store = (struct mmds_store){ .lock = PTHREAD_MUTEX_INITIALIZER, .limit = limit };
}

void mmds_store_destroy(struct mmds_store *store)
{
	json_decref(store->document);
	store->document = NULL;
}

/* Takes over the reference to document, which is NULL if there was no memory for it. */
static int replace(struct mmds_store *store, json_t *document, struct vmm_error *error)
{
	size_t size = document ? json_dumpb(document, NULL, 0, JSON_COMPACT | JSON_ENCODE_ANY) : 0;
	json_t *old = store->document;

	if (!size || size > store->limit) {
		json_decref(document);
		if (!size)
			return error_no_memory(error);
		return error_set(error, E2BIG, "the metadata would take %zu bytes, over the limit of %zu; raise %s",
				 size, store->limit, "--mmds-size-limit");
	}
	pthread_mutex_lock(&store->lock);
	store->document = document;
	pthread_mutex_unlock(&store->lock);
	json_decref(old);
	return 0;
}

int mmds_store_put(struct mmds_store *store, const json_t *document, struct vmm_error *error)
{
	return replace(store, json_deep_copy(document), error);
}

/* Returns a new value that shares with target what the patch leaves alone. target may be NULL. */
static json_t *merge(json_t *target, const json_t *patch) // NOLINT(misc-no-recursion): the parser bounds the depth
{
	const char *key;
	json_t *result;
	json_t *value;

	if (!json_is_object(patch))
		return json_deep_copy(patch);
	result = json_is_object(target) ? json_copy(target) : json_object();
	json_object_foreach((json_t *)patch, key, value) {
		if (json_is_null(value)) {
			json_object_del(result, key);
		} else if (json_object_set_new(result, key, merge(json_object_get(result, key), value))) {
			json_decref(result);
			return NULL;
		}
	}
	return result;
}

int mmds_store_patch(struct mmds_store *store, const json_t *patch, struct vmm_error *error)
{
	if (!store->document)
		return error_set(error, ENOENT, "there is no metadata to patch yet; PUT /mmds first");
	return replace(store, merge(store->document, patch), error);
}

json_t *mmds_store_get(struct mmds_store *store)
{
	return json_is_null(store->document) ? NULL : json_incref(store->document);
}

json_t *mmds_store_borrow(struct mmds_store *store)
{
	pthread_mutex_lock(&store->lock);
	return store->document ? store->document : json_null();
}

void mmds_store_return(struct mmds_store *store)
{
	pthread_mutex_unlock(&store->lock);
}
