/* Tests links on the UD transport under loss, delay, duplication and tampering. */
#include "fault_injection.h"
#include "scale.h"

static void every_ud_device_transfers_without_retransmits(void **)
{
    for (size_t i = 0; i < 2 * DEVICE_MODEL_COUNT; i++) {
        if (device_models[i / 2]->lacks_ud)
            continue;
        scale_start(i, device_models[i / 2], 1);
        scale.encrypted = i % 2 == 1;
        scale.tcp_enabled = false;
        scale_add_ud_links(1, MIB(8));
        scale_wait_for_transport(scale.pairs, ON_UD, 50);
        scale_send_bytes(scale.pairs, KIB(500), KIB(300));
        scale_wait_for_delivery(100);
        scale_require_no_failures();
        struct transport_counters counters = scale_sum_counters().transport;
        scale_require(counters.dropped_packets == 0 && fake.overruns == 0);
        scale_require(counters.retransmits <= 2); /* a random delay can exceed the timeout */
        scale_require((counters.rekeys > 0) == scale.encrypted);
        scale_require(fake.hosts[0].pinned_bytes <=
                      budget_get_used(&scale.workers[0].verbs.pinned));
    }
}

static void all_links_progress_when_send_queue_is_full(void **)
{
    scale_start(1, &model_mlx5_roce, 1);
    scale_add_ud_links(30, SCALE_SMALL_LIMIT);
    scale_wait_for_rdma(1000);
    scale_for_each (pair)
        scale_send_bytes(pair, KIB(100), KIB(100));
    scale_wait_for_delivery(1000);
    scale_require_no_failures();
}

static unsigned get_random_percent(size_t max_value)
{
    return prng_is_one_in(&fake.prng, 4) ? 0 : (unsigned)prng_next_size(&fake.prng, max_value);
}

static void randomize_faults(void)
{
    faults.loss_percent = get_random_percent(20);
    faults.delay_percent = get_random_percent(50);
    faults.duplicate_percent = get_random_percent(30);
    faults.invalid_percent = get_random_percent(30);
    faults.tamper_percent = scale.encrypted ? get_random_percent(30) : 0;
    faults.delay_max_us = prng_next_size(&fake.prng, 100000);
}

static void send_with_random_faults(void)
{
    struct prng *prng = &fake.prng;
    unsigned mtu = IBV_MTU_4096;
    if (!prng_is_one_in(prng, 2))
        mtu = IBV_MTU_256 + (unsigned)prng_next_below(prng, 4);
    fake.hosts[prng_next_below(prng, FAKE_HOSTS)].devices[0].port.active_mtu = mtu;
    scale.tcp_enabled = false;
    randomize_faults();
    scale_add_ud_links(prng_next_size(prng, 4), SCALE_SMALL_LIMIT << prng_next_below(prng, 3));
    for (int round = 0; round < 8; round++) {
        size_t max_bytes = KIB(16) << mtu;
        scale_send_bytes(&scale.pairs[prng_next_below(prng, scale.pair_count)],
                         prng_next_below(prng, max_bytes), prng_next_size(prng, max_bytes));
        scale_run_ms(prng_next_size(prng, 300) - 1);
        randomize_faults();
    }
    scale_wait_for_delivery(30000);
    scale_require(scale_sum_counters().failovers == 0);
}

static void network_faults_cause_no_data_loss_or_failover(void **)
{
    scale_run_seeds(40, send_with_random_faults);
}

static void tampered_and_replayed_packets_are_counted_and_not_retransmitted(void **)
{
    scale_start(1, &model_mlx5_roce, 1);
    scale.encrypted = true;
    scale_add_ud_links(2, MIB(8));
    scale_wait_for_rdma(100);
    faults = (struct scale_faults){
        .duplicate_percent = 100, .tamper_percent = 100, .delay_max_us = 20000};
    size_t sends = fake.sends;
    scale_for_each (pair)
        scale_send_bytes(pair, KIB(400), KIB(400));
    scale_wait_for_delivery(100);
    faults = (struct scale_faults){};
    sends = fake.sends - sends;
    scale_run_ms(50);
    struct transport_counters counters = scale_sum_counters().transport;
    assert_in_range(counters.dropped_packets, 3 * sends / 2, 2 * sends);
    assert_in_range(counters.rekeys, 40, 60);
    assert_int_equal(counters.retransmits, 0);
    scale_require_no_failures();
}

