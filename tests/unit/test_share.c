/* The FUSE server, with one request at a time. The share is ./share, and ./secret lies beside it. */
#include <dirent.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/inotify.h>
#include <sys/syscall.h>
#include <sys/xattr.h>

#include "devices/fs/confine.h"
#include "support/descriptors.h"
#include "support/expect.h"
#include "support/share_client.h"
#include "support/two_users.h"

#define DESCRIPTORS 8
#define FCHMODAT2 452 /* the system call, which older headers lack */

static char folder[PATH_MAX];
static struct client the_client, *const client = &the_client;

static void put(const char *path, const char *text)
{
	AUTO_CLOSE int fd = open(path, O_WRONLY | O_CREAT | O_TRUNC, 0644);

	assert_int_equal(fd_write_all(fd, text, strlen(text)), 0);
}

static const char *contents(const char *path)
{
	static char text[64];
	AUTO_CLOSE int fd = open(path, O_RDONLY);
	ssize_t length = read(fd, text, sizeof(text) - 1);

	assert_true(length >= 0);
	text[length] = '\0';
	return text;
}

static struct stat host_status(const char *path)
{
	struct stat status;

	assert_int_equal(lstat(path, &status), 0);
	return status;
}

static uint64_t find(uint64_t parent, const char *name)
{
	assert_int_equal(client_lookup(client, parent, name), 0);
	return client->entry.nodeid;
}

static struct fuse_attr attributes(uint64_t node)
{
	struct fuse_attr result;

	assert_int_equal(client_getattr(client, node, &result), 0);
	return result;
}

static const char *read_all(uint64_t node, int handle)
{
	static char text[64];
	int length = client_read(client, node, handle, text, sizeof(text) - 1, 0);

	assert_in_range(length, 0, sizeof(text));
	text[length] = '\0';
	return text;
}

static int change_mode(uint64_t node, uint32_t mode)
{
	return client_setattr(client, node, (struct fuse_setattr_in){ .valid = FATTR_MODE, .mode = mode });
}

static int change_owner(uint64_t node, uint32_t uid, uint32_t gid)
{
	return client_setattr(client, node,
			      (struct fuse_setattr_in){ .valid = FATTR_UID | FATTR_GID, .uid = uid, .gid = gid });
}

static void restart(void)
{
	client_stop(client);
	client_start(client, DESCRIPTORS);
}

static int prepare(void **state)
{
	make_folder(folder);
	assert_int_equal(chdir(folder), 0);
	assert_int_equal(mkdir("share", 0755), 0);
	put("secret", "secret");
	put("share/file", "file");
	*state = (void *)(intptr_t)count_descriptors();
	*client = (struct client){ .config.path_on_host = "share" };
	client_start(client, DESCRIPTORS);
	return 0;
}

static int finish(void **state)
{
	client_stop(client);
	assert_int_equal(count_descriptors(), (intptr_t)*state);
	assert_string_equal(contents("secret"), "secret");
	assert_int_equal(host_status("secret").st_mode, S_IFREG | 0644);
	assert_int_equal(host_status("secret").st_nlink, 1);
	remove_folder(folder);
	return 0;
}

static void no_request_takes_a_path_for_a_name(UNUSED void **state)
{
	const char *const names[] = { "..", ".", "", "../secret", "file/", "/", folder };
	uint64_t file = find(ROOT, "file");

	for (size_t i = 0; i < ARRAY_SIZE(names); i++) {
		assert_int_equal(client_lookup(client, ROOT, names[i]), -EINVAL);
		assert_int_equal(client_create(client, ROOT, names[i], O_RDWR, 0644), -EINVAL);
		assert_int_equal(client_mkdir(client, ROOT, names[i], 0755), -EINVAL);
		assert_int_equal(client_mknod(client, ROOT, names[i], S_IFIFO), -EINVAL);
		assert_int_equal(client_symlink(client, ROOT, names[i], "x"), -EINVAL);
		assert_int_equal(client_link(client, file, ROOT, names[i]), -EINVAL);
		assert_int_equal(client_remove(client, FUSE_UNLINK, ROOT, names[i]), -EINVAL);
		assert_int_equal(client_remove(client, FUSE_RMDIR, ROOT, names[i]), -EINVAL);
		assert_int_equal(client_rename(client, ROOT, names[i], ROOT, "new", 0), -EINVAL);
		assert_int_equal(client_rename(client, ROOT, "file", ROOT, names[i], 0), -EINVAL);
	}
}

