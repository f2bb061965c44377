/*
 * Applies the same random operations to a share and to a plain directory, and compares every result and, in the end,
 * the two trees. The server has so few descriptors and nodes that it keeps running out of both, and now and then it
 * goes through a snapshot. SHARE_SEED and SHARE_SEEDS choose the first seed and how many to run.
 */
#include <dirent.h>
#include <fcntl.h>
#include <sys/xattr.h>

#include "support/expect.h"
#include "support/share_client.h"
#include "support/two_users.h"

#define STEPS 3000
#define OPEN_FILES 10
#define MAX_BYTES 9000

/* A directory on both sides, and a name in it. */
struct place {
	uint64_t parent;
	int directory;
	const char *name;
};

struct open_file {
	uint64_t node;
	int handle;
	int fd; /* -1 for none */
};

static struct client the_client, *const client = &the_client;
static struct open_file files[OPEN_FILES];
static unsigned seed, random_state, step_number, migrations;

static uint32_t below(uint32_t limit)
{
	return (uint32_t)rand_r(&random_state) % limit;
}

static int host(long result)
{
	return result < 0 ? -errno : (int)result;
}

#define same(share, model) compare(share, model, __LINE__)
static long compare(long share, long model, int line)
{
	if (share != model)
		fail_msg("seed %u, step %u, line %d: the share gave %ld and the model %ld", seed, step_number, line,
			 share, model);
	return share;
}

static void close_place(struct place *place)
{
	close(place->directory);
}
#define PLACE __attribute__((cleanup(close_place))) struct place

static struct place choose_place(void)
{
	static const char *const names[] = { "a", "b", "c", "d" };
	struct place place = { ROOT, open("model", O_PATH), names[below(4)] };

	while (below(3)) {
		int next = openat(place.directory, place.name, O_PATH | O_DIRECTORY | O_NOFOLLOW);

		if (next < 0)
			break;
		same(client_lookup(client, place.parent, place.name), 0);
		close(place.directory);
		place = (struct place){ client->entry.nodeid, next, names[below(4)] };
	}
	return place;
}

static void compare_attributes(const struct fuse_attr *share, const struct stat *model)
{
	same(share->mode, model->st_mode);
	same(share->nlink, (long)model->st_nlink);
	if (!S_ISDIR(model->st_mode))
		same((long)share->size, model->st_size);
}

/* Returns the type, or 0 if there is no such file. */
static uint32_t look_up(const struct place *place, uint64_t *node)
{
	struct stat status;

	if (same(client_lookup(client, place->parent, place->name),
		 host(fstatat(place->directory, place->name, &status, AT_SYMLINK_NOFOLLOW))) < 0)
		return 0;
	compare_attributes(&client->entry.attr, &status);
	*node = client->entry.nodeid;
	return status.st_mode & S_IFMT;
}

static void close_file(struct open_file *file)
{
	if (file->fd >= 0)
		same(client_release(client, file->node, file->handle), 0);
	fd_close(&file->fd);
}

/* A file that has lost the name by which it was opened keeps its descriptor, so there must not be too many. */
static void limit_nameless(void)
{
	uint32_t count = 0;

	for (struct open_file *file = files; file < files + OPEN_FILES; file++)
		if (file->fd >= 0 && fs_node_by_id(client->server, file->node)->removed && ++count > 2)
			close_file(file);
}

static void open_file(const struct place *place, struct open_file *file)
{
	int flags = (int)below(3) | (below(6) ? 0 : O_TRUNC);
	uint32_t type;

	close_file(file);
	type = look_up(place, &file->node);
	if (type && type != S_IFREG)
		return;
	file->fd = openat(place->directory, place->name, flags | O_CREAT, 0640);
	if (type) {
		file->handle = client_open(client, file->node, flags);
	} else {
		file->handle = client_create(client, place->parent, place->name, flags, 0640);
		file->node = client->entry.nodeid;
	}
	same(file->handle > 0, file->fd >= 0);
}

