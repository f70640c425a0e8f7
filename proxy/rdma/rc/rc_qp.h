/* rdma/rc/rc_qp.h: one RC transport's queue pair and memory regions, from port selection to
 * teardown. Blocking verbs calls run in a serial queue. Call only from the worker.
 *
 *   AWAITING_ADMISSION ─▶ CREATING ─▶ AWAITING_ANSWER ─▶ CONNECTING ─▶ CONNECTED
 *                             └────────── responder ─────────▶┘
 */
#pragma once
#include "rdma/setup/qp_setup.h"
#include "rdma/verbs/queue_pair.h"

/* Holds a header-only message with its AEAD tag. */
constexpr size_t RC_QP_HEADER_STRIDE = 64;

struct rc_qp;

/* What the data path uses. Valid from on_connected until rc_qp_close(). */
struct rc_qp_resources {
    const struct queue_pair *pair;
    struct mr_slice headers; /* RC_QP_HEADER_STRIDE bytes for each send queue entry */
    struct mr_slice staging; /* REPLAY_MEMORY_MIN bytes */
};

/* A request for an additional memory region, while the link is busy. */
struct mr_params {
    uint8_t *memory; /* or nullptr to map new memory */
    size_t requested_bytes, min_bytes;
    bool allows_remote_write;
    /* `region` is nullptr on failure. Its size is a power of two that the pin budget allows. */
    void (*on_done)(void *user, const struct mr_slice *region);
    void *user;
};

/* Returns the pinned memory that each queue pair needs, without additional regions. */
size_t rc_qp_get_pinned_bytes(const struct device_manager *manager);

/* Starts connection setup, and references the transport's replay log. `events` receive `user`, and
 * must not close the queue pair. No callback runs within this call. Returns nullptr on failure. */
struct rc_qp *rc_qp_open(const struct qp_setup_args *args, const struct cq_member_events *events,
                         void *user, struct error *err);

/* No further callback runs. A blocking task destroys the queue pair and all its regions. */
void rc_qp_close(struct rc_qp *rc_qp);

/* For the initiator. Returns false if `answer` is unexpected or unusable. */
[[nodiscard]] bool rc_qp_connect(struct rc_qp *rc_qp, struct cursor answer, struct error *err);

/* Updates the load by which qp_quota.h selects a link to preempt. */
void rc_qp_set_load(struct rc_qp *rc_qp, uint64_t load_bytes);

struct qp_setup *rc_qp_get_setup(struct rc_qp *rc_qp);
const struct rc_qp_resources *rc_qp_get_resources(const struct rc_qp *rc_qp);

/* Returns the size that a region of `requested_bytes` would get from the pin budget now. */
size_t rc_qp_get_region_bytes(const struct rc_qp *rc_qp, size_t requested_bytes);

/* Returns false when out of memory. Otherwise `params->on_done` runs later, unless rc_qp_close()
 * is called first. Registrations and deregistrations run in the order of the calls. */
[[nodiscard]] bool rc_qp_register_region(struct rc_qp *rc_qp, const struct mr_params *params);

/* No outstanding work request may reference `region`. */
void rc_qp_deregister_region(const struct mr_slice *region);