static void no_link_is_followed(UNUSED void **state)
{
	uint64_t link, up;

	assert_int_equal(client_symlink(client, ROOT, "up", ".."), 0);
	up = client->entry.nodeid;
	assert_int_equal(client_symlink(client, ROOT, "link", "../secret"), 0);
	link = client->entry.nodeid;
	assert_int_equal(client_lookup(client, up, "secret"), -ENOTDIR);
	assert_int_equal(client_open(client, link, O_RDWR | O_TRUNC), -EPERM);
	assert_int_equal(client_create(client, ROOT, "link", O_RDWR | O_TRUNC, 0644), -ESTALE);
	assert_int_equal(change_mode(link, 0600), -EOPNOTSUPP);
	assert_int_equal(client_setattr(client, link, (struct fuse_setattr_in){ .valid = FATTR_SIZE }), -EPERM);
	assert_int_equal(client_setxattr(client, link, "user.a", "b"), -EOPNOTSUPP);
	assert_int_equal(client_setattr(client, link, (struct fuse_setattr_in){ .valid = FATTR_MTIME, .mtime = 5 }), 0);
	assert_int_equal(host_status("share/link").st_mtime, 5);
	assert_int_equal(client_link(client, link, ROOT, "again"), 0);
	assert_true(S_ISLNK(host_status("share/again").st_mode));
}

static void a_file_or_directory_that_is_swapped_for_a_link_is_stale(UNUSED void **state)
{
	uint64_t file = find(ROOT, "file"), directory, inner;

	assert_int_equal(mkdir("share/directory", 0755), 0);
	put("share/directory/secret", "ours");
	directory = find(ROOT, "directory");
	inner = find(directory, "secret");
	assert_int_equal(rename("share/directory", "moved") | symlink("..", "share/directory"), 0);
	assert_int_equal(unlink("share/file") | symlink("../secret", "share/file"), 0);

	assert_int_equal(client_lookup(client, directory, "secret"), -ESTALE);
	assert_int_equal(client_remove(client, FUSE_UNLINK, directory, "secret"), -ESTALE);
	assert_int_equal(client_list(client, directory, true, NULL, NULL), -ESTALE);
	assert_int_equal(client_open(client, inner, O_RDWR | O_TRUNC), -ESTALE);
	assert_int_equal(client_open(client, file, O_RDWR | O_TRUNC), -ESTALE);
	assert_int_equal(change_mode(file, 0), -ESTALE);
	assert_int_equal(client_link(client, file, ROOT, "new"), -ESTALE);
}

static void a_fifo_is_never_opened_and_no_device_is_made(UNUSED void **state)
{
	AUTO_CLOSE int watch = inotify_init1(IN_NONBLOCK);
	uint64_t file = find(ROOT, "file"), fifo;
	char buffer[256];

	assert_int_equal(client_mknod(client, ROOT, "null", S_IFCHR | 0666), -EPERM);
	assert_int_equal(client_mknod(client, ROOT, "disk", S_IFBLK | 0666), -EPERM);
	assert_int_equal(client_rename(client, ROOT, "file", ROOT, "new", RENAME_WHITEOUT), -EINVAL);
	assert_int_equal(client_mknod(client, ROOT, "fifo", S_IFIFO | 0666), 0);
	fifo = client->entry.nodeid;
	assert_true(inotify_add_watch(watch, "share/fifo", IN_CLOSE_WRITE | IN_MODIFY) >= 0);
	assert_int_equal(client_open(client, fifo, O_RDWR), -EPERM);
	assert_int_equal(client_getxattr(client, fifo, "user.a", buffer, sizeof(buffer)), -ENODATA);
	assert_int_equal(client_create(client, ROOT, "fifo", O_RDWR, 0), -ESTALE);
	assert_int_equal(rename("share/fifo", "share/file"), 0);
	assert_int_equal(client_open(client, file, O_RDWR), -ESTALE);
	assert_int_equal(read(watch, buffer, sizeof(buffer)), -1);
}

