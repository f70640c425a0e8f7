#include "rdma/ud/ud_flow.h"

#include "rdma/ud/ud_qp.h"
#include "rdma/verbs/partition.h"

#include <errno.h>
#include <stdlib.h>

enum ud_flow_state {
    UD_FLOW_AWAITING_PORT,
    UD_FLOW_AWAITING_QP,
    UD_FLOW_AWAITING_ANSWER,
    UD_FLOW_CREATING_AH,
    UD_FLOW_CONNECTED
};

struct ud_flow {
    struct ud_qp_set *qp_set;
    const struct ud_flow_events *events;
    enum ud_flow_state state;
    atomic_bool is_closed;
    struct qp_setup setup;
    struct ud_qp_entry entry; /* from UD_FLOW_AWAITING_QP on */

    /* The running blocking task owns these. */
    struct blocking_task task;
    struct ibv_ah *ah;
    struct error *err; /* non-null only while create_ah() is pending, which keeps flows small */
};

static struct ud_flow *flow_from_entry(struct ud_qp_entry *entry)
{
    return container_of(entry, struct ud_flow, entry);
}

static void start_task(struct ud_flow *flow, void (*run)(struct blocking_task *),
                       void (*on_done)(struct blocking_task *))
{
    flow->task = (struct blocking_task){.run = run, .on_done = on_done};
    blocking_pool_submit(flow->setup.device_manager->cq_groups.blocking_pool, &flow->task);
}

/* Teardown */

static void destroy_ah(struct blocking_task *task)
{
    queue_pair_destroy_ah(container_of(task, struct ud_flow, task)->ah);
}

static void free_flow(struct blocking_task *task)
{
    struct ud_flow *flow = container_of(task, struct ud_flow, task);
    /* NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): container_of() */
    ud_qp_unref(flow->entry.ud_qp);
    free(flow);
}

static void destroy_flow(struct ud_flow *flow)
{
    if (flow->ah != nullptr)
        start_task(flow, destroy_ah, free_flow);
    else
        free_flow(&flow->task);
}

static void on_detached(struct ud_qp_entry *entry)
{
    struct ud_flow *flow = flow_from_entry(entry);
    if (flow->err == nullptr) /* otherwise create_ah() is running; see on_ah_created() */
        destroy_flow(flow);
}

void ud_flow_close(struct ud_flow *flow)
{
    flow->is_closed = true;
    qp_setup_deinit(&flow->setup);
    if (flow->state == UD_FLOW_AWAITING_PORT)
        free(flow);
    else
        ud_qp_detach(&flow->entry);
}

/* Setup */

static void create_ah(struct blocking_task *task)
{
    struct ud_flow *flow = container_of(task, struct ud_flow, task);
    struct queue_pair_path path = {.port = &flow->setup.port,
                                   .remote = &flow->setup.remote,
                                   .negotiated = qp_setup_negotiate_params(&flow->setup)};
    if (!flow->is_closed)
        flow->ah = queue_pair_create_ah(ud_qp_get_queue_pair(flow->entry.ud_qp), &path, flow->err);
}

static void on_ah_created(struct blocking_task *task)
{
    struct ud_flow *flow = container_of(task, struct ud_flow, task);
    struct error err = *flow->err;
    free(flow->err);
    flow->err = nullptr;
    if (flow->is_closed) {
        destroy_flow(flow);
    } else if (flow->ah == nullptr) {
        qp_setup_report_error(&flow->setup, &err);
    } else {
        flow->state = UD_FLOW_CONNECTED;
        qp_setup_notify_connected(&flow->setup);
        if (!flow->setup.is_initiator)
            qp_setup_publish_params(&flow->setup);
    }
}

