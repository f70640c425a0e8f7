#include "rdma/rc/rc_qp.h"

#include "event/serial_queue.h"
#include "rdma/common/pin_budget.h"
#include "rdma/setup/qp_admission.h"
#include "rdma/verbs/cm.h"
#include "rdma/verbs/partition.h"

#include <errno.h>
#include <event2/event.h>
#include <stdlib.h>

constexpr size_t STAGING_SIZE = REPLAY_MEMORY_MIN;

enum rc_qp_state {
    RC_QP_AWAITING_ADMISSION,
    RC_QP_CREATING,
    RC_QP_AWAITING_ANSWER,
    RC_QP_CONNECTING,
    RC_QP_CONNECTED
};

/* A blocking call, and its continuation on the worker. */
struct rc_qp_step {
    struct blocking_task task;
    bool (*run)(struct rc_qp *rc_qp, struct error *err);
    void (*on_success)(struct rc_qp *rc_qp);
    bool succeeded;
    struct error err;
};

struct rc_qp {
    const struct cq_member_events *events;
    void *user;
    enum rc_qp_state state;
    atomic_bool is_closed;
    struct replay_memory replay;
    struct qp_setup setup;
    struct qp_admission admission;
    struct list regions; /* the registered struct rc_qp_region */

    struct serial_queue serial_queue;
    struct rc_qp_step step;
    struct blocking_task teardown_task;
    struct event *cm_event; /* only on iWARP */

    /* The running step owns these. `local` is copied to `setup` when the step is done. */
    struct qp_params local;
    struct queue_pair pair;
    struct rdma_cm *cm;
    struct rc_qp_resources resources;
};

struct rc_qp_region {
    struct blocking_task task;
    struct list node;
    struct rc_qp *rc_qp;
    struct mr_params params;
    struct memory_region memory;
};

/* The queue pair's memory has the receive slots, then the staging buffer, then the headers. */
static size_t get_slots_bytes(const struct device_manager *manager)
{
    return manager->cq_groups.recv_depth * manager->settings.slot_bytes;
}

static size_t get_headers_bytes(const struct device_manager *manager)
{
    return manager->cq_groups.send_depth * RC_QP_HEADER_STRIDE;
}

static size_t get_memory_bytes(const struct device_manager *manager)
{
    return get_slots_bytes(manager) + STAGING_SIZE + get_headers_bytes(manager);
}

size_t rc_qp_get_pinned_bytes(const struct device_manager *manager)
{
    return pin_estimate_qp_bytes(manager->cq_groups.send_depth, manager->cq_groups.recv_depth,
                                 get_memory_bytes(manager));
}

/* Additional memory regions */

static struct budget *get_pin_budget(const struct rc_qp *rc_qp)
{
    return rc_qp->setup.device_manager->quota->pin_budget;
}

size_t rc_qp_get_region_bytes(const struct rc_qp *rc_qp, size_t requested_bytes)
{
    return pin_budget_get_share(get_pin_budget(rc_qp), requested_bytes);
}

/* The size is computed only here, so that it reflects the deregistrations queued earlier. */
static void register_region(struct blocking_task *task)
{
    struct rc_qp_region *region = container_of(task, struct rc_qp_region, task);
    const struct mr_params *params = &region->params;
    struct budget *pin_budget = get_pin_budget(region->rc_qp);
    struct error unused;
    size_t size = pin_budget_get_share(pin_budget, params->requested_bytes);
    if (size < params->min_bytes || !budget_acquire(pin_budget, size))
        return;
    if (!memory_region_register(&region->memory, region->rc_qp->pair.pd, params->memory, size,
                                params->allows_remote_write, &unused))
        budget_release(pin_budget, size);
}

static void on_region_registered(struct blocking_task *task)
{
    struct rc_qp_region *region = container_of(task, struct rc_qp_region, task);
    bool is_registered = region->memory.mr != nullptr;
    if (is_registered)
        list_append(&region->rc_qp->regions, &region->node);
    if (!region->rc_qp->is_closed)
        region->params.on_done(region->params.user,
                               is_registered ? &region->memory.slice : nullptr);
    if (!is_registered)
        free(region);
}

