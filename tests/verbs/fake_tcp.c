#include "fake_tcp.h"

#include "support/allocations.h"

#include <stdlib.h>
#include <string.h>

constexpr int DELAY_NS = 25000;

struct fake_tcp_message {
    struct list node;
    uint64_t arrival_ns;
    bool is_control;
    struct transport_message message;
    uint8_t bytes[];
};

static void enqueue_message(struct transport *transport, bool is_control, uint64_t offset,
                            const void *bytes, size_t len)
{
    struct fake_tcp *connection = container_of(transport, struct fake_tcp, transport);
    allocations_set_paused(true);
    struct fake_tcp_message *queued = malloc(sizeof *queued + len);
    allocations_set_paused(false);
    assert_non_null(queued);
    *queued = (struct fake_tcp_message){
        .arrival_ns = connection->host->now_ns + DELAY_NS,
        .is_control = is_control,
        .message = {
            .status = transport->status, .offset = offset, .data = queued->bytes, .len = len}};
    memcpy(queued->bytes, bytes, len);
    list_append(&connection->peer->rx_queue, &queued->node);
    connection->peer->on_enqueue(connection->peer, queued->arrival_ns);
}

static void send_control(struct transport *transport, const void *message, size_t len)
{
    enqueue_message(transport, true, 0, message, len);
}

static size_t send_payload(struct transport *transport, uint64_t offset, const uint8_t *data,
                           size_t len)
{
    enqueue_message(transport, false, offset, data, len);
    transport->status_pending = false;
    return len;
}

static void flush_transport(struct transport *transport)
{
    if (transport->status_pending)
        send_payload(transport, 0, (const uint8_t *)"", 0);
}

static size_t fit_replay_capacity(struct transport *, size_t)
{
    return REPLAY_MEMORY_MIN;
}

static void destroy_transport(struct transport *transport)
{
    transport->failed = true;
}

void fake_tcp_init(struct fake_tcp *connection, struct fake_tcp *peer, struct fake_host *host,
                   fake_tcp_enqueue_fn *on_enqueue)
{
    *connection = (struct fake_tcp){.host = host, .peer = peer, .on_enqueue = on_enqueue};
    list_init(&connection->rx_queue);
}

struct link *fake_tcp_create_link(struct fake_tcp *connection, struct link_setup setup)
{
    static const struct transport_ops ops = {.send = send_payload,
                                             .flush = flush_transport,
                                             .send_control = send_control,
                                             .fit_replay_capacity = fit_replay_capacity,
                                             .destroy = destroy_transport};
    static const struct exporter_secret secret = {{1, 2, 3}};
    static const struct identity empty_identity;
    struct error err;
    setup.peer_name = "peer";
    setup.peer_identity = &empty_identity;
    setup.peer_transports = setup.settings->transports;
    struct link *link = link_new(&setup, &err);
    assert_non_null(link);
    struct transport_setup transport_setup = link_get_transport_setup(link, &secret);
    transport_init(&connection->transport, &ops, TRANSPORT_TCP, &transport_setup);
    link_attach_connection(link, &connection->transport, &secret, setup.peer_address);
    return link;
}

uint64_t fake_tcp_deliver_messages(struct fake_tcp *connection)
{
    struct transport *transport = &connection->transport;
    const struct transport_setup *setup = &transport->setup;
    while (!list_is_empty(&connection->rx_queue) && !transport->failed) {
        struct fake_tcp_message *queued =
            container_of(connection->rx_queue.next, struct fake_tcp_message, node);
        if (queued->arrival_ns > connection->host->now_ns)
            return queued->arrival_ns;
        list_pop(&connection->rx_queue);
        if (queued->is_control)
            setup->events->on_control(setup->user, transport,
                                      cursor_from_bytes(queued->bytes, queued->message.len));
        else
            setup->events->on_message(setup->user, transport, &queued->message);
        free(queued);
    }
    return UINT64_MAX;
}

void fake_tcp_deinit(struct fake_tcp *connection)
{
    for (struct list *node; (node = list_pop(&connection->rx_queue)) != nullptr;)
        free(container_of(node, struct fake_tcp_message, node));
}