static void links_on_the_way_can_be_refused(UNUSED void **state)
{
	AUTO_CLOSE int before = open(".", O_PATH);
	struct vmm_error error;

	assert_int_equal(fchdir(client->fd), 0);
	assert_int_equal(symlink("/", "left"), 0);
	for (const char *const *path = (const char *[]){ "left", "left/", "./left/etc", "left/etc/passwd", NULL };
	     *path; path++) {
		struct vmm_share share = { .path_on_host = *path, .read_only = true };
		AUTO_CLOSE int followed = fs_open_share(&share, &error);

		assert_true(followed >= 0);
		share.refuse_links = true;
		assert_true(fs_open_share(&share, &error) < 0);
		assert_non_null(strstr(error.message, "symbolic link"));
	}
	assert_int_equal(fchdir(before), 0);
}

static void proc_is_not_shared(UNUSED void **state)
{
	struct vmm_error error;

	assert_refused(fs_open_share(&(struct vmm_share){ .path_on_host = "/proc/self" }, &error), EINVAL, error,
		       "part of /proc");
	assert_refused(fs_open_share(&(struct vmm_share){ .path_on_host = "/dev/null" }, &error), EINVAL, error,
		       "neither a directory nor a regular file");
	client->config = (struct vmm_share){ .path_on_host = "/", .read_only = true };
	restart();
	assert_int_equal(client_lookup(client, ROOT, "proc"), -ENOENT);
	assert_int_equal(client_open(client, find(find(ROOT, "dev"), "null"), O_RDONLY), -EPERM);
}

static void a_read_only_share_refuses_every_change(UNUSED void **state)
{
	const uint64_t zeros[16] = { FS_READ };
	uint64_t file;
	char reply[256];

	client->config.read_only = true;
	restart();
	file = find(ROOT, "file");
	assert_int_equal(client_open(client, file, O_WRONLY), -EROFS);
	assert_int_equal(client_open(client, file, O_RDONLY | O_TRUNC), -EROFS);
	assert_string_equal(read_all(file, client_open(client, file, O_RDONLY)), "file");
	for (uint32_t opcode = 0; opcode < 64; opcode++) {
		static const uint64_t changing = BIT(FUSE_SETATTR) | BIT(FUSE_SYMLINK) | BIT(FUSE_MKNOD) |
						 BIT(FUSE_MKDIR) | BIT(FUSE_UNLINK) | BIT(FUSE_RMDIR) |
						 BIT(FUSE_RENAME) | BIT(FUSE_LINK) | BIT(FUSE_WRITE) |
						 BIT(FUSE_SETXATTR) | BIT(FUSE_REMOVEXATTR) | BIT(FUSE_CREATE) |
						 BIT(FUSE_FALLOCATE) | BIT(FUSE_RENAME2) | BIT(FUSE_COPY_FILE_RANGE);

		if (changing & BIT(opcode))
			assert_int_equal(client_call(client, opcode, file, OBJECT(zeros), NOTHING, NOTHING, reply, 256),
					 -EROFS);
	}
}

static void new_files_get_the_callers_owner_and_mode(UNUSED void **state)
{
	mode_t mask = umask(0077);

	client->uid = 5;
	client->gid = 6;
	assert_int_equal(client_create(client, ROOT, "new", O_WRONLY, 0466), FS_WRITE);
	assert_int_equal(client_mkdir(client, ROOT, "directory", 01777), 0);
	umask(mask);
	restart();
	assert_int_equal(attributes(find(ROOT, "new")).mode, S_IFREG | 0466);
	assert_int_equal(client->entry.attr.uid, 5);
	assert_int_equal(attributes(find(ROOT, "directory")).mode, S_IFDIR | 01777);
	assert_int_equal(client->entry.attr.gid, 6);
	assert_int_equal(host_status("share/new").st_uid, geteuid() ? geteuid() : 5);
	assert_int_equal(host_status("share/new").st_mode, S_IFREG | 0466);
}

static void only_a_member_makes_a_setgid_file_in_a_setgid_directory(UNUSED void **state)
{
	assert_int_equal(change_owner(ROOT, 0, 50) | change_mode(ROOT, 02777), 0);
	client->uid = client->gid = 5;
	assert_true(client_create(client, ROOT, "outsider", O_WRONLY, 02755) > 0);
	assert_int_equal(client->entry.attr.mode, S_IFREG | 0755);
	assert_int_equal(client->entry.attr.gid, 50);
	assert_int_equal(host_status("share/outsider").st_mode, S_IFREG | 0755);
	assert_int_equal(client_mknod(client, ROOT, "node", S_IFREG | 02755), 0);
	assert_int_equal(client->entry.attr.mode, S_IFREG | 0755);
	assert_int_equal(client_mkdir(client, ROOT, "directory", 0755), 0);
	assert_int_equal(client->entry.attr.mode, S_IFDIR | 02755);
	client->gid = 50;
	assert_true(client_create(client, ROOT, "member", O_WRONLY, 02755) > 0);
	assert_int_equal(client->entry.attr.mode, S_IFREG | 02755);
}