static void copy_between(const struct open_file *from, const struct open_file *to, off_t offset, size_t length)
{
	const struct fuse_copy_file_range_in copy = { (uint64_t)from->handle, 0,      to->node, (uint64_t)to->handle,
						      (uint64_t)offset,       length, 0 };
	struct fuse_write_out reply = { 0 };
	int result = client_call(client, FUSE_COPY_FILE_RANGE, from->node, OBJECT(copy), NOTHING, NOTHING, &reply,
				 sizeof(reply));

	same(result < 0 ? result : (int)reply.size,
	     host(copy_file_range(from->fd, &(off_t){ 0 }, to->fd, &offset, length, 0)));
}

static void use_file(const struct open_file *file)
{
	static const uint32_t modes[] = { 0, FALLOC_FL_KEEP_SIZE, FALLOC_FL_KEEP_SIZE | FALLOC_FL_PUNCH_HOLE };
	uint32_t offset = below(MAX_BYTES), length = 1 + below(MAX_BYTES);
	const struct fuse_fallocate_in range = { (uint64_t)file->handle, offset, length, modes[below(3)], 0 };
	const struct open_file *other = &files[below(OPEN_FILES)];
	char ours[MAX_BYTES], theirs[MAX_BYTES];
	struct fuse_attr attributes;
	struct stat status;
	long result;

	switch (below(6)) {
	case 0:
	case 1:
		memset(ours, (int)step_number, length);
		same(client_write(client, file->node, file->handle, (struct bytes){ ours, length }, offset),
		     host(pwrite(file->fd, ours, length, offset)));
		break;
	case 2:
		same(client_call(client, FUSE_FALLOCATE, file->node, OBJECT(range), NOTHING, NOTHING, NULL, 0),
		     host(fallocate(file->fd, (int)range.mode, offset, length)));
		break;
	case 3:
		if (other->fd >= 0)
			copy_between(file, other, offset, length);
		break;
	default:
		result = same(client_read(client, file->node, file->handle, ours, length, offset),
			      host(pread(file->fd, theirs, length, offset)));
		same(result > 0 && memcmp(ours, theirs, (size_t)result), 0);
	}
	same(client_getattr(client, file->node, &attributes), fstat(file->fd, &status));
	compare_attributes(&attributes, &status);
}

static void see_entry(void *context, const struct fuse_dirent *entry)
{
	const char name[] = { entry->name[0], '\0' };
	struct stat status;

	same(host(fstatat(*(int *)context, name, &status, AT_SYMLINK_NOFOLLOW)), 0);
	same(entry->type, IFTODT(status.st_mode));
}

static int count_entries(int directory)
{
	struct dirent **entries;
	int count = scandirat(directory, ".", &entries, NULL, NULL);

	for (int i = 0; i < count; i++)
		free(entries[i]);
	free(entries);
	return count - 2;
}

static void change_attributes(const struct place *place)
{
	uint32_t mode = 0700 | below(0100), size = below(MAX_BYTES);
	char name[] = "user.a", ours[8] = "", theirs[8] = "";
	AUTO_CLOSE int fd = -1;
	uint64_t node;
	uint32_t type = look_up(place, &node);

	if (type != S_IFREG && type != S_IFDIR)
		return;
	fd = openat(place->directory, place->name, type == S_IFREG ? O_RDWR : O_RDONLY);
	name[5] += (char)below(3);
	if (below(2))
		same(client_setattr(client, node, (struct fuse_setattr_in){ .valid = FATTR_MODE, .mode = mode }),
		     host(fchmod(fd, mode)));
	if (below(2) && type == S_IFREG)
		same(client_setattr(client, node, (struct fuse_setattr_in){ .valid = FATTR_SIZE, .size = size }),
		     host(ftruncate(fd, size)));
	if (below(2))
		same(client_setxattr(client, node, name, place->name), host(fsetxattr(fd, name, place->name, 2, 0)));
	else if (below(2))
		same(client_remove(client, FUSE_REMOVEXATTR, node, name), host(fremovexattr(fd, name)));
	same(client_getxattr(client, node, name, ours, sizeof(ours)),
	     host(fgetxattr(fd, name, theirs, sizeof(theirs))));
	same(ours[0], theirs[0]);
}

