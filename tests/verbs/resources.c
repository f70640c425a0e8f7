/* Tests the resource use of links: pinned memory, queues, system calls and blocking calls. */
#include "double/fake_blocking_pool.h"
#include "groups.h"

#include <stdlib.h>

static void write_target_is_allocated_when_busy_and_freed_when_idle(void **)
{
    const struct budget *pinned = &responder->worker->pinned;
    assert_true(fixture_connect(pair));
    size_t idle = budget_get_used(pinned);
    assert_in_range(idle, 1, MIB(8) / 16);
    for (int tick = 0; tick < 3; tick++) {
        assert_true(fixture_transfer(pair, MIB(2), 0));
        fixture_tick(pair, MIB(4));
    }
    assert_in_range(initiator->counters.bulk_bytes, MIB(2), MIB(6));
    assert_in_range(budget_get_used(pinned), idle + KIB(256), MIB(2));
    for (int tick = 0; tick < 25; tick++) {
        fixture_tick(pair, 0);
        assert_true(fixture_run_until_idle(pair));
    }
    assert_int_equal(budget_get_used(pinned), idle);
}

static void link_over_budget_reports_required_bytes(void **)
{
    initiator->worker->pinned.limit = KIB(64);
    assert_false(fixture_connect(pair));
    assert_contains(initiator->failure.text, "a link needs 344 KiB, and 64 of 64 KiB are free");
}

static void budget_covers_queue_rounding_of_each_device(void **)
{
    static const unsigned slots[] = {8, 16, 31, 64, 127};
    for (size_t i = 0; i < DEVICE_MODEL_COUNT * COUNT_OF(slots); i++) {
        fixture_start(1, device_models[i % DEVICE_MODEL_COUNT], 1);
        initiator->worker->settings.slots = slots[i / DEVICE_MODEL_COUNT];
        local_host->lock_limit_bytes = initiator->worker->pinned.limit = MIB(4);
        fixture_connect_with_retries(pair);
        for (size_t link_index = 1; fixture_connect(&fixture.pairs[link_index]); link_index++)
            if (local_host->pinned_bytes > budget_get_used(&initiator->worker->pinned))
                fail_msg("%s, %u slots: %zu bytes are pinned, but the budget counts only %zu",
                         device_models[i % DEVICE_MODEL_COUNT]->name, slots[i / DEVICE_MODEL_COUNT],
                         local_host->pinned_bytes, budget_get_used(&initiator->worker->pinned));
        assert_int_equal(local_host->pin_failures, 0);
    }
}

static void reconnect_opens_no_device_and_reads_each_gid_table_once(void **)
{
    fixture_start(1, &model_mlx5_roce, 4);
    assert_true(fixture_connect(pair));
    fixture_disconnect(pair);
    fake.opens = fake.gid_queries = 0;
    assert_true(fixture_connect(pair));
    assert_int_equal(fake.opens, 0);
    assert_in_range(fake.gid_queries, 0, FAKE_HOSTS * 4);
}

static void attempt_over_budget_makes_no_device_call(void **)
{
    initiator->worker->pinned.limit = KIB(64);
    assert_false(fixture_connect(pair));
    assert_int_equal(fake.opens + fake.gid_queries, 0);
}

static void idle_link_has_one_region_besides_its_replay_log(void **)
{
    assert_true(fixture_connect(pair));
    assert_in_range(local_host->regions, 1, 2);
}

static void links_of_a_worker_share_completion_queues_and_one_vector(void **)
{
    for (size_t model_index = 0; model_index < DEVICE_MODEL_COUNT; model_index++) {
        fixture_start(1, device_models[model_index], 1);
        initiator->worker->pinned.limit = responder->worker->pinned.limit = MIB(64);
        for (size_t i = 0; i < FIXTURE_PAIRS; i++) {
            fixture_connect_with_retries(&fixture.pairs[i]);
            fixture_send(&fixture.pairs[i], KIB(100), KIB(10));
        }
        for (size_t i = 0; i < FIXTURE_PAIRS; i++)
            assert_true(fixture_transfer(&fixture.pairs[i], 0, 0));
        assert_in_range(local_host->devices[0].completion_queues, 1, FIXTURE_PAIRS / 6);
        assert_int_equal(__builtin_popcount(local_host->vectors_used), 1);
        assert_int_not_equal(local_host->vectors_used, remote_host->vectors_used);

        fake_fail_queue_pairs(true); /* every request completes at once */
        for (size_t i = 0; i < FIXTURE_PAIRS; i++)
            assert_false(fixture_run_until_idle(&fixture.pairs[i]));
    }
}

/* The responder blocks, because it makes the first RTR transition. */
static void dial_with_blocked_arp(struct verbs_pair *pending)
{
    fake_arp_block_next();
    fixture_dial(pending);
    assert_true(fixture_run_until_idle(pending));
    assert_true(fake_arp_is_blocked());
}

static void pending_arp_blocks_no_other_link(void **)
{
    struct verbs_pair *pending = &fixture.pairs[1];
    assert_true(fixture_connect(pair));
    dial_with_blocked_arp(pending);
    fixture_tick(pair, MIB(1));
    assert_true(fixture_transfer(pair, MIB(2), MIB(2)));
    assert_true(initiator->counters.bulk_bytes > 0);
    assert_true(fixture_connect(&fixture.pairs[2]));

    fake_arp_complete(false);
    assert_false(fixture_run_until_idle(pending));
    assert_contains(fixture_get_failure(pending), "check ARP");
}

static void link_can_be_destroyed_during_arp(void **)
{
    for (int resolved = 0; resolved < 2; resolved++) {
        dial_with_blocked_arp(pair);
        fixture_disconnect(pair);
        fake_arp_complete(resolved);
        fixture_advance_ms(0);
        assert_int_equal(remote_host->pinned_bytes, 0);
    }
}

static void single_threaded_provider_variables_are_unset(void **)
{
    static const char *const names[] = {"MLX5_SINGLE_THREADED", "BNXT_SINGLE_THREADED"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        assert_int_equal(setenv(names[i], "1", 1), 0);
        rdma_driver_prepare_process();
        assert_null(getenv(names[i]));
    }
}

int run_resource_tests(void)
{
    const struct CMUnitTest tests[] = {
        fixture_test(write_target_is_allocated_when_busy_and_freed_when_idle),
        fixture_test(link_over_budget_reports_required_bytes),
        fixture_test(budget_covers_queue_rounding_of_each_device),
        fixture_test(reconnect_opens_no_device_and_reads_each_gid_table_once),
        fixture_test(attempt_over_budget_makes_no_device_call),
        fixture_test(idle_link_has_one_region_besides_its_replay_log),
        fixture_test(links_of_a_worker_share_completion_queues_and_one_vector),
        fixture_test(pending_arp_blocks_no_other_link),
        fixture_test(link_can_be_destroyed_during_arp),
        fixture_test(single_threaded_provider_variables_are_unset),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
