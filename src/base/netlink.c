#include "base/netlink.h"

#include <string.h>

int netlink_open(void)
{
	return socket(AF_NETLINK, SOCK_RAW | SOCK_CLOEXEC, NETLINK_ROUTE);
}

void netlink_begin(struct netlink_request *request, uint16_t type, uint16_t flags, const void *body, size_t size)
{
	*request = (struct netlink_request){ .header = { .nlmsg_len = (uint32_t)NLMSG_SPACE(size),
							 .nlmsg_type = type,
							 .nlmsg_flags = NLM_F_REQUEST | NLM_F_ACK | flags } };
	memcpy(request->payload, body, size);
}

struct rtattr *netlink_add(struct netlink_request *request, uint16_t type, const void *value, size_t size)
{
	struct rtattr *attribute = (void *)((char *)request + request->header.nlmsg_len);

	*attribute = (struct rtattr){ (uint16_t)RTA_LENGTH(size), type };
	if (size)
		memcpy(RTA_DATA(attribute), value, size);
	request->header.nlmsg_len += (uint32_t)RTA_SPACE(size);
	return attribute;
}

void netlink_add_u32(struct netlink_request *request, uint16_t type, uint32_t value)
{
	netlink_add(request, type, &value, sizeof(value));
}

void netlink_close_nest(struct netlink_request *request, struct rtattr *nest)
{
	nest->rta_len = (uint16_t)((char *)request + request->header.nlmsg_len - (char *)nest);
}

int netlink_call(int fd, struct netlink_request *request, void (*visit)(void *context, struct nlmsghdr *message),
		 void *context)
{
	_Alignas(struct nlmsghdr) char buffer[32 * KIB];
	ssize_t length = send(fd, request, request->header.nlmsg_len, 0);

	while (length >= 0 && (length = recv(fd, buffer, sizeof(buffer), 0)) > 0) {
		for (struct nlmsghdr *message = (void *)buffer; NLMSG_OK(message, length);
		     message = NLMSG_NEXT(message, length)) {
			/* Both start with the result. */
			if (message->nlmsg_type == NLMSG_DONE || message->nlmsg_type == NLMSG_ERROR)
				return *(int *)NLMSG_DATA(message);
			if (visit)
				visit(context, message);
		}
	}
	return -error_number();
}

struct rtattr *netlink_find(struct nlmsghdr *message, size_t body_size, uint16_t type)
{
	struct rtattr *attribute = (void *)((char *)message + NLMSG_SPACE(body_size));
	ssize_t length = (ssize_t)message->nlmsg_len - (ssize_t)NLMSG_SPACE(body_size);

	for (; RTA_OK(attribute, length); attribute = RTA_NEXT(attribute, length))
		if ((attribute->rta_type & NLA_TYPE_MASK) == type)
			return attribute;
	return NULL;
}

bool netlink_get(struct nlmsghdr *message, size_t body_size, uint16_t type, void *value, size_t size)
{
	struct rtattr *attribute = netlink_find(message, body_size, type);

	if (attribute)
		memcpy(value, RTA_DATA(attribute), min_u64(size, RTA_PAYLOAD(attribute)));
	return attribute;
}