static void change_names(const struct place *place)
{
	static const uint32_t rename_flags[] = { 0, 0, RENAME_NOREPLACE, RENAME_EXCHANGE };
	uint32_t flags = rename_flags[below(4)];
	PLACE other = choose_place();
	const char *name = place->name;
	uint64_t node;

	switch (below(12)) {
	case 0 ... 2:
		same(client_mkdir(client, place->parent, name, 0750), host(mkdirat(place->directory, name, 0750)));
		break;
	case 3:
		same(client_symlink(client, place->parent, name, ".."), host(symlinkat("..", place->directory, name)));
		break;
	case 4:
		if (look_up(place, &node) & ~(uint32_t)S_IFDIR)
			same(client_link(client, node, other.parent, other.name),
			     host(linkat(place->directory, name, other.directory, other.name, 0)));
		break;
	case 5 ... 7:
		same(client_remove(client, FUSE_UNLINK, place->parent, name),
		     host(unlinkat(place->directory, name, 0)));
		break;
	case 8:
		same(client_remove(client, FUSE_RMDIR, place->parent, name),
		     host(unlinkat(place->directory, name, AT_REMOVEDIR)));
		break;
	default:
		same(client_rename(client, place->parent, name, other.parent, other.name, flags),
		     host(renameat2(place->directory, name, other.directory, other.name, flags)));
	}
	limit_nameless();
}

static void migrate(void)
{
	struct vmm_error error;

	for (struct open_file *file = files; file < files + OPEN_FILES; file++)
		if (file->fd >= 0 && fs_node_by_id(client->server, file->node)->removed)
			close_file(file);
	assert_done(client_migrate(client, "share", &error), error);
	migrations++;
}

static void step(void)
{
	struct open_file *file = &files[below(OPEN_FILES)];
	PLACE place = choose_place();
	uint64_t node;

	switch (below(16)) {
	case 0 ... 2:
		open_file(&place, file);
		break;
	case 3 ... 6:
		if (file->fd >= 0)
			use_file(file);
		break;
	case 7:
		change_attributes(&place);
		break;
	case 8:
		same(client_list(client, place.parent, below(2), see_entry, &place.directory),
		     count_entries(place.directory));
		break;
	case 9:
		if (look_up(&place, &node))
			client_forget(client, node, 1 + below(100));
		if (!below(10))
			migrate();
		break;
	default:
		change_names(&place);
	}
}

static unsigned setting(const char *name, unsigned usual)
{
	return getenv(name) ? (unsigned)strtoul(getenv(name), NULL, 10) : usual;
}

static void run_seed(void)
{
	char folder[PATH_MAX];

	make_folder(folder);
	assert_int_equal(chdir(folder) | mkdir("share", 0755) | mkdir("model", 0755), 0);
	*client = (struct client){ .config.path_on_host = "share" };
	client_start(client, 7);
	client->server->max_nodes = 100;
	for (size_t i = 0; i < OPEN_FILES; i++)
		files[i].fd = -1;
	random_state = seed;
	for (step_number = 0; step_number < STEPS; step_number++)
		step();
	for (size_t i = 0; i < OPEN_FILES; i++)
		close_file(&files[i]);
	assert_int_equal(client->server->descriptor_count, 0);
	client_stop(client);
	same(system("diff -r --no-dereference share model"), 0);
	remove_folder(folder);
}

static void a_share_behaves_as_a_directory(UNUSED void **state)
{
	unsigned first = setting("SHARE_SEED", 1);

	for (seed = first; seed < first + setting("SHARE_SEEDS", 3); seed++)
		run_seed();
	assert_true(migrations > 0);
}

static int run(void)
{
	const struct CMUnitTest tests[] = { cmocka_unit_test(a_share_behaves_as_a_directory) };

	umask(0022);
	return cmocka_run_group_tests(tests, NULL, NULL);
}

int main(void)
{
	return run_as_both_users(run);
}
