/* Trees of files on a connection. The host and the agent each send and receive them with this code. */
#pragma once

#include <dirent.h>
#include <limits.h>
#include <sys/stat.h>

#include "agent/protocol.h"
#include "base/place.h"

#define TREE_ENTRY_COST (4 * KIB)
#define TREE_MAX_DEPTH 128

/* What a copy neither sends, writes nor deletes, below its top. Starts zeroed. */
struct tree_filter {
	const char *const *patterns; /* ends with NULL; see vmm_copy.exclude */
	/* Optional. Picks out further entries that exist here, which are neither sent nor deleted. */
	bool (*spares)(void *context, const char *path, int parent, const char *name, const struct stat *status);
	void *context;
};

/* Sends directories, regular files and symbolic links, and leaves out the rest. */
int tree_send(struct channel *channel, const struct place *place, const struct tree_filter *filter,
	      struct vmm_error *error);

struct tree_rules {
	uint64_t budget;    /* bytes that may still be written; each entry and each hole costs TREE_ENTRY_COST */
	mode_t permissions; /* those that an entry may have */
	struct owner owner;
	struct tree_filter filter;
	bool mirror; /* delete what the tree lacks */
	/* Optional. Gets the filter's context, and picks out entries that must not be replaced. */
	bool (*guards)(void *context, int parent, const char *name);
	/* Optional. Gets the channel's context before a file replaces another, and can end the copy by a negative
	 * errno. */
	int (*vouch)(void *context);
	uint16_t remote_failure; /* after -EREMOTE: the value of the FAILURE */
};

/* Writes the next tree at place and nowhere else. Returns -EREMOTE if the sender failed, and -EMSGSIZE at the end of
 * the budget. */
int tree_receive(struct channel *channel, const struct place *place, struct tree_rules *rules, struct vmm_error *error);

/* ---- For the two above: tree_filter.c ---- */

struct tree_path {
	size_t top_length;
	size_t length;
	char text[PATH_MAX + 2 * (TREE_MAX_DEPTH + 1) * (NAME_MAX + 1)];
};

void tree_path_init(struct tree_path *path, const char *top);

/* Cuts the path to an earlier length, and then adds name unless that is NULL. */
void tree_path_set(struct tree_path *path, size_t length, const char *name);

bool tree_excludes(const struct tree_filter *filter, const struct tree_path *path);
bool tree_spares(const struct tree_filter *filter, const struct tree_path *path, int parent, const char *name,
		 const struct stat *status);

/* ---- tree_mirror.c. Functions that return false set errno. ---- */

/* The names that a directory had before the copy. Starts zeroed. */
struct tree_listing {
	struct dirent **entries;
	size_t count;
};

bool tree_is_mount_point(int parent, const char *name);

bool tree_list(int folder, struct tree_listing *listing);
void tree_listing_free(struct tree_listing *listing);

/* Marks a name as one that the copy brought. */
void tree_claim(struct tree_listing *listing, const char *name);

/* The name with that index, or NULL if it was claimed. */
const char *tree_unclaimed(const struct tree_listing *listing, size_t index);

/* Deletes an entry with all that is in it, but for what the filter keeps, special files and other filesystems. path is
 * the entry's, and after a failure that of the entry at fault. */
bool tree_remove(const struct tree_filter *filter, struct tree_path *path, int parent, const char *name);
