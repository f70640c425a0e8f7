/* Tests which links get an RC queue pair when the pinned memory limit cannot cover all of them. */
#include "fault_injection.h"
#include "scale.h"

#include <stdio.h>

constexpr size_t LARGE_LIMIT = MIB(64);

/* Enough for five RC queue pairs, or for three or four and a UD queue pair. */
constexpr size_t SMALL_LIMIT = MIB(2);

enum limited_side {
    INITIATOR_LIMITED,
    RESPONDER_LIMITED,
    BOTH_LIMITED,
    LIMITED_SIDE_COUNT
};

static struct scale_worker *const initiator = &scale.workers[0];
static struct scale_worker *const responder = &scale.workers[1];

static void add_two_processes(enum limited_side side)
{
    scale_add_process(0, side != RESPONDER_LIMITED ? SMALL_LIMIT : LARGE_LIMIT);
    scale_add_process(1, side != INITIATOR_LIMITED ? SMALL_LIMIT : LARGE_LIMIT);
}

static void add_links_sequentially(size_t count)
{
    while (count-- > 0) {
        scale_add_link(initiator, responder);
        scale_run_ms(20);
    }
}

static struct scale_pair *find_link(enum scale_transport transport)
{
    scale_for_each (pair)
        if (scale_get_transport(pair) == transport)
            return pair;
    scale_require(scale_count_links(transport) > 0);
    return nullptr;
}

static size_t count_rc_grants(void)
{
    size_t grants = 0;
    scale_for_each (pair)
        grants += pair->initiator.rc_grant_count;
    return grants;
}

static void start_bulk_and_wait_for_rc(struct scale_pair *pair, uint64_t timeout_ms)
{
    bool is_forward = prng_is_one_in(&fake.prng, 2);
    scale_set_send_rate(pair, is_forward ? KIB(150) : 10, is_forward ? 10 : KIB(150));
    scale_wait_for_transport(pair, ON_RC, timeout_ms);
}

static void all_links_use_rc_within_the_limit(void **)
{
    scale_start(1, &model_mlx5_roce, 1);
    scale_add_process(0, MIB(8));
    scale_add_process(1, MIB(8));
    for (int i = 0; i < 22; i++)
        scale_add_link(initiator, responder);
    scale_wait_for_rdma(100);
    assert_int_equal(scale_count_links(ON_RC), 22);
    assert_int_equal(fake.hosts[0].devices[0].queue_pairs, 22);
    scale_require_no_failures();
}

static void thousand_links_are_on_rdma_within_8_mib(void **)
{
    scale_start(1, &model_mlx5_roce, 1);
    scale.encrypted = true;
    for (size_t host = 0; host < FAKE_HOSTS; host++)
        fake.hosts[host].lock_limit_bytes = scale_add_process(host, MIB(8))->verbs.pinned.limit;
    for (int i = 0; i < 1000; i++)
        scale_send_bytes(scale_add_link(initiator, responder), 100, 100);
    scale_wait_for_rdma(2000);
    scale_wait_for_delivery(100);
    scale_require(scale_count_links(ON_RC) >= 5);

    start_bulk_and_wait_for_rc(find_link(ON_UD), 1000);
    scale_run_ms(3200);
    scale_wait_for_delivery(100);
    scale_wait_for_rdma(0);
    scale_require(fake.hosts[0].pin_failures + fake.hosts[1].pin_failures == 0);
    scale_require_no_failures();
}

static void start_bulk_on_successive_links(void)
{
    scale.tcp_enabled = prng_is_one_in(&fake.prng, 2);
    add_two_processes((enum limited_side)(unsigned)prng_next_below(&fake.prng, LIMITED_SIDE_COUNT));
    add_links_sequentially(8);
    scale_wait_for_rdma(100);
    scale_for_each (pair)
        scale_set_send_rate(pair, 100, 100);
    faults = (struct scale_faults){.loss_percent = 1, .delay_percent = 5, .delay_max_us = 1000};
    for (int i = 0; i < 3; i++) {
        scale_run_ms(prng_next_size(&fake.prng, 1000));
        struct scale_pair *pair = find_link(ON_UD);
        start_bulk_and_wait_for_rc(pair, 1000);
        scale_wait_for_rdma(300);
        scale_set_send_rate(pair, 100, 100);
    }
    scale_wait_for_delivery(300);
    scale_require_no_failures();
    scale_require(scale_sum_counters().returns == 0);
}

static void bulk_link_gets_rc_within_a_second(void **)
{
    scale_run_seeds(20, start_bulk_on_successive_links);
}

