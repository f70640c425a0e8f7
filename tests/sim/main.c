/* Failover, probation and dormancy of a link under random faults. SIM_SEEDS is the number of seeds,
 * SIM_FIRST_SEED the first one, and SIM_LOG=1 prints the links' log. */
#include "sim.h"

#include "base/log.h"

constexpr int STEPS_MAX = 1000000;

/* A transport that recovers is active again within this time, once its failure has been detected.
 */
constexpr int RETURN_MS = 10000;
constexpr int FAILOVER_MAX_MS = 3000;
constexpr int SHORT_OUTAGE_MS = 15000;
constexpr int DEFAULT_RESUME_MS = 15 * 60 * 1000;
constexpr int DORMANT_MAX_MS = 7500;

struct sim_totals {
    struct link_counters counters;
    uint64_t steps, recoveries, losses;
};

/* Returns false if no application, message or flush is pending. */
static bool run_step(struct sim *sim)
{
    bool busy = false;
    sim->now++;
    for (size_t i = 0; i < sim->stream_count && sim_has_both_links(sim) && !sim->apps_paused; i++)
        if (sim->apps_cooperate || prng_is_one_in(&sim->prng, 12))
            busy |= streams_run_step(sim, &sim->streams[i]);
    faults_inject(sim);
    nodes_run_step(sim);
    busy |= network_deliver(sim);
    if (sim_has_both_links(sim))
        streams_check_credit(sim);
    return busy || sim->nodes[0].needs_flush || sim->nodes[1].needs_flush;
}

static void run_for_ms(struct sim *sim, uint64_t ms)
{
    for (uint64_t i = 0; i < ms / SIM_STEP_MS; i++)
        run_step(sim);
}

static void run_until_idle(struct sim *sim)
{
    while (run_step(sim))
        sim_require(sim, sim->now < STEPS_MAX);
}

static void start_sim(struct sim *sim, uint64_t seed)
{
    *sim = (struct sim){.seed = seed, .prng.state = seed * 0x9e3779b97f4a7c15U};
    sim->max_window = MUX_INITIAL_WINDOW << prng_next_below(&sim->prng, 6);
    sim->delay_max = prng_next_size(&sim->prng, 40);
    list_init(&sim->channels);
    nodes_start(sim);
}

static void stop_sim(struct sim *sim)
{
    for (size_t i = 0; i < 2; i++)
        node_stop(&sim->nodes[i], "the test has ended");
    network_stop(sim);
}

static uint64_t count_failovers(const struct sim *sim)
{
    struct link_report reports[2];
    link_fill_report(sim->nodes[0].link, &reports[0]);
    link_fill_report(sim->nodes[1].link, &reports[1]);
    return reports[0].counters.failovers + reports[1].counters.failovers;
}

static void choose_fault_mode(struct sim *sim)
{
    enum transport_kind best = sim->order.kinds[0];
    size_t choice = prng_next_below(&sim->prng, 5);
    if (choice < 2 && transport_order_has(&sim->order, TRANSPORT_TCP)) {
        sim->fault_mode = FAULTS_EXCEPT_TCP;
    } else if (choice == 2 && best != TRANSPORT_TCP) {
        run_for_ms(sim, FAILOVER_MAX_MS);
        sim_require(sim, nodes_use_transport(sim, best));
        sim->fault_mode = FAULTS_EXCEPT_BEST;
    } else {
        sim->fault_mode = FAULTS_ALL;
        sim->may_close = true;
    }
}

static void run_with_faults(struct sim *sim)
{
    choose_fault_mode(sim);
    for (size_t steps = 200 + prng_next_below(&sim->prng, 3000); steps > 0; steps--) {
        if (sim_has_both_links(sim) && sim->stream_count < SIM_STREAMS &&
            prng_is_one_in(&sim->prng, 40))
            streams_add(sim);
        run_step(sim);
    }
    if (sim->fault_mode == FAULTS_EXCEPT_BEST)
        sim_require(sim,
                    nodes_use_transport(sim, sim->order.kinds[0]) && count_failovers(sim) == 0);
}

/* Both nodes are on the best transport, have a TCP connection, and keep no lower-ranked transport.
 */
