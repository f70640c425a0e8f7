/* Ejection and readmission of the balancer's targets, and the outlier statistics. */
#include "balance/balancer.h"
#include "balance/outlier_stats.h"
#include "support/check.h"

enum {
    A = 1,
    B
};

static struct balancer balancer;
static struct balancer_target targets[2];
static bool ready[B + 1], unhealthy[B + 1];
static uint64_t now_ms;

static bool is_ready(const void *user)
{
    return *(const bool *)user;
}

static bool is_reported_unhealthy(const void *user, const void *)
{
    return unhealthy[(const bool *)user - ready];
}

static int set_up(void **)
{
    balancer = (struct balancer){.config.is_reported_unhealthy = is_reported_unhealthy};
    for (uint64_t id = A; id <= B; id++) {
        targets[id - A] = (struct balancer_target){.id = id, .key = id, .user = &ready[id]};
        ready[id] = true;
        unhealthy[id] = false;
    }
    balancer_set_targets(&balancer, targets, COUNT_OF(targets));
    now_ms = 1000000;
    return 0;
}

/* Returns how many of ten new requests go to the target `id`. */
static size_t count_picks(uint64_t id)
{
    size_t share = 0;
    for (int i = 0; i < 10; i++) {
        if (balancer.ejected_count > 0)
            balancer_expire_ejections(&balancer, now_ms);
        share +=
            balancer_pick_target(&balancer, &(struct balancer_attempts){}, is_ready) == &ready[id];
    }
    return share;
}

/* Returns the duration of the ejection that `outcome` causes, or 0. */
static uint32_t record_outcome_since(uint64_t id, enum outcome outcome, uint64_t start_ms)
{
    struct ejection_sample sample = {.outcome = outcome, .start_ms = start_ms, .now_ms = now_ms};
    struct ejection_decision decision = {};
    if (balancer_needs_outcome(&balancer, outcome))
        assert_ptr_equal(balancer_record_outcome(&balancer, id, &sample, is_ready, &decision),
                         &ready[id]);
    return decision.ejected_ms;
}

static uint32_t record_outcome(uint64_t id, enum outcome outcome)
{
    return record_outcome_since(id, outcome, now_ms);
}

static void five_consecutive_failures_eject(void **)
{
    for (int round = 0; round < 3; round++) {
        record_outcome(A, OUTCOME_SUCCESS);
        for (int i = 0; i < 4; i++)
            assert_int_equal(record_outcome(A, i % 2 == 0 ? OUTCOME_UNAVAILABLE : OUTCOME_DEADLINE),
                             0);
        record_outcome(A, OUTCOME_NONE);
        assert_int_equal(count_picks(A), 5);
    }
    assert_int_equal(record_outcome(A, OUTCOME_UNAVAILABLE), 1000);
    assert_int_equal(count_picks(A), 0);
}

static void each_half_open_failure_doubles_the_duration(void **)
{
    static const uint32_t durations_s[] = {1, 2, 4, 8, 16, 32, 64, 64};
    for (size_t i = 0; i < COUNT_OF(durations_s); i++) {
        assert_int_equal(record_outcome(A, i == 0 ? OUTCOME_TIMEOUT : OUTCOME_UNAVAILABLE),
                         durations_s[i] * 1000);
        now_ms += durations_s[i] * 1000 - 1;
        assert_int_equal(count_picks(A), 0);
        now_ms++;
        assert_int_equal(count_picks(A), 1);
    }
    record_outcome(A, OUTCOME_SUCCESS);
    assert_int_equal(count_picks(A), 5);
    assert_false(balancer_needs_outcome(&balancer, OUTCOME_SUCCESS));
}

static void half_open_request_without_outcome_is_repeated(void **)
{
    record_outcome(A, OUTCOME_TIMEOUT);
    now_ms += 1000;
    assert_int_equal(count_picks(A), 1);
    now_ms += 4999;
    assert_int_equal(count_picks(A), 0);
    now_ms++;
    assert_int_equal(count_picks(A), 1);
}

static void requests_started_before_an_ejection_are_ignored(void **)
{
    uint64_t before_ms = now_ms++;
    record_outcome(A, OUTCOME_TIMEOUT);
    record_outcome_since(A, OUTCOME_SUCCESS, before_ms);
    assert_int_equal(count_picks(A), 0);
    now_ms += 1000;
    assert_int_equal(count_picks(A), 1);
    assert_int_equal(record_outcome_since(A, OUTCOME_TIMEOUT, before_ms), 0);
}

