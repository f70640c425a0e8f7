#include "bottleneck.h"

#include "support/check.h"

#include <stdlib.h>

constexpr size_t RECORD_MAX = KIB(128);
constexpr int RECORD_OVERHEAD = 100;

/* The send buffer of a socket without a burst limit. */
constexpr size_t SOCKET_BYTES = MIB(4);

/* `body` points into the sender's replay log, which keeps the payload until it is acknowledged. */
struct bottleneck_record {
    struct list node;
    uint64_t begins_ns, arrives_ns;
    struct transport_message body;
};

uint64_t bottleneck_get_transfer_ns(const struct sim_bottleneck *bottleneck, uint64_t bytes)
{
    return bytes * MS(1000) / bottleneck->params.bytes_per_s;
}

uint64_t bottleneck_get_capacity_bytes(const struct sim_bottleneck *bottleneck, uint64_t ns)
{
    return ns / 1000 * bottleneck->params.bytes_per_s / 1000000;
}

static struct bottleneck_endpoint *endpoint_from_transport(struct transport *transport)
{
    return container_of(transport, struct bottleneck_endpoint, transport);
}

static struct bottleneck_endpoint *get_remote_endpoint(const struct bottleneck_endpoint *endpoint)
{
    return &endpoint->bottleneck->endpoints[endpoint == &endpoint->bottleneck->endpoints[0]];
}

static struct bottleneck_record *peek_record(const struct bottleneck_endpoint *endpoint)
{
    return list_is_empty(&endpoint->records)
               ? nullptr
               : container_of(endpoint->records.next, struct bottleneck_record, node);
}

/* Returns the time at which at most `unsent_bytes` remain queued on the sending host. */
static uint64_t get_drain_time_ns(const struct bottleneck_endpoint *endpoint, size_t unsent_bytes)
{
    uint64_t queued_ns = bottleneck_get_transfer_ns(
        endpoint->bottleneck, endpoint->bottleneck->params.buffer_bytes + unsent_bytes);
    return endpoint->wire_free_at_ns - min(endpoint->wire_free_at_ns, queued_ns);
}

static void send_record(struct bottleneck_endpoint *endpoint, uint64_t offset, const uint8_t *data,
                        size_t len)
{
    const struct sim_bottleneck *bottleneck = endpoint->bottleneck;
    struct bottleneck_record *record = malloc(sizeof *record);
    if (record == nullptr)
        abort();
    uint64_t start_ns = max(endpoint->wire_free_at_ns, bottleneck->now_ns);
    endpoint->blocked = get_drain_time_ns(endpoint, endpoint->unsent_max) > bottleneck->now_ns;
    endpoint->wire_free_at_ns =
        start_ns + bottleneck_get_transfer_ns(bottleneck, RECORD_OVERHEAD + len);
    *record = (struct bottleneck_record){
        .begins_ns = start_ns + bottleneck->params.round_trip_ns / 2,
        .arrives_ns = endpoint->wire_free_at_ns + bottleneck->params.round_trip_ns / 2,
        .body = {.status = endpoint->transport.status, .offset = offset, .data = data, .len = len},
    };
    endpoint->transport.status_pending = false;
    list_append(&endpoint->records, &record->node);
}

static size_t endpoint_send(struct transport *transport, uint64_t offset, const uint8_t *data,
                            size_t len)
{
    struct bottleneck_endpoint *endpoint = endpoint_from_transport(transport);
    size_t accepted = 0;
    while (accepted < len && !endpoint->blocked) {
        size_t step = min(len - accepted, endpoint->record_max);
        send_record(endpoint, offset + accepted, data + accepted, step);
        accepted += step;
    }
    return accepted;
}

static void endpoint_flush(struct transport *transport)
{
    if (transport->status_pending && !endpoint_from_transport(transport)->blocked)
        send_record(endpoint_from_transport(transport), 0, nullptr, 0);
}