static void check_recovered(struct sim *sim)
{
    enum transport_kind best = sim->order.kinds[0];
    sim_require(sim, nodes_use_transport(sim, best));
    for (enum transport_kind kind = 0; kind < TRANSPORT_KIND_COUNT; kind++) {
        const struct sim_channel *channel = network_find_channel(sim, kind);
        if (kind == best || kind == TRANSPORT_TCP)
            sim_require(sim, channel != nullptr && !channel->is_cut);
        else if (best != TRANSPORT_TCP)
            sim_require(sim, channel == nullptr);
    }
}

static void check_finished(struct sim *sim)
{
    sim->apps_cooperate = sim->ticks_disabled = true;
    run_until_idle(sim);
    for (const struct sim_stream *pair = sim->streams; pair < sim->streams + sim->stream_count;
         pair++)
        sim_require(
            sim, !pair->ends[0].open && !pair->ends[1].open &&
                     (pair->aborted || (pair->ends[0].received_fin && pair->ends[1].received_fin)));

    mux_start_drain(sim->nodes[1].mux);
    run_until_idle(sim);
    link_check_drained(sim->nodes[0].link);
    link_check_drained(sim->nodes[1].link);
    run_until_idle(sim);
    for (size_t i = 0; i < 2; i++) {
        const struct mux_state *state = mux_get_state(sim->nodes[i].mux);
        sim_require(sim,
                    state->stream_count == 0 && state->drained && state->acked == state->written);
        sim_require(sim, state->written == mux_get_state(sim->nodes[1 - i].mux)->received);
        sim_require(sim,
                    link_check_drained(sim->nodes[i].link) && !link_is_usable(sim->nodes[i].link));
    }
    sim->ticks_disabled = false;
}

/* Returns how long dormancy can delay the start of the node's timeouts. */
static uint64_t get_remaining_dormant_ms(const struct sim_node *node)
{
    const struct link_settings *settings = &node->settings;
    uint64_t ticks = node->is_dormant ? link_get_dormant_ticks(settings) - node->missed_ticks : 0;
    return ticks * link_get_tick_ms(settings);
}

static void wait_for_close(struct sim *sim, const struct sim_node *node, uint64_t ms,
                           const char *cause)
{
    uint64_t deadline = sim->now + ms / SIM_STEP_MS + 2 * sim->delay_max;
    while (node->link != nullptr && sim->now < deadline)
        run_step(sim);
    sim_require(sim, node->link == nullptr && strstr(node->close_cause, cause) != nullptr);
}

static void close_gracefully(struct sim *sim)
{
    size_t index = prng_next_below(&sim->prng, 2);
    node_stop(&sim->nodes[index], "shutdown");
    wait_for_close(sim, &sim->nodes[1 - index], SIM_STEP_MS, "closed by the peer: shutdown");
}

/* The node's TCP connection is reset, and its CLOSE message is lost. */
static void kill_node(struct sim *sim)
{
    size_t dead = prng_next_below(&sim->prng, 2);
    struct sim_channel *tcp = network_find_channel(sim, TRANSPORT_TCP);
    tcp->is_cut = true;
    sim->port_closed = true;
    network_fail_endpoint(&tcp->endpoints[1 - dead], TRANSPORT_RESET);
    node_stop(&sim->nodes[dead], "killed");
    wait_for_close(sim, &sim->nodes[1 - dead], FAILOVER_MAX_MS + 500, "the peer is gone");
}

static void silence_all(struct sim *sim)
{
    sim->may_close = true;
    for (size_t kind = 0; kind < TRANSPORT_KIND_COUNT; kind++)
        sim->fabrics[kind] = FABRIC_SILENT;
}

/* Returns the rule that ends the node's link in an outage, if it has no streams. */
static const char *get_timeout_rule(const struct sim_node *node)
{
    return node->settings.resume_ms > SHORT_OUTAGE_MS ? "(no open streams)" : "(resume_timeout)";
}

static void close_by_silence(struct sim *sim)
{
    uint64_t dormant_ms[] = {get_remaining_dormant_ms(&sim->nodes[0]),
                             get_remaining_dormant_ms(&sim->nodes[1])};
    silence_all(sim);
    for (size_t i = 0; i < 2; i++)
        wait_for_close(sim, &sim->nodes[i], dormant_ms[i] + SHORT_OUTAGE_MS + 500,
                       get_timeout_rule(&sim->nodes[i]));
}

