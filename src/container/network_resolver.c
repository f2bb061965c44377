/*
 * Docker's resolver listens on ports of the kernel's choice. Docker's own rules turn port 53 into those, but only for
 * the namespace's processes. Ours do the same for packets that come in.
 */
#include <arpa/inet.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/uio.h>

#include <linux/netfilter.h>
#include <linux/netfilter/nf_tables.h>
#include <linux/netfilter/nfnetlink.h>

#include "base/fd.h"
#include "base/netlink.h"
#include "container/network.h"
#include "jail/kernel_file.h"

#define NAME "vmm"          /* of our table, and of its chain */
#define NAT_PRIORITY (-100) /* the usual one for changing a destination */
#define PORT_RANGE "/proc/sys/net/ipv4/ip_local_port_range"
#define USUAL_FIRST_PORT 32768 /* every namespace starts with these */
#define USUAL_LAST_PORT 60999

struct number {
	uint16_t type; /* 0 ends a list */
	uint32_t value;
};

/* Returns 0 if nothing listens. Each line of the table starts with "NUMBER: ADDRESS:PORT PEER:PORT", in hexadecimal. */
static uint16_t find_port(const char *table)
{
	FILE *sockets = fopen(table, "re");
	char line[256], address[16];
	uint16_t port = 0;

	snprintf(address, sizeof(address), ": %08X:", htonl(RESOLVER_ADDRESS));
	while (sockets && !port && fgets(line, sizeof(line), sockets))
		if (strstr(line, address) && strstr(line, " 00000000:0000 "))
			port = (uint16_t)strtoul(strstr(line, address) + strlen(address), NULL, 16);
	if (sockets)
		fclose(sockets);
	return port;
}

static void begin(struct netlink_request *request, uint16_t type, uint16_t table_attribute)
{
	struct nfgenmsg body = { .nfgen_family = NFPROTO_IPV4 };

	netlink_begin(request, NFNL_SUBSYS_NFTABLES << 8 | type, NLM_F_CREATE, &body, sizeof(body));
	netlink_add(request, table_attribute, NAME, sizeof(NAME));
}

/* nftables takes changes only in batches. */
static int commit(int socket, struct netlink_request *request)
{
	struct {
		struct nlmsghdr header;
		struct nfgenmsg body;
	} first = { { sizeof(first), NFNL_MSG_BATCH_BEGIN, NLM_F_REQUEST, 0, 0 },
		    { .res_id = htons(NFNL_SUBSYS_NFTABLES) } },
	  last = first;
	struct iovec batch[] = { { &first, sizeof(first) },
				 { request, request->header.nlmsg_len },
				 { &last, sizeof(last) } };

	last.header.nlmsg_type = NFNL_MSG_BATCH_END;
	return writev(socket, batch, ARRAY_SIZE(batch)) < 0 ? -error_number() : netlink_receive(socket, NULL, NULL);
}

static int add_table(int socket)
{
	struct netlink_request request;

	begin(&request, NFT_MSG_NEWTABLE, NFTA_TABLE_NAME);
	return commit(socket, &request);
}

static int add_chain(int socket)
{
	struct netlink_request request;
	struct rtattr *hook;

	begin(&request, NFT_MSG_NEWCHAIN, NFTA_CHAIN_TABLE);
	netlink_add(&request, NFTA_CHAIN_NAME, NAME, sizeof(NAME));
	netlink_add(&request, NFTA_CHAIN_TYPE, "nat", sizeof("nat"));
	hook = netlink_add(&request, NFTA_CHAIN_HOOK | NLA_F_NESTED, NULL, 0);
	netlink_add_u32(&request, NFTA_HOOK_HOOKNUM, htonl(NF_INET_PRE_ROUTING));
	netlink_add_u32(&request, NFTA_HOOK_PRIORITY, htonl((uint32_t)NAT_PRIORITY));
	netlink_close_nest(&request, hook);
	return commit(socket, &request);
}

/* One step of a rule. Its attributes are numbers, and a constant if it has a size. */
struct step {
	const char *name;
	struct number numbers[5];
	uint16_t constant_type;
	const void *constant;
	size_t size;
};

static void add_step(struct netlink_request *request, const struct step *step)
{
	struct rtattr *element = netlink_add(request, NFTA_LIST_ELEM | NLA_F_NESTED, NULL, 0), *data;

	netlink_add(request, NFTA_EXPR_NAME, step->name, strlen(step->name) + 1);
	data = netlink_add(request, NFTA_EXPR_DATA | NLA_F_NESTED, NULL, 0);
	for (const struct number *number = step->numbers; number->type; number++)
		netlink_add_u32(request, number->type, htonl(number->value));
	if (step->size) {
		struct rtattr *constant = netlink_add(request, step->constant_type | NLA_F_NESTED, NULL, 0);

		netlink_add(request, NFTA_DATA_VALUE, step->constant, step->size);
		netlink_close_nest(request, constant);
	}
	netlink_close_nest(request, data);
	netlink_close_nest(request, element);
}

