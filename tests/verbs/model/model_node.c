#include "model_node.h"

#include <string.h>

/* The payload consists of runs of equal bytes, which are cheap to generate and to verify. */
constexpr int RUN_BYTES = 4099;

static uint8_t get_pattern_byte(uint64_t offset)
{
    return (uint8_t)(offset / RUN_BYTES);
}

static size_t get_run_length(uint64_t offset, size_t max_len)
{
    return min(max_len, RUN_BYTES - offset % RUN_BYTES);
}

static struct model_node *node_from_stream(struct mux_stream *stream)
{
    return container_of(stream, struct model_node, stream);
}

static bool is_initiator(const struct model_node *node)
{
    return node->cpu.worker.host == &fake.hosts[0];
}

static void on_payload_request(struct mux_stream *stream, struct mux_payload_request *request)
{
    struct model_node *node = node_from_stream(stream);
    request->has_more = is_initiator(node);
    if (!request->has_more || request->data_capacity == 0)
        return;
    cpu_charge_read(request->data_capacity);
    while (request->len < request->data_capacity) {
        size_t run = get_run_length(node->transferred_bytes, request->data_capacity - request->len);
        memset(request->buffer + request->len, get_pattern_byte(node->transferred_bytes), run);
        request->len += run;
        node->transferred_bytes += run;
    }
}

static void on_data(struct mux_stream *stream, const uint8_t *data, size_t len, bool)
{
    struct model_node *node = node_from_stream(stream);
    cpu_charge_write(len);
    for (size_t offset = 0, run = 0; offset < len; offset += run, node->transferred_bytes += run) {
        run = get_run_length(node->transferred_bytes, len - offset);
        assert_int_equal(data[offset], get_pattern_byte(node->transferred_bytes));
        assert_int_equal(data[offset + run - 1], data[offset]);
    }
    mux_stream_mark_consumed(stream, len);
}

static void on_reset(struct mux_stream *stream, const struct mux_reset *)
{
    mux_stream_close(stream, nullptr);
}

static void on_wake(void *user)
{
    struct model_node *node = user;
    loop_defer_task(&node->cpu.worker.loop, &node->flush_task);
}

static void on_change(void *)
{
}

static void on_disconnect(void *)
{
    fail_msg("the link dropped its working TCP connection");
}

static bool on_open(void *user, const struct mux_open_params *, struct mux_reset *)
{
    struct model_node *node = user;
    mux_stream_attach(&node->stream, link_get_mux(node->link));
    mux_stream_accept(&node->stream);
    return true;
}

static void flush_link(struct loop_task *task)
{
    struct model_node *node = container_of(task, struct model_node, flush_task);
    if (link_flush(node->link) == LINK_CLOSED)
        fail_msg("the link closed: %s", link_get_close_cause(node->link));
    if (!is_initiator(node) || node->stream.mux != nullptr || !link_is_usable(node->link))
        return;
    assert_true(
        mux_stream_open(&node->stream, link_get_mux(node->link), &(struct mux_open_params){}));
    mux_stream_schedule(&node->stream);
}

static uint64_t on_iteration(struct model_cpu *cpu)
{
    struct model_node *node = container_of(cpu, struct model_node, cpu);
    if (node->tick_at_ns <= cpu->worker.host->now_ns) {
        node->tick_at_ns += link_get_tick_ms(&node->settings) * UINT64_C(1000000);
        link_tick(node->link);
    }
    return min(fake_tcp_deliver_messages(&node->tcp), node->tick_at_ns);
}

static void on_tcp_enqueue(struct fake_tcp *connection, uint64_t arrival_ns)
{
    cpu_schedule_wakeup(&container_of(connection, struct model_node, tcp)->cpu, arrival_ns);
}

static void create_link(struct model_node *node, struct model_node *peer, bool encrypt)
{
    static const struct link_events events = {.on_wake = on_wake,
                                              .on_change = on_change,
                                              .on_disconnect = on_disconnect,
                                              .on_open = on_open};
    fake_tcp_init(&node->tcp, &peer->tcp, node->cpu.worker.host, on_tcp_enqueue);
    node->link =
        fake_tcp_create_link(&node->tcp, (struct link_setup){.settings = &node->settings,
                                                             .events = &events,
                                                             .user = node,
                                                             .is_initiator = is_initiator(node),
                                                             .encrypt = encrypt,
                                                             .peer_address = "peer",
                                                             .peer_features = LINK_FEATURES});
}

void model_node_start(struct model_node *node, struct model_node *peer, struct fake_host *host,
                      bool encrypt)
{
    static const struct mux_stream_events events = {
        .on_payload_request = on_payload_request, .on_data = on_data, .on_reset = on_reset};
    struct verbs_worker *worker = &node->cpu.worker;
    *node = (struct model_node){.cpu.on_iteration = on_iteration, .window_budget.limit = MIB(64)};
    verbs_worker_start(worker, host);
    host->lock_limit_bytes = worker->pinned.limit;
    node->settings = verbs_worker_make_link_settings(worker, &node->window_budget);
    node->tick_at_ns = is_initiator(node) ? 100000000 : 130000000; /* staggered */
    loop_task_init(&node->flush_task, flush_link);
    mux_stream_init(&node->stream, &events);
    create_link(node, peer, encrypt);
}

void model_node_stop(struct model_node *node)
{
    verbs_worker_enter(&node->cpu.worker);
    link_close(node->link, "closed by the test");
    link_free(node->link);
    loop_cancel_task(&node->flush_task);
    verbs_worker_stop(&node->cpu.worker);
}
