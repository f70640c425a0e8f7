#include "rdma/setup/qp_quota.h"

#include "base/cleanup.h"
#include "base/clock.h"

void qp_quota_init(struct qp_quota *quota, struct budget *pin_budget)
{
    *quota = (struct qp_quota){.pin_budget = pin_budget, .mutex = PTHREAD_MUTEX_INITIALIZER};
    list_init(&quota->holders);
    list_init(&quota->waiters);
}

/* These functions require the mutex. */

static void notify_entry(struct qp_quota_entry *entry)
{
    message_queue_post(entry->message_queue, &entry->notification);
}

static void cancel_notification(struct qp_quota_entry *entry)
{
    message_queue_cancel(entry->message_queue, &entry->notification);
}

static void set_state(struct qp_quota *quota, struct qp_quota_entry *entry,
                      enum qp_quota_state state, size_t bytes)
{
    list_remove(&entry->node);
    quota->reserved_bytes -= entry->state == QP_QUOTA_WAITING ? entry->bytes : 0;
    quota->releasing_bytes -= entry->state == QP_QUOTA_RELEASING ? entry->bytes : 0;
    entry->state = state;
    entry->bytes = bytes;
    quota->reserved_bytes += state == QP_QUOTA_WAITING ? bytes : 0;
    quota->releasing_bytes += state == QP_QUOTA_RELEASING ? bytes : 0;
    if (state == QP_QUOTA_WAITING || state == QP_QUOTA_HELD)
        list_append(state == QP_QUOTA_WAITING ? &quota->waiters : &quota->holders, &entry->node);
}

/* Returns how much of `bytes` would still be missing after all pending releases. */
static size_t get_shortfall_bytes(const struct qp_quota *quota, size_t bytes)
{
    size_t available_bytes = budget_get_available(quota->pin_budget) + quota->releasing_bytes;
    return max(bytes + quota->reserved_bytes, available_bytes) - available_bytes;
}

static bool is_preemptible(const struct qp_quota_entry *holder, uint64_t load_bytes,
                           uint64_t now_ms)
{
    uint64_t held_load = holder->load_bytes;
    if (held_load == QP_QUOTA_MAX_PRIORITY || load_bytes == QP_QUOTA_MAX_PRIORITY)
        return held_load != QP_QUOTA_MAX_PRIORITY;
    return load_bytes >= TRANSPORT_BUSY_BYTES && load_bytes / QP_QUOTA_PREEMPT_RATIO >= held_load &&
           (held_load < TRANSPORT_BUSY_BYTES ||
            now_ms - holder->held_since_ms >= QP_QUOTA_MIN_HOLD_MS);
}

static bool can_preempt(const struct qp_quota *quota, size_t bytes, uint64_t load_bytes,
                        uint64_t now_ms)
{
    size_t preemptible_bytes = 0;
    if (bytes > 0 && load_bytes < TRANSPORT_BUSY_BYTES)
        return false;
    list_for_each (node, &quota->holders) {
        const struct qp_quota_entry *holder = container_of(node, struct qp_quota_entry, node);
        preemptible_bytes += is_preemptible(holder, load_bytes, now_ms) ? holder->bytes : 0;
    }
    return preemptible_bytes >= bytes;
}

/* Returns nullptr only if the holders' loads have risen since can_preempt(). */
static struct qp_quota_entry *find_least_loaded(const struct qp_quota *quota, uint64_t load_bytes,
                                                uint64_t now_ms)
{
    struct qp_quota_entry *least_loaded = nullptr;
    list_for_each (node, &quota->holders) {
        struct qp_quota_entry *holder = container_of(node, struct qp_quota_entry, node);
        if (is_preemptible(holder, load_bytes, now_ms) &&
            (least_loaded == nullptr || holder->load_bytes < least_loaded->load_bytes))
            least_loaded = holder;
    }
    return least_loaded;
}