/* The last lost packet may be payload, a UD ACK or a mux ACK. No later packet reveals the loss. */
static void drop_all_packets_briefly(void)
{
    scale_add_ud_links(1, SCALE_SMALL_LIMIT);
    scale_wait_for_rdma(100);
    scale_send_bytes(scale.pairs, prng_next_size(&fake.prng, KIB(400)), 1);
    for (size_t steps = prng_next_size(&fake.prng, 60); steps > 0; steps--)
        scale_run_step();
    faults.loss_percent = 100;
    scale_run_ms(3);
    faults.loss_percent = 0;
    scale_wait_for_delivery(90);
}

static void tail_loss_is_recovered_before_the_heartbeat(void **)
{
    scale_run_seeds(30, drop_all_packets_briefly);
}

static uint64_t get_bytes_received(const struct scale_endpoint *endpoint)
{
    struct link_report report;
    link_fill_report(endpoint->link, &report);
    return report.counters.bytes_received;
}

/* The mux processes a limited number of frames per iteration, so with 1-byte frames the UD ACKs
 * precede the mux ACKs. No packet is then in flight whose timeout would recover a lost mux ACK. */
static void mux_ack_lost_after_last_packet_ack_is_requested_again(void **)
{
    scale_start(1, &model_mlx5_roce, 1);
    scale_add_ud_links(1, MIB(8));
    scale_wait_for_rdma(100);
    scale_send_bytes(scale.pairs, KIB(600), 0); /* grows the congestion window */
    scale_run_ms(50);
    struct scale_endpoint *sender = &scale.pairs->initiator;
    const struct mux_state *log = mux_get_state(link_get_mux(sender->link));
    uint64_t deadline_ms = scale_get_time_ms() + 200;

    sender->frame_max = 1;
    faults.loss_percent = 100; /* so that the frames accumulate */
    scale_send_bytes(scale.pairs, KIB(6), 0);
    scale_run_ms(10);
    assert_int_equal(sender->sent, sender->bytes_to_send);
    faults.loss_percent = 0;
    for (; get_bytes_received(sender->peer) < log->written; scale_run_step())
        scale_require(scale_get_time_ms() <= deadline_ms);
    for (uint64_t acked = log->acked; log->acked == acked; scale_run_step())
        scale_require(scale_get_time_ms() <= deadline_ms);

    faults.loss_percent = 100;
    scale_run_ms(10);
    assert_int_equal(sender->peer->received, sender->bytes_to_send);
    assert_true(log->written - log->acked >= MUX_ACK_BYTES);
    faults.loss_percent = 0;
    scale_run_ms(200); /* still before the first heartbeat */
    assert_int_equal(log->acked, log->written);
    scale_require_no_failures();
}

/* Runs `count` request-response exchanges. Returns the number of packets sent. */
static size_t exchange_requests(size_t count)
{
    size_t sends = fake.sends;
    for (size_t i = 0; i < count; i++) {
        scale_send_bytes(scale.pairs, 10, 0);
        scale_run_ms(2);
        scale_send_bytes(scale.pairs, 0, 10);
        scale_run_ms(2);
    }
    return fake.sends - sends;
}

static void tail_probes_are_sent_only_for_a_period_after_a_loss(void **)
{
    scale_start(1, &model_rxe, 1);
    scale_add_ud_links(1, MIB(8));
    scale_wait_for_rdma(100);
    scale_run_ms(100);
    assert_in_range(exchange_requests(100), 200, 210);

    faults.forced_losses = 1;
    scale_send_bytes(scale.pairs, 10, 0);
    scale_wait_for_delivery(90);
    assert_in_range(exchange_requests(100), 400, 410);

    uint64_t retransmits = scale_sum_counters().transport.retransmits;
    uint64_t received = scale.pairs->responder.received;
    faults.forced_losses = 1;
    scale_send_bytes(scale.pairs, 10, 0);
    scale_run_ms(2);
    assert_int_equal(scale.pairs->responder.received, received + 10);
    assert_int_equal(scale_sum_counters().transport.retransmits, retransmits + 1);

    exchange_requests(520);
    assert_in_range(exchange_requests(100), 200, 210);
}

static void idle_links_survive_heavy_loss(void **)
{
    scale_start(1, &model_rxe, 1);
    scale_add_ud_links(10, MIB(2));
    scale_wait_for_rdma(100);
    faults.loss_percent = 45;
    scale_run_ms(60000);
    scale_require_no_failures();
}

static void idle_link_sends_only_its_heartbeats(void **)
{
    scale_start(1, &model_rxe, 1);
    scale_add_ud_links(1, SCALE_SMALL_LIMIT);
    scale_send_bytes(scale.pairs, KIB(200), 1);
    scale_run_ms(5000);
    size_t sends = fake.sends;
    scale_run_ms(7500);
    assert_in_range(fake.sends - sends, 10, 4 * 11);
}

