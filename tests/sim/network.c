/* Fake drivers and transports that delay, split, duplicate and drop bytes, and assert that the link
 * meets the owner's obligations in transport/transport.h. */
#include "sim.h"

#include <stdlib.h>

enum sim_message_type {
    MESSAGE_DATA,
    MESSAGE_CONTROL,
    MESSAGE_PROBE,
    MESSAGE_ECHO,
    MESSAGE_CLOSE
};

struct sim_message {
    struct list node;
    enum sim_message_type type;
    uint64_t delivery_time;
    struct transport_message body;
    uint8_t copy[];
};

static struct sim_transport *sim_transport_from_transport(struct transport *transport)
{
    return container_of(transport, struct sim_transport, transport);
}

static struct sim_transport *get_remote_endpoint(const struct sim_transport *endpoint)
{
    return &endpoint->channel->endpoints[endpoint == &endpoint->channel->endpoints[0]];
}

static struct sim_message *message_from_node(struct list *list_node)
{
    return container_of(list_node, struct sim_message, node);
}

static bool is_working(const struct sim_transport *endpoint)
{
    return endpoint->live && !endpoint->transport.failed;
}

static void drop_messages(struct sim_transport *endpoint)
{
    for (struct list *list_node; (list_node = list_pop(&endpoint->messages)) != nullptr;)
        free(message_from_node(list_node));
    endpoint->bytes = 0;
}

static void post_message(struct sim_transport *endpoint, enum sim_message_type type,
                         uint64_t offset, const uint8_t *data, size_t len)
{
    struct sim *sim = endpoint->node->sim;
    bool copies =
        endpoint->channel->kind != TRANSPORT_SHM; /* rdma only verifies against its copy */
    struct sim_message *message = malloc(sizeof *message + (copies ? len : 0));
    if (message == nullptr)
        abort();
    endpoint->last_delivery_time =
        max(endpoint->last_delivery_time, sim->now + prng_next_size(&sim->prng, sim->delay_max));
    *message = (struct sim_message){
        .type = type,
        .delivery_time = endpoint->last_delivery_time,
        .body = {.status = endpoint->transport.status,
                 .offset = offset,
                 .data = endpoint->channel->kind == TRANSPORT_TCP ? message->copy : data,
                 .len = len},
    };
    if (copies && len > 0)
        memcpy(message->copy, data, len);
    if (type == MESSAGE_DATA)
        endpoint->transport.status_pending = false;
    if (endpoint->channel->kind == TRANSPORT_RDMA && len > 0)
        endpoint->transport.min_referenced_offset =
            min(endpoint->transport.min_referenced_offset, offset);
    endpoint->bytes += len;
    list_append(&endpoint->messages, &message->node);
}

void network_fail_endpoint(struct sim_transport *endpoint, enum transport_failure failure)
{
    struct error err;
    if (!is_working(endpoint))
        return;
    error_set(&err, 0, "injected fault");
    endpoint->in_callback = true;
    transport_fail(&endpoint->transport, failure, &err);
    endpoint->in_callback = false;
}

static void check_may_send(const struct sim_transport *endpoint)
{
    const struct sim_node *node = endpoint->node;
    sim_require(node->sim, endpoint->live && endpoint->is_validated && !endpoint->in_callback);
    sim_require(node->sim, node->ticked_ms - endpoint->last_input_ms <= node->settings.failover_ms);
}

static size_t sim_transport_send(struct transport *transport, uint64_t offset, const uint8_t *data,
                                 size_t len)
{
    struct sim_transport *endpoint = sim_transport_from_transport(transport);
    struct sim *sim = endpoint->node->sim;
    size_t accepted = 0;
    check_may_send(endpoint);
    sim_require(sim, transport_order_has(&sim->order, transport->kind));
    if (endpoint->fails_next_send)
        network_fail_endpoint(endpoint, TRANSPORT_LOST);
    while (!transport->failed && accepted < len && endpoint->bytes < endpoint->byte_limit) {
        size_t chunk_len = prng_is_one_in(&sim->prng, 3)
                               ? len - accepted
                               : prng_next_size(&sim->prng, len - accepted);
        post_message(endpoint, MESSAGE_DATA, offset + accepted, data + accepted, chunk_len);
        accepted += chunk_len;
    }
    return accepted;
}

static void sim_transport_flush(struct transport *transport)
{
    const struct sim_transport *endpoint = sim_transport_from_transport(transport);
    check_may_send(endpoint);
    /* Without a call in each tick, a real transport would never unpin its memory. */
    sim_require(endpoint->node->sim, endpoint->last_fit_ms == endpoint->node->ticked_ms);
    if (!transport->failed && transport->status_pending)
        post_message(sim_transport_from_transport(transport), MESSAGE_DATA, 0, nullptr, 0);
}

