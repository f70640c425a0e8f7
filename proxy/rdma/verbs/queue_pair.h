/* rdma/verbs/queue_pair.h: an RC or UD queue pair with its protection domain, registered memory,
 * receive slots and send queue. One thread at a time may use it. */
#pragma once
#include "rdma/common/qp_params.h"
#include "rdma/verbs/cq_group.h"
#include "rdma/verbs/send_queue.h"

enum queue_pair_type {
    QUEUE_PAIR_RC,
    QUEUE_PAIR_UD
};

/* Zero-initialize it. Read-only outside queue_pair.c. */
struct queue_pair {
    struct ibv_pd *pd; /* never shared, so that no other peer can use its rkeys */
    struct ibv_qp *qp;
    struct cq_member *cq_member;
    struct send_queue *send_queue;
    struct memory_region memory; /* starts with the receive slots; the remainder is the owner's */
    uint32_t number, inline_bytes;
    uint32_t recv_depth, slot_bytes;
    uint16_t pkey_index;
};

/* The path to one peer. The pointers are borrowed. An address handle needs only `port`, `remote`
 * and `negotiated`. */
struct queue_pair_path {
    const struct rdma_port *port;
    const struct qp_params *local, *remote;
    struct qp_negotiated_params negotiated;
    uint16_t pkey_index;
    unsigned rnr_retries;
};

static inline uint8_t *queue_pair_get_recv_slot(const struct queue_pair *pair, uint32_t slot)
{
    return pair->memory.slice.memory + (size_t)slot * pair->slot_bytes;
}

/* Posts the slots of 1 to CQ_POLL_BATCH_SIZE `completions` again. Returns 0 or an errno value. */
[[nodiscard]] int queue_pair_post_receives(const struct queue_pair *pair,
                                           const struct recv_completion *completions, size_t count);

/* The functions below block, so call them from a blocking task: on RoCE, resolving a peer that does
 * not answer ARP takes a second. After a failure, only queue_pair_destroy() may follow. */

/* Creates `pair` in the RESET state on the CQs of `member`, and registers `memory_bytes` of new
 * memory for it. */
[[nodiscard]] bool queue_pair_create(struct queue_pair *pair, enum queue_pair_type type,
                                     struct cq_member *member, size_t memory_bytes,
                                     uint32_t slot_bytes, struct error *err);

/* Moves an RC queue pair to INIT, and posts all receive slots. */
[[nodiscard]] bool queue_pair_start_rc(struct queue_pair *pair, const struct rdma_port *port,
                                       uint16_t pkey_index, bool allows_remote_write,
                                       struct error *err);

/* Moves an RC queue pair from INIT to RTS. On iWARP, use cm.h instead. */
[[nodiscard]] bool queue_pair_connect(struct queue_pair *pair, const struct queue_pair_path *path,
                                      struct error *err);

/* Moves a UD queue pair to RTS, and posts all receive slots. */
[[nodiscard]] bool queue_pair_start_ud(struct queue_pair *pair, const struct rdma_port *port,
                                       uint16_t pkey_index, uint32_t qkey, struct error *err);

/* Returns an address handle that the caller owns, or nullptr. A failure leaves `pair` usable. */
struct ibv_ah *queue_pair_create_ah(const struct queue_pair *pair,
                                    const struct queue_pair_path *path, struct error *err);
void queue_pair_destroy_ah(struct ibv_ah *ah);

/* Destroys only the ibv_qp, without waiting for a flush that may never come. Afterwards the device
 * references no memory and no address handle. Idempotent. */
void queue_pair_stop(struct queue_pair *pair);

/* Stops `pair` and frees its resources. Every address handle and other memory region in its
 * protection domain must have been destroyed. */
void queue_pair_destroy(struct queue_pair *pair);
