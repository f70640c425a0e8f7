/* rdma/ud/ud_qp.h: the UD queue pair that all of a worker's links on one port share, with its send
 * and receive buffers. It demultiplexes packets by flow id. Call only from the worker. */
#pragma once
#include "base/hash.h"
#include "base/list.h"
#include "rdma/common/qp_params.h"
#include "rdma/verbs/queue_pair.h"

/* The largest MTU. A datagram longer than its receive slot would put the queue pair in error. */
constexpr int UD_MAX_PACKET_BYTES = 4096;

struct device_manager;
struct ud_qp;
struct ud_qp_entry;

/* A callback may detach any entry. Only on_detached may call ud_qp_unref(). */
struct ud_qp_events {
    void (*on_ready)(struct ud_qp_entry *entry);
    /* `bytes` are unauthenticated. The callee may modify them until it returns. */
    void (*on_packet)(struct ud_qp_entry *entry, uint8_t *bytes, size_t len);
    /* ud_qp_reserve_packet() can be retried. */
    void (*on_writable)(struct ud_qp_entry *entry);
    void (*on_failed)(struct ud_qp_entry *entry, const struct error *err);
    /* Follows ud_qp_detach(), once no outstanding send references the entry's address handle. */
    void (*on_detached)(struct ud_qp_entry *entry);
};

/* One flow's attachment to the queue pair. Read-only outside ud_qp.c. */
struct ud_qp_entry {
    const struct ud_qp_events *events;
    struct ud_qp *ud_qp;
    uint64_t flow_id; /* random and nonzero; the peer starts each packet with it */
    struct hash_node flow_id_node;
    struct list node, waiting_node;
    uint64_t last_send_count; /* send_queue_count_added() after its last send, or 0 */
};

/* Returns an empty set for the UD queue pairs of one worker, or nullptr. Borrows `manager`. */
struct ud_qp_set *ud_qp_set_new(struct device_manager *manager);

/* Starts teardown. Call after every entry is detached, and before device_manager_free(). After
 * that, release `set` with free(). */
void ud_qp_set_stop(struct ud_qp_set *set);

/* Attaches `entry` to the queue pair of `port`, which is created on demand. on_ready or on_failed
 * follows, possibly within this call. On failure, such as a port without UD, `entry` is unused. */
[[nodiscard]] bool ud_qp_attach(struct ud_qp_set *set, const struct rdma_port *port,
                                struct ud_qp_entry *entry, const struct ud_qp_events *events,
                                struct error *err);

/* Only on_detached runs afterwards, possibly within this call. */
void ud_qp_detach(struct ud_qp_entry *entry);

/* Drops an entry's reference. Call after on_detached, once its address handle is destroyed. */
void ud_qp_unref(struct ud_qp *ud_qp);

/* The functions below require on_ready. */

/* Sets `qp_number`, `pkey`, `qkey` and `flow_id` in `params`. */
void ud_qp_fill_params(const struct ud_qp_entry *entry, struct qp_params *params);

const struct queue_pair *ud_qp_get_queue_pair(const struct ud_qp *ud_qp);

/* Returns a buffer of UD_MAX_PACKET_BYTES for the next ud_qp_send_packet(). Returns nullptr if the
 * send queue is full; on_writable then follows. */
uint8_t *ud_qp_reserve_packet(struct ud_qp_entry *entry);
void ud_qp_send_packet(struct ud_qp_entry *entry, const struct send_target *target, size_t len);

/* Posts the queued packets, and adds their number to *posted_count. on_failed may run within. */
void ud_qp_post_sends(struct ud_qp *ud_qp, uint64_t *posted_count);
