#include "rdma/ud/ud_qp.h"

#include "base/clock.h"
#include "base/random.h"
#include "rdma/common/pin_budget.h"
#include "rdma/setup/qp_admission.h"
#include "rdma/ud/ud_packet.h"
#include "rdma/verbs/partition.h"

#include <errno.h>
#include <event2/event.h>
#include <stdlib.h>

/* Every UD receive starts with space for a global route header. */
constexpr int GRH_SIZE = 40;
constexpr int SLOT_SIZE = UD_MAX_PACKET_BYTES + 64;

/* 2^n - 1, because providers add one CQ entry and then round up to a power of two. */
constexpr int MAX_RECV_DEPTH = 511;
constexpr int SIZE_CLASS_COUNT = 5; /* each class has half the depth of the previous one */
constexpr int RECEIVES_PER_SEND = 4;

/* The UD queue pairs of all workers and ports use at most this fraction of the pin budget. */
constexpr int BUDGET_DIVISOR = 3;

/* Creating a queue pair may preempt links, so an unused one outlives a link's retry interval. */
constexpr int LINGER_MS = 10000;

/* For the same reason, creation is not retried for this long after it has failed on a device. */
constexpr int CREATE_BACKOFF_MS = 60000;

/* A UD send completes without the peer, so this long without a completion is a device fault. */
constexpr int SEND_TIMEOUT_MS = 2000;

/* A Q_Key with the top bit set needs privileges. */
constexpr int QKEY_MASK = 0x7fffffff;

enum ud_qp_state {
    UD_QP_AWAITING_ADMISSION,
    UD_QP_CREATING,
    UD_QP_READY,
    UD_QP_STOPPING, /* the entries have failed, and the ibv_qp is being destroyed */
    UD_QP_STOPPED
};

struct ud_qp_set {
    struct device_manager *device_manager;
    struct cq_group_set size_classes[SIZE_CLASS_COUNT]; /* in descending order of depth */
    struct list queue_pairs;
};

struct ud_qp {
    struct list node;
    struct ud_qp_set *set;
    struct cq_group_set *cq_groups;
    enum ud_qp_state state;
    struct rdma_port port;
    struct qp_admission admission;
    struct event *linger_timer;
    struct hash_table entries_by_flow_id;
    struct list entries;       /* attached, and not failed */
    struct list waiting;       /* entries that wait for a free send slot */
    struct list detaching;     /* detached entries with outstanding sends */
    size_t ref_count;          /* one for each entry until ud_qp_unref() */
    uint64_t send_deadline_ms; /* for the next send completion, or 0 if none is outstanding */
    uint32_t qkey;

    /* The running blocking task owns these. */
    struct blocking_task task;
    bool is_created;
    struct error err;
    struct queue_pair pair; /* its memory has the receive slots, then the send slots */
    struct partition partition;
};

static struct ud_qp_entry *entry_from_node(struct list *node)
{
    return container_of(node, struct ud_qp_entry, node);
}

static size_t get_memory_bytes(const struct cq_group_set *group_set)
{
    return ((size_t)group_set->recv_depth + group_set->send_depth) * SLOT_SIZE;
}

static struct ud_qp *ud_qp_from_task(struct blocking_task *task)
{
    return container_of(task, struct ud_qp, task);
}

/* Blocking tasks */

static void create_queue_pair(struct blocking_task *task)
{
    struct ud_qp *ud_qp = ud_qp_from_task(task);
    struct error *err = &ud_qp->err;
    ud_qp->is_created =
        queue_pair_create(&ud_qp->pair, QUEUE_PAIR_UD, ud_qp->admission.cq_member,
                          get_memory_bytes(ud_qp->cq_groups), SLOT_SIZE, err) &&
        partition_select(&ud_qp->port, ud_qp->set->device_manager->settings.pkey,
                         &(struct qp_params){}, &ud_qp->partition, err) &&
        queue_pair_start_ud(&ud_qp->pair, &ud_qp->port, ud_qp->partition.index, ud_qp->qkey, err);
}

static void stop_queue_pair(struct blocking_task *task)
{
    queue_pair_stop(&ud_qp_from_task(task)->pair);
}

