/* rdma/setup/qp_quota.h: allocates RC queue pairs when max_pinned cannot cover every link. A link
 * with a high `load_bytes` preempts the link with the lowest, on any worker.
 *
 * A process has one struct qp_quota, which is thread-safe. Use an entry only from the worker that
 * runs its message queue.
 *
 *   NONE ─▶ WAITING ─▶ HELD ─▶ RELEASING ─▶ NONE     (WAITING is skipped if memory is free)
 */
#pragma once
#include "base/budget.h"
#include "event/message_queue.h"
#include "transport/transport.h"

#include <pthread.h>

/* To prevent flapping, a link preempts another only if it has this many times the load. */
constexpr int QP_QUOTA_PREEMPT_RATIO = 4;

/* A busy link cannot be preempted until it has held its queue pair for this long. */
constexpr int QP_QUOTA_MIN_HOLD_MS = 5000;

/* After a preemption, links that are not busy do not retry for this long: the peer of the
 * preempting link may have rejected its offer, and that link must find the memory still free. */
constexpr int QP_QUOTA_COOLDOWN_MS = 30000;

/* The `load_bytes` of the shared UD queue pair. It preempts any link, and is never preempted. */
constexpr uint64_t QP_QUOTA_MAX_PRIORITY = UINT64_MAX;

struct qp_quota {
    struct budget *pin_budget;
    pthread_mutex_t mutex; /* also protects the entries */
    struct list holders, waiters;
    size_t reserved_bytes;  /* the sum over WAITING entries */
    size_t releasing_bytes; /* the sum over RELEASING entries */
    uint64_t cooldown_end_ms;
};

enum qp_quota_state {
    QP_QUOTA_NONE,
    QP_QUOTA_WAITING,
    QP_QUOTA_HELD,
    QP_QUOTA_RELEASING
};

struct qp_quota_entry {
    /* Memory may have become free: acquire it from the budget, or request it again. */
    void (*on_available)(struct qp_quota_entry *entry);
    /* The owner must release its memory. */
    void (*on_preempted)(struct qp_quota_entry *entry);
    _Atomic uint64_t load_bytes; /* as in struct transport; the owner keeps it up to date */

    /* Private to qp_quota.c. */
    struct qp_quota *quota;
    struct message_queue *message_queue;
    struct message notification;
    struct list node;
    enum qp_quota_state state;
    size_t bytes;
    uint64_t held_since_ms;
};

void qp_quota_init(struct qp_quota *quota, struct budget *pin_budget);

/* Returns whether `bytes` are free and not reserved for a waiting entry. */
bool qp_quota_has_free_bytes(struct qp_quota *quota, size_t bytes);

/* Returns whether qp_quota_request() would succeed. `is_retry`, for a link that was rejected
 * before, applies the cooldown too. */
bool qp_quota_can_admit(struct qp_quota *quota, size_t bytes, uint64_t load_bytes, bool is_retry);

/* Sets all fields but the callbacks, which run from `message_queue`. */
void qp_quota_entry_init(struct qp_quota_entry *entry, struct qp_quota *quota,
                         struct message_queue *message_queue, uint64_t load_bytes);

/* Preempts enough holders to free `bytes`; on_available follows. If that is impossible, returns
 * false and no callback runs. A waiting entry may request again. */
[[nodiscard]] bool qp_quota_request(struct qp_quota_entry *entry, size_t bytes);

/* Records that the owner has acquired `bytes` from the budget, and can be preempted. */
void qp_quota_mark_held(struct qp_quota_entry *entry, size_t bytes);

/* Cancels a request, or records that the held bytes will soon be free. No further callback runs. */
void qp_quota_start_release(struct qp_quota_entry *entry);

/* Call after qp_quota_start_release(), once the bytes are back in the budget. Notifies waiters. */
void qp_quota_finish_release(struct qp_quota_entry *entry);
