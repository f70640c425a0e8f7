/* Tests data integrity on every device model, and the use of inline sends, chaining and wakeups. */
#include "groups.h"

static void randomize_settings(struct verbs_endpoint *endpoint)
{
    struct prng *prng = &fake.prng;
    struct verbs_worker *worker = endpoint->worker;
    struct device_model *model = &worker->host->devices[0].model;
    worker->settings.slots = (unsigned)(7 + prng_next_size(prng, 200));
    worker->settings.slot_bytes = KIB(8) - 1 + prng_next_size(prng, KIB(8));
    worker->settings.bulk = !prng_is_one_in(prng, 8);
    worker->pinned.limit = worker->host->lock_limit_bytes = MIB(8) << prng_next_below(prng, 4);
    endpoint->chunk_max = prng_is_one_in(prng, 4) ? 300 : KIB(256);
    if (prng_is_one_in(prng, 4))
        model->max_inline = (uint32_t)min(model->max_inline, prng_next_below(prng, 400));
}

static void run_random_round(void)
{
    struct prng *prng = &fake.prng;
    fixture_send(pair, prng_next_size(prng, 8 * initiator->chunk_max),
                 prng_next_size(prng, 8 * responder->chunk_max));
    fixture_run_steps(prng_next_size(prng, 100));
    if (initiator->failed || responder->failed)
        fail_msg("%s: %s", local_host->devices[0].model.name, fixture_get_failure(pair));
    for (size_t ticks = prng_is_one_in(prng, 10) ? 25 : 1; ticks > 0; ticks--)
        fixture_tick(pair, prng_is_one_in(prng, 2) ? 0 : prng_next_size(prng, MIB(4)));
    if (prng_is_one_in(prng, 5)) /* as after a failback from another transport */
        initiator->replay.capacity = MIB(1);
    initiator->transport->status_pending |= prng_is_one_in(prng, 2);
    fake.hold_send_completions = prng_is_one_in(prng, 6);
}

static void run_random_traffic(uint64_t seed, const struct device_model *model)
{
    fixture_start(seed, model, 1);
    fixture.encrypt = prng_is_one_in(&fake.prng, 2);
    randomize_settings(initiator);
    randomize_settings(responder);
    fixture_connect_with_retries(pair);
    for (int round = 0; round < 40; round++)
        run_random_round();
    fake.hold_send_completions = false;
    assert_true(fixture_transfer(pair, 0, 0));
    for (size_t i = 0; i < FAKE_HOSTS; i++)
        assert_in_range(fake.hosts[i].pinned_bytes, 1, budget_get_used(&fixture.workers[i].pinned));
}

static void random_traffic_arrives_intact_on_every_device(void **)
{
    for (uint64_t seed = 1; seed <= get_env_number("VERBS_SEEDS", 150); seed++)
        run_random_traffic(seed, device_models[seed % DEVICE_MODEL_COUNT]);
}

static void send_every_size(void)
{
    initiator->chunk_max = responder->chunk_max = 1 << 30;
    for (size_t len = 1; len < MIB(1); len += 1 + len / 3)
        assert_true(fixture_transfer(pair, len, len));
}

static void check_every_size(const struct device_model *model)
{
    for (int encrypted = 0; encrypted < 2; encrypted++) {
        fixture_start(1, model, 1);
        fixture.encrypt = encrypted;
        fixture_connect_with_retries(pair);
        send_every_size();
    }
}

static void bnxt_re_gets_no_inline_send_with_two_sges(void **)
{
    check_every_size(&model_bnxt_re);
}

static void mana_transfers_every_size_despite_repeating_first_sge(void **)
{
    check_every_size(&model_mana);
}

static void probe_detects_inline_corruption_before_any_payload(void **)
{
    for (size_t side = 0; side < FAKE_HOSTS; side++) {
        fixture_start(1, &model_mlx5_roce, 1);
        fake.hosts[side].devices[0].model.gather_mode = GATHER_CORRUPTS_INLINE;
        fixture_dial(pair);
        if (fixture_run_until_idle(pair))
            send_every_size();
        else
            assert_false(initiator->ready);
        assert_int_not_equal(initiator->failure_kind, TRANSPORT_PROTOCOL_ERROR);
        assert_int_not_equal(responder->failure_kind, TRANSPORT_PROTOCOL_ERROR);
    }
}

static void small_sends_are_inline_and_wake_no_sender_and_large_ones_are_chained(void **)
{
    initiator->chunk_max = 1 << 30;
    assert_true(fixture_connect(pair));
    fake.sends = fake.inline_sends = local_host->wakeups = 0;
    for (int i = 0; i < 200; i++)
        assert_true(fixture_transfer(pair, 100, 0));
    assert_int_equal(fake.inline_sends, fake.sends);
    assert_in_range(local_host->wakeups, 1, 200 / 5); /* caused by credit updates */

    fake.sends = fake.writes = fake.posts = 0;
    assert_true(fixture_transfer(pair, MIB(4), 0));
    assert_in_range(fake.posts, 1, (fake.sends + fake.writes) / 2);
}

static void irdma_sends_96_bytes_inline(void **)
{
    fixture_start(1, &model_irdma, 1);
    initiator->chunk_max = 1 << 30;
    assert_true(fixture_connect(pair));
    fake.sends = fake.inline_sends = 0;
    for (int i = 0; i < 20; i++)
        assert_true(fixture_transfer(pair, 96 - 36, 0));
    assert_int_equal(fake.inline_sends, fake.sends);
}

static void remote_credit_does_not_free_local_send_queue(void **)
{
    assert_true(fixture_connect(pair));
    initiator->chunk_max = responder->chunk_max = 50;
    fake.hold_send_completions = true;
    fixture_send(pair, 50000, 50000);
    assert_true(fixture_run_until_idle(pair));
    assert_in_range(responder->received, 1, 49999);
    fake.hold_send_completions = false;
    assert_true(fixture_transfer(pair, 0, 0));
}

static void all_receive_memory_uses_relaxed_ordering(void **)
{
    assert_true(fixture_connect(pair));
    for (int tick = 0; tick < 3; tick++) {
        assert_true(fixture_transfer(pair, MIB(1), MIB(1)));
        fixture_tick(pair, MIB(1));
    }
    assert_true(fake.writes > 0);
    assert_int_equal(fake.strictly_ordered_writes, 0);
}

static void tail_loss_is_recovered_before_device_ack_timeout(void **)
{
    assert_true(fixture_connect(pair));
    fixture_advance_ms(50);
    fake.lose_next_send = true;
    fixture_send(pair, 1, 0);
    assert_true(fixture_run_until_idle(pair));
    assert_int_equal(responder->received, 0);
    fixture_advance_ms(20);
    assert_int_equal(responder->received, 1);

    fixture_advance_ms(50);
    size_t sends = fake.sends;
    fixture_advance_ms(200);
    assert_int_equal(fake.sends, sends);
}

int run_traffic_tests(void)
{
    const struct CMUnitTest tests[] = {
        fixture_test(random_traffic_arrives_intact_on_every_device),
        fixture_test(bnxt_re_gets_no_inline_send_with_two_sges),
        fixture_test(mana_transfers_every_size_despite_repeating_first_sge),
        fixture_test(probe_detects_inline_corruption_before_any_payload),
        fixture_test(small_sends_are_inline_and_wake_no_sender_and_large_ones_are_chained),
        fixture_test(irdma_sends_96_bytes_inline),
        fixture_test(remote_credit_does_not_free_local_send_queue),
        fixture_test(all_receive_memory_uses_relaxed_ordering),
        fixture_test(tail_loss_is_recovered_before_device_ack_timeout),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