static void ejection_duration_resets_after_a_minute(void **)
{
    record_outcome(A, OUTCOME_TIMEOUT);
    record_outcome(A, OUTCOME_SUCCESS);
    now_ms += 59999;
    assert_int_equal(record_outcome(A, OUTCOME_TIMEOUT), 2000);
    record_outcome(A, OUTCOME_SUCCESS);
    now_ms += 60000;
    assert_int_equal(record_outcome(A, OUTCOME_TIMEOUT), 1000);
}

static void fast_refusals_back_off_for_one_second_only(void **)
{
    for (int i = 0; i < 10; i++) {
        assert_int_equal(record_outcome(A, outcome_from_refusal(99)), 0);
        assert_int_equal(count_picks(A), 0);
        now_ms += 1000;
        assert_int_equal(count_picks(A), 5);
    }
    assert_int_equal(record_outcome(A, outcome_from_refusal(100)), 1000);
}

static void last_healthy_target_is_never_ejected(void **)
{
    ready[B] = false;
    assert_int_equal(record_outcome(A, OUTCOME_TIMEOUT), 0);
    ready[B] = unhealthy[B] = true;
    assert_int_equal(record_outcome(A, OUTCOME_TIMEOUT), 0);
    unhealthy[B] = false;
    assert_int_equal(record_outcome(B, OUTCOME_TIMEOUT), 1000);
    assert_int_equal(record_outcome(A, OUTCOME_TIMEOUT), 0);
    assert_int_equal(count_picks(A), 10);
    ready[A] = false;
    assert_int_equal(count_picks(B), 10);
}

static void target_reported_unhealthy_is_picked_last(void **)
{
    unhealthy[A] = true;
    assert_int_equal(count_picks(A), 0);
    ready[B] = false;
    assert_int_equal(count_picks(A), 10);
}

static void sticky_first_starts_with_the_first_and_does_not_fail_back(void **)
{
    _Atomic uint64_t sticky_key = 0;
    balancer.config =
        (struct balancer_config){.policy = BALANCER_STICKY_FIRST, .sticky_key = &sticky_key};
    balancer_set_targets(&balancer, targets, COUNT_OF(targets));
    assert_int_equal(count_picks(A), 10);
    record_outcome(A, OUTCOME_REFUSED);
    assert_int_equal(count_picks(B), 10);
    now_ms += 60000;
    assert_int_equal(count_picks(B), 10);
}

static void record_timeout(struct outlier_stats *stats, uint16_t port, uint32_t ejected_ms)
{
    struct address address = address_from_ip((const uint8_t[]){127, 0, 0, 1}, 4, port);
    outlier_stats_record(stats, &address, "peer",
                         &(struct ejection_sample){.outcome = OUTCOME_TIMEOUT, .now_ms = now_ms++},
                         (struct ejection_decision){.ejected_ms = ejected_ms});
}

static void outlier_stats_are_bounded_merged_and_expired(void **)
{
    struct outlier_stats workers[2] = {};
    struct outlier_stats sum = {};
    for (uint16_t port = 2; port < 100; port++) {
        record_timeout(&workers[0], 1, 0);
        record_timeout(&workers[0], port, 0);
    }
    record_timeout(&workers[1], 1, 1000);
    outlier_stats_merge(&sum, &workers[0], now_ms);
    outlier_stats_merge(&sum, &workers[1], now_ms);
    assert_int_equal(sum.count, OUTLIER_STATS_MAX);
    assert_int_equal(address_get_port(&sum.entries[0].address), 1);
    assert_int_equal(sum.entries[0].faults[OUTCOME_TIMEOUT], 99);
    assert_true(sum.entries[0].ejected && !sum.entries[1].ejected);

    outlier_stats_deinit(&sum);
    outlier_stats_merge(&sum, &workers[0], now_ms + OUTLIER_RETENTION_MS);
    assert_int_equal(sum.count, 0);
    outlier_stats_deinit(&workers[0]);
    outlier_stats_deinit(&workers[1]);
}

#define TEST(name) cmocka_unit_test_setup(name, set_up)

int main(void)
{
    const struct CMUnitTest tests[] = {
        TEST(five_consecutive_failures_eject),
        TEST(each_half_open_failure_doubles_the_duration),
        TEST(half_open_request_without_outcome_is_repeated),
        TEST(requests_started_before_an_ejection_are_ignored),
        TEST(ejection_duration_resets_after_a_minute),
        TEST(fast_refusals_back_off_for_one_second_only),
        TEST(last_healthy_target_is_never_ejected),
        TEST(target_reported_unhealthy_is_picked_last),
        TEST(sticky_first_starts_with_the_first_and_does_not_fail_back),
        TEST(outlier_stats_are_bounded_merged_and_expired),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