/* The control connection stays up, but tcp was not negotiated for payload. */
static void close_by_missing_data_path(struct sim *sim)
{
    bool first = sim->nodes[1].settings.resume_ms < sim->nodes[0].settings.resume_ms;
    sim->fabrics[TRANSPORT_RDMA] = sim->fabrics[TRANSPORT_SHM] = FABRIC_DOWN;
    run_for_ms(sim, FAILOVER_MAX_MS + 500);
    sim_require(sim, sim_has_both_links(sim));
    sim_require(sim, link_lacks_data_path(sim->nodes[0].link) &&
                         link_lacks_data_path(sim->nodes[1].link));
    wait_for_close(sim, &sim->nodes[first], link_get_short_outage_ms(&sim->nodes[first].settings),
                   "no transport for");
}

static void close_randomly(struct sim *sim)
{
    size_t choice = prng_next_below(&sim->prng, 4);
    sim->may_close = true;
    if (choice == 0)
        kill_node(sim);
    else if (choice == 1)
        close_by_silence(sim);
    else if (choice == 2 && !transport_order_has(&sim->order, TRANSPORT_TCP))
        close_by_missing_data_path(sim);
    else
        close_gracefully(sim);
}

/* Probation applies only after more than one failover. */
static uint64_t get_max_probation_ms(const struct sim *sim)
{
    uint64_t longest_ms = 0;
    for (const struct sim_node *node = sim->nodes; node < sim->nodes + 2; node++) {
        struct link_report report;
        link_fill_report(node->link, &report);
        if (report.counters.failovers > 1)
            longest_ms = max(longest_ms, node->settings.max_probation_ms);
    }
    return longest_ms;
}

static void verify_recovery(struct sim *sim, struct sim_totals *totals)
{
    faults_clear(sim);
    run_for_ms(sim, FAILOVER_MAX_MS + RETURN_MS);
    if (sim_has_both_links(sim))
        run_for_ms(sim, get_max_probation_ms(sim));
    if (!sim_has_both_links(sim)) {
        /* Once one link has closed, the other closes within resume_timeout. */
        wait_for_close(sim, &sim->nodes[0], SIM_RESUME_MAX_MS, "");
        wait_for_close(sim, &sim->nodes[1], SIM_RESUME_MAX_MS, "");
        totals->losses++;
        return;
    }
    sim->may_close = false;
    check_recovered(sim);
    check_finished(sim);
    close_randomly(sim);
    totals->recoveries++;
}

static void run_seed(uint64_t seed, struct sim_totals *totals)
{
    static struct sim sim;
    start_sim(&sim, seed);
    run_with_faults(&sim);
    if (!prng_is_one_in(&sim.prng, 10))
        verify_recovery(&sim, totals);
    stop_sim(&sim);
    for (size_t i = 0; i < 2; i++)
        link_counters_add(&totals->counters, &sim.nodes[i].last_report.counters);
    totals->steps += sim.now;
}

static void bytes_arrive_once_and_in_order_under_transport_faults(void **)
{
    struct sim_totals totals = {};
    uint64_t first = get_env_number("SIM_FIRST_SEED", 1);
    uint64_t count = get_env_number("SIM_SEEDS", 1000);
    for (uint64_t seed = first; seed < first + count; seed++)
        run_seed(seed, &totals);
    print_message("%" PRIu64 " seeds from %" PRIu64 ": %" PRIu64 " failovers, %" PRIu64
                  " returns, %" PRIu64 " resumes; %" PRIu64 " links recovered, %" PRIu64 " lost\n",
                  count, first, totals.counters.failovers, totals.counters.returns,
                  totals.counters.resumes, totals.recoveries, totals.losses);
}

static void seeds_are_deterministic_and_cover_every_recovery_type(void **)
{
    struct sim_totals totals[2] = {};
    for (size_t i = 0; i < 2; i++)
        for (uint64_t seed = 1; seed <= 100; seed++)
            run_seed(seed, &totals[i]);
    assert_memory_equal(&totals[0], &totals[1], sizeof totals[0]);
    const struct link_counters *counters = &totals[0].counters;
    assert_true(counters->failovers > 0 && counters->returns > 0 && counters->resumes > 0);
    assert_true(totals[0].recoveries > 0 && totals[0].losses > 0);
}

