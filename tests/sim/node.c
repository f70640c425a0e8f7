/* The owners of the two links: they redial, tick and flush, as peer/ does in the proxy. */
#include "sim.h"

#include "base/string_util.h"

static uint64_t get_time_us(void *user)
{
    return 1 + ((struct sim_node *)user)->sim->now * SIM_STEP_MS * 1000;
}

static uint32_t add_jitter(void *user, uint32_t ms)
{
    return ms - ms / 4 +
           (uint32_t)prng_next_below(&((struct sim_node *)user)->sim->prng, ms / 2 + 1);
}

static void on_wake(void *user)
{
    ((struct sim_node *)user)->needs_flush = true;
}

static void on_change(void *)
{
}

static void schedule_redial(struct sim *sim)
{
    sim->redial_at = sim->now + prng_next_size(&sim->prng, 20);
}

static void on_disconnect(void *user)
{
    struct sim_node *node = user;
    if (node == &node->sim->nodes[0])
        schedule_redial(node->sim);
}

static void connect_node(struct sim_node *node, struct sim_channel *channel)
{
    struct transport_setup setup = link_get_transport_setup(node->link, nullptr);
    link_attach_connection(node->link, network_attach_endpoint(channel, node, &setup), nullptr,
                           "unused");
    node->last_input_ms = node->ticked_ms;
}

static void attempt_redial(struct sim *sim)
{
    struct sim_node *initiator = &sim->nodes[0];
    sim->redial_at = 0;
    if (sim->port_closed || sim->fabrics[TRANSPORT_TCP] != FABRIC_UP) {
        link_record_redial_failure(initiator->link, sim->port_closed);
        schedule_redial(sim);
        return;
    }
    if (sim->nodes[1].link == nullptr || link_get_close_cause(sim->nodes[1].link) != nullptr) {
        link_close(initiator->link, "the responder has closed the link");
        return;
    }
    struct sim_channel *channel = network_add_tcp_channel(sim);
    connect_node(&sim->nodes[1], channel);
    if (sim->fault_mode != FAULTS_NONE && prng_is_one_in(&sim->prng, 8))
        schedule_redial(sim); /* the responder's hello is lost */
    else
        connect_node(initiator, channel);
}

static struct transport_order generate_order(struct prng *prng)
{
    struct transport_order order = {
        .kinds = {TRANSPORT_SHM, TRANSPORT_RDMA, TRANSPORT_TCP},
        .count = TRANSPORT_KIND_COUNT - prng_is_one_in(prng, 4),
    };
    for (size_t i = 0; i < TRANSPORT_KIND_COUNT; i++) {
        size_t other = prng_is_one_in(prng, 3) ? prng_next_below(prng, TRANSPORT_KIND_COUNT) : i;
        enum transport_kind kind = order.kinds[other];
        order.kinds[other] = order.kinds[i];
        order.kinds[i] = kind;
    }
    return order;
}

static void generate_settings(struct sim_node *node)
{
    struct sim *sim = node->sim;
    node->window_budget.limit = prng_next_size(&sim->prng, MIB(64));
    /* From one initial window to one for each stream. */
    node->window_reserve.limit = KIB(40) + prng_next_size(&sim->prng, SIM_STREAMS * KIB(40));
    uint64_t small_windows = prng_is_one_in(&sim->prng, 6) ? 0 : MUX_FEATURE_SMALL_WINDOWS;
    node->allows_dormancy = !prng_is_one_in(&sim->prng, 4);
    node->settings = (struct link_settings){
        .transports = generate_order(&sim->prng),
        .failover_ms = prng_is_one_in(&sim->prng, 2) ? 3000 : 2000,
        .resume_ms = prng_is_one_in(&sim->prng, 2) ? SIM_RESUME_MAX_MS : 8000,
        .max_probation_ms = prng_is_one_in(&sim->prng, 2) ? SIM_PROBATION_MS : 0,
        /* tests/verbs covers the datagram transport */
        .features = LINK_FEATURE_LAST_STREAM | LINK_FEATURES_REQUIRED | small_windows,
        .stream_window_bytes = sim->max_window,
        .replay_bytes = SIM_REPLAY_MAX,
        .window_reserve = &node->window_reserve,
        .window_budget = &node->window_budget,
        .get_time_us = get_time_us,
        .add_jitter = add_jitter,
        .user = node,
    };
    network_add_drivers(node);
}

static struct transport_order get_common_order(const struct sim *sim, bool same_host)
{
    const struct transport_order *preferred = &sim->nodes[0].settings.transports;
    struct transport_order order = {};
    for (size_t i = 0; i < preferred->count; i++) {
        enum transport_kind kind = preferred->kinds[i];
        if (transport_order_has(&sim->nodes[1].settings.transports, kind) &&
            (same_host || kind != TRANSPORT_SHM))
            order.kinds[order.count++] = kind;
    }
    return order;
}

static void create_link(struct sim_node *node, const struct sim_node *peer, bool same_host)
{
    static const struct link_events events = {
        .on_wake = on_wake,
        .on_change = on_change,
        .on_disconnect = on_disconnect,
        .on_open = streams_on_open,
    };
    bool is_initiator = node == &node->sim->nodes[0];
    struct link_setup setup = {
        .settings = &node->settings,
        .events = &events,
        .user = node,
        .is_initiator = is_initiator,
        .same_host = same_host,
        .peer_name = is_initiator ? "responder" : "initiator",
        .peer_address = "unused",
        .peer_identity = &(struct identity){""},
        .peer_transports = peer->settings.transports,
        .peer_features = peer->settings.features,
    };
    struct error err;
    node->link = link_new(&setup, &err);
    assert_non_null(node->link);
    node->mux = link_get_mux(node->link);
}

