/* Fairness and latency of competing streams, at any bandwidth and round-trip time. SIM_SEEDS,
 * SIM_FIRST_SEED and SIM_LOG are as in main.c, but only a tenth of SIM_SEEDS is run. */
#include "clients.h"

#include "base/log.h"
#include "support/check.h"
#include "support/prng.h"

#include <inttypes.h>

constexpr uint64_t MIN_BYTES_PER_S = 256'000 / 8;
constexpr uint64_t MAX_BYTES_PER_S = 100'000'000'000 / 8;

/* Two intervals of the idle-window check, plus a margin. */
constexpr uint64_t WINDOW_SHRINK_NS = MS(4300);

#define require_less_or_equal(a, b)                                                                \
    do {                                                                                           \
        if ((a) > (b))                                                                             \
            fail_msg("SIM_FIRST_SEED=%" PRIu64 ": %s is %" PRIu64 ", and %s is %" PRIu64, seed,    \
                     #a, (uint64_t)(a), #b, (uint64_t)(b));                                        \
    } while (0)

static struct sim_clients clients;
static struct sim_bottleneck *const bottleneck = &clients.bottleneck;
static uint64_t seed;

/* Log-uniform, except that a third of the results are `low` or `high`. */
static uint64_t generate_in_range(struct prng *prng, uint64_t low, uint64_t high)
{
    if (prng_is_one_in(prng, 3))
        return prng_is_one_in(prng, 2) ? low : high;
    return low * prng_next_size(prng, high / low);
}

static struct bottleneck_params generate_params(struct prng *prng)
{
    struct bottleneck_params params = {
        .bytes_per_s = generate_in_range(prng, MIN_BYTES_PER_S, MAX_BYTES_PER_S),
        .round_trip_ns = generate_in_range(prng, US(20), MS(50)),
        .budget_bytes = MIB(64)};
    params.buffer_bytes = KIB(3) + prng_next_size(prng, 1 + params.bytes_per_s / 200);
    params.paced = params.bytes_per_s < MAX_BYTES_PER_S / 100 || prng_is_one_in(prng, 2);
    return params;
}

/* Returns the maximum queueing delay of a new frame: the network's buffer, plus four bursts or the
 * one tick that the burst size takes to adapt. */
static uint64_t get_max_queue_ns(void)
{
    uint64_t bursts_ns = max(MS(100), bottleneck_get_transfer_ns(bottleneck, KIB(4 * 3)));
    return min(bottleneck_get_transfer_ns(bottleneck, bottleneck->params.buffer_bytes) + bursts_ns,
               max(bottleneck_get_transfer_ns(bottleneck, KIB(512)),
                   4 * bottleneck->params.round_trip_ns));
}

/* Returns the bytes that the bandwidth allows in `ns`, with at most `flight_bytes` in flight. */
static uint64_t get_expected_bytes(uint64_t ns, uint64_t flight_bytes)
{
    return min(bottleneck_get_capacity_bytes(bottleneck, ns),
               flight_bytes * ns / bottleneck->params.round_trip_ns);
}

/* Returns the time for `bytes`, limited by the bandwidth or by the window. */
static uint64_t get_transfer_ns(uint64_t bytes)
{
    return max(bottleneck_get_transfer_ns(bottleneck, bytes),
               bytes * bottleneck->params.round_trip_ns / MIB(2));
}

static uint64_t get_quantum_bytes(void)
{
    return min(max(bottleneck_get_capacity_bytes(bottleneck, MS(16)), KIB(3)), KIB(256));
}

/* Returns the worst-case round trip: every competing stream is served first, at half the bandwidth.
 */
static uint64_t get_wait_limit_ns(enum sim_client_kind kind,
                                  const struct sim_client_stats stats[CLIENT_KIND_COUNT])
{
    uint64_t quantum_bytes = get_quantum_bytes();
    /* The window's limit may split a large request into one more frame. */
    uint64_t round_count =
        (kind == CLIENT_LARGE ? 2 : 1) + client_get_request_bytes(kind) / quantum_bytes;
    uint64_t small = stats[CLIENT_SMALL].count * KIB(5) + stats[CLIENT_LARGE].count * KIB(9);
    uint64_t bulk = (stats[CLIENT_UPLOAD].count + stats[CLIENT_LARGE].count) * quantum_bytes;
    uint64_t ahead =
        kind == CLIENT_TINY || kind == CLIENT_SMALL ? small : small + round_count * bulk;
    uint64_t back = stats[CLIENT_DOWNLOAD].count > 0 ? get_max_queue_ns() : 0;
    if (kind == CLIENT_DOWNLOAD)
        ahead = stats[CLIENT_DOWNLOAD].count * quantum_bytes;
    return 2 * bottleneck->params.round_trip_ns + get_max_queue_ns() + back +
           get_transfer_ns(2 * ahead + quantum_bytes);
}

static void check_progress(const struct sim_client_stats stats[CLIENT_KIND_COUNT])
{
    for (enum sim_client_kind kind = 0; kind < CLIENT_KIND_COUNT; kind++)
        require_less_or_equal(stats[kind].max_wait_ns, get_wait_limit_ns(kind, stats));
}

static void check_fairness(const struct sim_client_stats stats[CLIENT_KIND_COUNT], uint64_t ns)
{
    for (enum sim_client_kind kind = 0; kind < CLIENT_KIND_COUNT; kind++)
        if (stats[kind].count > 0)
            require_less_or_equal(stats[kind].max_bytes / 2,
                                  stats[kind].min_bytes + get_quantum_bytes());

    uint64_t uploads = stats[CLIENT_UPLOAD].total_bytes + stats[CLIENT_LARGE].total_bytes;
    /* Grants wait behind the other direction's data, which lengthens the round trip. */
    bool both_ways = stats[CLIENT_UPLOAD].count > 0 && stats[CLIENT_DOWNLOAD].count > 0;
    uint64_t capacity = get_expected_bytes(ns, BOTTLENECK_WINDOW_BYTES / (both_ways ? 4 : 2));
    if (stats[CLIENT_UPLOAD].count > 0) {
        require_less_or_equal(capacity / 3, uploads);
        require_less_or_equal(capacity / 2, uploads + stats[CLIENT_SMALL].total_bytes);
    }
    if (stats[CLIENT_DOWNLOAD].count > 0)
        require_less_or_equal(capacity / 3, stats[CLIENT_DOWNLOAD].total_bytes);
}

static size_t get_budget_used(void)
{
    return budget_get_used(&bottleneck->endpoints[0].window_budget) +
           budget_get_used(&bottleneck->endpoints[1].window_budget);
}

static void collect_stats(struct sim_client_stats stats[CLIENT_KIND_COUNT])
{
    for (enum sim_client_kind kind = 0; kind < CLIENT_KIND_COUNT; kind++)
        stats[kind] = clients_get_stats(&clients, kind);
}

/* The replay log takes several ticks to grow, which is too slow to simulate with many clients. */
static void warm_up(void)
{
    clients_add(&clients, CLIENT_UPLOAD, 2);
    clients_add(&clients, CLIENT_DOWNLOAD, 2);
    bottleneck_run(bottleneck, MS(500));
    clients_set_paused(&clients, true);
}

static void run_seed(void)
{
    static const size_t max_counts[CLIENT_KIND_COUNT] = {[CLIENT_UPLOAD] = 16,
                                                         [CLIENT_DOWNLOAD] = 4,
                                                         [CLIENT_SMALL] = 200,
                                                         [CLIENT_LARGE] = 8,
                                                         [CLIENT_TINY] = 1};
    struct prng prng = {.state = seed * 0x9e3779b97f4a7c15U};
    struct bottleneck_params params = generate_params(&prng);
    clients_start(&clients, &params);
    warm_up();
    for (enum sim_client_kind kind = 0; kind < CLIENT_KIND_COUNT; kind++)
        if (!prng_is_one_in(&prng, kind == CLIENT_DOWNLOAD ? 2 : 4))
            clients_add(&clients, kind, generate_in_range(&prng, 1, max_counts[kind]));

    struct sim_client_stats stats[CLIENT_KIND_COUNT];
    collect_stats(stats);
    uint64_t ns = 4 * get_wait_limit_ns(CLIENT_LARGE, stats);
    bottleneck_run(bottleneck, ns + 30 * params.round_trip_ns); /* for the windows to grow */
    clients_measure(&clients, ns);
    collect_stats(stats);
    log_write(LOG_LEVEL_INFO, "%" PRIu64 " bytes/s, %" PRIu64 " ns, paced %d, for %" PRIu64 " ns",
              params.bytes_per_s, params.round_trip_ns, params.paced, ns);
    for (enum sim_client_kind kind = 0; kind < CLIENT_KIND_COUNT; kind++)
        log_write(LOG_LEVEL_INFO,
                  "%zu of kind %d: %" PRIu64 " bytes, waits of up to %" PRIu64 " ns",
                  stats[kind].count, kind, stats[kind].total_bytes, stats[kind].max_wait_ns);
    check_progress(stats);
    check_fairness(stats, ns);

    clients_set_paused(&clients, true);
    bottleneck_run(bottleneck, WINDOW_SHRINK_NS + 4 * get_max_queue_ns());
    require_less_or_equal(get_budget_used(), 0);
    bottleneck_stop(bottleneck);
}

static void every_stream_gets_a_fair_share_at_any_bandwidth_and_latency(void **)
{
    uint64_t first = get_env_number("SIM_FIRST_SEED", 1);
    uint64_t count = (get_env_number("SIM_SEEDS", 1000) + 9) / 10;
    for (seed = first; seed < first + count; seed++)
        run_seed();
}

/* 10 Gbit/s with a round trip of 20 ms, so only the windows and the replay log limit throughput. */
static void start_high_latency_bottleneck(size_t budget_bytes)
{
    clients_start(&clients, &(struct bottleneck_params){.bytes_per_s = MAX_BYTES_PER_S / 10,
                                                        .round_trip_ns = MS(20),
                                                        .budget_bytes = budget_bytes,
                                                        .paced = true});
}

static struct sim_client_stats measure_uploads(uint64_t ns)
{
    bottleneck_run(bottleneck, ns);
    clients_measure(&clients, MS(1000));
    return clients_get_stats(&clients, CLIENT_UPLOAD);
}

/* The network's buffer can hold the whole replay log, so space is freed in uneven sizes. */
static void bulk_streams_get_equal_bytes_from_a_full_replay_log(void **)
{
    for (size_t count = 2; count <= 8; count++) {
        clients_start(&clients, &(struct bottleneck_params){.bytes_per_s = 40000000,
                                                            .round_trip_ns = US(400),
                                                            .buffer_bytes = MIB(1),
                                                            .budget_bytes = MIB(64),
                                                            .paced = true});
        clients_add(&clients, CLIENT_UPLOAD, count);
        clients_add(&clients, CLIENT_LARGE, 1);
        struct sim_client_stats stats = measure_uploads(MS(1000));
        assert_true(stats.min_bytes > stats.max_bytes * 3 / 4);
        bottleneck_stop(bottleneck);
    }
}

static void shrunk_window_grows_again(void **)
{
    start_high_latency_bottleneck(MIB(64));
    clients_add(&clients, CLIENT_UPLOAD, 1);
    uint64_t before = measure_uploads(MS(1000)).total_bytes;
    /* The pause ends before, during and after the WINDOW_SHRINK exchange. */
    for (uint64_t pause_ns = MS(1900); pause_ns < WINDOW_SHRINK_NS; pause_ns += MS(7)) {
        clients_set_paused(&clients, true);
        bottleneck_run(bottleneck, pause_ns);
        clients_set_paused(&clients, false);
        bottleneck_run(bottleneck, MS(100));
    }
    assert_true(measure_uploads(MS(1000)).total_bytes > before * 9 / 10);
    bottleneck_stop(bottleneck);
}

static void busy_streams_release_window_budget_to_later_streams(void **)
{
    start_high_latency_bottleneck(MIB(1));
    clients_add(&clients, CLIENT_UPLOAD, 2);
    bottleneck_run(bottleneck, MS(5000));
    clients_add(&clients, CLIENT_UPLOAD, 2);
    struct sim_client_stats stats = measure_uploads(MS(2000));
    assert_true(stats.min_bytes > stats.max_bytes / 2);
    bottleneck_stop(bottleneck);
}

/* After the drop, each queued record takes seconds, so partial input must reset the timeouts. */
static void bandwidth_drop_causes_no_timeout_and_latency_recovers(void **)
{
    clients_start(&clients, &(struct bottleneck_params){.bytes_per_s = MAX_BYTES_PER_S / 100,
                                                        .round_trip_ns = US(200),
                                                        .buffer_bytes = KIB(3),
                                                        .budget_bytes = MIB(64),
                                                        .paced = true});
    clients_add(&clients, CLIENT_UPLOAD, 4);
    clients_add(&clients, CLIENT_TINY, 1);
    bottleneck_run(bottleneck, MS(300));
    bottleneck->params.bytes_per_s = MIN_BYTES_PER_S;
    bottleneck_run(bottleneck, bottleneck_get_transfer_ns(bottleneck, MIB(1)));
    clients_measure(&clients, MS(10000));
    assert_in_range(clients_get_stats(&clients, CLIENT_TINY).max_wait_ns, 1, MS(500));

    bottleneck->params.bytes_per_s = MAX_BYTES_PER_S / 100;
    assert_true(measure_uploads(MS(500)).total_bytes >
                bottleneck_get_capacity_bytes(bottleneck, MS(900)));
    bottleneck_stop(bottleneck);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_stream_gets_a_fair_share_at_any_bandwidth_and_latency),
        cmocka_unit_test(bulk_streams_get_equal_bytes_from_a_full_replay_log),
        cmocka_unit_test(shrunk_window_grows_again),
        cmocka_unit_test(busy_streams_release_window_budget_to_later_streams),
        cmocka_unit_test(bandwidth_drop_causes_no_timeout_and_latency_recovers),
    };
    log_configure(get_env_number("SIM_LOG", 0) ? LOG_LEVEL_INFO : LOG_LEVEL_ERROR, LOG_FORMAT_TEXT);
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
