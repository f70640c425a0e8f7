/* rdma/rc/rc_transport.h: the transport over one RC queue pair. It validates the path with probes,
 * checks and delivers received messages, and sends through rc_sender.h. */
#pragma once
#include "rdma/common/qp_params.h"
#include "rdma/setup/device_manager.h"

/* Concatenates the messages of one batch of receive completions: a copy costs far less than one
 * write to the local connection for each message. Zero-initialize it. It is empty between batches,
 * so a worker's transports share one. */
struct rx_coalescer {
    struct transport_message coalesced;
    uint8_t buffer[CQ_POLL_BUDGET_BYTES + KIB(16)];
};

/* `offer` is nullptr on the initiator. on_local_params or on_failed follows. Borrows `manager` and
 * `coalescer`. Returns nullptr on failure. */
struct transport *rc_transport_new(struct device_manager *manager, struct rx_coalescer *coalescer,
                                   const struct transport_setup *setup,
                                   const struct qp_params *offer, struct error *err);