void nodes_start(struct sim *sim)
{
    bool same_host = !prng_is_one_in(&sim->prng, 3);
    sim->nodes[0].sim = sim->nodes[1].sim = sim;
    while (sim->order.count == 0) {
        generate_settings(&sim->nodes[0]);
        generate_settings(&sim->nodes[1]);
        sim->order = get_common_order(sim, same_host);
    }
    create_link(&sim->nodes[0], &sim->nodes[1], same_host);
    create_link(&sim->nodes[1], &sim->nodes[0], same_host);
    attempt_redial(sim);
}

/* The link may close at any moment. No attached stream or window charge may remain afterwards. */
static void free_link(struct sim_node *node)
{
    struct sim *sim = node->sim;
    string_copy(node->close_cause, sizeof node->close_cause, link_get_close_cause(node->link));
    link_fill_report(node->link, &node->last_report);
    for (struct sim_stream *pair = sim->streams; pair < sim->streams + sim->stream_count; pair++)
        pair->aborted = true;
    link_free(node->link);
    node->link = nullptr;
    node->mux = nullptr;
    node->needs_flush = false;
    network_drop_node_messages(node);
    for (struct sim_stream *pair = sim->streams; pair < sim->streams + sim->stream_count; pair++) {
        struct sim_stream_end *end = &pair->ends[node - sim->nodes];
        sim_require(sim, !end->open || pair->needs_link || (end->sent_fin && end->received_fin));
        if (end->open)
            mux_stream_close(&end->stream, nullptr);
    }
    sim_require(sim, budget_get_used(&node->window_budget) == 0);
    sim_require(sim, budget_get_used(&node->window_reserve) == 0);
}

void node_stop(struct sim_node *node, const char *cause)
{
    if (node->link == nullptr)
        return;
    link_close(node->link, "%s", cause);
    free_link(node);
}

static void leave_dormant_state(struct sim_node *node)
{
    link_apply_missed_ticks(node->link, node->missed_ticks);
    node->is_dormant = false;
    node->missed_ticks = 0;
}

static void update_dormant_state(struct sim_node *node)
{
    bool can_be_dormant = node->allows_dormancy && link_can_be_dormant(node->link);
    if (node->is_dormant && !can_be_dormant)
        leave_dormant_state(node);
    node->is_dormant = can_be_dormant;
}

static void flush_node(struct sim_node *node)
{
    struct sim *sim = node->sim;
    node->needs_flush = false;
    if (link_flush(node->link) == LINK_FLUSHED) {
        update_dormant_state(node);
        return;
    }
    const char *cause = link_get_close_cause(node->link);
    if (!sim->may_close || strstr(cause, "protocol error") != nullptr)
        fail_msg("SIM_FIRST_SEED=%" PRIu64 ", at time %" PRIu64 ": %s", sim->seed, sim->now, cause);
    free_link(node);
}

/* A flush without on_wake must write nothing. The next tick or message would mask a lost wakeup. */
static void check_no_lost_wakeup(struct sim_node *node)
{
    uint64_t written = mux_get_state(node->mux)->written;
    sim_require(node->sim, !node->is_dormant || link_can_be_dormant(node->link));
    flush_node(node);
    sim_require(node->sim, node->link != nullptr && mux_get_state(node->mux)->written == written);
}

static void tick_node(struct sim_node *node)
{
    struct sim *sim = node->sim;
    if (link_get_close_cause(node->link) != nullptr)
        return;
    if (node->is_dormant) {
        if (node->missed_ticks + 1 < link_get_dormant_ticks(&node->settings)) {
            node->missed_ticks++;
            return;
        }
        leave_dormant_state(node);
        link_send_keepalive(node->link);
        network_reset_shm_silence(node);
    }
    node->ticked_ms += link_get_tick_ms(&node->settings);
    link_tick(node->link);

    /* Silence ends a link at resume_timeout, and earlier only if it has no streams to resume. */
    const char *cause = link_get_close_cause(node->link);
    uint32_t timeout_ms = mux_has_streams_to_resume(node->mux)
                              ? node->settings.resume_ms
                              : link_get_short_outage_ms(&node->settings);
    if (node->ticked_ms - node->last_input_ms > timeout_ms)
        sim_require(sim, cause != nullptr);
    else
        sim_require(sim, cause == nullptr || strstr(cause, "the peer has been silent") == nullptr);
}

void nodes_run_step(struct sim *sim)
{
    if (sim->redial_at != 0 && sim->redial_at <= sim->now && sim->nodes[0].link != nullptr)
        attempt_redial(sim);
    for (size_t i = 0; i < 2; i++) {
        struct sim_node *node = &sim->nodes[i];
        if (node->link == nullptr)
            continue;
        if (!node->needs_flush)
            check_no_lost_wakeup(node);
        /* The nodes tick at different phases. */
        if (!sim->ticks_disabled &&
            (sim->now + 3 * i) * SIM_STEP_MS % link_get_tick_ms(&node->settings) == 0)
            tick_node(node);
        if (node->needs_flush)
            flush_node(node);
    }
}

bool nodes_use_transport(const struct sim *sim, enum transport_kind kind)
{
    for (size_t i = 0; i < 2; i++) {
        struct link_report report;
        link_fill_report(sim->nodes[i].link, &report);
        if (report.state != LINK_UP || report.transport != kind)
            return false;
    }
    return true;
}
