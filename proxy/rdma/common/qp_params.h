/* rdma/common/qp_params.h: the queue pair parameters that the initiator sends in its offer and the
 * responder in its answer. */
#pragma once
#include "base/cursor.h"
#include "rdma/common/port.h"
#include "rdma/common/settings.h"

constexpr int QP_PARAMS_SLOTS_MIN = 8;
constexpr int QP_PARAMS_SLOTS_MAX = 1024;
constexpr size_t QP_PARAMS_SLOT_BYTES_MIN = KIB(8);
constexpr size_t QP_PARAMS_SLOT_BYTES_MAX = MIB(1);
constexpr int QP_PARAMS_MTU_MIN = 256;
constexpr int QP_PARAMS_TOKEN_SIZE = 16;

/* An RC queue pair has this many receive slots beyond `slots`. Only header-only messages may use
 * them, so that payload never blocks an ack. */
constexpr uint32_t RC_RESERVED_SLOTS = 4;

struct qp_params {
    struct rdma_address address;
    uint32_t qp_number, initial_psn;
    uint32_t mtu_bytes, slots, slot_bytes;
    uint8_t dscp, service_level, retries;
    uint8_t ack_timeout; /* 4.096 us * 2^ack_timeout */
    bool bulk;           /* supports RDMA WRITE */
    bool needs_grh;
    uint16_t pkey, fallback_pkey; /* an offer may have both; an answer has the selected pkey */

    /* Only in an answer on iWARP. */
    uint16_t listener_port;
    uint8_t token[QP_PARAMS_TOKEN_SIZE];

    /* Only for UD. */
    uint32_t qkey;
    uint64_t flow_id; /* 0 for RC */
};

/* The values that both directions use. */
struct qp_negotiated_params {
    unsigned mtu_bytes;
    uint8_t dscp, service_level, ack_timeout, retries;
    bool uses_grh;
};

/* Returns the parameters that are known before the queue pair exists. */
struct qp_params qp_params_from_settings(const struct rdma_settings *settings,
                                         const struct rdma_port *port);

struct qp_negotiated_params qp_params_negotiate(const struct qp_params *offer,
                                                const struct qp_params *answer);

void qp_params_encode(const struct qp_params *params, struct writer *out);

/* Skips unknown fields. Returns false if `in` is truncated or a value is out of range. */
[[nodiscard]] bool qp_params_decode(struct cursor in, struct qp_params *out, struct error *err);