static void endpoint_send_control(struct transport *transport, const void *, size_t)
{
    const char *cause = link_get_close_cause(endpoint_from_transport(transport)->link);
    assert_non_null(cause); /* with one transport, CLOSE is the only control message */
}

static size_t endpoint_fit_replay_capacity(struct transport *transport, size_t requested_bytes)
{
    return max(requested_bytes,
               transport->ops->limit_burst != nullptr ? KIB(512) : REPLAY_MEMORY_MIN);
}

static void endpoint_limit_burst(struct transport *transport, size_t burst_bytes)
{
    endpoint_from_transport(transport)->unsent_max = min(burst_bytes, SOCKET_BYTES);
    endpoint_from_transport(transport)->record_max = min(2 * burst_bytes, RECORD_MAX);
}

static void endpoint_destroy(struct transport *transport)
{
    for (struct list *node;
         (node = list_pop(&endpoint_from_transport(transport)->records)) != nullptr;)
        free(container_of(node, struct bottleneck_record, node));
}

static uint64_t get_time_us(void *user)
{
    return 1 + ((struct bottleneck_endpoint *)user)->bottleneck->now_ns / 1000;
}

static uint32_t add_no_jitter(void *, uint32_t ms)
{
    return ms;
}

static void on_wake(void *user)
{
    ((struct bottleneck_endpoint *)user)->needs_flush = true;
}

static void on_change(void *)
{
}

static void on_disconnect(void *)
{
    fail_msg("the link closed a working TCP connection");
}

static bool forward_open(void *user, const struct mux_open_params *open, struct mux_reset *)
{
    struct sim_bottleneck *bottleneck = ((struct bottleneck_endpoint *)user)->bottleneck;
    return bottleneck->on_open(bottleneck, open);
}

static void attach_transport(struct bottleneck_endpoint *endpoint)
{
    static struct transport_ops ops;
    ops = (struct transport_ops){
        .send = endpoint_send,
        .flush = endpoint_flush,
        .send_control = endpoint_send_control,
        .fit_replay_capacity = endpoint_fit_replay_capacity,
        .limit_burst = endpoint->bottleneck->params.paced ? endpoint_limit_burst : nullptr,
        .destroy = endpoint_destroy};
    struct transport_setup setup = link_get_transport_setup(endpoint->link, nullptr);
    list_init(&endpoint->records);
    transport_init(&endpoint->transport, &ops, TRANSPORT_TCP, &setup);
    link_attach_connection(endpoint->link, &endpoint->transport, nullptr, "unused");
}

static void start_endpoint(struct sim_bottleneck *bottleneck, bool is_initiator)
{
    static const struct link_events events = {.on_wake = on_wake,
                                              .on_change = on_change,
                                              .on_disconnect = on_disconnect,
                                              .on_open = forward_open};
    struct bottleneck_endpoint *endpoint = &bottleneck->endpoints[is_initiator ? 0 : 1];
    *endpoint = (struct bottleneck_endpoint){
        .bottleneck = bottleneck,
        .settings = {.transports = {.kinds = {TRANSPORT_TCP}, .count = 1},
                     .features = LINK_FEATURES,
                     .failover_ms = 3000,
                     .resume_ms = 15000,
                     .stream_window_bytes = BOTTLENECK_WINDOW_BYTES,
                     .replay_bytes = BOTTLENECK_REPLAY_BYTES,
                     .window_budget = &endpoint->window_budget,
                     .get_time_us = get_time_us,
                     .add_jitter = add_no_jitter,
                     .user = endpoint},
        .window_budget.limit = bottleneck->params.budget_bytes,
        .unsent_max = SOCKET_BYTES,
        .record_max = RECORD_MAX,
        .tick_at_ns = is_initiator ? MS(100) : MS(130),
    };
    struct link_setup setup = {.settings = &endpoint->settings,
                               .events = &events,
                               .user = endpoint,
                               .is_initiator = is_initiator,
                               .peer_name = is_initiator ? "responder" : "initiator",
                               .peer_address = "unused",
                               .peer_identity = &(struct identity){""},
                               .peer_transports = endpoint->settings.transports,
                               .peer_features = LINK_FEATURES};
    struct error err;
    endpoint->link = link_new(&setup, &err);
    assert_non_null(endpoint->link);
    attach_transport(endpoint);
}