/* Starts the first seed whose links negotiate `best` and then tcp, and waits until they use `best`.
 */
static struct sim *start_on_transport(enum transport_kind best, uint32_t max_probation_ms,
                                      bool allows_dormancy)
{
    static struct sim sim;
    for (uint64_t seed = 1;; seed++) {
        start_sim(&sim, seed);
        if (sim.order.count == 2 && sim.order.kinds[0] == best &&
            sim.order.kinds[1] == TRANSPORT_TCP)
            break;
        stop_sim(&sim);
    }
    sim.delay_max = 1;
    for (size_t i = 0; i < 2; i++) {
        sim.nodes[i].settings.max_probation_ms = max_probation_ms;
        sim.nodes[i].allows_dormancy = allows_dormancy;
    }
    run_for_ms(&sim, FAILOVER_MAX_MS);
    sim_require(&sim, nodes_use_transport(&sim, best));
    return &sim;
}

/* Without dormancy, which would delay retries by up to DORMANT_MAX_MS. */
static struct sim *start_on_rdma(uint32_t max_probation_ms)
{
    return start_on_transport(TRANSPORT_RDMA, max_probation_ms, false);
}

/* Returns the elapsed milliseconds. */
static uint64_t wait_for_transport(struct sim *sim, enum transport_kind kind)
{
    uint64_t start = sim->now;
    while (!nodes_use_transport(sim, kind)) {
        run_step(sim);
        sim_require(sim, sim->now < STEPS_MAX);
    }
    return (sim->now - start) * SIM_STEP_MS;
}

static void fail_rdma(struct sim *sim)
{
    network_fail_endpoint(&network_find_channel(sim, TRANSPORT_RDMA)->endpoints[0], TRANSPORT_LOST);
    wait_for_transport(sim, TRANSPORT_TCP);
}

static void probation_doubles_up_to_its_limit_and_resets_after_a_minute(void **)
{
    const uint64_t probations_ms[] = {0, 1000, 2000, 4000, 8000, 16000, 32000, 50000, 50000};
    struct sim *sim = start_on_rdma(50000);
    for (size_t i = 0; i < COUNT_OF(probations_ms); i++) {
        fail_rdma(sim);
        assert_in_range(wait_for_transport(sim, TRANSPORT_RDMA), probations_ms[i],
                        probations_ms[i] + (i == 0 ? 1000 : 5500));
    }
    run_for_ms(sim, 60500);
    fail_rdma(sim);
    assert_in_range(wait_for_transport(sim, TRANSPORT_RDMA), 0, 1000);
    stop_sim(sim);
}

static void path_that_times_out_after_each_probe_causes_only_two_failovers(void **)
{
    struct sim *sim = start_on_rdma(120000);
    for (size_t steps = 0; steps < 300000 / SIM_STEP_MS; steps++) {
        struct sim_channel *channel = network_find_channel(sim, TRANSPORT_RDMA);
        if (channel != nullptr && channel->endpoints[1].is_validated)
            channel->is_cut = true;
        run_step(sim);
    }
    assert_int_equal(count_failovers(sim), 2 * 2);
    stop_sim(sim);
}

static void path_on_probation_is_reported_and_used_when_no_other_is_up(void **)
{
    struct sim *sim = start_on_rdma(120000);
    for (size_t i = 0; i < 7; i++) {
        wait_for_transport(sim, TRANSPORT_RDMA);
        fail_rdma(sim);
    }
    run_for_ms(sim, RETURN_MS);
    struct link_report report;
    link_fill_report(sim->nodes[0].link, &report);
    assert_string_equal(report.reason, "rdma: on probation, last failure: injected fault");

    sim->fabrics[TRANSPORT_TCP] = FABRIC_SILENT;
    assert_in_range(wait_for_transport(sim, TRANSPORT_RDMA), 0, FAILOVER_MAX_MS + 500);
    stop_sim(sim);
}

static struct sim *start_dormant(uint64_t idle_ms)
{
    struct sim *sim = start_on_transport(TRANSPORT_RDMA, 0, true);
    run_for_ms(sim, idle_ms);
    while (!sim->nodes[0].is_dormant || !sim->nodes[1].is_dormant) {
        run_step(sim);
        sim_require(sim, sim->now < STEPS_MAX);
    }
    return sim;
}

