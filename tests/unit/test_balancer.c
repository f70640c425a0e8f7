#include "balance/balancer.h"
#include "support/check.h"

constexpr int TARGET_COUNT = BALANCER_ATTEMPTS_MAX + 2;

struct small_pool {
    struct balancer balancer;
    struct balancer_target targets[2][TARGET_COUNT];
    bool ready[TARGET_COUNT + 1]; /* by id, from 1 */
};

static bool is_ready(const void *user)
{
    return *(const bool *)user;
}

/* `ids` ends with 0. */
static void set_targets(struct small_pool *pool, const uint64_t *ids)
{
    struct balancer_target *targets = pool->targets[pool->balancer.targets == pool->targets[0]];
    size_t count = 0;
    for (; ids[count] != 0; count++) {
        pool->ready[ids[count]] = true;
        targets[count] =
            (struct balancer_target){.id = ids[count], .user = &pool->ready[ids[count]]};
    }
    balancer_set_targets(&pool->balancer, targets, count);
}

/* Returns the id of the picked target, or 0. */
static uint64_t pick_id(struct small_pool *pool, struct balancer_attempts *attempts)
{
    const bool *picked = balancer_pick_target(&pool->balancer, attempts, is_ready);
    return picked != nullptr ? (uint64_t)(picked - pool->ready) : 0;
}

/* Picks for `count` new requests. Returns the ids as the decimal digits of a number. */
static uint64_t pick_ids(struct small_pool *pool, size_t count)
{
    uint64_t digits = 0;
    for (size_t i = 0; i < count; i++)
        digits = digits * 10 + pick_id(pool, &(struct balancer_attempts){});
    return digits;
}

static void record_refusal(struct small_pool *pool, uint64_t id, uint64_t now_ms)
{
    struct ejection_sample sample = {
        .outcome = OUTCOME_REFUSED, .start_ms = now_ms, .now_ms = now_ms};
    struct ejection_decision decision;
    balancer_record_outcome(&pool->balancer, id, &sample, is_ready, &decision);
}

static void ready_targets_are_picked_round_robin(void **)
{
    struct small_pool pool = {};
    assert_int_equal(pick_ids(&pool, 1), 0);
    set_targets(&pool, (uint64_t[]){1, 2, 3, 0});
    assert_int_equal(pick_ids(&pool, 6), 123123);
    pool.ready[2] = false;
    assert_int_equal(pick_ids(&pool, 4), 1313);
    pool.ready[1] = pool.ready[3] = false;
    assert_int_equal(pick_ids(&pool, 1), 0);
}

static void reordering_targets_preserves_round_robin_position(void **)
{
    struct small_pool pool = {};
    set_targets(&pool, (uint64_t[]){2, 3, 1, 0});
    assert_int_equal(pick_ids(&pool, 2), 12);
    set_targets(&pool, (uint64_t[]){3, 1, 2, 0});
    assert_int_equal(pick_ids(&pool, 3), 312);
    set_targets(&pool, (uint64_t[]){3, 0});
    assert_int_equal(pick_ids(&pool, 2), 33);
}

static void request_attempts_no_target_twice(void **)
{
    struct small_pool pool = {};
    struct balancer_attempts attempts = {};
    set_targets(&pool, (uint64_t[]){1, 2, 0});
    assert_int_equal(pick_id(&pool, &attempts), 1);
    assert_int_equal(pick_ids(&pool, 1), 2);
    assert_int_equal(pick_id(&pool, &attempts), 2);
    assert_int_equal(pick_id(&pool, &attempts), 0);
    attempts.count--;
    assert_int_equal(pick_id(&pool, &attempts), 2);
}

static void attempts_are_limited_with_many_targets(void **)
{
    struct small_pool pool = {};
    struct balancer_attempts attempts = {};
    set_targets(&pool, (uint64_t[]){1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 0});
    for (uint64_t id = 1; id <= BALANCER_ATTEMPTS_MAX; id++)
        assert_int_equal(pick_id(&pool, &attempts), id);
    assert_int_equal(pick_id(&pool, &attempts), 0);
}

static void ejected_target_is_picked_last_until_ejection_expires(void **)
{
    struct small_pool pool = {};
    set_targets(&pool, (uint64_t[]){1, 2, 0});
    record_refusal(&pool, 1, 4000);
    record_refusal(&pool, 1, 5000);
    balancer_expire_ejections(&pool.balancer, 5000 + EJECTION_MIN_MS - 1);
    assert_int_equal(pick_ids(&pool, 3), 222);
    pool.ready[2] = false;
    assert_int_equal(pick_ids(&pool, 2), 11);

    pool.ready[2] = true;
    assert_int_equal(pool.balancer.ejected_count, 1);
    balancer_expire_ejections(&pool.balancer, 5000 + EJECTION_MIN_MS);
    assert_int_equal(pool.balancer.ejected_count, 0);
    assert_int_equal(pick_ids(&pool, 4), 2121);
}