static void incast_from_100_senders_delivers_all_bytes(void **)
{
    for (int encrypted = 0; encrypted < 2; encrypted++) {
        scale_start(1, &model_mlx5_roce, 1);
        scale.encrypted = encrypted;
        scale.step_ns *= 5;
        struct scale_worker *receiver = scale_add_ud_process(1, MIB(8));
        for (int i = 0; i < 100; i++)
            scale_add_link(scale_add_ud_process(0, SCALE_SMALL_LIMIT), receiver);
        scale_wait_for_rdma(1000);
        faults = (struct scale_faults){
            .loss_percent = 1, .delay_percent = 1, .duplicate_percent = 1, .delay_max_us = 5000};
        size_t sends = fake.sends;
        scale_for_each (pair)
            scale_send_bytes(pair, KIB(200), 100);
        scale_wait_for_delivery(1000); /* the receiver needs 160 ms */
        scale_require(fake.overruns > 0);
        assert_in_range(fake.sends - sends, 100 * 50, 3 * 100 * 50);
        scale_require_no_failures();
    }
}

static void flooded_ud_qp_only_slows_other_links(void **)
{
    scale_start(1, &model_mlx5_roce, 1);
    scale.encrypted = true;
    scale.tcp_enabled = false;
    scale.step_ns = 2 * SCALE_NS_PER_MS;
    scale_add_ud_links(4, MIB(2));
    scale_wait_for_rdma(1000);
    faults.flood_count = 32; /* twice what one iteration receives */
    scale_send_bytes(scale.pairs, KIB(8), 0);
    scale_set_send_rate(&scale.pairs[1], KIB(5), 100);
    scale_set_send_rate(&scale.pairs[2], 100, 100);
    scale_run_ms(4000);
    scale_wait_for_delivery(4000);
    scale_require(fake.overruns > 20000);
    scale_require_no_failures();
}

static void mtu_reduction_causes_failover_and_then_smaller_mtu(void **)
{
    struct link_report report;
    scale_start(1, &model_mlx5_roce, 1);
    scale_add_ud_links(1, SCALE_SMALL_LIMIT);
    scale_wait_for_rdma(100);
    fake.network_mtu = 1500;
    scale_send_bytes(scale.pairs, KIB(100), 0);
    scale_wait_for_transport(scale.pairs, ON_TCP, 7000);
    link_fill_report(scale.pairs->initiator.link, &report);
    assert_contains(report.reason, "check the network's MTU");
    assert_int_equal(report.counters.failovers, 1);

    scale_wait_for_transport(scale.pairs, ON_UD, 15000);
    link_fill_report(scale.pairs->initiator.link, &report);
    assert_int_equal(report.device.mtu_bytes, 1024);
    scale_send_bytes(scale.pairs, KIB(100), KIB(100));
    scale_wait_for_delivery(100);
}

static void total_loss_causes_failover_and_then_failback(void **)
{
    scale_start(1, &model_mlx5_roce, 1);
    scale.encrypted = true;
    scale_add_ud_links(1, SCALE_SMALL_LIMIT);
    scale_set_send_rate(scale.pairs, KIB(20), KIB(20));
    scale_run_ms(500);
    faults.loss_percent = 100;
    scale_wait_for_transport(scale.pairs, ON_TCP, 3300);
    faults.loss_percent = 0;
    scale_wait_for_transport(scale.pairs, ON_UD, 10000);
    scale_wait_for_delivery(100);
    assert_int_equal(scale_sum_counters().failovers, 2);
    assert_int_equal(scale_sum_counters().returns, 2);
}

int run_ud_transport_tests(void)
{
    const struct CMUnitTest tests[] = {
        scale_test(every_ud_device_transfers_without_retransmits),
        scale_test(all_links_progress_when_send_queue_is_full),
        scale_test(network_faults_cause_no_data_loss_or_failover),
        scale_test(tampered_and_replayed_packets_are_counted_and_not_retransmitted),
        scale_test(tail_loss_is_recovered_before_the_heartbeat),
        scale_test(mux_ack_lost_after_last_packet_ack_is_requested_again),
        scale_test(tail_probes_are_sent_only_for_a_period_after_a_loss),
        scale_test(idle_links_survive_heavy_loss),
        scale_test(idle_link_sends_only_its_heartbeats),
        scale_test(incast_from_100_senders_delivers_all_bytes),
        scale_test(flooded_ud_qp_only_slows_other_links),
        scale_test(mtu_reduction_causes_failover_and_then_smaller_mtu),
        scale_test(total_loss_causes_failover_and_then_failback),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
