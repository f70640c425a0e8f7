#include "rdma/verbs/cq_group.h"

#include "base/cleanup.h"
#include "base/clock.h"
#include "rdma/common/pin_budget.h"

#include <errno.h>
#include <event2/event.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

/* 2^n - 1, because providers add one CQ entry and then round up to a power of two. */
constexpr int INITIAL_CAPACITY = 15;

constexpr int MAX_BATCHES_PER_POLL = 4;

/* A device detects a lost packet immediately if another follows it, but the loss of an RC queue
 * pair's last packet only after a timeout of 100 ms or more. The tail loss timer expires sooner. */
constexpr int TAIL_LOSS_TICK_MS = 4;
constexpr unsigned TAIL_LOSS_MIN_TICKS = 2;
constexpr unsigned TAIL_LOSS_MAX_TICKS = 16;

struct tail_loss_timer {
    bool is_running;
    unsigned elapsed_ticks; /* since the last urgent post or completion */
    unsigned extra_ticks;   /* extends the timeout on a fabric with high latency */
};

enum cq_member_state {
    CQ_MEMBER_FREE,
    CQ_MEMBER_ACTIVE,
    CQ_MEMBER_DETACHED,
    CQ_MEMBER_DRAINING /* the queue pair is destroyed, but the CQs may still hold its completions */
};

struct completion_queue {
    struct ibv_cq *cq;
    bool is_armed;
    struct ibv_wc batch[CQ_POLL_BATCH_SIZE];
    size_t consumed, count; /* batch[consumed] to batch[count - 1] are still to be handled */
    bool is_drained;        /* the last poll emptied the CQ */
};

struct cq_member {
    struct cq_group *group;
    enum cq_member_state state;
    struct cq_member_params params;
    const struct ibv_qp *qp; /* or nullptr; never dereferenced */
    struct list node;        /* in the group's `sending` or `draining` list */
    uint32_t last_posted;
    struct tail_loss_timer tail_loss_timer;
};

struct cq_group {
    struct list node;
    struct cq_group_set *cq_groups;
    struct rdma_device *device;
    struct device_watch watch;
    size_t pinned_bytes;
    bool has_failed;

    pthread_mutex_t create_mutex; /* serializes the blocking tasks that create the CQs */
    struct ibv_comp_channel *channel;
    struct completion_queue send_cq, recv_cq;
    struct blocking_task teardown_task;

    struct event *channel_event, *tail_loss_event; /* nullptr until started */
    struct loop_poller poller;
    bool has_backlog;     /* recv_cq must be polled even if it is armed */
    struct list sending;  /* members with outstanding sends */
    struct list draining; /* members in CQ_MEMBER_DRAINING */
    size_t member_count, capacity;
    struct cq_member members[] COUNTED_BY(capacity);
};

/* Faults */

static void notify_fault(struct cq_member *member, const char *reason)
{
    if (member->state == CQ_MEMBER_ACTIVE)
        member->params.events->on_fault(member->params.user, reason);
}

static void fail_group(struct cq_group *group, const char *reason)
{
    group->has_failed = true;
    if (group->channel_event != nullptr)
        event_del(group->channel_event);
    for (size_t i = 0; i < group->capacity; i++)
        notify_fault(&group->members[i], reason);
}

static void notify_failed_completion(struct cq_member *member, const char *operation,
                                     const struct ibv_wc *completion)
{
    char reason[128];
    snprintf(reason, sizeof reason, "a %s failed: %s", operation,
             ibv_wc_status_str(completion->status));
    notify_fault(member, reason);
}

static void on_device_event(struct device_watch *watch, const struct ibv_async_event *event)
{
    struct cq_group *group = container_of(watch, struct cq_group, watch);
    enum ibv_event_type type = event->event_type;
    bool is_qp_error = type == IBV_EVENT_QP_FATAL || type == IBV_EVENT_QP_REQ_ERR ||
                       type == IBV_EVENT_QP_ACCESS_ERR;
    bool is_cq_error =
        type == IBV_EVENT_CQ_ERR && group->channel_event != nullptr &&
        (event->element.cq == group->send_cq.cq || event->element.cq == group->recv_cq.cq);
    if (type == IBV_EVENT_DEVICE_FATAL || is_cq_error)
        fail_group(group, ibv_event_type_str(type));

    for (struct cq_member *member = group->members; member < group->members + group->capacity;
         member++) {
        if (type == IBV_EVENT_PORT_ERR && event->element.port_num == member->params.port)
            notify_fault(member, "the port went down");
        else if (is_qp_error && event->element.qp == member->qp)
            notify_fault(member, ibv_event_type_str(type));
    }
}