static void owners_and_set_id_bits_last_but_an_ordinary_user_lends_nothing(UNUSED void **state)
{
	uint64_t file = find(ROOT, "file");
	char names[64];

	assert_int_equal(attributes(file).uid, 0);
	assert_int_equal(change_mode(file, 0444) | change_owner(file, 7, 8) | change_mode(file, 04755), 0);
	assert_int_equal(host_status("share/file").st_mode, S_IFREG | (geteuid() ? 0755 : 04755));
	restart();
	file = find(ROOT, "file");
	assert_int_equal(client->entry.attr.mode, S_IFREG | 04755);
	assert_int_equal(client->entry.attr.uid, 7);
	assert_int_equal(client_getxattr(client, file, NULL, names, sizeof(names)), 0);
	assert_int_equal(client_setxattr(client, file, "user.vmm.owner", "0:0:0"), -EOPNOTSUPP);

	client->uid = 7;
	assert_int_equal(client_write(client, file, client_open(client, file, O_WRONLY), TEXT("x"), 0), 2);
	assert_int_equal(attributes(file).mode, S_IFREG | 0755);
	assert_int_equal(change_mode(file, 06755) | change_owner(file, 0, 0), 0);
	assert_int_equal(client->entry.attr.mode, S_IFREG | 0755);
	assert_int_equal(listxattr("share/file", names, sizeof(names)), 0);
}

static void trusted_attributes_mean_nothing_to_the_host(UNUSED void **state)
{
	uint64_t file = find(ROOT, "file");
	char value[64];

	assert_int_equal(client_setxattr(client, file, "trusted.a", "b"), 0);
	assert_int_equal(client_setxattr(client, file, "system.posix_acl_access", ""), -EOPNOTSUPP);
	assert_int_equal(getxattr("share/file", "user.vmm.trusted.a", value, sizeof(value)), 2);
	assert_int_equal(client_getxattr(client, file, "trusted.a", value, 1), -ERANGE);
	assert_int_equal(client_getxattr(client, file, NULL, value, sizeof(value)), sizeof("trusted.a"));
	assert_string_equal(value, "trusted.a");
	client->uid = 5;
	assert_int_equal(client_getxattr(client, file, NULL, value, sizeof(value)), 0);
}

static void in_a_child(bool (*run)(void))
{
	pid_t child = fork();
	int status;

	if (child == 0)
		_exit(!run());
	assert_true(child > 0);
	assert_int_equal(waitpid(child, &status, 0), child);
	assert_int_equal(status, 0);
}

/* From now on, this process sees a kernel that lacks the call. */
static bool hide_call(uint32_t number)
{
	struct sock_filter code[] = { BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
				      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1),
				      BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | ENOSYS),
				      BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW) };

	prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
	return !syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &(struct sock_fprog){ ARRAY_SIZE(code), code });
}

static bool change_modes_on_an_old_host(void)
{
	uint64_t file = find(ROOT, "file");

	return hide_call(FCHMODAT2) && !change_mode(file, 0) && !change_mode(file, 0640) &&
	       !change_mode(find(ROOT, "fifo"), 0600);
}

static void modes_change_without_fchmodat2(UNUSED void **state)
{
	assert_int_equal(mkfifo("share/fifo", 0644), 0);
	in_a_child(change_modes_on_an_old_host);
	assert_int_equal(host_status("share/file").st_mode, S_IFREG | 0640);
	assert_int_equal(host_status("share/fifo").st_mode, S_IFIFO | 0600);
}

/* A read-only share needs version 1 of Landlock, and a writable one version 2. Without that, nothing is confined. */
static bool try_confinement(void)
{
	bool writable = !client->config.read_only;
	bool confines = syscall(SYS_landlock_create_ruleset, NULL, 0, 1) >= (writable ? 2 : 1);

	if (fs_confine(client->server) < 0 || open("share/file", O_RDONLY) < 0)
		return false;
	if (!confines)
		return open("secret", O_RDONLY) >= 0;
	return open("secret", O_RDONLY) < 0 && mknod("share/zero", S_IFCHR, 0x105) < 0 &&
	       (mkdir("share/directory", 0755) == 0) == writable &&
	       (rename("share/file", "share/directory/file") == 0) == writable;
}