static void idle_link_becomes_dormant_and_skips_ticks(void **)
{
    struct sim *sim = start_dormant(0);
    uint64_t ticked_ms = sim->nodes[0].ticked_ms;
    run_for_ms(sim, 100000);
    assert_in_range(sim->nodes[0].ticked_ms - ticked_ms, 1000, 3000);
    assert_int_equal(count_failovers(sim), 0);
    stop_sim(sim);
}

static void dormant_link_does_not_touch_shared_memory(void **)
{
    struct sim *sim = start_on_transport(TRANSPORT_SHM, 0, true);
    run_for_ms(sim, DORMANT_MAX_MS);
    const struct sim_transport *endpoints = network_find_channel(sim, TRANSPORT_SHM)->endpoints;
    uint64_t last_delivery_time =
        max(endpoints[0].last_delivery_time, endpoints[1].last_delivery_time);
    run_for_ms(sim, 1000000);
    assert_true(nodes_use_transport(sim, TRANSPORT_SHM));
    assert_int_equal(count_failovers(sim), 0);
    assert_int_equal(max(endpoints[0].last_delivery_time, endpoints[1].last_delivery_time),
                     last_delivery_time);
    stop_sim(sim);
}

/* Returns the initiator's settings. */
static const struct link_settings *open_stream(struct sim *sim)
{
    streams_add(sim);
    sim->apps_cooperate = true;
    return &sim->nodes[0].settings;
}

static void stream_on_a_failed_dormant_link_waits_no_longer_than_the_timeouts(void **)
{
    for (uint64_t idle_ms = 0; idle_ms < DORMANT_MAX_MS; idle_ms += 730) {
        struct sim *sim = start_dormant(idle_ms);
        sim->fabrics[TRANSPORT_RDMA] = FABRIC_SILENT;
        run_for_ms(sim, idle_ms / 4);
        uint32_t failover_ms = open_stream(sim)->failover_ms;
        assert_in_range(wait_for_transport(sim, TRANSPORT_TCP), 0, failover_ms + 150);
        check_finished(sim);
        stop_sim(sim);

        sim = start_dormant(idle_ms);
        silence_all(sim);
        run_for_ms(sim, idle_ms / 4);
        wait_for_close(sim, &sim->nodes[0], link_get_short_outage_ms(open_stream(sim)) + 150,
                       get_timeout_rule(&sim->nodes[0]));
        stop_sim(sim);
    }
}

static void dormant_link_detects_failure_and_recovery(void **)
{
    for (uint64_t idle_ms = 0; idle_ms < DORMANT_MAX_MS; idle_ms += 730) {
        struct sim *sim = start_dormant(idle_ms);
        sim->fabrics[TRANSPORT_RDMA] = FABRIC_SILENT;
        assert_in_range(wait_for_transport(sim, TRANSPORT_TCP), 0,
                        DORMANT_MAX_MS + FAILOVER_MAX_MS);
        run_for_ms(sim, 30000 + idle_ms);
        sim->fabrics[TRANSPORT_RDMA] = FABRIC_UP;
        assert_in_range(wait_for_transport(sim, TRANSPORT_RDMA), 0, RETURN_MS);

        run_for_ms(sim, RETURN_MS);
        silence_all(sim);
        run_for_ms(sim, DORMANT_MAX_MS + FAILOVER_MAX_MS);
        const struct link *link = sim->nodes[0].link;
        assert_true(link == nullptr || (!link_is_usable(link) && !link_is_connected(link)));
        stop_sim(sim);
    }
}

static void load_decays_before_dormancy_and_rises_within_a_tick_after_it(void **)
{
    struct sim *sim = start_dormant(0);
    const struct transport *rdma =
        &network_find_channel(sim, TRANSPORT_RDMA)->endpoints[1].transport;
    mux_write_padding(sim->nodes[0].mux, TRANSPORT_BUSY_BYTES * 2);
    while (mux_get_state(sim->nodes[1].mux)->received < TRANSPORT_BUSY_BYTES * 2)
        run_step(sim);
    run_for_ms(sim, LINK_TICK_MAX_MS);
    assert_true(rdma->load_bytes >= TRANSPORT_BUSY_BYTES);
    while (!sim->nodes[1].is_dormant) {
        run_step(sim);
        sim_require(sim, sim->now < STEPS_MAX);
    }
    assert_true(rdma->load_bytes < KIB(1));
    run_for_ms(sim, 2 * (uint64_t)DORMANT_MAX_MS);
    assert_int_equal(rdma->load_bytes, 0);
    stop_sim(sim);
}