/* Polling */

uint64_t cq_member_make_wr_id(const struct cq_member *member, uint32_t wr_number)
{
    return (uint64_t)(member - member->group->members) << 32 | wr_number;
}

static struct cq_member *member_from_completion(struct cq_group *group,
                                                const struct ibv_wc *completion)
{
    return &group->members[completion->wr_id >> 32];
}

static size_t count_unhandled(const struct completion_queue *queue)
{
    return queue->count - queue->consumed;
}

/* Polls the CQ unless the previous batch is unfinished. Returns whether there is a completion. */
static bool poll_batch(struct cq_group *group, struct completion_queue *queue)
{
    if (count_unhandled(queue) > 0)
        return true;
    int count = ibv_poll_cq(queue->cq, CQ_POLL_BATCH_SIZE, queue->batch);
    queue->consumed = 0;
    queue->count = (size_t)max(count, 0);
    queue->is_drained = count < CQ_POLL_BATCH_SIZE;
    if (count < 0)
        fail_group(group, "cannot poll for completions");
    return count > 0;
}

static void restart_tail_loss_timer(struct tail_loss_timer *timer)
{
    unsigned decayed_ticks = timer->extra_ticks - (timer->extra_ticks > 0);
    unsigned observed_ticks = timer->elapsed_ticks > 1 ? 2 * timer->elapsed_ticks : 0;
    timer->extra_ticks =
        min(max(decayed_ticks, observed_ticks), TAIL_LOSS_MAX_TICKS - TAIL_LOSS_MIN_TICKS);
    timer->elapsed_ticks = 0;
}

static void handle_send_completion(struct cq_group *group, const struct ibv_wc *completion)
{
    struct cq_member *member = member_from_completion(group, completion);
    uint32_t wr_number = (uint32_t)completion->wr_id;
    if (member->state != CQ_MEMBER_ACTIVE)
        return;
    if (completion->status != IBV_WC_SUCCESS) {
        notify_failed_completion(member, "send", completion);
        return;
    }
    restart_tail_loss_timer(&member->tail_loss_timer);
    if (wr_number == member->last_posted) {
        member->tail_loss_timer.is_running = false;
        list_remove(&member->node);
    }
    member->params.events->on_send_completion(member->params.user, wr_number);
}

/* Needs no budget: handling a send completion posts no new send. */
static bool poll_sends(struct cq_group *group)
{
    struct completion_queue *queue = &group->send_cq;
    bool made_progress = false;
    do {
        made_progress |= poll_batch(group, queue);
        for (; queue->consumed < queue->count; queue->consumed++)
            handle_send_completion(group, &queue->batch[queue->consumed]);
    } while (!queue->is_drained);
    return made_progress;
}

/* Delivers the consecutive receive completions of one member. Returns how many were handled. */
static size_t deliver_member_receives(struct cq_group *group, size_t *delivered_bytes)
{
    const struct ibv_wc *completions = &group->recv_cq.batch[group->recv_cq.consumed];
    struct cq_member *member = member_from_completion(group, completions);
    struct recv_completion received[CQ_POLL_BATCH_SIZE];
    size_t len = 0;
    while (len < count_unhandled(&group->recv_cq) && completions[len].status == IBV_WC_SUCCESS &&
           member_from_completion(group, &completions[len]) == member) {
        received[len] =
            (struct recv_completion){(uint32_t)completions[len].wr_id, completions[len].byte_len};
        len++;
    }
    if (member->state != CQ_MEMBER_ACTIVE)
        return max(len, 1);
    if (len > 0)
        return member->params.events->on_recv_completions(member->params.user, received, len,
                                                          delivered_bytes);
    poll_sends(group); /* a failed send is the likely cause, and its status is more specific */
    notify_failed_completion(member, "receive", completions);
    return 1;
}

static bool poll_receives(struct cq_group *group)
{
    struct completion_queue *queue = &group->recv_cq;
    size_t delivered_bytes = 0;
    bool made_progress = false;
    group->has_backlog = true;
    for (int i = 0;
         i < MAX_BATCHES_PER_POLL && group->has_backlog && delivered_bytes < CQ_POLL_BUDGET_BYTES;
         i++) {
        bool is_stale = count_unhandled(queue) > 0; /* then `is_drained` is out of date */
        made_progress |= poll_batch(group, queue);
        while (count_unhandled(queue) > 0 && delivered_bytes < CQ_POLL_BUDGET_BYTES)
            queue->consumed += deliver_member_receives(group, &delivered_bytes);
        group->has_backlog = is_stale || count_unhandled(queue) > 0 || !queue->is_drained;
    }
    return made_progress;
}