static void busy_link_preempts_link_on_another_worker(void **)
{
    for (enum limited_side side = 0; side < LIMITED_SIDE_COUNT; side++) {
        scale_start(side, &model_mlx5_roce, 1);
        add_two_processes(side);
        initiator->verbs.settings.workers = responder->verbs.settings.workers = 2;
        add_links_sequentially(8);
        struct scale_pair *pair =
            scale_add_link(scale_add_worker(initiator), scale_add_worker(responder));
        scale_wait_for_rdma(200);
        scale_require(scale_get_transport(pair) == ON_UD);
        start_bulk_and_wait_for_rc(pair, 1000);
        scale_wait_for_rdma(100);
        scale_wait_for_delivery(100);
        scale_require_no_failures();
    }
}

static void more_busy_links_than_fit_do_not_flap(void **)
{
    for (enum limited_side side = 0; side < LIMITED_SIDE_COUNT; side++) {
        scale_start(side, &model_mlx5_roce, 1);
        add_two_processes(side);
        add_links_sequentially(6);
        scale_for_each (pair)
            scale_set_send_rate(pair, KIB(6) + KIB(2) * (size_t)(pair - scale.pairs), 0);
        scale_run_ms(5000);
        size_t grants = count_rc_grants();
        scale_run_ms(15000);
        assert_int_equal(count_rc_grants(), grants);
        scale_require(scale_count_links(ON_RC) >= 3 && scale_count_links(ON_UD) >= 2);

        struct scale_pair *busiest = find_link(ON_UD);
        scale_set_send_rate(busiest, KIB(500), 0);
        scale_wait_for_transport(busiest, ON_RC, 1000);
        scale_wait_for_delivery(100);
        scale_require_no_failures();
    }
}

/* Each request preempts an idle local link for an RC queue pair that the peer then refuses. */
static void peer_at_its_limit_rarely_causes_local_preemption(void **)
{
    scale_start(1, &model_mlx5_roce, 1);
    add_two_processes(INITIATOR_LIMITED);
    add_links_sequentially(8);
    struct scale_pair *refused = scale_add_link(initiator, scale_add_ud_process(1, SMALL_LIMIT));
    scale_set_send_rate(refused, KIB(6), 0);
    scale_run_ms(1000);
    size_t grants = count_rc_grants();
    scale_run_ms(120000);
    assert_in_range(count_rc_grants() - grants, 0, 4);
    scale_wait_for_rdma(100);
    scale_wait_for_delivery(100);
    scale_require_no_failures();
}

static void released_quota_is_reused(void **)
{
    for (enum limited_side side = 0; side < LIMITED_SIDE_COUNT; side++) {
        scale_start(side, &model_mlx5_roce, 1);
        add_two_processes(side);
        add_links_sequentially(7);
        for (int remaining = 7; remaining > 3; remaining--)
            scale_remove_link(find_link(scale_count_links(ON_RC) > 0 ? ON_RC : ON_UD));
        while (scale_count_links(ON_RC) < 3) {
            scale_require(scale_get_time_ms() < 80000);
            scale_run_ms(1000);
        }
        scale_run_ms(11000);
        assert_int_equal(fake.hosts[0].devices[0].queue_pairs, 3); /* the UD one is freed */
        scale_require_no_failures();
    }
}

static void wait_on_tcp_then_acquire_rc(uint64_t timeout_ms)
{
    add_links_sequentially(8);
    scale_run_ms(1000);
    scale_require(scale_count_links(ON_UD) == 0);
    scale_require(scale_count_links(ON_RC) + scale_count_links(ON_TCP) == 8);
    start_bulk_and_wait_for_rc(find_link(ON_TCP), timeout_ms);
    scale_wait_for_delivery(100);
}

/* Such a peer sees preemption as a transport failure, and retries after its own backoff. */
static void peer_without_ud_feature_waits_for_quota_on_tcp(void **)
{
    for (enum limited_side side = 0; side < BOTH_LIMITED; side++) {
        scale_start(side, &model_mlx5_roce, 1);
        add_two_processes(side);
        (side == INITIATOR_LIMITED ? responder : initiator)->features &=
            ~TRANSPORT_FEATURE_DATAGRAMS;
        wait_on_tcp_then_acquire_rc(side == INITIATOR_LIMITED ? 1000 : 6000);
        assert_int_equal(scale_count_links(ON_RC), 5);
        assert_int_equal(scale_sum_counters().failovers, 1); /* at that peer */
    }
}