/* Returns a simulator with the default resume_timeout, whose first stream is accepted and idle. */
static struct sim *start_with_idle_stream(enum transport_kind best)
{
    struct sim *sim = start_on_transport(best, 0, true);
    sim->nodes[0].settings.resume_ms = sim->nodes[1].settings.resume_ms = DEFAULT_RESUME_MS;
    sim->nodes[0].window_reserve.limit = sim->nodes[1].window_reserve.limit = MIB(64);
    sim->apps_paused = true;
    streams_add_idle(sim);
    run_for_ms(sim, 100);
    mux_stream_accept(&sim->streams[0].ends[1].stream);
    run_for_ms(sim, 1000);
    return sim;
}

static void start_outage(struct sim *sim)
{
    silence_all(sim);
    sim->may_close = false;
}

static void check_streams_finish_after_outage(struct sim *sim)
{
    faults_clear(sim);
    run_for_ms(sim, RETURN_MS);
    sim->apps_paused = false;
    check_recovered(sim);
    check_finished(sim);
    assert_false(sim->streams[0].aborted);
    stop_sim(sim);
}

static void established_stream_waits_for_resume_timeout_and_no_longer(void **)
{
    struct sim *sim = start_with_idle_stream(TRANSPORT_RDMA);
    start_outage(sim);
    run_for_ms(sim, DEFAULT_RESUME_MS - 2000);
    check_streams_finish_after_outage(sim);

    sim = start_with_idle_stream(TRANSPORT_RDMA);
    silence_all(sim);
    wait_for_close(sim, &sim->nodes[0], DEFAULT_RESUME_MS + 150, "(resume_timeout)");
    wait_for_close(sim, &sim->nodes[1], 1000, "(resume_timeout)");
    stop_sim(sim);
}

/* The second stream stands for a call that awaits its response: received, but not accepted. */
static void long_outage_resets_only_the_streams_that_the_peer_has_not_acknowledged(void **)
{
    struct sim *sim = start_with_idle_stream(TRANSPORT_RDMA);
    streams_add_idle(sim);
    run_for_ms(sim, 2 * LINK_TICK_MAX_MS);
    start_outage(sim);
    streams_add_idle(sim);
    run_for_ms(sim, SHORT_OUTAGE_MS - 1000);
    assert_true(sim->streams[2].ends[0].open);
    run_for_ms(sim, 1150);
    assert_false(sim->streams[2].ends[0].open);
    run_for_ms(sim, 60000);
    assert_true(sim->streams[1].ends[0].open && !sim->streams[1].ends[0].stream.accepted);
    check_streams_finish_after_outage(sim);
}

static void last_frames_of_a_closed_stream_outlast_a_long_outage(void **)
{
    struct sim *sim = start_with_idle_stream(TRANSPORT_RDMA);
    struct sim_stream *pair = &sim->streams[0];
    start_outage(sim);
    pair->aborted = true;
    mux_stream_close(&pair->ends[1].stream, nullptr);
    pair->ends[1].open = false;
    run_for_ms(sim, 60000);
    faults_clear(sim);
    run_for_ms(sim, RETURN_MS);
    assert_false(pair->ends[0].open);
    stop_sim(sim);
}

static void reset_that_the_peer_has_outlived_is_no_evidence_in_a_later_outage(void **)
{
    struct sim *sim = start_with_idle_stream(TRANSPORT_RDMA);
    struct sim_channel *tcp = network_find_channel(sim, TRANSPORT_TCP);
    sim->port_closed = true;
    for (size_t i = 0; i < 2; i++)
        network_fail_endpoint(&tcp->endpoints[i], TRANSPORT_RESET);
    run_for_ms(sim, 2 * FAILOVER_MAX_MS);
    start_outage(sim);
    run_for_ms(sim, 60000);
    sim->port_closed = false;
    check_streams_finish_after_outage(sim);
}