static void destroy_queue_pair(struct blocking_task *task)
{
    queue_pair_destroy(&ud_qp_from_task(task)->pair);
}

static void start_task(struct ud_qp *ud_qp, void (*run)(struct blocking_task *),
                       void (*on_done)(struct blocking_task *))
{
    ud_qp->task = (struct blocking_task){.run = run, .on_done = on_done};
    blocking_pool_submit(ud_qp->cq_groups->blocking_pool, &ud_qp->task);
}

/* Teardown. Address handles can be destroyed only after the ibv_qp has stopped using them, and the
 * protection domain only after the address handles. */

static void on_destroyed(struct blocking_task *task)
{
    struct ud_qp *ud_qp = ud_qp_from_task(task);
    qp_admission_deinit(&ud_qp->admission);
    event_free(ud_qp->linger_timer);
    free(ud_qp);
}

void ud_qp_unref(struct ud_qp *ud_qp)
{
    struct timeval linger = timeval_from_ms(LINGER_MS);
    if (--ud_qp->ref_count > 0)
        return;
    if (ud_qp->state == UD_QP_STOPPED)
        start_task(ud_qp, destroy_queue_pair, on_destroyed);
    else if (ud_qp->state != UD_QP_STOPPING)
        (void)evtimer_add(ud_qp->linger_timer, &linger);
}

static void complete_detaches(struct ud_qp *ud_qp, uint64_t completed)
{
    list_for_each_safe (node, &ud_qp->detaching) {
        if (entry_from_node(node)->last_send_count > completed)
            continue;
        list_remove(node);
        entry_from_node(node)->events->on_detached(entry_from_node(node));
    }
}

static void on_stopped(struct blocking_task *task)
{
    struct ud_qp *ud_qp = ud_qp_from_task(task);
    ud_qp->state = UD_QP_STOPPED;
    ud_qp->ref_count++;
    complete_detaches(ud_qp, UINT64_MAX);
    ud_qp_unref(ud_qp);
}

static void stop_ud_qp(struct ud_qp *ud_qp, const struct error *err)
{
    if (ud_qp->state == UD_QP_STOPPING || ud_qp->state == UD_QP_STOPPED)
        return;
    bool is_creating = ud_qp->state == UD_QP_CREATING;
    ud_qp->state = UD_QP_STOPPING;
    list_remove(&ud_qp->node);
    evtimer_del(ud_qp->linger_timer);
    qp_admission_detach(&ud_qp->admission);
    if (!is_creating) /* otherwise on_created() starts this task */
        start_task(ud_qp, stop_queue_pair, on_stopped);
    for (struct list *node; (node = list_pop(&ud_qp->entries)) != nullptr;)
        entry_from_node(node)->events->on_failed(entry_from_node(node), err);
}

static void fail_ud_qp(struct ud_qp *ud_qp, int code, const char *reason)
{
    struct error err;
    error_set(&err, code, "%s", reason);
    stop_ud_qp(ud_qp, &err);
}

static void on_linger_timeout(evutil_socket_t, short, void *user)
{
    fail_ud_qp(user, 0, "the UD queue pair is unused");
}

/* Completions */

static struct ud_qp_entry *find_entry(const struct ud_qp *ud_qp, uint64_t flow_id)
{
    struct hash_node *node = hash_table_find_first(&ud_qp->entries_by_flow_id, flow_id);
    return node != nullptr ? container_of(node, struct ud_qp_entry, flow_id_node) : nullptr;
}

static size_t on_recv_completions(void *user, const struct recv_completion *completions,
                                  size_t count, size_t *delivered_bytes)
{
    struct ud_qp *ud_qp = user;
    size_t handled = 0;
    for (;
         handled < count && *delivered_bytes < CQ_POLL_BUDGET_BYTES && ud_qp->state == UD_QP_READY;
         handled++) {
        uint8_t *bytes =
            queue_pair_get_recv_slot(&ud_qp->pair, completions[handled].slot) + GRH_SIZE;
        size_t len = min(max(completions[handled].len, GRH_SIZE), SLOT_SIZE) - GRH_SIZE;
        struct ud_qp_entry *entry = find_entry(ud_qp, ud_packet_peek_flow_id(bytes, len));
        if (entry != nullptr)
            entry->events->on_packet(entry, bytes, len);
        *delivered_bytes += len;
    }
    if (ud_qp->state != UD_QP_READY)
        return count;
    int code = queue_pair_post_receives(&ud_qp->pair, completions, handled);
    if (code != 0)
        fail_ud_qp(ud_qp, code, "cannot post a receive");
    return handled;
}