bool rc_qp_register_region(struct rc_qp *rc_qp, const struct mr_params *params)
{
    struct rc_qp_region *region = malloc(sizeof *region);
    if (region == nullptr)
        return false;
    *region =
        (struct rc_qp_region){.task = {.run = register_region, .on_done = on_region_registered},
                              .rc_qp = rc_qp,
                              .params = *params};
    serial_queue_submit(&rc_qp->serial_queue, &region->task);
    return true;
}

static void deregister_region(struct blocking_task *task)
{
    struct rc_qp_region *region = container_of(task, struct rc_qp_region, task);
    size_t size = region->memory.slice.size;
    memory_region_deregister(&region->memory);
    budget_release(get_pin_budget(region->rc_qp), size);
}

static void free_region(struct blocking_task *task)
{
    free(container_of(task, struct rc_qp_region, task));
}

void rc_qp_deregister_region(const struct mr_slice *region)
{
    struct rc_qp_region *entry = container_of(region, struct rc_qp_region, memory.slice);
    list_remove(&entry->node);
    entry->task = (struct blocking_task){.run = deregister_region, .on_done = free_region};
    serial_queue_submit(&entry->rc_qp->serial_queue, &entry->task);
}

/* Setup and teardown: the blocking tasks */

static bool select_partition(struct rc_qp *rc_qp, struct partition *out, struct error *err)
{
    const struct qp_setup *setup = &rc_qp->setup;
    if (!partition_select(&setup->port, setup->device_manager->settings.pkey, &setup->remote, out,
                          err))
        return false;
    rc_qp->local.pkey = out->pkey;
    rc_qp->local.fallback_pkey = out->fallback_pkey;
    return true;
}

static bool connect_to_peer(struct rc_qp *rc_qp, struct error *err)
{
    const struct qp_setup *setup = &rc_qp->setup;
    struct qp_negotiated_params negotiated = qp_setup_negotiate_params(setup);
    struct partition partition = {.index = rc_qp->pair.pkey_index};
    if (setup->port.address.fabric == RDMA_IWARP) {
        rc_qp->cm = setup->is_initiator
                        ? cm_dial(&rc_qp->local, &setup->remote, negotiated.dscp, err)
                        : cm_listen(&rc_qp->local, negotiated.dscp, err);
        return rc_qp->cm != nullptr;
    }
    /* The answer may have selected `fallback_pkey`. */
    if (rc_qp->local.fallback_pkey != 0 && !select_partition(rc_qp, &partition, err))
        return false;
    struct queue_pair_path path = {.port = &setup->port,
                                   .local = &rc_qp->local,
                                   .remote = &setup->remote,
                                   .negotiated = negotiated,
                                   .pkey_index = partition.index,
                                   .rnr_retries = setup->device_manager->settings.rnr_retries};
    return queue_pair_connect(&rc_qp->pair, &path, err);
}

static bool create_queue_pair(struct rc_qp *rc_qp, struct error *err)
{
    const struct device_manager *manager = rc_qp->setup.device_manager;
    struct queue_pair *pair = &rc_qp->pair;
    struct partition partition;
    if (!queue_pair_create(pair, QUEUE_PAIR_RC, rc_qp->admission.cq_member,
                           get_memory_bytes(manager), rc_qp->local.slot_bytes, err) ||
        !select_partition(rc_qp, &partition, err) ||
        !queue_pair_start_rc(pair, &rc_qp->setup.port, partition.index, rc_qp->local.bulk, err))
        return false;
    size_t staging_offset = get_slots_bytes(manager);
    rc_qp->resources = (struct rc_qp_resources){
        .pair = pair,
        .staging = mr_slice_get_range(&pair->memory.slice, staging_offset, STAGING_SIZE),
        .headers = mr_slice_get_range(&pair->memory.slice, staging_offset + STAGING_SIZE,
                                      get_headers_bytes(manager))};
    rc_qp->local.qp_number = pair->number;
    return rc_qp->setup.is_initiator || connect_to_peer(rc_qp, err);
}

static bool process_cm_event(struct rc_qp *rc_qp, struct error *err)
{
    return cm_process_event(rc_qp->cm, err);
}

