/* rdma/ud/ud_transport.h: a reliable transport over the shared UD queue pair, with its own ordering
 * and retransmission. An invalid packet is dropped, and does not fail the transport. */
#pragma once
#include "base/budget.h"
#include "rdma/common/qp_params.h"
#include "transport/transport.h"

struct device_manager;
struct ud_qp_set;

/* What the UD transports of one worker share. The pointers are borrowed. */
struct ud_worker_state {
    struct device_manager *device_manager;
    struct ud_qp_set *qp_set;
    struct budget reorder_budget; /* for out-of-order segments */
};

/* `offer` is nullptr on the initiator. on_local_params or on_failed follows. Returns nullptr on
 * failure. */
struct transport *ud_transport_new(struct ud_worker_state *worker_state,
                                   const struct transport_setup *setup,
                                   const struct qp_params *offer, struct error *err);