/* Notifies waiting entries in FIFO order. An entry waits again only if the queue is full. */
static void on_send_completion(void *user, uint32_t wr_number)
{
    struct ud_qp *ud_qp = user;
    struct send_queue *queue = ud_qp->pair.send_queue;
    (void)send_queue_complete(queue, wr_number);
    bool is_idle = send_queue_count_completed(queue) == send_queue_count_added(queue);
    ud_qp->send_deadline_ms = is_idle ? 0 : clock_now_ms() + SEND_TIMEOUT_MS;
    while (send_queue_count_free(queue) > 0 && !list_is_empty(&ud_qp->waiting)) {
        struct ud_qp_entry *entry =
            container_of(ud_qp->waiting.next, struct ud_qp_entry, waiting_node);
        list_remove(&entry->waiting_node);
        entry->events->on_writable(entry);
    }
    complete_detaches(ud_qp, send_queue_count_completed(queue));
}

static bool needs_send_completion(void *user)
{
    const struct ud_qp *ud_qp = user;
    return !list_is_empty(&ud_qp->waiting) || !list_is_empty(&ud_qp->detaching);
}

static void on_fault(void *user, const char *reason)
{
    fail_ud_qp(user, 0, reason);
}

/* Creation */

static void on_created(struct blocking_task *task)
{
    struct ud_qp *ud_qp = ud_qp_from_task(task);
    if (ud_qp->state == UD_QP_STOPPING) {
        start_task(ud_qp, stop_queue_pair, on_stopped);
        return;
    }
    if (ud_qp->pair.pd != nullptr && ud_qp->pair.qp == nullptr) {
        struct rdma_device *device = ud_qp->port.device;
        bool is_permanent = ud_qp->err.code == EOPNOTSUPP || ud_qp->err.code == EINVAL;
        device->ud_failure.code = ud_qp->err.code;
        device->ud_failure.until_ms =
            is_permanent ? UINT64_MAX : clock_now_ms() + CREATE_BACKOFF_MS;
    }
    ud_qp->state = UD_QP_READY;
    if (!ud_qp->is_created ||
        !cq_member_start(ud_qp->admission.cq_member, ud_qp->pair.qp, &ud_qp->err)) {
        struct error err = ud_qp->err;
        stop_ud_qp(ud_qp, &err);
        return;
    }
    struct list unnotified;
    list_init(&unnotified);
    list_splice(&unnotified, &ud_qp->entries);
    for (struct list *node; (node = list_pop(&unnotified)) != nullptr;) {
        list_append(&ud_qp->entries, node);
        entry_from_node(node)->events->on_ready(entry_from_node(node));
    }
}

static void on_admitted(struct qp_admission *admission)
{
    struct ud_qp *ud_qp = container_of(admission, struct ud_qp, admission);
    ud_qp->state = UD_QP_CREATING;
    start_task(ud_qp, create_queue_pair, on_created);
}

static void on_rejected(struct qp_admission *admission, bool, const struct error *err)
{
    stop_ud_qp(container_of(admission, struct ud_qp, admission), err);
}

static struct cq_group_set *select_size_class(struct ud_qp_set *set)
{
    const struct device_manager *manager = set->device_manager;
    size_t qp_count = max(manager->settings.workers, 1) * max(manager->port_count, 1);
    size_t max_bytes = manager->quota->pin_budget->limit / BUDGET_DIVISOR / qp_count;
    size_t index = 0;
    while (index < SIZE_CLASS_COUNT - 1 && get_memory_bytes(&set->size_classes[index]) > max_bytes)
        index++;
    return &set->size_classes[index];
}