static void run_step(struct blocking_task *task)
{
    struct rc_qp *rc_qp = container_of(task, struct rc_qp, step.task);
    struct rc_qp_step *step = &rc_qp->step;
    if (!rc_qp->is_closed)
        step->succeeded = step->run(rc_qp, &step->err);
}

static void destroy_resources(struct blocking_task *task)
{
    struct rc_qp *rc_qp = container_of(task, struct rc_qp, teardown_task);
    cm_free(rc_qp->cm);
    queue_pair_stop(&rc_qp->pair);
    for (struct list *node; (node = list_pop(&rc_qp->regions)) != nullptr;) {
        struct rc_qp_region *region = container_of(node, struct rc_qp_region, node);
        deregister_region(&region->task);
        free(region);
    }
    queue_pair_destroy(&rc_qp->pair);
}

/* Setup and teardown: the worker */

static void on_step_done(struct blocking_task *task)
{
    struct rc_qp *rc_qp = container_of(task, struct rc_qp, step.task);
    if (rc_qp->is_closed)
        return;
    if (rc_qp->step.succeeded)
        rc_qp->step.on_success(rc_qp);
    else
        qp_setup_report_error(&rc_qp->setup, &rc_qp->step.err);
}

static void start_step(struct rc_qp *rc_qp, bool (*run)(struct rc_qp *, struct error *),
                       void (*on_success)(struct rc_qp *))
{
    rc_qp->step = (struct rc_qp_step){
        .task = {.run = run_step, .on_done = on_step_done}, .run = run, .on_success = on_success};
    serial_queue_submit(&rc_qp->serial_queue, &rc_qp->step.task);
}

static void on_connect_step_done(struct rc_qp *rc_qp);

static void on_cm_readable(evutil_socket_t, short, void *user)
{
    start_step(user, process_cm_event, on_connect_step_done);
}

static void on_connect_step_done(struct rc_qp *rc_qp)
{
    rc_qp->setup.local = rc_qp->local;
    if (rc_qp->cm != nullptr) {
        if (rc_qp->cm_event == nullptr)
            rc_qp->cm_event = event_new(rc_qp->admission.cq_groups->loop->base,
                                        cm_get_fd(rc_qp->cm), EV_READ, on_cm_readable, rc_qp);
        if (rc_qp->cm_event == nullptr || event_add(rc_qp->cm_event, nullptr) != 0) {
            qp_setup_fail_transport(&rc_qp->setup, TRANSPORT_LOST, ENOMEM,
                                    "cannot watch the connection manager");
            return;
        }
    }
    if (rc_qp->state == RC_QP_CONNECTED || (rc_qp->cm != nullptr && !cm_is_established(rc_qp->cm)))
        return;
    rc_qp->state = RC_QP_CONNECTED;
    if (rc_qp->setup.is_initiator)
        qp_setup_notify_connected(&rc_qp->setup);
}

static void on_create_step_done(struct rc_qp *rc_qp)
{
    struct error err;
    if (!cq_member_start(rc_qp->admission.cq_member, rc_qp->pair.qp, &err)) {
        qp_setup_report_error(&rc_qp->setup, &err);
        return;
    }
    rc_qp->setup.local = rc_qp->local;
    rc_qp->setup.inline_bytes = rc_qp->pair.inline_bytes;
    rc_qp->state = rc_qp->setup.is_initiator ? RC_QP_AWAITING_ANSWER : RC_QP_CONNECTING;
    if (!rc_qp->setup.is_initiator) {
        on_connect_step_done(rc_qp);
        /* Even on iWARP, which connects later: a responder sends only after it has received. */
        qp_setup_notify_connected(&rc_qp->setup);
    }
    qp_setup_publish_params(&rc_qp->setup);
}

static void on_admitted(struct qp_admission *admission)
{
    struct rc_qp *rc_qp = container_of(admission, struct rc_qp, admission);
    rc_qp->local = rc_qp->setup.local;
    rc_qp->state = RC_QP_CREATING;
    start_step(rc_qp, create_queue_pair, on_create_step_done);
}

