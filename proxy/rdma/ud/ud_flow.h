/* rdma/ud/ud_flow.h: one UD transport's attachment to the shared UD queue pair, and the address
 * handle of its peer. Call only from the worker.
 *
 *   AWAITING_PORT ─▶ AWAITING_QP ─▶ AWAITING_ANSWER ─▶ CREATING_AH ─▶ CONNECTED
 *                         └────────── responder ───────────▶┘
 */
#pragma once
#include "rdma/setup/qp_setup.h"

struct ud_flow;
struct ud_qp_set;

/* As in struct ud_qp_events, but only once connected. Neither may close the flow. */
struct ud_flow_events {
    void (*on_packet)(struct transport *transport, uint8_t *bytes, size_t len);
    void (*on_writable)(struct transport *transport);
};

/* Starts connection setup. No callback runs within this call. Returns nullptr on failure. */
struct ud_flow *ud_flow_open(struct ud_qp_set *qp_set, const struct qp_setup_args *args,
                             const struct ud_flow_events *events, struct error *err);

/* No further callback runs. The flow is freed once its sends have completed. */
void ud_flow_close(struct ud_flow *flow);

/* For the initiator. Returns false if `answer` is unexpected or unusable. */
[[nodiscard]] bool ud_flow_connect(struct ud_flow *flow, struct cursor answer, struct error *err);

struct qp_setup *ud_flow_get_setup(struct ud_flow *flow);

/* Once connected: like ud_qp_reserve_packet(), ud_qp_send_packet() and ud_qp_post_sends(). */
uint8_t *ud_flow_reserve_packet(struct ud_flow *flow);
void ud_flow_send_packet(struct ud_flow *flow, size_t len);
void ud_flow_post_sends(struct ud_flow *flow);