static bool is_not_ready(const void *user)
{
    return !is_ready(user);
}

static void first_pick_prefers_a_connecting_target_to_an_ejected_one(void **)
{
    struct small_pool pool = {};
    set_targets(&pool, (uint64_t[]){1, 2, 0});
    record_refusal(&pool, 1, 1);
    pool.ready[2] = false;
    assert_int_equal(pick_ids(&pool, 1), 1);
    pool.balancer.config.is_connecting = is_not_ready;
    assert_int_equal(pick_ids(&pool, 1), 0);
    assert_int_equal(pick_id(&pool, &(struct balancer_attempts){.ids = {3}, .count = 1}), 1);
}

static void ejection_is_dropped_when_its_target_is_removed(void **)
{
    struct small_pool pool = {};
    set_targets(&pool, (uint64_t[]){2, 3, 0});
    record_refusal(&pool, 2, 1);
    set_targets(&pool, (uint64_t[]){3, 2, 1, 0});
    assert_int_equal(pick_ids(&pool, 4), 1313);

    set_targets(&pool, (uint64_t[]){1, 0});
    record_refusal(&pool, 2, 1);
    assert_int_equal(pool.balancer.ejected_count, 0);
    set_targets(&pool, (uint64_t[]){1, 2, 0});
    assert_int_equal(pick_ids(&pool, 2), 21);
}

/* The fixture of the policy tests. Its targets are indexed from 0. */

constexpr int LARGE_POOL_SIZE = 1000;

struct test_target {
    bool ready, connecting, preferred;
    uint32_t weight;
    size_t load, pick_count;
};

struct large_pool {
    struct balancer balancer;
    struct balancer_target targets[LARGE_POOL_SIZE];
    struct test_target states[LARGE_POOL_SIZE];
};

static size_t ready_check_count;
static _Atomic uint64_t sticky_key;

static bool target_is_ready(const void *target)
{
    ready_check_count++;
    return ((const struct test_target *)target)->ready;
}

static bool target_is_connecting(const void *target)
{
    return ((const struct test_target *)target)->connecting;
}

static size_t target_get_load(const void *target)
{
    return ((const struct test_target *)target)->load;
}

/* Ids descend, so that id order differs from index order. */
static void init_large_pool(struct large_pool *pool, enum balancer_policy policy, uint64_t seed,
                            size_t count)
{
    pool->balancer = (struct balancer){.config = {.policy = policy,
                                                  .get_load = target_get_load,
                                                  .is_connecting = target_is_connecting,
                                                  .seed = seed,
                                                  .sticky_key = &sticky_key}};
    sticky_key = 0;
    for (size_t i = 0; i < count; i++) {
        struct test_target *target = &pool->states[i];
        target->ready = true;
        pool->targets[i] = (struct balancer_target){.id = LARGE_POOL_SIZE - i,
                                                    .user = target,
                                                    .key = i + 1,
                                                    .weight = target->weight,
                                                    .preferred = target->preferred};
    }
    balancer_set_targets(&pool->balancer, pool->targets, count);
}

/* Picks for `count` new requests. Returns the index of the last target, or -1 if a pick fails. */
static ptrdiff_t pick_targets(struct large_pool *pool, size_t count)
{
    struct test_target *target = nullptr;
    for (size_t i = 0; i < count; i++) {
        target =
            balancer_pick_target(&pool->balancer, &(struct balancer_attempts){}, target_is_ready);
        if (target == nullptr)
            return -1;
        target->pick_count++;
    }
    return target - pool->states;
}

static void picks_follow_the_weights_of_ready_targets(void **)
{
    for (enum balancer_policy policy = 0; policy <= BALANCER_LEAST_LOAD; policy++) {
        struct large_pool pool = {.states = {{.weight = 900}, {.weight = 75}, {.weight = 25}}};
        init_large_pool(&pool, policy, 0, 3);
        pick_targets(&pool, 400);
        assert_in_range(pool.states[0].pick_count, 359, 361);
        assert_in_range(pool.states[1].pick_count, 29, 31);
        pool.states[0].ready = false;
        pool.states[2].pick_count = ready_check_count = 0;
        pick_targets(&pool, 400);
        assert_in_range(pool.states[2].pick_count, 98, 102);
        assert_in_range(ready_check_count, 400, 400 * 5);
    }
}

static void least_load_is_proportional_to_weight(void **)
{
    struct large_pool pool = {.states = {{.weight = 3}, {.load = 10}, {.load = 50}}};
    init_large_pool(&pool, BALANCER_LEAST_LOAD, 0, 3);
    for (size_t i = 0; i < 70; i++)
        pool.states[pick_targets(&pool, 1)].load++;
    assert_int_equal(pool.states[0].load, 60);
    assert_int_equal(pool.states[1].load, 20);
    assert_int_equal(pool.states[2].load, 50);
}