static void on_rejected(struct qp_admission *admission, bool is_contended, const struct error *err)
{
    struct rc_qp *rc_qp = container_of(admission, struct rc_qp, admission);
    rc_qp->setup.has_result = true; /* the port is not at fault */
    qp_setup_fail_transport(&rc_qp->setup, is_contended ? TRANSPORT_NO_RESOURCES : TRANSPORT_LOST,
                            0, err->text);
}

static void on_port(struct qp_setup *setup)
{
    static const struct qp_admission_events events = {.on_admitted = on_admitted,
                                                      .on_rejected = on_rejected};
    struct rc_qp *rc_qp = container_of(setup, struct rc_qp, setup);
    struct device_manager *manager = setup->device_manager;
    struct cq_member_params params = {.device = setup->port.device,
                                      .port = setup->port.number,
                                      .pinned_bytes = rc_qp_get_pinned_bytes(manager),
                                      .events = rc_qp->events,
                                      .user = rc_qp->user};
    qp_admission_start(&rc_qp->admission, manager, &manager->cq_groups, &params,
                       setup->transport->setup.load_bytes, &events);
}

struct rc_qp *rc_qp_open(const struct qp_setup_args *args, const struct cq_member_events *events,
                         void *user, struct error *err)
{
    const struct device_manager *manager = args->device_manager;
    size_t pinned_bytes = rc_qp_get_pinned_bytes(manager);
    if (pinned_bytes > manager->quota->pin_budget->limit) {
        pin_budget_set_exhausted_error(manager->quota->pin_budget, pinned_bytes, err);
        return nullptr;
    }
    struct rc_qp *rc_qp = malloc(sizeof *rc_qp);
    if (rc_qp == nullptr) {
        error_set(err, ENOMEM, "cannot allocate an RC queue pair");
        return nullptr;
    }
    *rc_qp = (struct rc_qp){.events = events, .user = user};
    list_init(&rc_qp->regions);
    serial_queue_init(&rc_qp->serial_queue, manager->cq_groups.blocking_pool);
    if (!qp_setup_start(&rc_qp->setup, args, on_port, err)) {
        free(rc_qp);
        return nullptr;
    }
    rc_qp->replay = replay_memory_ref(&args->transport->setup.replay);
    return rc_qp;
}

bool rc_qp_connect(struct rc_qp *rc_qp, struct cursor answer, struct error *err)
{
    if (!qp_setup_handle_answer(&rc_qp->setup, answer, err))
        return false;
    rc_qp->state = RC_QP_CONNECTING;
    start_step(rc_qp, connect_to_peer, on_connect_step_done);
    return true;
}

void rc_qp_set_load(struct rc_qp *rc_qp, uint64_t load_bytes)
{
    rc_qp->admission.quota_entry.load_bytes = load_bytes;
}

static void free_rc_qp(struct rc_qp *rc_qp)
{
    qp_admission_deinit(&rc_qp->admission);
    replay_memory_unref(&rc_qp->replay);
    free(rc_qp);
}

static void on_resources_destroyed(struct blocking_task *task)
{
    free_rc_qp(container_of(task, struct rc_qp, teardown_task));
}

void rc_qp_close(struct rc_qp *rc_qp)
{
    rc_qp->setup.has_result |= rc_qp->state == RC_QP_AWAITING_ADMISSION; /* the port is untested */
    qp_setup_deinit(&rc_qp->setup);
    qp_admission_detach(&rc_qp->admission);
    if (rc_qp->state == RC_QP_AWAITING_ADMISSION) {
        free_rc_qp(rc_qp);
        return;
    }
    rc_qp->is_closed = true;
    if (rc_qp->cm_event != nullptr)
        event_free(rc_qp->cm_event);
    rc_qp->teardown_task =
        (struct blocking_task){.run = destroy_resources, .on_done = on_resources_destroyed};
    serial_queue_submit(&rc_qp->serial_queue, &rc_qp->teardown_task);
}

struct qp_setup *rc_qp_get_setup(struct rc_qp *rc_qp)
{
    return &rc_qp->setup;
}

const struct rc_qp_resources *rc_qp_get_resources(const struct rc_qp *rc_qp)
{
    return &rc_qp->resources;
}