static void sim_transport_send_control(struct transport *transport, const void *message, size_t len)
{
    struct sim_transport *endpoint = sim_transport_from_transport(transport);
    sim_require(endpoint->node->sim, endpoint->live && transport->kind == TRANSPORT_TCP);
    if (!transport->failed)
        post_message(endpoint, MESSAGE_CONTROL, 0, message, len);
}

static bool is_active_transport(const struct sim_transport *endpoint)
{
    struct link_report report;
    link_fill_report(endpoint->node->link, &report);
    return report.has_transport && report.transport == endpoint->transport.kind;
}

static size_t sim_transport_fit_replay_capacity(struct transport *transport, size_t requested_bytes)
{
    struct sim_transport *endpoint = sim_transport_from_transport(transport);
    struct sim *sim = endpoint->node->sim;
    sim_require(sim, requested_bytes <= SIM_REPLAY_MAX);
    sim_require(sim, requested_bytes == 0 || is_active_transport(endpoint));
    endpoint->last_fit_ms = endpoint->node->ticked_ms;
    if (prng_is_one_in(&sim->prng, 10))
        endpoint->replay_capacity =
            REPLAY_MEMORY_MIN + prng_next_below(&sim->prng, SIM_REPLAY_MAX - REPLAY_MEMORY_MIN);
    return endpoint->replay_capacity;
}

static void sim_transport_limit_burst(struct transport *transport, size_t burst_bytes)
{
    struct sim_transport *endpoint = sim_transport_from_transport(transport);
    sim_require(endpoint->node->sim,
                endpoint->live && !endpoint->in_callback && burst_bytes >= KIB(1));
}

static void sim_transport_on_replay_discarded(struct transport *transport)
{
    const struct sim_transport *endpoint = sim_transport_from_transport(transport);
    sim_require(endpoint->node->sim, endpoint->live && endpoint->is_validated);
}

static void mark_ready(struct sim_transport *endpoint)
{
    endpoint->is_validated = true;
    endpoint->last_input_ms = endpoint->last_fit_ms = endpoint->node->ticked_ms;
    endpoint->transport.setup.events->on_ready(endpoint->transport.setup.user,
                                               &endpoint->transport);
}

static bool sim_transport_connect(struct transport *transport, struct cursor answer,
                                  struct error *err)
{
    struct sim_transport *endpoint = sim_transport_from_transport(transport);
    struct sim *sim = endpoint->node->sim;
    sim_require(sim,
                cursor_read_u32(&answer) == endpoint->channel->attempt && !endpoint->is_validated);
    if (sim->fabrics[transport->kind] == FABRIC_DOWN)
        return error_set(err, 0, "cannot connect");
    if (transport->kind == TRANSPORT_SHM)
        mark_ready(endpoint);
    else
        post_message(endpoint, MESSAGE_PROBE, 0, nullptr, 0);
    return true;
}

/* Destroying a queue pair sends nothing to the peer. */
static void sim_transport_destroy(struct transport *transport)
{
    struct sim_transport *endpoint = sim_transport_from_transport(transport);
    sim_require(endpoint->node->sim, endpoint->live && !endpoint->in_callback);
    endpoint->live = false;
    if (transport->kind == TRANSPORT_RDMA)
        drop_messages(endpoint);
    else
        post_message(endpoint, MESSAGE_CLOSE, 0, nullptr, 0);
}

static struct sim_channel *add_channel(struct sim *sim, enum transport_kind kind, uint32_t attempt)
{
    struct sim_channel *channel = malloc(sizeof *channel);
    if (channel == nullptr)
        abort();
    *channel = (struct sim_channel){.kind = kind, .attempt = attempt};
    for (size_t i = 0; i < 2; i++) {
        channel->endpoints[i] =
            (struct sim_transport){.channel = channel,
                                   .node = &sim->nodes[i],
                                   .byte_limit = KIB(1) + prng_next_size(&sim->prng, KIB(512)),
                                   .replay_capacity = REPLAY_MEMORY_MIN};
        list_init(&channel->endpoints[i].messages);
    }
    list_append(&sim->channels, &channel->list_node);
    return channel;
}

struct sim_channel *network_add_tcp_channel(struct sim *sim)
{
    return add_channel(sim, TRANSPORT_TCP, 0);
}

