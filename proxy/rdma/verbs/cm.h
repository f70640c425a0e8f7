/* rdma/verbs/cm.h: connects a queue pair through librdmacm, as iWARP requires. The responder
 * listens for one connection, and identifies it by the token that it sent in its answer. Call the
 * functions that take `err`, and cm_free(), from a blocking task. */
#pragma once
#include "rdma/common/qp_params.h"

struct rdma_cm;

/* Returns whether the IP address in `port` is bound to that device port. Sets `err` only if the
 * connection manager cannot be opened. */
bool cm_is_address_on_port(const struct rdma_port *port, struct error *err);

/* For the responder. Sets `listener_port` and `token` in `local`. Returns nullptr on failure. */
struct rdma_cm *cm_listen(struct qp_params *local, uint8_t dscp, struct error *err);

/* For the initiator. Starts to connect to `remote`. Returns nullptr on failure. */
struct rdma_cm *cm_dial(const struct qp_params *local, const struct qp_params *remote, uint8_t dscp,
                        struct error *err);

/* The descriptor is readable while an event is pending. */
int cm_get_fd(const struct rdma_cm *cm);

/* Handles at most one event. Returns false if the connection failed or was closed. */
[[nodiscard]] bool cm_process_event(struct rdma_cm *cm, struct error *err);

bool cm_is_established(const struct rdma_cm *cm);

/* Call before the queue pair is destroyed. Accepts nullptr. */
void cm_free(struct rdma_cm *cm);