static void peer_that_dies_during_an_outage_is_detected_on_the_silent_connection(void **)
{
    for (size_t survivor = 0; survivor < 2; survivor++) {
        struct sim *sim = start_with_idle_stream(TRANSPORT_RDMA);
        struct sim_channel *tcp = network_find_channel(sim, TRANSPORT_TCP);
        silence_all(sim);
        run_for_ms(sim, 60000);
        node_stop(&sim->nodes[1 - survivor], "killed");
        sim->port_closed = true;
        network_fail_endpoint(&tcp->endpoints[survivor], TRANSPORT_RESET);
        wait_for_close(sim, &sim->nodes[survivor],
                       survivor == 0 ? FAILOVER_MAX_MS : SHORT_OUTAGE_MS + 150, "the peer is gone");
        stop_sim(sim);
    }
}

static void close_during_an_outage_arrives_on_the_silent_connection(void **)
{
    for (size_t survivor = 0; survivor < 2; survivor++) {
        struct sim *sim = start_with_idle_stream(TRANSPORT_RDMA);
        silence_all(sim);
        run_for_ms(sim, 60000);
        node_stop(&sim->nodes[1 - survivor], "shutdown");
        sim->port_closed = true;
        faults_clear(sim);
        wait_for_close(sim, &sim->nodes[survivor], SIM_STEP_MS, "closed by the peer: shutdown");
        stop_sim(sim);
    }
}

static void exactly_the_streams_that_a_stopping_peer_never_admitted_are_retried(void **)
{
    static struct sim sim;
    size_t admitted_count = 0;
    size_t retried_count = 0;
    for (uint64_t seed = 1; seed <= 100; seed++) {
        start_sim(&sim, seed);
        sim.apps_paused = sim.may_close = true;
        sim.nodes[0].window_reserve.limit = sim.nodes[1].window_reserve.limit = MIB(64);
        while (!link_is_usable(sim.nodes[0].link))
            run_step(&sim);
        for (size_t count = prng_next_size(&sim.prng, SIM_STREAMS); count > 0; count--) {
            streams_add_idle(&sim);
            run_for_ms(&sim, SIM_STEP_MS * prng_next_below(&sim.prng, 4));
        }
        node_stop(&sim.nodes[1], "shutdown");
        wait_for_close(&sim, &sim.nodes[0], SIM_STEP_MS, "closed by the peer: shutdown");
        streams_check_retries_after_stop(&sim);
        for (size_t i = 0; i < sim.stream_count; i++)
            ++*(sim.streams[i].is_admitted ? &admitted_count : &retried_count);
        stop_sim(&sim);
    }
    assert_true(admitted_count > 0 && retried_count > 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bytes_arrive_once_and_in_order_under_transport_faults),
        cmocka_unit_test(seeds_are_deterministic_and_cover_every_recovery_type),
        cmocka_unit_test(probation_doubles_up_to_its_limit_and_resets_after_a_minute),
        cmocka_unit_test(path_that_times_out_after_each_probe_causes_only_two_failovers),
        cmocka_unit_test(path_on_probation_is_reported_and_used_when_no_other_is_up),
        cmocka_unit_test(idle_link_becomes_dormant_and_skips_ticks),
        cmocka_unit_test(dormant_link_does_not_touch_shared_memory),
        cmocka_unit_test(stream_on_a_failed_dormant_link_waits_no_longer_than_the_timeouts),
        cmocka_unit_test(dormant_link_detects_failure_and_recovery),
        cmocka_unit_test(load_decays_before_dormancy_and_rises_within_a_tick_after_it),
        cmocka_unit_test(established_stream_waits_for_resume_timeout_and_no_longer),
        cmocka_unit_test(long_outage_resets_only_the_streams_that_the_peer_has_not_acknowledged),
        cmocka_unit_test(last_frames_of_a_closed_stream_outlast_a_long_outage),
        cmocka_unit_test(reset_that_the_peer_has_outlived_is_no_evidence_in_a_later_outage),
        cmocka_unit_test(peer_that_dies_during_an_outage_is_detected_on_the_silent_connection),
        cmocka_unit_test(close_during_an_outage_arrives_on_the_silent_connection),
        cmocka_unit_test(exactly_the_streams_that_a_stopping_peer_never_admitted_are_retried),
    };
    log_configure(get_env_number("SIM_LOG", 0) ? LOG_LEVEL_INFO : LOG_LEVEL_ERROR, LOG_FORMAT_TEXT);
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