/* In nft's words: meta l4proto PROTOCOL th dport 53 dnat to :PORT */
static int add_rule(int socket, uint8_t protocol, uint16_t port)
{
	const uint16_t from = htons(DNS_PORT), to = htons(port);
	/* clang-format off */
	const struct step steps[] = {
		{ "meta", .numbers = { { NFTA_META_DREG, NFT_REG_1 }, { NFTA_META_KEY, NFT_META_L4PROTO } } },
		{ "cmp", { { NFTA_CMP_SREG, NFT_REG_1 }, { NFTA_CMP_OP, NFT_CMP_EQ } },
		  NFTA_CMP_DATA, &protocol, sizeof(protocol) },
		{ "payload", .numbers = { { NFTA_PAYLOAD_DREG, NFT_REG_1 }, { NFTA_PAYLOAD_BASE, NFT_PAYLOAD_TRANSPORT_HEADER },
					  { NFTA_PAYLOAD_OFFSET, sizeof(from) }, { NFTA_PAYLOAD_LEN, sizeof(from) } } },
		{ "cmp", { { NFTA_CMP_SREG, NFT_REG_1 }, { NFTA_CMP_OP, NFT_CMP_EQ } }, NFTA_CMP_DATA, &from, sizeof(from) },
		{ "immediate", { { NFTA_IMMEDIATE_DREG, NFT_REG_1 } }, NFTA_IMMEDIATE_DATA, &to, sizeof(to) },
		{ "nat", .numbers = { { NFTA_NAT_TYPE, NFT_NAT_DNAT }, { NFTA_NAT_FAMILY, NFPROTO_IPV4 },
				      { NFTA_NAT_REG_PROTO_MIN, NFT_REG_1 } } },
	};
	/* clang-format on */
	struct netlink_request request;
	struct rtattr *list;

	begin(&request, NFT_MSG_NEWRULE, NFTA_RULE_TABLE);
	netlink_add(&request, NFTA_RULE_CHAIN, NAME, sizeof(NAME));
	list = netlink_add(&request, NFTA_RULE_EXPRESSIONS | NLA_F_NESTED, NULL, 0);
	for (size_t i = 0; i < ARRAY_SIZE(steps); i++)
		add_step(&request, &steps[i]);
	netlink_close_nest(&request, list);
	return commit(socket, &request);
}

static int translate_ports(uint16_t udp, uint16_t tcp)
{
	AUTO_CLOSE int fd = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_NETFILTER);
	int result = fd < 0 ? -error_number() : add_table(fd);

	if (!result)
		result = add_chain(fd) ?: add_rule(fd, IPPROTO_UDP, udp);
	return result < 0 || !tcp ? result : add_rule(fd, IPPROTO_TCP, tcp);
}

static int set_ports(unsigned int first, unsigned int last)
{
	AUTO_CLOSE int fd = open(PORT_RANGE, O_WRONLY | O_CLOEXEC);

	return fd < 0 || dprintf(fd, "%u %u", first, last) < 0 ? -error_number() : 0;
}

int network_open_resolver(struct vmm_error *error)
{
	uint16_t udp = find_port("/proc/thread-self/net/udp");
	int result;

	if (!udp)
		return 0;
	result = set_ports(RESOLVER_FIRST_PORT, UINT16_MAX);
	if (!result)
		result = translate_ports(udp, find_port("/proc/thread-self/net/tcp"));
	if (result < 0)
		return error_set(error, -result, "cannot join Docker's resolver to the VM, which takes nftables: %s",
				 error_text(-result));
	return 1;
}

static void remove_table(void)
{
	AUTO_CLOSE int fd = socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_NETFILTER);
	struct netlink_request request;

	begin(&request, NFT_MSG_DELTABLE, NFTA_TABLE_NAME);
	commit(fd, &request);
}

/* The range of ports shows whether there is anything to undo. Asking nftables would load its modules. */
void network_close_resolver(void)
{
	char range[16];

	if (strtoul(kernel_file_read(AT_FDCWD, PORT_RANGE, range, sizeof(range)), NULL, 10) != RESOLVER_FIRST_PORT)
		return;
	remove_table();
	set_ports(USUAL_FIRST_PORT, USUAL_LAST_PORT);
}
