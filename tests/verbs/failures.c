/* Tests failures of verbs calls, queue pairs, ports and devices, and corrupted messages. */
#include "groups.h"
#include "support/allocations.h"

/* Connects, transfers and enlarges the buffers. Returns false on failure, which must have an error
 * text and must not be a protocol error, since that would close the whole link. */
static bool connect_and_grow(void)
{
    bool ok = fixture_connect(pair) && fixture_transfer(pair, KIB(200), 10);
    if (ok)
        fixture_tick(pair, KIB(256));
    ok = ok && fixture_transfer(pair, KIB(200), 10);
    assert_true(ok || fixture_get_failure(pair)[0] != '\0');
    assert_int_not_equal(initiator->failure_kind, TRANSPORT_PROTOCOL_ERROR);
    assert_int_not_equal(responder->failure_kind, TRANSPORT_PROTOCOL_ERROR);
    return ok;
}

static void each_failed_call_reports_its_cause(void **)
{
    for (size_t call = 1;; call++) {
        fixture_start(1, &model_mlx5_roce, 1);
        fake.failing_call = call;
        bool ok = connect_and_grow();
        if (fake.calls < call) {
            assert_true(ok && call > 200 && fake.writes > 0);
            return;
        }
        fixture_disconnect(pair);
        assert_true(fixture_connect(pair));
    }
}

static void each_failed_allocation_reports_its_cause(void **)
{
    for (size_t count = 0;; count++) {
        fixture_start(1, &model_mlx5_roce, 1);
        fixture.encrypt = true;
        verbs_worker_get_driver(initiator->worker);
        verbs_worker_get_driver(responder->worker);
        allocations_fail_after(count);
        bool ok = connect_and_grow();
        if (!allocations_restore()) {
            assert_true(ok && count > 20);
            return;
        }
        fixture_disconnect(pair);
        assert_true(fixture_connect(pair));
    }
}

static void failed_queue_pair_is_reported_once_with_or_without_a_flush(void **)
{
    for (uint64_t seed = 0; seed < 20; seed++) {
        fixture_start(seed, &model_mlx5_roce, 1);
        assert_true(fixture_connect(pair));
        fixture_send(pair, MIB(9), MIB(9));
        fixture_run_steps(seed);
        fake_fail_queue_pairs(seed % 2 == 0);
        assert_false(fixture_run_until_idle(pair));
        assert_true(initiator->failed && responder->failed);
        assert_int_equal(initiator->counters.qp_errors, 1);
    }
}

static void destroy_at_random_step(struct verbs_pair *transient)
{
    struct prng *prng = &fake.prng;
    fixture_dial(transient);
    if (prng_is_one_in(prng, 2)) {
        assert_true(fixture_run_until_idle(transient));
        fixture_send(transient, prng_next_size(prng, MIB(1)), prng_next_size(prng, MIB(1)));
        fixture_tick(transient, prng_next_size(prng, MIB(4)));
    }
    fixture_run_steps(prng_next_size(prng, 30) - 1);
    struct verbs_endpoint *first =
        prng_is_one_in(prng, 2) ? &transient->initiator : &transient->responder;
    fixture_destroy_transport(first);
    fixture_run_steps(prng_next_size(prng, 10) - 1);
    fixture_destroy_transport(first->peer);
    fixture_destroy_transport(first); /* a pending offer may have created a new transport */
}

/* rxe still returns the completions of a destroyed queue pair. */
static void link_destroyed_at_any_step_affects_no_other_link(void **)
{
    for (uint64_t seed = 0; seed < 10; seed++) {
        fixture_start(seed, seed % 2 == 0 ? &model_rxe : &model_mlx5_roce, 1);
        fixture.encrypt = seed % 4 < 2;
        assert_true(fixture_connect(pair));
        for (int round = 0; round < 20; round++) {
            fixture_send(pair, prng_next_size(&fake.prng, KIB(200)),
                         prng_next_size(&fake.prng, KIB(200)));
            destroy_at_random_step(&fixture.pairs[1]);
        }
        assert_true(fixture_transfer(pair, 0, 0));
        assert_int_equal(local_host->devices[0].queue_pairs, 1);
    }
}