struct transport *network_attach_endpoint(struct sim_channel *channel, struct sim_node *node,
                                          const struct transport_setup *setup)
{
    static struct transport_ops all_ops[TRANSPORT_KIND_COUNT];
    struct transport_ops *ops = &all_ops[channel->kind];
    *ops = (struct transport_ops){
        .connect = sim_transport_connect,
        .send = sim_transport_send,
        .flush = sim_transport_flush,
        .send_control = sim_transport_send_control,
        .fit_replay_capacity = sim_transport_fit_replay_capacity,
        .limit_burst = channel->kind == TRANSPORT_TCP ? sim_transport_limit_burst : nullptr,
        .on_replay_discarded =
            channel->kind == TRANSPORT_SHM ? sim_transport_on_replay_discarded : nullptr,
        .destroy = sim_transport_destroy,
    };
    struct sim_transport *endpoint = &channel->endpoints[node - node->sim->nodes];
    sim_require(node->sim, setup->attempt == channel->attempt);
    transport_init(&endpoint->transport, ops, channel->kind, setup);
    endpoint->live = true;
    endpoint->is_validated = channel->kind == TRANSPORT_TCP && setup->is_initiator;
    endpoint->last_input_ms = endpoint->last_fit_ms = node->ticked_ms;
    return &endpoint->transport;
}

static bool begin_attempt(const struct sim_driver *self, const struct transport_setup *setup,
                          struct writer *out, struct error *err)
{
    struct sim_node *node = self->node;
    /* A repeated attempt number would reuse a key. */
    sim_require(node->sim, setup->attempt > node->last_attempt);
    sim_require(node->sim, transport_order_has(&node->sim->order, self->kind));
    node->last_attempt = setup->attempt;
    writer_put_u32(out, setup->attempt);
    if (node->sim->fabrics[self->kind] == FABRIC_DOWN && prng_is_one_in(&node->sim->prng, 2))
        return error_set(err, 0, "its port is down");
    return true;
}

static struct transport *driver_offer(struct transport_driver *driver,
                                      const struct transport_setup *setup, struct writer *offer,
                                      struct error *err)
{
    struct sim_driver *self = container_of(driver, struct sim_driver, driver);
    if (!begin_attempt(self, setup, offer, err))
        return nullptr;
    return network_attach_endpoint(add_channel(self->node->sim, self->kind, setup->attempt),
                                   self->node, setup);
}

static struct transport *driver_answer(struct transport_driver *driver,
                                       const struct transport_setup *setup, struct cursor offer,
                                       struct writer *answer, struct error *err)
{
    struct sim_driver *self = container_of(driver, struct sim_driver, driver);
    uint32_t attempt = cursor_read_u32(&offer);
    if (!begin_attempt(self, setup, answer, err))
        return nullptr;
    list_for_each (list_node, &self->node->sim->channels) {
        struct sim_channel *channel = container_of(list_node, struct sim_channel, list_node);
        if (channel->kind == self->kind && channel->attempt == attempt &&
            channel->endpoints[0].live)
            return network_attach_endpoint(channel, self->node, setup);
    }
    error_set(err, 0, "the offer is stale");
    return nullptr;
}

void network_add_drivers(struct sim_node *node)
{
    for (enum transport_kind kind = 0; kind < TRANSPORT_KIND_COUNT; kind++) {
        node->drivers[kind] = (struct sim_driver){
            .driver = {.offer = driver_offer, .answer = driver_answer}, .node = node, .kind = kind};
        node->settings.drivers[kind] =
            kind != TRANSPORT_TCP ? &node->drivers[kind].driver : nullptr;
    }
}

static void deliver_prefix(struct sim_transport *to, struct transport_message body, size_t len)
{
    if (!to->is_validated)
        to->last_fit_ms = to->node->ticked_ms;
    to->is_validated = true;
    to->last_input_ms = to->node->last_input_ms = to->node->ticked_ms;
    body.len = len;
    to->transport.setup.events->on_message(to->transport.setup.user, &to->transport, &body);
}

/* May deliver only a prefix and cut the channel, or deliver a prefix and then the whole message. */
static void deliver_data(struct sim_transport *to, const struct transport_message *body)
{
    struct sim *sim = to->node->sim;
    to->channel->is_cut = faults_should_cut_channel(sim, to->channel);
    if (to->channel->is_cut || prng_is_one_in(&sim->prng, 20))
        deliver_prefix(to, *body, prng_next_below(&sim->prng, body->len + 1));
    if (!to->channel->is_cut)
        deliver_prefix(to, *body, body->len);
}