/* An armed CQ raises an event for its next completion, so an idle group is not polled. */
static bool poll_queues(struct loop_poller *poller)
{
    struct cq_group *group = container_of(poller, struct cq_group, poller);
    bool is_draining = !list_is_empty(&group->draining);
    bool made_progress = false;
    if (group->has_failed)
        return false;
    if (is_draining || !list_is_empty(&group->sending))
        made_progress |= poll_sends(group);
    if (is_draining || group->has_backlog || !group->recv_cq.is_armed)
        made_progress |= poll_receives(group);
    if (group->has_backlog)
        loop_request_iteration(group->cq_groups->loop);
    else if (is_draining)
        for (struct list *node; (node = list_pop(&group->draining)) != nullptr;)
            container_of(node, struct cq_member, node)->state = CQ_MEMBER_FREE;
    return made_progress;
}

static bool needs_send_wakeup(const struct cq_group *group)
{
    list_for_each (node, &group->sending) {
        const struct cq_member *member = container_of(node, struct cq_member, node);
        if (member->params.events->needs_send_completion(member->params.user))
            return true;
    }
    return false;
}

/* Earlier completions raise no event, so the caller must poll afterwards. */
static bool arm_queue(struct cq_group *group, struct completion_queue *queue)
{
    queue->is_armed = true;
    if (ibv_req_notify_cq(queue->cq, 0) != 0)
        fail_group(group, "cannot arm a completion queue");
    return !group->has_failed;
}

static bool arm_queues(struct loop_poller *poller)
{
    struct cq_group *group = container_of(poller, struct cq_group, poller);
    bool made_progress = false;
    if (group->has_failed)
        return true;
    if (!group->send_cq.is_armed && needs_send_wakeup(group) && arm_queue(group, &group->send_cq))
        made_progress |= poll_sends(group);
    if (!group->recv_cq.is_armed && arm_queue(group, &group->recv_cq))
        made_progress |= poll_receives(group);
    return !made_progress && !group->has_backlog;
}

static void on_channel_readable(evutil_socket_t, short, void *user)
{
    struct cq_group *group = user;
    struct ibv_cq *cq = nullptr;
    void *unused = nullptr;
    if (ibv_get_cq_event(group->channel, &cq, &unused) == 0) {
        struct completion_queue *queue =
            cq == group->send_cq.cq ? &group->send_cq : &group->recv_cq;
        ibv_ack_cq_events(queue->cq, 1);
        queue->is_armed = false;
    } else if (errno != EAGAIN && errno != EINTR) {
        fail_group(group, "cannot read the completion channel");
    }
}

/* Tail loss detection */

/* If the timer cannot be set, the device's retransmission timeout still recovers the loss. */
static void schedule_tail_loss_check(struct cq_group *group)
{
    struct timeval interval = timeval_from_ms(TAIL_LOSS_TICK_MS);
    if (!evtimer_pending(group->tail_loss_event, nullptr))
        (void)evtimer_add(group->tail_loss_event, &interval);
}

static void on_tail_loss_check(evutil_socket_t, short, void *user)
{
    struct cq_group *group = user;
    if (group->has_failed)
        return;
    poll_sends(group);
    struct list unchecked;
    list_init(&unchecked);
    list_splice(&unchecked, &group->sending);
    for (struct list *node; (node = list_pop(&unchecked)) != nullptr;) {
        struct cq_member *member = container_of(node, struct cq_member, node);
        struct tail_loss_timer *timer = &member->tail_loss_timer;
        list_append(&group->sending, node);
        if (!timer->is_running)
            continue;
        timer->is_running = ++timer->elapsed_ticks < TAIL_LOSS_MIN_TICKS + timer->extra_ticks;
        if (timer->is_running)
            schedule_tail_loss_check(group);
        else
            member->params.events->on_tail_loss_timeout(member->params.user);
    }
}

void cq_member_record_post(struct cq_member *member, uint32_t wr_number, bool is_urgent)
{
    member->last_posted = wr_number;
    if (list_is_empty(&member->node))
        list_append(&member->group->sending, &member->node);
    if (is_urgent) {
        member->tail_loss_timer.is_running = true;
        member->tail_loss_timer.elapsed_ticks = 0;
        schedule_tail_loss_check(member->group);
    }
}

