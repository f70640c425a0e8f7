/* Tests the per-user descriptor limits of the ring control sockets. */
#include "ring/ring_quota.h"
#include "support/check.h"

constexpr int USER_COUNT = 3;

static size_t acquire_all_fds(struct ring_quota *quota, enum ring_quota_use use)
{
    size_t acquired = 0;
    while (ring_quota_acquire_fd(quota, use))
        acquired++;
    return acquired;
}

static void notifiers_cannot_exhaust_the_request_reserve(void **)
{
    struct ring_quotas quotas;
    ring_quotas_init(&quotas);
    struct ring_quota *users[USER_COUNT];
    size_t acquired[USER_COUNT];
    for (uid_t uid = 0; uid < USER_COUNT; uid++) {
        users[uid] = ring_quota_ref(&quotas, uid);
        acquired[uid] = acquire_all_fds(users[uid], RING_QUOTA_FOR_NOTIFIER);
    }
    assert_true(acquired[0] > 0);
    assert_int_equal(acquired[1], acquired[0]);
    for (uid_t uid = 0; uid < USER_COUNT; uid++)
        assert_true(ring_quota_acquire_fd(users[uid], RING_QUOTA_FOR_REQUEST));
    for (uid_t uid = 0; uid < USER_COUNT; uid++)
        ring_quota_unref(users[uid], acquired[uid] + 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(notifiers_cannot_exhaust_the_request_reserve),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
