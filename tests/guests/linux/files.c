/* usage: files
 * Checks that the current folder behaves as a POSIX filesystem, in the ways that a shell cannot try. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <sys/xattr.h>
#include <unistd.h>

#define MIB (1 << 20)
#define MANY 60

#define CHECK(condition)                                                                                               \
	((condition) ? (void)0 : (printf("line %d: %s (%s)\n", __LINE__, #condition, strerror(errno)), exit(1)))

static int make(const char *name, const char *text, mode_t mode)
{
	int fd = open(name, O_RDWR | O_CREAT | O_TRUNC, mode);

	CHECK(fd >= 0 && write(fd, text, strlen(text)) == (ssize_t)strlen(text));
	return fd;
}

static struct stat status_of(int fd)
{
	struct stat status;

	CHECK(fstat(fd, &status) == 0);
	return status;
}

static int holds(const char *name, const char *text)
{
	char found[64] = "";
	int fd = open(name, O_RDONLY);

	return read(fd, found, sizeof(found) - 1) >= 0 && close(fd) == 0 && !strcmp(found, text);
}

static void await_child(void)
{
	int status;

	CHECK(wait(&status) > 0 && status == 0);
}

static void shared_mapping(void)
{
	int fd = make("mapped", "......", 0644);
	char *bytes = mmap(NULL, 6, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);

	CHECK(bytes != MAP_FAILED && close(fd) == 0);
	if (fork() == 0) {
		memset(bytes, 'c', 3);
		_exit(0);
	}
	await_child();
	memset(bytes + 3, 'p', 3);
	CHECK(holds("mapped", "cccppp") && msync(bytes, 6, MS_SYNC) == 0 && munmap(bytes, 6) == 0);
}

static void open_but_unlinked(void)
{
	int fd = make("gone", "still", 0444);
	char text[8] = "";

	CHECK(unlink("gone") == 0 && status_of(fd).st_nlink == 0 && fchmod(fd, 0600) == 0 && ftruncate(fd, 4) == 0);
	CHECK(posix_fadvise(fd, 0, 0, POSIX_FADV_DONTNEED) == 0 && pread(fd, text, 7, 0) == 4 && !strcmp(text, "stil"));
	CHECK(fsync(fd) == 0 && close(fd) == 0);
}

static void links_and_renames(void)
{
	int fd = make("a", "first", 0644);

	close(make("b", "second", 0644));
	CHECK(renameat2(AT_FDCWD, "a", AT_FDCWD, "b", RENAME_NOREPLACE) < 0 && errno == EEXIST);
	CHECK(renameat2(AT_FDCWD, "a", AT_FDCWD, "b", RENAME_EXCHANGE) == 0 && holds("a", "second"));
	CHECK(link("b", "c") == 0 && status_of(fd).st_nlink == 2 && close(fd) == 0);
	CHECK(unlink("c") == 0 && holds("b", "first") && link("b", "c") == 0 && unlink("b") == 0 &&
	      holds("c", "first"));
	CHECK(mkdir("d", 0755) == 0 && chdir("d") == 0 && rename("../d", "../e") == 0);
	CHECK(symlink("../c", "link") == 0 && holds("link", "first") && chdir("..") == 0);
}

static void holes(void)
{
	int fd = make("sparse", "", 0644);

	CHECK(fallocate(fd, 0, 0, MIB) == 0 && status_of(fd).st_blocks >= MIB / 512);
	CHECK(pwrite(fd, "a", 1, 0) == 1 && pwrite(fd, "z", 1, 4 * MIB) == 1);
	CHECK(fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 2 * MIB) == 0);
	CHECK(lseek(fd, 0, SEEK_DATA) == 4 * MIB && lseek(fd, 0, SEEK_HOLE) == 0 && close(fd) == 0);
}

static void locks(void)
{
	struct flock range = { .l_type = F_WRLCK, .l_len = 1 };
	int fd = make("locked", "", 0644);

	CHECK(fcntl(fd, F_SETLK, &range) == 0 && flock(fd, LOCK_EX) == 0);
	if (fork() == 0) {
		fd = open("locked", O_RDWR);
		CHECK(fcntl(fd, F_SETLK, &range) < 0 && errno == EAGAIN && flock(fd, LOCK_SH | LOCK_NB) < 0);
		_exit(0);
	}
	await_child();
}

static void attributes(void)
{
	const struct timespec times[] = { { 1, 2 }, { 5000000000, 999999999 } };
	int fd = make("marked", "", 0644);
	char value[8];

	CHECK(setxattr("marked", "user.a", "b", 1, XATTR_CREATE) == 0 && fgetxattr(fd, "user.a", value, 8) == 1);
	CHECK(fsetxattr(fd, "user.a", "c", 1, XATTR_CREATE) < 0 && errno == EEXIST);
	CHECK(fsetxattr(fd, "trusted.a", "", 0, 0) == 0 && flistxattr(fd, NULL, 0) == sizeof("user.a trusted.a"));
	CHECK(fremovexattr(fd, "trusted.a") == 0 && fchown(fd, 7, 8) == 0 && fchmod(fd, 06777) == 0);
	CHECK(status_of(fd).st_mode == (S_IFREG | 06777) && status_of(fd).st_uid == 7);
	CHECK(mkdir("group", 0) == 0 && chown("group", 0, 50) == 0 && chmod("group", 02777) == 0);
	if (fork() == 0) {
		CHECK(setgid(9) == 0 && setuid(9) == 0 && write(fd, "x", 1) == 1);
		CHECK(open("mapped", O_WRONLY) < 0 && errno == EACCES);
		fd = make("group/new", "", 02755);
		CHECK(status_of(fd).st_mode == (S_IFREG | 0755) && status_of(fd).st_gid == 50);
		_exit(0);
	}
	await_child();
	CHECK(futimens(fd, times) == 0 && status_of(fd).st_mode == (S_IFREG | 0777));
	CHECK(status_of(fd).st_mtim.tv_sec == times[1].tv_sec && status_of(fd).st_mtim.tv_nsec == times[1].tv_nsec);
}

static void special_files(void)
{
	const struct sockaddr_un address = { AF_UNIX, "socket" };
	int listener = socket(AF_UNIX, SOCK_STREAM, 0);

	CHECK(bind(listener, &address, sizeof(address)) == 0 && listen(listener, 1) == 0);
	CHECK(connect(socket(AF_UNIX, SOCK_STREAM, 0), &address, sizeof(address)) == 0);
	CHECK(mkfifo("fifo", 0644) == 0 && write(open("fifo", O_RDWR), "x", 1) == 1);
	CHECK(mknod("null", S_IFCHR | 0666, 0x103) < 0 && errno == EPERM);
}

/* More than the host keeps descriptors for. */
static void many_open_files(void)
{
	int fds[MANY];
	char name[16];

	CHECK(mkdir("many", 0755) == 0);
	for (int i = 0; i < MANY; i++) {
		snprintf(name, sizeof(name), "many/%d", i);
		fds[i] = make(name, "", 0644);
	}
	CHECK(unlink("many/0") == 0 && rename("many", "moved") == 0);
	for (int i = 0; i < MANY; i += 5)
		CHECK(write(fds[i], "late", 4) == 4);
	CHECK(holds("moved/50", "late"));
}

int main(void)
{
	shared_mapping();
	open_but_unlinked();
	links_and_renames();
	holes();
	locks();
	attributes();
	special_files();
	many_open_files();
	return 0;
}