static bool try_confinement_on_an_old_host(void)
{
	return hide_call(SYS_landlock_create_ruleset) && try_confinement();
}

static void landlock_backs_the_server_where_the_host_has_it(UNUSED void **state)
{
	for (int writable = 0; writable < 2; writable++) {
		client->config.read_only = !writable;
		restart();
		in_a_child(try_confinement_on_an_old_host);
		in_a_child(try_confinement);
	}
}

static void more_files_can_be_open_than_there_are_descriptors(UNUSED void **state)
{
	int before = count_descriptors();
	uint64_t nodes[100];
	char name[16];

	for (size_t i = 0; i < ARRAY_SIZE(nodes); i++) {
		snprintf(name, sizeof(name), "%zu", i);
		assert_int_equal(client_create(client, ROOT, name, O_RDWR, i == 1 ? 0444 : 0644), FS_READ_WRITE);
		nodes[i] = client->entry.nodeid;
	}
	assert_int_equal(client_remove(client, FUSE_UNLINK, ROOT, "0"), 0);
	assert_int_equal(client_rename(client, ROOT, "3", ROOT, "2", 0), 0);
	for (size_t i = 0; i < 2 * ARRAY_SIZE(nodes); i++) {
		snprintf(name, sizeof(name), "%zu", i % ARRAY_SIZE(nodes));
		if (i < ARRAY_SIZE(nodes))
			assert_true(client_write(client, nodes[i], FS_READ_WRITE, TEXT(name), 0) > 0);
		else
			assert_string_equal(read_all(nodes[i % ARRAY_SIZE(nodes)], FS_READ_WRITE), name);
	}
	assert_int_equal(attributes(nodes[0]).nlink, 0);
	assert_int_equal(count_descriptors(), before + DESCRIPTORS);
}

static void deleted_files_cannot_take_more_than_the_budget(UNUSED void **state)
{
	for (int i = 0; i < DESCRIPTORS; i++) {
		assert_true(client_create(client, ROOT, "a", O_RDWR, 0644) > 0);
		assert_int_equal(client_remove(client, FUSE_UNLINK, ROOT, "a"), 0);
	}
	assert_int_equal(client_create(client, ROOT, "a", O_RDWR, 0644), -ENFILE);
	assert_int_equal(client_list(client, ROOT, false, NULL, NULL), 1);
	assert_int_equal(client_call(client, FUSE_DESTROY, 0, NOTHING, NOTHING, NOTHING, NULL, 0), 0);
	assert_int_equal(client->server->node_count, 1);
	assert_true(client_create(client, ROOT, "a", O_RDWR, 0644) > 0);
}

static void a_full_table_drops_files_that_come_back_with_their_ids(UNUSED void **state)
{
	uint64_t file = find(ROOT, "file"), directory;
	char name[NAME_MAX + 16];

	assert_int_equal(client_mkdir(client, ROOT, "directory", 0755), 0);
	directory = client->entry.nodeid;
	for (int i = 0; i < 600; i++) {
		snprintf(name, sizeof(name), "share/%0*d", 3 + i % (NAME_MAX - 2), i);
		assert_int_equal(mknod(name, S_IFREG | 0644, 0), 0);
	}
	client->server->max_nodes = 50;
	assert_int_equal(client_list(client, ROOT, true, NULL, NULL), 602);
	assert_int_equal(client->server->node_count, 50);
	for (int i = 0; i < 50; i++) {
		snprintf(name, sizeof(name), "%0*d", 3 + i, i);
		find(ROOT, name);
	}
	assert_int_equal(client_open(client, file, O_RDONLY), -ESTALE);
	assert_int_equal(find(ROOT, "file"), file);
	assert_true(S_ISDIR(attributes(directory).mode));
}

static void a_path_may_be_longer_than_path_max(UNUSED void **state)
{
	char name[NAME_MAX + 2] = "";
	uint64_t node = ROOT;

	memset(name, 'n', NAME_MAX + 1);
	assert_int_equal(client_mkdir(client, ROOT, name, 0755), -ENAMETOOLONG);
	for (int depth = 0; depth < 40; depth++) {
		assert_int_equal(client_mkdir(client, node, name + 1, 0755), 0);
		node = client->entry.nodeid;
	}
	assert_true(client_create(client, node, "deep", O_RDWR, 0644) > 0);
	assert_int_equal(client_list(client, node, true, NULL, NULL), 1);
}