static void least_load_balances_a_thousand_targets(void **)
{
    struct large_pool pool = {};
    init_large_pool(&pool, BALANCER_LEAST_LOAD, 0, LARGE_POOL_SIZE);
    for (size_t i = 0; i < (size_t)20 * LARGE_POOL_SIZE; i++)
        pool.states[pick_targets(&pool, 1)].load++;
    for (size_t i = 0; i < LARGE_POOL_SIZE; i++)
        assert_in_range(pool.states[i].load, 18, 22);
}

static void first_policy_orders_by_weight_then_position(void **)
{
    struct large_pool pool = {.states = {[2] = {.weight = 2}}};
    init_large_pool(&pool, BALANCER_FIRST, 0, 3);
    assert_int_equal(pick_targets(&pool, 2), 2);
    pool.states[2] = (struct test_target){.connecting = true};
    assert_int_equal(pick_targets(&pool, 1), -1);
    pool.states[2].connecting = false;
    assert_int_equal(pick_targets(&pool, 2), 0);
    pool.states[0].ready = false;
    assert_int_equal(pick_targets(&pool, 2), 1);
    pool.states[0].ready = true;
    assert_int_equal(pick_targets(&pool, 1), 0);
}

static void sticky_target_changes_only_on_failure_and_for_all_threads(void **)
{
    struct large_pool pool = {};
    struct large_pool other = {};
    init_large_pool(&pool, BALANCER_STICKY, 7, 4);
    init_large_pool(&other, BALANCER_STICKY, 7, 4);
    ptrdiff_t first = pick_targets(&pool, 1);
    struct balancer_attempts attempts = {};
    assert_ptr_equal(balancer_pick_target(&pool.balancer, &attempts, target_is_ready),
                     &pool.states[first]);
    assert_non_null(balancer_pick_target(&pool.balancer, &attempts, target_is_ready));
    assert_int_equal(pick_targets(&pool, 5), first);

    pool.states[first].ready = false;
    ptrdiff_t second = pick_targets(&pool, 1);
    assert_int_not_equal(second, first);
    pool.states[first].ready = true;
    assert_int_equal(pick_targets(&pool, 5), second);

    other.states[second] = (struct test_target){.connecting = true};
    assert_int_equal(pick_targets(&other, 1), -1);
    other.states[second].ready = true;
    assert_int_equal(pick_targets(&other, 1), second);
}

static void sticky_spreads_seeds_by_weight(void **)
{
    struct large_pool pool = {.states = {{.weight = 2}}};
    for (uint64_t seed = 0; seed < 2000; seed++) {
        init_large_pool(&pool, BALANCER_STICKY, seed, 3);
        pick_targets(&pool, 1);
    }
    assert_in_range(pool.states[0].pick_count, 930, 1070);
    assert_in_range(pool.states[1].pick_count, 440, 560);
}

static void ready_preferred_target_is_always_picked_in_constant_time(void **)
{
    for (enum balancer_policy policy = 0; policy <= BALANCER_STICKY; policy++) {
        struct large_pool pool = {.states = {[500] = {.preferred = true}}};
        init_large_pool(&pool, policy, 0, LARGE_POOL_SIZE);
        ready_check_count = 0;
        pick_targets(&pool, 100);
        assert_int_equal(pool.states[500].pick_count, 100);
        pool.states[500].ready = false;
        assert_int_not_equal(pick_targets(&pool, 100), -1);
        assert_in_range(ready_check_count, 200, 200 * BALANCER_COMPARED_MAX);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ready_targets_are_picked_round_robin),
        cmocka_unit_test(reordering_targets_preserves_round_robin_position),
        cmocka_unit_test(request_attempts_no_target_twice),
        cmocka_unit_test(attempts_are_limited_with_many_targets),
        cmocka_unit_test(ejected_target_is_picked_last_until_ejection_expires),
        cmocka_unit_test(first_pick_prefers_a_connecting_target_to_an_ejected_one),
        cmocka_unit_test(ejection_is_dropped_when_its_target_is_removed),
        cmocka_unit_test(picks_follow_the_weights_of_ready_targets),
        cmocka_unit_test(least_load_is_proportional_to_weight),
        cmocka_unit_test(least_load_balances_a_thousand_targets),
        cmocka_unit_test(first_policy_orders_by_weight_then_position),
        cmocka_unit_test(sticky_target_changes_only_on_failure_and_for_all_threads),
        cmocka_unit_test(sticky_spreads_seeds_by_weight),
        cmocka_unit_test(ready_preferred_target_is_always_picked_in_constant_time),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