static void device_without_ud_waits_for_quota_on_tcp(void **)
{
    for (enum limited_side side = 0; side < LIMITED_SIDE_COUNT; side++) {
        scale_start(side, &model_mana, 1);
        add_two_processes(side);
        wait_on_tcp_then_acquire_rc(1000);
        scale_run_ms(120000);
        assert_int_equal(scale_count_links(ON_RC), 5);
        size_t grants = count_rc_grants();
        scale_run_ms(side == BOTH_LIMITED ? 400000 : 0); /* UD causes no further preemption */
        assert_int_equal(count_rc_grants(), grants);
        scale_require_no_failures();
    }
}

static void ud_qps_on_many_ports_leave_quota_for_rc(void **)
{
    scale_start(1, &model_mlx5_roce, FAKE_DEVICES);
    struct scale_worker *hub = scale_add_process(1, MIB(8));
    for (int rail = 0; rail < FAKE_DEVICES; rail++) {
        struct scale_worker *spoke = scale_add_process(0, LARGE_LIMIT);
        snprintf(spoke->verbs.settings.device, sizeof spoke->verbs.settings.device, "fake%d", rail);
        for (int i = 0; i < 15; i++)
            scale_add_link(spoke, hub);
    }
    scale_wait_for_rdma(1000);
    for (int rail = 0; rail < FAKE_DEVICES; rail++)
        scale_require(fake.hosts[1].devices[rail].address_handles > 0);
    scale_require(scale_count_links(ON_RC) >= 5);
    start_bulk_and_wait_for_rc(find_link(ON_UD), 1000);
    scale_require_no_failures();
}

static void peer_at_its_limit_does_not_count_as_port_failure(void **)
{
    scale_start(1, &model_mlx5_roce, 2);
    fake.hosts[0].devices[0].port.active_speed = 1;
    add_two_processes(RESPONDER_LIMITED);
    add_links_sequentially(8);
    start_bulk_and_wait_for_rc(find_link(ON_UD), 1000);
    assert_int_equal(fake.hosts[0].devices[0].queue_pairs, 0);
}

/* After any history of loads, the only link that stays busy must get an RC queue pair. */
static void vary_loads_randomly(void)
{
    struct prng *prng = &fake.prng;
    scale.tcp_enabled = prng_is_one_in(prng, 2);
    add_two_processes((enum limited_side)(unsigned)prng_next_below(prng, LIMITED_SIDE_COUNT));
    initiator->verbs.settings.workers = responder->verbs.settings.workers = 2;
    struct scale_worker *initiators[] = {initiator, scale_add_worker(initiator)};
    struct scale_worker *responders[] = {responder, scale_add_worker(responder)};
    for (int i = 0; i < 9; i++)
        scale_add_link(initiators[prng_next_below(prng, 2)], responders[prng_next_below(prng, 2)]);
    faults = (struct scale_faults){
        .loss_percent = 2, .delay_percent = 5, .duplicate_percent = 2, .delay_max_us = 5000};
    for (int round = 0; round < 20; round++) {
        struct scale_pair *pair = &scale.pairs[1 + prng_next_below(prng, scale.pair_count - 1)];
        if (prng_is_one_in(prng, 8)) {
            scale_remove_link(pair);
            scale_add_link(initiators[prng_next_below(prng, 2)],
                           responders[prng_next_below(prng, 2)]);
        } else {
            scale_send_bytes(pair, prng_next_below(prng, KIB(400)), prng_next_size(prng, KIB(400)));
        }
        scale_run_ms(prng_next_size(prng, 2000));
    }
    scale_wait_for_delivery(1000);
    scale_wait_for_rdma(500);
    start_bulk_and_wait_for_rc(scale.pairs, 7000);
    scale_wait_for_delivery(1000);
    scale_require_no_failures();
}

static void random_preemptions_cause_no_failure(void **)
{
    scale_run_seeds(10, vary_loads_randomly);
}

int run_qp_quota_tests(void)
{
    const struct CMUnitTest tests[] = {
        scale_test(all_links_use_rc_within_the_limit),
        scale_test(thousand_links_are_on_rdma_within_8_mib),
        scale_test(bulk_link_gets_rc_within_a_second),
        scale_test(busy_link_preempts_link_on_another_worker),
        scale_test(more_busy_links_than_fit_do_not_flap),
        scale_test(peer_at_its_limit_rarely_causes_local_preemption),
        scale_test(released_quota_is_reused),
        scale_test(peer_without_ud_feature_waits_for_quota_on_tcp),
        scale_test(device_without_ud_waits_for_quota_on_tcp),
        scale_test(ud_qps_on_many_ports_leave_quota_for_rc),
        scale_test(peer_at_its_limit_does_not_count_as_port_failure),
        scale_test(random_preemptions_cause_no_failure),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