void bottleneck_start(struct sim_bottleneck *bottleneck, const struct bottleneck_params *params,
                      bottleneck_open_fn *on_open)
{
    *bottleneck = (struct sim_bottleneck){.params = *params, .on_open = on_open};
    start_endpoint(bottleneck, true);
    start_endpoint(bottleneck, false);
    bottleneck_run(bottleneck, MS(250));
    assert_true(link_is_usable(bottleneck->endpoints[0].link));
}

static void tick_endpoint(struct bottleneck_endpoint *endpoint)
{
    const struct bottleneck_record *incoming = peek_record(get_remote_endpoint(endpoint));
    endpoint->transport.has_partial_input =
        incoming != nullptr && incoming->begins_ns < endpoint->bottleneck->now_ns;
    endpoint->tick_at_ns += MS(link_get_tick_ms(&endpoint->settings));
    link_tick(endpoint->link);
}

static void process_events(struct bottleneck_endpoint *endpoint)
{
    const struct transport_events *events = endpoint->transport.setup.events;
    uint64_t now_ns = endpoint->bottleneck->now_ns;
    for (struct bottleneck_record *record;
         (record = peek_record(get_remote_endpoint(endpoint))) != nullptr &&
         record->arrives_ns <= now_ns;) {
        list_pop(&get_remote_endpoint(endpoint)->records);
        events->on_message(endpoint->link, &endpoint->transport, &record->body);
        free(record);
    }
    if (endpoint->blocked && get_drain_time_ns(endpoint, endpoint->unsent_max / 2) <= now_ns) {
        endpoint->blocked = false;
        events->on_writable(endpoint->link, &endpoint->transport);
    }
    if (endpoint->tick_at_ns <= now_ns)
        tick_endpoint(endpoint);
    while (endpoint->needs_flush) {
        endpoint->needs_flush = false;
        if (link_flush(endpoint->link) == LINK_CLOSED)
            fail_msg("%s", link_get_close_cause(endpoint->link));
    }
}

static uint64_t get_next_event_ns(const struct bottleneck_endpoint *endpoint)
{
    const struct bottleneck_record *record = peek_record(endpoint);
    uint64_t next_ns =
        min(endpoint->tick_at_ns, record != nullptr ? record->arrives_ns : UINT64_MAX);
    return endpoint->blocked ? min(next_ns, get_drain_time_ns(endpoint, endpoint->unsent_max / 2))
                             : next_ns;
}

void bottleneck_run(struct sim_bottleneck *bottleneck, uint64_t ns)
{
    for (uint64_t end_ns = bottleneck->now_ns + ns; bottleneck->now_ns < end_ns;) {
        process_events(&bottleneck->endpoints[0]);
        process_events(&bottleneck->endpoints[1]);
        uint64_t next_ns = min(get_next_event_ns(&bottleneck->endpoints[0]),
                               get_next_event_ns(&bottleneck->endpoints[1]));
        bottleneck->now_ns = max(bottleneck->now_ns, min(next_ns, end_ns));
    }
}

void bottleneck_stop(struct sim_bottleneck *bottleneck)
{
    for (struct bottleneck_endpoint *endpoint = bottleneck->endpoints;
         endpoint < bottleneck->endpoints + 2; endpoint++) {
        link_close(endpoint->link, "the test has ended");
        link_free(endpoint->link);
        assert_int_equal(budget_get_used(&endpoint->window_budget), 0);
    }
}