static struct ud_qp *ud_qp_new(struct ud_qp_set *set, const struct rdma_port *port)
{
    struct ud_qp *ud_qp = calloc(1, sizeof *ud_qp);
    if (ud_qp == nullptr)
        return nullptr;
    ud_qp->cq_groups = select_size_class(set);
    ud_qp->linger_timer = evtimer_new(ud_qp->cq_groups->loop->base, on_linger_timeout, ud_qp);
    if (ud_qp->linger_timer == nullptr) {
        free(ud_qp);
        return nullptr;
    }
    ud_qp->set = set;
    ud_qp->port = *port;
    random_fill_bytes(&ud_qp->qkey, sizeof ud_qp->qkey);
    ud_qp->qkey &= QKEY_MASK;
    list_init(&ud_qp->entries);
    list_init(&ud_qp->waiting);
    list_init(&ud_qp->detaching);
    list_append(&set->queue_pairs, &ud_qp->node);
    return ud_qp;
}

static void request_admission(struct ud_qp *ud_qp)
{
    static const struct cq_member_events member_events = {
        .on_recv_completions = on_recv_completions,
        .on_send_completion = on_send_completion,
        .needs_send_completion = needs_send_completion,
        .on_fault = on_fault};
    static const struct qp_admission_events events = {.on_admitted = on_admitted,
                                                      .on_rejected = on_rejected};
    struct cq_group_set *group_set = ud_qp->cq_groups;
    struct cq_member_params params = {
        .device = ud_qp->port.device,
        .port = ud_qp->port.number,
        .pinned_bytes = pin_estimate_qp_bytes(group_set->send_depth, group_set->recv_depth,
                                              get_memory_bytes(group_set)),
        .events = &member_events,
        .user = ud_qp};
    qp_admission_start(&ud_qp->admission, ud_qp->set->device_manager, group_set, &params,
                       QP_QUOTA_MAX_PRIORITY, &events);
}

/* Entries */

static struct ud_qp *find_ud_qp(const struct ud_qp_set *set, const struct rdma_port *port)
{
    list_for_each (node, &set->queue_pairs) {
        struct ud_qp *ud_qp = container_of(node, struct ud_qp, node);
        if (ud_qp->port.device == port->device && ud_qp->port.number == port->number)
            return ud_qp;
    }
    return nullptr;
}

static void add_entry(struct ud_qp *ud_qp, struct ud_qp_entry *entry,
                      const struct ud_qp_events *events)
{
    *entry = (struct ud_qp_entry){.events = events, .ud_qp = ud_qp};
    while (entry->flow_id == 0 || find_entry(ud_qp, entry->flow_id) != nullptr)
        random_fill_bytes(&entry->flow_id, sizeof entry->flow_id);
    hash_table_insert(&ud_qp->entries_by_flow_id, &entry->flow_id_node, entry->flow_id);
    list_init(&entry->waiting_node);
    list_append(&ud_qp->entries, &entry->node);
    ud_qp->ref_count++;
    evtimer_del(ud_qp->linger_timer);
}

static bool has_send_timed_out(const struct ud_qp *ud_qp)
{
    return !list_is_empty(&ud_qp->detaching) && ud_qp->send_deadline_ms != 0 &&
           ud_qp->send_deadline_ms <= clock_now_ms();
}

bool ud_qp_attach(struct ud_qp_set *set, const struct rdma_port *port, struct ud_qp_entry *entry,
                  const struct ud_qp_events *events, struct error *err)
{
    if (port->address.fabric == RDMA_IWARP)
        return error_set(err, 0, "iWARP has no datagrams");
    if (clock_now_ms() < port->device->ud_failure.until_ms)
        return error_set(err, port->device->ud_failure.code, "cannot create a UD queue pair");
    struct ud_qp *found = find_ud_qp(set, port);
    if (found != nullptr && has_send_timed_out(found)) {
        fail_ud_qp(found, 0, "the sends of the UD queue pair do not complete");
        found = nullptr;
    }
    struct ud_qp *ud_qp = found != nullptr ? found : ud_qp_new(set, port);
    if (ud_qp == nullptr)
        return error_set(err, ENOMEM, "cannot allocate a UD queue pair");
    add_entry(ud_qp, entry, events);
    if (found == nullptr)
        request_admission(ud_qp);
    else if (ud_qp->state == UD_QP_READY)
        events->on_ready(entry);
    return true;
}