static void a_single_file_is_all_that_its_share_holds(UNUSED void **state)
{
	struct vmm_error error;
	uint64_t file;

	client->config.path_on_host = "share/file";
	restart();
	assert_int_equal(client_list(client, ROOT, true, NULL, NULL), 1);
	assert_int_equal(client_lookup(client, ROOT, "secret"), -ENOENT);
	assert_int_equal(client_create(client, ROOT, "new", O_RDWR, 0644), -EACCES);
	assert_int_equal(client_remove(client, FUSE_UNLINK, ROOT, VMM_SHARE_FILE_NAME), -EACCES);
	assert_int_equal(change_mode(ROOT, 0777), -EACCES);
	file = find(ROOT, VMM_SHARE_FILE_NAME);
	assert_int_equal(client_write(client, file, client_open(client, file, O_RDWR | O_TRUNC), TEXT("new"), 0), 4);
	assert_string_equal(contents("share/file"), "new");
	assert_refused(client_migrate(client, "share", &error), EINVAL, error, "mounted as a file");
	put("other", "other");
	assert_done(client_migrate(client, "other", &error), error);
	assert_string_equal(read_all(file, FS_READ_WRITE), "other");
}

static void a_restore_opens_files_again_or_names_the_one_that_is_gone(UNUSED void **state)
{
	uint64_t unopened = find(ROOT, "file"), directory, file;
	struct vmm_error error;

	assert_int_equal(client_mkdir(client, ROOT, "directory", 0755), 0);
	directory = client->entry.nodeid;
	assert_true(client_create(client, directory, "open", O_RDWR, 0644) > 0);
	file = client->entry.nodeid;
	assert_int_equal(mkdir("clone", 0755) | mkdir("clone/directory", 0755), 0);
	assert_refused(client_migrate(client, "clone", &error), ENOENT, error, "\"directory/open\" open");
	put("clone/directory/open", "the clone's");
	assert_done(client_migrate(client, "clone", &error), error);
	assert_string_equal(read_all(file, FS_READ_WRITE), "the clone's");
	assert_int_equal(find(find(ROOT, "directory"), "open"), file);
	assert_int_equal(client_open(client, unopened, O_RDONLY), -ESTALE);

	assert_int_equal(client_remove(client, FUSE_UNLINK, directory, "open"), 0);
	assert_refused(client_migrate(client, "clone", &error), EBUSY, error, "\"directory/open\" open");
	assert_int_equal(client_release(client, file, FS_READ_WRITE), 0);
	assert_done(client_migrate(client, "clone", &error), error);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, prepare, finish)

static int run(void)
{
	const struct CMUnitTest tests[] = {
		TEST(no_request_takes_a_path_for_a_name),
		TEST(no_link_is_followed),
		TEST(a_file_or_directory_that_is_swapped_for_a_link_is_stale),
		TEST(a_fifo_is_never_opened_and_no_device_is_made),
		TEST(links_on_the_way_can_be_refused),
		TEST(proc_is_not_shared),
		TEST(a_read_only_share_refuses_every_change),
		TEST(new_files_get_the_callers_owner_and_mode),
		TEST(only_a_member_makes_a_setgid_file_in_a_setgid_directory),
		TEST(owners_and_set_id_bits_last_but_an_ordinary_user_lends_nothing),
		TEST(trusted_attributes_mean_nothing_to_the_host),
		TEST(modes_change_without_fchmodat2),
		TEST(landlock_backs_the_server_where_the_host_has_it),
		TEST(more_files_can_be_open_than_there_are_descriptors),
		TEST(deleted_files_cannot_take_more_than_the_budget),
		TEST(a_full_table_drops_files_that_come_back_with_their_ids),
		TEST(a_path_may_be_longer_than_path_max),
		TEST(a_single_file_is_all_that_its_share_holds),
		TEST(a_restore_opens_files_again_or_names_the_one_that_is_gone),
	};

	umask(0022);
	return cmocka_run_group_tests(tests, NULL, NULL);
}

int main(void)
{
	return run_as_both_users(run);
}