static bool start_creating_ah(struct ud_flow *flow, struct error *err)
{
    if (flow->setup.remote.flow_id == 0)
        return error_set(err, 0, "the peer's UD parameters have no flow id");
    if (!partition_check_compatible(flow->setup.local.pkey, flow->setup.remote.pkey, err))
        return false;
    flow->err = calloc(1, sizeof *flow->err);
    if (flow->err == nullptr)
        return error_set(err, ENOMEM, "cannot create an address handle");
    flow->state = UD_FLOW_CREATING_AH;
    start_task(flow, create_ah, on_ah_created);
    return true;
}

static void on_ready(struct ud_qp_entry *entry)
{
    struct ud_flow *flow = flow_from_entry(entry);
    struct error err;
    ud_qp_fill_params(entry, &flow->setup.local);
    flow->setup.inline_bytes = ud_qp_get_queue_pair(entry->ud_qp)->inline_bytes;
    if (flow->setup.is_initiator) {
        flow->state = UD_FLOW_AWAITING_ANSWER;
        qp_setup_publish_params(&flow->setup);
    } else if (!start_creating_ah(flow, &err)) {
        qp_setup_report_error(&flow->setup, &err);
    }
}

static void on_packet(struct ud_qp_entry *entry, uint8_t *bytes, size_t len)
{
    struct ud_flow *flow = flow_from_entry(entry);
    if (flow->state == UD_FLOW_CONNECTED)
        flow->events->on_packet(flow->setup.transport, bytes, len);
}

static void on_writable(struct ud_qp_entry *entry)
{
    struct ud_flow *flow = flow_from_entry(entry);
    flow->events->on_writable(flow->setup.transport);
}

static void on_qp_failed(struct ud_qp_entry *entry, const struct error *err)
{
    qp_setup_report_error(&flow_from_entry(entry)->setup, err);
}

static void on_port(struct qp_setup *setup)
{
    static const struct ud_qp_events events = {.on_ready = on_ready,
                                               .on_packet = on_packet,
                                               .on_writable = on_writable,
                                               .on_failed = on_qp_failed,
                                               .on_detached = on_detached};
    struct ud_flow *flow = container_of(setup, struct ud_flow, setup);
    struct error err;
    flow->state = UD_FLOW_AWAITING_QP;
    if (ud_qp_attach(flow->qp_set, &setup->port, &flow->entry, &events, &err))
        return;
    flow->state = UD_FLOW_AWAITING_PORT;
    /* Keeps this failure out of the port history: a port without UD may still work for RC. */
    setup->has_result = true;
    qp_setup_report_error(setup, &err);
}

struct ud_flow *ud_flow_open(struct ud_qp_set *qp_set, const struct qp_setup_args *args,
                             const struct ud_flow_events *events, struct error *err)
{
    struct ud_flow *flow = malloc(sizeof *flow);
    if (flow == nullptr) {
        error_set(err, ENOMEM, "cannot allocate a UD flow");
        return nullptr;
    }
    *flow = (struct ud_flow){.qp_set = qp_set, .events = events};
    if (qp_setup_start(&flow->setup, args, on_port, err))
        return flow;
    free(flow);
    return nullptr;
}

bool ud_flow_connect(struct ud_flow *flow, struct cursor answer, struct error *err)
{
    return qp_setup_handle_answer(&flow->setup, answer, err) && start_creating_ah(flow, err);
}

struct qp_setup *ud_flow_get_setup(struct ud_flow *flow)
{
    return &flow->setup;
}

uint8_t *ud_flow_reserve_packet(struct ud_flow *flow)
{
    return ud_qp_reserve_packet(&flow->entry);
}

void ud_flow_send_packet(struct ud_flow *flow, size_t len)
{
    const struct qp_params *remote = &flow->setup.remote;
    struct send_target target = {
        .ah = flow->ah, .qp_number = remote->qp_number, .key = remote->qkey};
    ud_qp_send_packet(&flow->entry, &target, len);
}

void ud_flow_post_sends(struct ud_flow *flow)
{
    ud_qp_post_sends(flow->entry.ud_qp, &flow->setup.transport->setup.counters->work_requests);
}