static void idle_link_detects_port_down(void **)
{
    assert_true(fixture_connect(pair));
    fake_raise_event(&local_host->devices[0], IBV_EVENT_PORT_ACTIVE);
    assert_true(fixture_run_until_idle(pair));
    fake_raise_event(&local_host->devices[0], IBV_EVENT_PORT_ERR);
    assert_false(fixture_run_until_idle(pair));
    assert_contains(initiator->failure.text, "fake0 port 1: the port went down");
}

static void device_that_is_reset_leaks_nothing_and_is_opened_again(void **)
{
    for (size_t side = 0; side < FAKE_HOSTS; side++) {
        assert_true(fixture_connect(pair));
        assert_true(fixture_connect(&fixture.pairs[1]));
        fixture_send(pair, MIB(9), MIB(9));
        fixture_run_steps(5);
        fake_reset_device(&fake.hosts[side].devices[0]);
        assert_false(fixture_run_until_idle(pair));
        assert_false(fixture_run_until_idle(&fixture.pairs[1]));
        fixture_disconnect(pair);

        assert_true(fixture_connect(pair)); /* while pairs[1] still holds the failed context */
        assert_true(fixture_transfer(pair, KIB(100), KIB(100)));
        fixture_disconnect(&fixture.pairs[1]);
        fixture_disconnect(pair);
    }
}

static void rnr_naks_are_retried_up_to_the_limit(void **)
{
    initiator->worker->settings.rnr_retries = 6;
    assert_true(fixture_connect(pair));
    fake.spurious_rnr_naks = 2;
    assert_true(fixture_transfer(pair, 1, 0));
    fake.spurious_rnr_naks = 7;
    assert_false(fixture_transfer(pair, 1, 0));
}

static size_t corrupt_offset;

static void corrupt_message(uint8_t *message, size_t len)
{
    if (corrupt_offset < len)
        message[corrupt_offset] ^= 0x40;
}

static void wrong_type_length_or_credit_is_a_protocol_error(void **)
{
    const size_t offsets[] = {0, 4, 7, 27, 31};
    for (size_t i = 0; i < COUNT_OF(offsets); i++) {
        fixture_start(i, &model_mlx5_roce, 1);
        assert_true(fixture_connect(pair));
        corrupt_offset = offsets[i];
        fake.tamper = corrupt_message;
        assert_false(fixture_transfer(pair, 1, 0));
        assert_int_equal(responder->failure_kind, TRANSPORT_PROTOCOL_ERROR);
    }
}

static void any_corrupted_byte_fails_authentication(void **)
{
    for (corrupt_offset = 0; corrupt_offset < 36 + 1 + 16; corrupt_offset++) {
        fixture_start(1, &model_mlx5_roce, 1);
        fixture.encrypt = true;
        assert_true(fixture_connect(pair));
        fake.tamper = corrupt_message;
        assert_false(fixture_transfer(pair, 1, 0));
        assert_int_equal(responder->failure_kind, TRANSPORT_AUTH_FAILED);
        assert_int_equal(responder->received, 0);
    }
}

int run_failure_tests(void)
{
    const struct CMUnitTest tests[] = {
        fixture_test(each_failed_call_reports_its_cause),
        fixture_test(each_failed_allocation_reports_its_cause),
        fixture_test(failed_queue_pair_is_reported_once_with_or_without_a_flush),
        fixture_test(link_destroyed_at_any_step_affects_no_other_link),
        fixture_test(idle_link_detects_port_down),
        fixture_test(device_that_is_reset_leaks_nothing_and_is_opened_again),
        fixture_test(rnr_naks_are_retried_up_to_the_limit),
        fixture_test(wrong_type_length_or_credit_is_a_protocol_error),
        fixture_test(any_corrupted_byte_fails_authentication),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