static bool preempt_holders(struct qp_quota *quota, size_t bytes, uint64_t load_bytes)
{
    uint64_t now_ms = clock_now_ms();
    if (!can_preempt(quota, get_shortfall_bytes(quota, bytes), load_bytes, now_ms))
        return false;
    while (get_shortfall_bytes(quota, bytes) > 0) {
        struct qp_quota_entry *least_loaded = find_least_loaded(quota, load_bytes, now_ms);
        if (least_loaded == nullptr)
            return false;
        set_state(quota, least_loaded, QP_QUOTA_RELEASING, least_loaded->bytes);
        notify_entry(least_loaded);
        if (load_bytes != QP_QUOTA_MAX_PRIORITY)
            quota->cooldown_end_ms = now_ms + QP_QUOTA_COOLDOWN_MS;
    }
    return true;
}

/* These functions lock the mutex. */

bool qp_quota_has_free_bytes(struct qp_quota *quota, size_t bytes)
{
    LOCK_GUARD(&quota->mutex);
    return bytes + quota->reserved_bytes <= budget_get_available(quota->pin_budget);
}

bool qp_quota_can_admit(struct qp_quota *quota, size_t bytes, uint64_t load_bytes, bool is_retry)
{
    LOCK_GUARD(&quota->mutex);
    uint64_t now_ms = clock_now_ms(); /* read under the mutex, so no `held_since_ms` exceeds it */
    if (is_retry && load_bytes < TRANSPORT_BUSY_BYTES && now_ms < quota->cooldown_end_ms)
        return false;
    return can_preempt(quota, get_shortfall_bytes(quota, bytes), load_bytes, now_ms);
}

bool qp_quota_request(struct qp_quota_entry *entry, size_t bytes)
{
    struct qp_quota *quota = entry->quota;
    LOCK_GUARD(&quota->mutex);
    set_state(quota, entry, QP_QUOTA_NONE, 0);
    if (!preempt_holders(quota, bytes, entry->load_bytes)) {
        cancel_notification(entry); /* one for an earlier request would appear as a preemption */
        return false;
    }
    set_state(quota, entry, QP_QUOTA_WAITING, bytes);
    if (quota->releasing_bytes == 0) /* another worker has just released enough */
        notify_entry(entry);
    return true;
}

void qp_quota_mark_held(struct qp_quota_entry *entry, size_t bytes)
{
    LOCK_GUARD(&entry->quota->mutex);
    cancel_notification(entry);
    set_state(entry->quota, entry, QP_QUOTA_HELD, bytes);
    entry->held_since_ms = clock_now_ms();
}

void qp_quota_start_release(struct qp_quota_entry *entry)
{
    LOCK_GUARD(&entry->quota->mutex);
    cancel_notification(entry);
    bool has_bytes = entry->state == QP_QUOTA_HELD || entry->state == QP_QUOTA_RELEASING;
    set_state(entry->quota, entry, has_bytes ? QP_QUOTA_RELEASING : QP_QUOTA_NONE, entry->bytes);
}

void qp_quota_finish_release(struct qp_quota_entry *entry)
{
    LOCK_GUARD(&entry->quota->mutex);
    set_state(entry->quota, entry, QP_QUOTA_NONE, 0);
    list_for_each (node, &entry->quota->waiters)
        notify_entry(container_of(node, struct qp_quota_entry, node));
}

static bool is_waiting(struct qp_quota_entry *entry)
{
    LOCK_GUARD(&entry->quota->mutex);
    return entry->state == QP_QUOTA_WAITING;
}

static void on_notification(struct message *message)
{
    struct qp_quota_entry *entry = container_of(message, struct qp_quota_entry, notification);
    if (is_waiting(entry))
        entry->on_available(entry);
    else
        entry->on_preempted(entry);
}

void qp_quota_entry_init(struct qp_quota_entry *entry, struct qp_quota *quota,
                         struct message_queue *message_queue, uint64_t load_bytes)
{
    entry->quota = quota;
    entry->message_queue = message_queue;
    entry->state = QP_QUOTA_NONE;
    entry->load_bytes = load_bytes;
    list_init(&entry->node);
    message_init(&entry->notification, on_notification);
}
