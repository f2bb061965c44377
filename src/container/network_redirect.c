#include <arpa/inet.h>
#include <string.h>

#include <linux/if_ether.h>
#include <linux/pkt_cls.h>
#include <linux/pkt_sched.h>
#include <linux/tc_act/tc_mirred.h>

#include "base/fd.h"
#include "base/netlink.h"
#include "container/network.h"

#define PRIORITY 0x766dU /* of our filters, by which we know them again */

static void begin_filter(struct netlink_request *request, uint16_t type, uint16_t flags, int index)
{
	struct tcmsg body = {
		.tcm_ifindex = index,
		.tcm_parent = TC_H_MAKE(TC_H_CLSACT, TC_H_MIN_INGRESS),
		.tcm_info = TC_H_MAKE(PRIORITY << 16, htons(ETH_P_ALL)),
	};

	netlink_begin(request, type, flags, &body, sizeof(body));
}

static void remove_filter(int socket, int index)
{
	struct netlink_request request;

	begin_filter(&request, RTM_DELTFILTER, 0, index);
	netlink_call(socket, &request, NULL, NULL);
}

/* Filters hang on a queueing discipline. One that has none does nothing, so it is never removed. */
static int add_ingress(int socket, int index)
{
	struct tcmsg body = { .tcm_ifindex = index,
			      .tcm_handle = TC_H_MAKE(TC_H_INGRESS, 0),
			      .tcm_parent = TC_H_INGRESS };
	struct netlink_request request;
	int result;

	netlink_begin(&request, RTM_NEWQDISC, NLM_F_CREATE | NLM_F_EXCL, &body, sizeof(body));
	netlink_add(&request, TCA_KIND, "ingress", sizeof("ingress"));
	result = netlink_call(socket, &request, NULL, NULL);
	return result == -EEXIST ? 0 : result;
}

static int add_filter(int socket, int from, int to)
{
	const struct tc_u32_sel everything = { .flags = TC_U32_TERMINAL };
	const struct tc_mirred redirect = { .action = TC_ACT_STOLEN,
					    .eaction = TCA_EGRESS_REDIR,
					    .ifindex = (uint32_t)to };
	struct netlink_request request;
	struct rtattr *nests[4];

	begin_filter(&request, RTM_NEWTFILTER, NLM_F_CREATE, from);
	netlink_add(&request, TCA_KIND, "u32", sizeof("u32"));
	nests[0] = netlink_add(&request, TCA_OPTIONS, NULL, 0);
	netlink_add(&request, TCA_U32_SEL, &everything, sizeof(everything));
	nests[1] = netlink_add(&request, TCA_U32_ACT, NULL, 0);
	nests[2] = netlink_add(&request, 1, NULL, 0);
	netlink_add(&request, TCA_ACT_KIND, "mirred", sizeof("mirred"));
	nests[3] = netlink_add(&request, TCA_ACT_OPTIONS, NULL, 0);
	netlink_add(&request, TCA_MIRRED_PARMS, &redirect, sizeof(redirect));
	for (size_t i = 0; i < ARRAY_SIZE(nests); i++)
		netlink_close_nest(&request, nests[i]);
	return netlink_call(socket, &request, NULL, NULL);
}

static int redirect(int socket, int from, int to)
{
	remove_filter(socket, from);
	return add_ingress(socket, from) ?: add_filter(socket, from, to);
}

static int raise_tap(int socket, int index, uint32_t mtu)
{
	struct ifinfomsg body = { .ifi_index = index, .ifi_flags = IFF_UP, .ifi_change = IFF_UP };
	struct netlink_request request;

	netlink_begin(&request, RTM_SETLINK, 0, &body, sizeof(body));
	/* A tap takes no more than this, and passes larger frames all the same. */
	netlink_add_u32(&request, IFLA_MTU, (uint32_t)min_u64(mtu, UINT16_MAX - ETH_HLEN));
	return netlink_call(socket, &request, NULL, NULL);
}

int network_redirect(const struct network_copy *copy, struct vmm_error *error)
{
	AUTO_CLOSE int socket = netlink_open();
	int tap = (int)if_nametoindex(NETWORK_TAP);
	int result = redirect(socket, tap, copy->index) ?: redirect(socket, copy->index, tap);

	if (result == -ENOENT)
		return error_set(error, ENOENT, "the host's kernel lacks sch_ingress, cls_u32 or act_mirred");
	if (!result)
		result = raise_tap(socket, tap, copy->interface.mtu);
	if (result < 0)
		return error_set(error, -result, "cannot join %s to the VM: %s", copy->name, error_text(-result));
	return 0;
}

void network_restore(void)
{
	AUTO_CLOSE int socket = netlink_open();
	struct if_nameindex *links = if_nametoindex(NETWORK_TAP) ? NULL : if_nameindex();

	for (const struct if_nameindex *link = links; link && link->if_index; link++)
		remove_filter(socket, (int)link->if_index);
	if (links)
		if_freenameindex(links);
}