void ud_qp_detach(struct ud_qp_entry *entry)
{
    struct ud_qp *ud_qp = entry->ud_qp;
    hash_table_remove(&ud_qp->entries_by_flow_id, &entry->flow_id_node);
    list_remove(&entry->waiting_node);
    list_remove(&entry->node);
    if (entry->last_send_count == 0 || ud_qp->state == UD_QP_STOPPED ||
        entry->last_send_count <= send_queue_count_completed(ud_qp->pair.send_queue))
        entry->events->on_detached(entry);
    else
        list_append(&ud_qp->detaching, &entry->node);
}

void ud_qp_fill_params(const struct ud_qp_entry *entry, struct qp_params *params)
{
    const struct ud_qp *ud_qp = entry->ud_qp;
    params->qp_number = ud_qp->pair.number;
    params->pkey = ud_qp->partition.pkey;
    params->qkey = ud_qp->qkey;
    params->flow_id = entry->flow_id;
}

const struct queue_pair *ud_qp_get_queue_pair(const struct ud_qp *ud_qp)
{
    return &ud_qp->pair;
}

static struct mr_slice get_next_send_slot(const struct ud_qp *ud_qp, size_t len)
{
    const struct cq_group_set *group_set = ud_qp->cq_groups;
    size_t slot = group_set->recv_depth +
                  (size_t)(send_queue_count_added(ud_qp->pair.send_queue) % group_set->send_depth);
    return mr_slice_get_range(&ud_qp->pair.memory.slice, slot * SLOT_SIZE, len);
}

uint8_t *ud_qp_reserve_packet(struct ud_qp_entry *entry)
{
    struct ud_qp *ud_qp = entry->ud_qp;
    if (ud_qp->state != UD_QP_READY)
        return nullptr;
    if (send_queue_count_free(ud_qp->pair.send_queue) > 0)
        return get_next_send_slot(ud_qp, 0).memory;
    if (list_is_empty(&entry->waiting_node))
        list_append(&ud_qp->waiting, &entry->waiting_node);
    return nullptr;
}

void ud_qp_send_packet(struct ud_qp_entry *entry, const struct send_target *target, size_t len)
{
    struct ud_qp *ud_qp = entry->ud_qp;
    struct mr_slice packet = get_next_send_slot(ud_qp, len);
    send_queue_add(ud_qp->pair.send_queue, &packet, target,
                   (struct send_references){.replay_offset = UINT64_MAX});
    entry->last_send_count = send_queue_count_added(ud_qp->pair.send_queue);
    if (ud_qp->send_deadline_ms == 0)
        ud_qp->send_deadline_ms = clock_now_ms() + SEND_TIMEOUT_MS;
}

void ud_qp_post_sends(struct ud_qp *ud_qp, uint64_t *posted_count)
{
    if (ud_qp->state != UD_QP_READY)
        return;
    int code = send_queue_post(ud_qp->pair.send_queue, false, posted_count);
    if (code != 0)
        fail_ud_qp(ud_qp, code, "cannot post a send");
}

/* A worker's set of queue pairs */

struct ud_qp_set *ud_qp_set_new(struct device_manager *manager)
{
    struct ud_qp_set *set = malloc(sizeof *set);
    if (set == nullptr)
        return nullptr;
    set->device_manager = manager;
    for (size_t i = 0; i < SIZE_CLASS_COUNT; i++) {
        struct cq_group_set *group_set = &set->size_classes[i];
        *group_set = manager->cq_groups;
        group_set->is_exclusive = true;
        group_set->recv_depth = MAX_RECV_DEPTH >> i;
        group_set->send_depth = (group_set->recv_depth + 1) / RECEIVES_PER_SEND;
        list_init(&group_set->groups);
    }
    list_init(&set->queue_pairs);
    return set;
}

void ud_qp_set_stop(struct ud_qp_set *set)
{
    while (!list_is_empty(&set->queue_pairs))
        fail_ud_qp(container_of(set->queue_pairs.next, struct ud_qp, node), 0,
                   "the worker is stopping");
}