static void deliver_message(struct sim_transport *to, const struct sim_message *message)
{
    const struct transport_setup *setup = &to->transport.setup;
    to->in_callback = true;
    switch (message->type) {
    case MESSAGE_DATA:
        deliver_data(to, &message->body);
        break;
    case MESSAGE_CONTROL:
        setup->events->on_control(setup->user, &to->transport,
                                  cursor_from_bytes(message->body.data, message->body.len));
        break;
    case MESSAGE_PROBE:
        post_message(to, MESSAGE_ECHO, 0, nullptr, 0);
        break;
    case MESSAGE_ECHO:
        mark_ready(to);
        break;
    case MESSAGE_CLOSE:
        network_fail_endpoint(to, TRANSPORT_LOST);
        break;
    }
    to->in_callback = false;
}

static uint64_t get_min_referenced_offset(const struct sim_transport *endpoint)
{
    uint64_t min_offset = UINT64_MAX;
    list_for_each (list_node, &endpoint->messages)
        if (message_from_node(list_node)->body.len > 0)
            min_offset = min(min_offset, message_from_node(list_node)->body.offset);
    return min_offset;
}

static void deliver_from(struct sim *sim, struct sim_transport *from)
{
    struct sim_channel *channel = from->channel;
    size_t bytes_before = from->bytes;
    while (!channel->is_cut && sim->fabrics[channel->kind] == FABRIC_UP &&
           !list_is_empty(&from->messages) &&
           message_from_node(from->messages.next)->delivery_time <= sim->now) {
        struct sim_message *message = message_from_node(list_pop(&from->messages));
        from->bytes -= message->body.len;
        if (channel->kind == TRANSPORT_RDMA &&
            message->body.len > 0) /* it must not be overwritten */
            sim_require(sim, memcmp(message->body.data, message->copy, message->body.len) == 0);
        if (is_working(get_remote_endpoint(from)))
            deliver_message(get_remote_endpoint(from), message);
        free(message);
    }
    if (from->bytes == bytes_before || !is_working(from))
        return;
    if (channel->kind == TRANSPORT_RDMA)
        from->transport.min_referenced_offset = get_min_referenced_offset(from);
    if (channel->kind == TRANSPORT_RDMA || bytes_before >= from->byte_limit)
        from->transport.setup.events->on_writable(from->transport.setup.user, &from->transport);
}

static void free_channel(struct sim_channel *channel)
{
    drop_messages(&channel->endpoints[0]);
    drop_messages(&channel->endpoints[1]);
    list_remove(&channel->list_node);
    free(channel);
}

bool network_deliver(struct sim *sim)
{
    bool in_flight = false;
    list_for_each_safe (list_node, &sim->channels) {
        struct sim_channel *channel = container_of(list_node, struct sim_channel, list_node);
        deliver_from(sim, &channel->endpoints[0]);
        deliver_from(sim, &channel->endpoints[1]);
        if (!channel->endpoints[0].live && !channel->endpoints[1].live)
            free_channel(channel);
        else if (!channel->is_cut)
            in_flight |= !list_is_empty(&channel->endpoints[0].messages) ||
                         !list_is_empty(&channel->endpoints[1].messages);
    }
    return in_flight;
}

void network_reset_shm_silence(struct sim_node *node)
{
    list_for_each (list_node, &node->sim->channels) {
        struct sim_channel *channel = container_of(list_node, struct sim_channel, list_node);
        struct sim_transport *endpoint = &channel->endpoints[node - node->sim->nodes];
        if (channel->kind == TRANSPORT_SHM && endpoint->is_validated)
            endpoint->last_input_ms = node->ticked_ms;
    }
}

struct sim_channel *network_find_channel(const struct sim *sim, enum transport_kind kind)
{
    for (struct list *list_node = sim->channels.prev; list_node != &sim->channels;
         list_node = list_node->prev) {
        struct sim_channel *channel = container_of(list_node, struct sim_channel, list_node);
        if (channel->kind == kind)
            return is_working(&channel->endpoints[0]) && is_working(&channel->endpoints[1])
                       ? channel
                       : nullptr;
    }
    return nullptr;
}

void network_drop_node_messages(struct sim_node *node)
{
    list_for_each (list_node, &node->sim->channels) {
        struct sim_channel *channel = container_of(list_node, struct sim_channel, list_node);
        struct sim_transport *endpoint = &channel->endpoints[node - node->sim->nodes];
        sim_require(node->sim, !endpoint->live);
        if (channel->kind == TRANSPORT_SHM && endpoint->bytes > 0) {
            drop_messages(endpoint);
            post_message(endpoint, MESSAGE_CLOSE, 0, nullptr, 0);
        }
    }
}

void network_stop(struct sim *sim)
{
    list_for_each_safe (list_node, &sim->channels)
        free_channel(container_of(list_node, struct sim_channel, list_node));
}