/* Creation and teardown */

static size_t get_cq_bytes(const struct cq_group_set *group_set, size_t capacity)
{
    return pin_estimate_cq_bytes(capacity * group_set->send_depth) +
           pin_estimate_cq_bytes(capacity * group_set->recv_depth);
}

/* Doubles the largest group, within the limits of the device and of the pin budget. */
static size_t get_new_group_capacity(const struct cq_group_set *group_set,
                                     const struct cq_member_params *params)
{
    size_t count = INITIAL_CAPACITY;
    if (group_set->is_exclusive)
        return 1;
    list_for_each (node, &group_set->groups) {
        const struct cq_group *group = container_of(node, struct cq_group, node);
        if (group->device == params->device && !group->has_failed)
            count = max(count, 2 * group->capacity + 1);
    }
    size_t entries = max(group_set->send_depth, group_set->recv_depth);
    count = min(count, params->device->max_cq_entries / entries);
    count = min(count, group_set->pin_budget->limit / params->pinned_bytes);
    while (count > 1 && get_cq_bytes(group_set, count) + params->pinned_bytes >
                            budget_get_available(group_set->pin_budget))
        count /= 2;
    return max(count, 1);
}

static struct cq_group *cq_group_new(struct cq_group_set *group_set, struct rdma_device *device,
                                     size_t capacity)
{
    struct cq_group *group = calloc(1, sizeof *group + capacity * sizeof *group->members);
    if (group == nullptr)
        return nullptr;
    group->cq_groups = group_set;
    group->device = device_ref(device);
    group->pinned_bytes = get_cq_bytes(group_set, capacity);
    group->capacity = capacity;
    group->watch.on_event = on_device_event;
    group->poller = (struct loop_poller){.poll = poll_queues, .arm = arm_queues};
    pthread_mutex_init(&group->create_mutex, nullptr);
    list_init(&group->poller.node);
    list_init(&group->sending);
    list_init(&group->draining);
    for (size_t i = 0; i < capacity; i++)
        group->members[i].group = group;
    list_append(&group_set->groups, &group->node);
    list_append(&device->watches, &group->watch.node);
    return group;
}

static struct cq_member *find_free_member(const struct cq_group_set *group_set,
                                          const struct rdma_device *device)
{
    list_for_each (node, &group_set->groups) {
        struct cq_group *group = container_of(node, struct cq_group, node);
        if (group->device != device || group->has_failed)
            continue;
        for (size_t i = 0; i < group->capacity; i++)
            if (group->members[i].state == CQ_MEMBER_FREE)
                return &group->members[i];
    }
    return nullptr;
}

size_t cq_member_get_cost_bytes(const struct cq_group_set *group_set,
                                const struct cq_member_params *params)
{
    if (find_free_member(group_set, params->device) != nullptr)
        return params->pinned_bytes;
    return params->pinned_bytes +
           get_cq_bytes(group_set, get_new_group_capacity(group_set, params));
}

struct cq_member *cq_member_new(struct cq_group_set *group_set,
                                const struct cq_member_params *params, struct error *err)
{
    struct cq_member *member = find_free_member(group_set, params->device);
    size_t capacity = member == nullptr ? get_new_group_capacity(group_set, params) : 0;
    size_t cost_bytes =
        params->pinned_bytes + (member == nullptr ? get_cq_bytes(group_set, capacity) : 0);
    if (!budget_acquire(group_set->pin_budget, cost_bytes)) {
        pin_budget_set_exhausted_error(group_set->pin_budget, cost_bytes, err);
        return nullptr;
    }
    struct cq_group *group =
        member != nullptr ? member->group : cq_group_new(group_set, params->device, capacity);
    if (group == nullptr) {
        budget_release(group_set->pin_budget, cost_bytes);
        error_set(err, ENOMEM, "cannot allocate a completion queue group");
        return nullptr;
    }
    member = member != nullptr ? member : &group->members[0];
    *member = (struct cq_member){.group = group, .state = CQ_MEMBER_ACTIVE, .params = *params};
    list_init(&member->node);
    group->member_count++;
    return member;
}

size_t cq_group_set_count_members(const struct cq_group_set *group_set,
                                  const struct rdma_device *device)
{
    size_t count = 0;
    list_for_each (node, &group_set->groups) {
        const struct cq_group *group = container_of(node, struct cq_group, node);
        count += group->device == device ? group->member_count : 0;
    }
    return count;
}

