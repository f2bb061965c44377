/* Faults in the TCP of older releases of passt, which we mend as the segments go by. */
#pragma once

#include "sandbox/net/flows.h"
#include "sandbox/net/packet.h"

/* Each takes any packet, and may change it and its frame. half_closed is their own. */
void passt_mend_outward(struct flows *half_closed, struct packet *packet, struct vmm_frame *frame);
void passt_mend_inward(struct flows *half_closed, struct packet *packet, struct vmm_frame *frame);
