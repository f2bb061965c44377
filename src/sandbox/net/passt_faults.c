#include "sandbox/net/passt_faults.h"

#include <netinet/tcp.h>

/*
 * passt leaves data in its socket until the guest has acknowledged it. After the guest's FIN, Debian 12's passt counts
 * acknowledgements but no longer takes the data out. It then sends the same bytes again as new ones, over and over, and
 * never reaches their end. So it hears of no acknowledgement beyond the FIN's own. The guest then gets each byte once,
 * and a reset when passt gives up waiting.
 */
void passt_mend_outward(struct flows *half_closed, struct packet *packet, struct vmm_frame *frame)
{
	struct flow_entry *entry;

	if (!packet_is(packet, IPPROTO_TCP))
		return;
	entry = flows_find(half_closed, flow_outward(packet));
	if (entry && (packet->flags & TH_SYN)) {
		flows_remove(entry);
	} else if (entry) {
		packet->acknowledged = entry->value;
		packet_store(packet, frame);
	} else if (packet->flags & TH_FIN) {
		flows_add(half_closed, flow_outward(packet))->value = packet->acknowledged;
	}
}

/* When Debian 12's passt cannot connect, its reset lacks the flag ACK. A guest ignores that (RFC 9293 3.10.7.3), and
 * would keep trying. */
void passt_mend_inward(struct flows *half_closed, struct packet *packet, struct vmm_frame *frame)
{
	struct flow_entry *entry = packet->flags & TH_FIN ? flows_find(half_closed, flow_inward(packet)) : NULL;

	if (entry)
		flows_remove(entry);
	if (packet->flags == TH_RST && packet->acknowledged) {
		packet->flags |= TH_ACK;
		packet_store(packet, frame);
	}
}
