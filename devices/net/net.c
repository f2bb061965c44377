#include "devices/net/net.h"

#include <ctype.h>
#include <linux/virtio_ids.h>
#include <stdio.h>

static const char *const counter_names[] = { NET_COUNTERS(COUNTER_NAME) NULL };

static struct net *net_of(struct virtio_device *device)
{
	return CONTAINER_OF(device, struct net, virtio);
}

bool net_parse_mac(const char *text, uint8_t mac[ETH_ALEN])
{
	for (size_t i = 0; i < ETH_ALEN; i++, text += 3) {
		if (!isxdigit((uint8_t)text[0]) || !isxdigit((uint8_t)text[1]) ||
		    text[2] != (i + 1 < ETH_ALEN ? ':' : '\0'))
			return false;
		mac[i] = (uint8_t)strtoul(text, NULL, 16);
	}
	return true;
}

void net_lose_backend(struct net *net)
{
	log_warn(net->virtio.host.log, "%s: its tap or peer is gone, so the guest's frames are dropped from now on",
		 net->virtio.name);
	net->gone = true;
	net->readable = false;
	net->congested = false;
}

/* Short turns let a guest work on one batch while we move the next. Without polling, either the guest has no other CPU
 * to do that on or CPU time matters most, and then a whole ring of small frames shares one interrupt. */
struct net_turn net_turn_begin(const struct net *net, const counter_t *bytes)
{
	return (struct net_turn){ bytes, *bytes + VIRTIO_BUDGET * NET_MAX_FRAME,
				  net->virtio.host.polling ? VIRTIO_BUDGET : VIRTQ_MAX_SIZE };
}

bool net_turn_goes_on(struct net *net, struct net_turn *turn)
{
	if (turn->frames_left-- && *turn->bytes < turn->byte_limit)
		return true;
	virtio_schedule(&net->virtio);
	return false;
}

/* Waits only for what would let work go on. So traffic that the guest cannot take costs no CPU here. */
static void net_watch(struct net *net, bool wanted)
{
	uint32_t events = (net->readable ? 0 : EPOLLIN) | (net->congested ? EPOLLOUT : 0);
	int result = loop_watch(net->virtio.host.loop, &net->watch, wanted ? events : 0);

	if (result < 0) {
		counter_add(&net->counters.event_fails, 1);
		virtio_warn(&net->virtio, "cannot wait for frames: %s", error_text(-result));
	}
}

static void net_serve(struct virtio_device *device)
{
	struct net *net = net_of(device);

	net_transmit(net);
	net_receive(net);
	net_watch(net, !net->gone);
}

static void net_backend_ready(struct loop_watch *watch, uint32_t events)
{
	struct net *net = CONTAINER_OF(watch, struct net, watch);

	if (events & ~(uint32_t)EPOLLOUT) {
		counter_add(&net->counters.rx_tap_event_count, 1);
		net->readable = true;
	}
	if (events & ~(uint32_t)EPOLLIN)
		net->congested = false;
	net_serve(&net->virtio);
}

static void net_set_features(struct net *net, uint64_t features)
{
	const struct net_backend_ops *ops = net->backend->ops;
	int result = ops->set_features && !net->gone ? ops->set_features(net->backend, features) : 0;

	if (result < 0) {
		counter_add(&net->counters.activate_fails, 1);
		virtio_warn(&net->virtio, "cannot set the tap's offloads: %s", error_text(-result));
	}
}

static void net_activate(struct virtio_device *device, UNUSED bool restored)
{
	struct net *net = net_of(device);

	net_set_features(net, device->features);
	net->readable = !net->gone;
}

static void net_reset(struct virtio_device *device)
{
	struct net *net = net_of(device);

	net_watch(net, false);
	net_set_features(net, 0);
	net->congested = false;
	net->held = 0;
}

static void net_destroy(struct virtio_device *device)
{
	struct net *net = net_of(device);

	net_watch(net, false);
	mmds_leave(&net->mmds);
	virtio_destroy(device);
	net_backend_destroy(net->backend);
	free(net);
}

static const struct virtio_ops net_ops = {
	.id = VIRTIO_ID_NET,
	.polled = true,
	.serve = net_serve,
	.activate = net_activate,
	.reset = net_reset,
	.destroy = net_destroy,
};

static void net_describe(struct net *net, const struct vmm_net *config)
{
	struct virtio_device *device = &net->virtio;

	device->ops = &net_ops;
	(void)snprintf(device->name, sizeof(device->name), "interface %s", config->iface_id);
	device->queue_count = NET_QUEUES;
	device->counters = (struct counters){ "net", counter_names, &net->counters };
	device->offered = net->backend->ops->offloads | BIT(VIRTIO_NET_F_MRG_RXBUF);
	if (config->guest_mac && net_parse_mac(config->guest_mac, net->mac))
		device->offered |= BIT(VIRTIO_NET_F_MAC);
	if (config->mtu)
		device->offered |= BIT(VIRTIO_NET_F_MTU);
}

int net_create(const struct vmm_net *config, struct mmds *mmds, const struct virtio_host *host, struct net **created,
	       struct vmm_error *error)
{
	struct net_backend *backend =
		config->backend == VMM_NET_STREAM ? net_stream_create(config) : net_tap_create(config);
	struct net *net = backend ? calloc(1, sizeof(*net)) : NULL;
	uint16_t mtu = (uint16_t)config->mtu;
	int result;

	if (!net) {
		net_backend_destroy(backend);
		return error_no_memory(error);
	}
	net->backend = backend;
	net->watch = (struct loop_watch){ .ready = net_backend_ready, .fd = backend->fd };
	net_describe(net, config);
	result = virtio_init(&net->virtio, host, error);
	if (result < 0) {
		net_backend_destroy(backend);
		free(net);
		return result;
	}
	virtio_config_write(&net->virtio, offsetof(struct virtio_net_config, mac), net->mac, sizeof(net->mac));
	virtio_config_write(&net->virtio, offsetof(struct virtio_net_config, mtu), &mtu, sizeof(mtu));
	throttle_init(&net->rx_throttle, host->loop, &config->rx_rate_limiter, &net->virtio.serve_task);
	throttle_init(&net->tx_throttle, host->loop, &config->tx_rate_limiter, &net->virtio.serve_task);
	if (mmds)
		mmds_join(mmds, &net->mmds, &net->virtio.serve_task);
	*created = net;
	return 0;
}
