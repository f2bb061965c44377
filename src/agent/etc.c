/* The files in /etc that a container engine provides. They are a courtesy, so a failure is passed over. */
#include <arpa/inet.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "agent/agent.h"
#include "base/fd.h"

#define LOCAL_HOSTS "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n"
#define OWN_HOST_MARK "# this sandbox\n"
#define OWN_HOST_FORMAT "\n%-15s %-63s " OWN_HOST_MARK
#define MOST_HOSTS_BYTES (64 * KIB) /* that are searched */

/* An image may have a link there, into a /run that nothing fills. */
static int replace_file(const char *path)
{
	unlink(path);
	return open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0644);
}

/* Returns the offset of a text in a file, or -1. */
static off_t find_in_hosts(int fd, const char *text)
{
	static char hosts[MOST_HOSTS_BYTES];
	ssize_t length = pread(fd, hosts, sizeof(hosts), 0);
	const char *found = length > 0 ? memmem(hosts, (size_t)length, text, strlen(text)) : NULL;

	return found ? found - hosts : -1;
}

void etc_prepare(bool is_container)
{
	AUTO_CLOSE int hosts = -1;

	mkdir("/etc", 0755);
	/* What a container image has in these files is left over from the machine that built it. */
	if (is_container || access("/etc/resolv.conf", F_OK) < 0)
		close(replace_file("/etc/resolv.conf"));
	if (!is_container)
		hosts = open("/etc/hosts", O_RDWR | O_APPEND | O_CLOEXEC);
	if (hosts < 0)
		hosts = replace_file("/etc/hosts");
	if (find_in_hosts(hosts, "ip6-localhost") < 0)
		dprintf(hosts, "%s" LOCAL_HOSTS, lseek(hosts, 0, SEEK_END) ? "\n" : "");
	if (is_container)
		unlink("/etc/mtab");
	(void)!symlink("/proc/mounts", "/etc/mtab");
}

static bool is_newline(int fd, off_t offset)
{
	char byte = 0;

	return pread(fd, &byte, 1, offset) == 1 && byte == '\n';
}

/* The line has a fixed width, so that a clone can write its own over its template's. */
static void write_own_host(const struct agent_machine *machine)
{
	AUTO_CLOSE int fd = open("/etc/hosts", O_RDWR | O_CREAT | O_CLOEXEC, 0644);
	const struct in_addr *own = &machine->network.address;
	char address[INET_ADDRSTRLEN] = "127.0.1.1";
	char line[128];
	off_t mark = find_in_hosts(fd, OWN_HOST_MARK);
	off_t start;
	int length;

	if (own->s_addr)
		inet_ntop(AF_INET, own, address, sizeof(address));
	length = snprintf(line, sizeof(line), OWN_HOST_FORMAT, address, machine->hostname);
	start = mark + (off_t)strlen(OWN_HOST_MARK) - length;
	if (!is_newline(fd, start))
		start = lseek(fd, 0, SEEK_END);
	(void)!pwrite(fd, line, (size_t)length, start);
}

static void write_resolver(const struct agent_network *network)
{
	AUTO_CLOSE int fd = replace_file("/etc/resolv.conf");
	char text[INET6_ADDRSTRLEN];

	dprintf(fd, "nameserver %s\n", inet_ntop(AF_INET, &network->dns, text, sizeof(text)));
	if (!IN6_IS_ADDR_UNSPECIFIED(&network->dns6))
		dprintf(fd, "nameserver %s\n", inet_ntop(AF_INET6, &network->dns6, text, sizeof(text)));
}

/* A clone writes over its template's file, which touches far fewer pages than making a new one. */
static void write_hostname(const char *hostname, bool is_clone)
{
	AUTO_CLOSE int fd = is_clone ? open("/etc/hostname", O_WRONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC) : -1;
	int length;

	if (fd < 0)
		fd = replace_file("/etc/hostname");
	length = dprintf(fd, "%s\n", hostname);
	if (lseek(fd, 0, SEEK_END) > length)
		(void)!ftruncate(fd, length);
}

void etc_describe(const struct agent_machine *machine, bool is_clone)
{
	write_hostname(machine->hostname, is_clone);
	write_own_host(machine);
	if (machine->network.mtu && machine->network.dns.s_addr)
		write_resolver(&machine->network);
}