/* A failed queue pair flushes all its work requests at once, so each needs a CQ entry. */
static bool create_cq(const struct cq_group *group, struct completion_queue *queue, uint32_t depth,
                      struct error *err)
{
    struct ibv_context *verbs = group->device->verbs;
    unsigned vector = group->cq_groups->comp_vector % (unsigned)max(verbs->num_comp_vectors, 1);
    if (queue->cq == nullptr)
        queue->cq = ibv_create_cq(verbs, (int)(group->capacity * depth), nullptr, group->channel,
                                  (int)vector);
    return queue->cq != nullptr ||
           pin_set_call_error(errno, "cannot create a completion queue", err);
}

bool cq_member_create_queues(struct cq_member *member, struct cq_member_queues *out,
                             struct error *err)
{
    struct cq_group *group = member->group;
    LOCK_GUARD(&group->create_mutex);
    if (group->channel == nullptr) {
        group->channel = ibv_create_comp_channel(group->device->verbs);
        if (group->channel == nullptr)
            return error_set(err, errno, "cannot create a completion channel");
        (void)evutil_make_socket_nonblocking(group->channel->fd);
    }
    if (!create_cq(group, &group->send_cq, group->cq_groups->send_depth, err) ||
        !create_cq(group, &group->recv_cq, group->cq_groups->recv_depth, err))
        return false;
    *out = (struct cq_member_queues){.verbs = group->device->verbs,
                                     .send_cq = group->send_cq.cq,
                                     .recv_cq = group->recv_cq.cq,
                                     .send_depth = group->cq_groups->send_depth,
                                     .recv_depth = group->cq_groups->recv_depth};
    return true;
}

bool cq_member_start(struct cq_member *member, const struct ibv_qp *qp, struct error *err)
{
    struct cq_group *group = member->group;
    struct loop *loop = group->cq_groups->loop;
    member->qp = qp;
    if (group->channel_event != nullptr)
        return true;
    group->channel_event =
        event_new(loop->base, group->channel->fd, EV_READ | EV_PERSIST, on_channel_readable, group);
    if (group->tail_loss_event == nullptr)
        group->tail_loss_event = evtimer_new(loop->base, on_tail_loss_check, group);
    if (group->channel_event == nullptr || group->tail_loss_event == nullptr ||
        event_add(group->channel_event, nullptr) != 0)
        group->has_failed = true;
    if (group->has_failed) {
        fail_group(group, "cannot watch for completions");
        return error_set(err, 0, "cannot watch for completions");
    }
    loop_add_poller(loop, &group->poller);
    return true;
}

void cq_member_detach(struct cq_member *member)
{
    member->state = CQ_MEMBER_DETACHED;
    list_remove(&member->node);
}

static void destroy_queues(struct blocking_task *task)
{
    struct cq_group *group = container_of(task, struct cq_group, teardown_task);
    if (group->send_cq.cq != nullptr)
        ibv_destroy_cq(group->send_cq.cq);
    if (group->recv_cq.cq != nullptr)
        ibv_destroy_cq(group->recv_cq.cq);
    if (group->channel != nullptr)
        ibv_destroy_comp_channel(group->channel);
}

static void on_queues_destroyed(struct blocking_task *task)
{
    struct cq_group *group = container_of(task, struct cq_group, teardown_task);
    budget_release(group->cq_groups->pin_budget, group->pinned_bytes);
    device_unref(group->device);
    pthread_mutex_destroy(&group->create_mutex);
    free(group);
}

static void destroy_group(struct cq_group *group)
{
    list_remove(&group->node);
    list_remove(&group->watch.node);
    list_remove(&group->poller.node);
    if (group->channel_event != nullptr)
        event_free(group->channel_event);
    if (group->tail_loss_event != nullptr)
        event_free(group->tail_loss_event);
    group->teardown_task =
        (struct blocking_task){.run = destroy_queues, .on_done = on_queues_destroyed};
    blocking_pool_submit(group->cq_groups->blocking_pool, &group->teardown_task);
}

void cq_member_free(struct cq_member *member)
{
    struct cq_group *group = member->group;
    budget_release(group->cq_groups->pin_budget, member->params.pinned_bytes);
    member->state = CQ_MEMBER_DRAINING;
    list_append(&group->draining, &member->node);
    if (--group->member_count == 0)
        destroy_group(group);
}
