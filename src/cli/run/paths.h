/*
 * The host's files that a run may touch once its guest runs: the two ends of its copies, and a template's directory.
 * They are opened before the guest can have a say in where a path leads, and Landlock keeps the process to them.
 *
 * Landlock grants rights over whole directories. To make or replace one name in a directory, the process would need the
 * right to replace everything below that directory. So such a destination is written inside an empty directory beside
 * it, its stage. The mover, a child process that never hears from the guest, then renames it.
 */
#pragma once

#include "base/place.h"
#include "cli/run/options.h"

struct destination {
	struct place place;
	int stage; /* or -1; destinations with one path share one */
	char stage_name[PLACE_PASSING_BYTES];
};

struct paths {
	struct place *sources; /* one for each --copy-in */
	struct destination *destinations;
	size_t destination_count;
	const char *new_template; /* a directory that we made, and that is removed if it stays empty */
	int ruleset;              /* or -1 where there is no Landlock */
	int mover_socket;
	pid_t mover; /* or 0 */
};

/* template_dir may be NULL. Whatever it returns, paths_close is to follow. */
int paths_open(struct paths *paths, const struct run_options *options, const char *template_dir,
	       struct vmm_error *error);

/* Lets the process remove a named VM's files from that directory. */
int paths_allow_removal(const struct paths *paths, const char *folder, struct vmm_error *error);

/* The library cannot see what a staged destination would replace. Call this once the run's own volumes exist. */
int paths_refuse_volumes(const struct paths *paths, struct vmm_error *error);

/* Confines the calling thread, and those that it starts. */
int paths_confine(const struct paths *paths, struct vmm_error *error);

/* The directory in which the library is to write that destination. */
int paths_destination(const struct paths *paths, size_t index);

/* Puts what was staged in its place. Returns false, after a message, if that fails. */
bool paths_close(struct paths *paths);

/* Lets a fork find the pages that have changed. Without that, it copies them all. */
void paths_allow_page_map(const struct paths *paths);
