/* An edge-triggered interrupt line: an eventfd that the machine hands to KVM. Any thread may raise it. */
#pragma once

#include "base/fd.h"

struct irq {
	int fd;
};

static inline void irq_raise(struct irq irq)
{
	fd_signal(irq.fd);
}
