/* The rule of common/adaptive_poll.h, for a simulated thread on a virtual clock. */
#include "base/util.h"
#include "common/adaptive_poll.h"
#include "support/check.h"

constexpr uint64_t US = 1000;
constexpr uint64_t MS = 1000 * US;
constexpr uint64_t IDLE_YIELD_NS = 500; /* no other thread is runnable */

static struct simulated_thread {
    struct adaptive_poll state;
    struct adaptive_poll_settings settings;
    uint64_t now_ns;
    uint64_t yield_count, sleep_count;
    uint64_t delay_ns; /* the total time by which yields have delayed work */
} thread;

static int reset_thread(void **)
{
    thread = (struct simulated_thread){
        .settings = adaptive_poll_make_settings(ADAPTIVE_POLL_SPIN_NS, false), .now_ns = 1};
    return 0;
}

/* Runs `count` waits that each end after `duration_ns`, and in which a yield takes `yield_ns`. The
 * counters then cover only these. */
static void run_waits(size_t count, uint64_t duration_ns, uint64_t yield_ns, bool has_work)
{
    thread.yield_count = thread.sleep_count = thread.delay_ns = 0;
    for (size_t i = 0; i < count; i++) {
        uint64_t end_ns = thread.now_ns + duration_ns;
        while (thread.now_ns < end_ns &&
               adaptive_poll_should_yield(&thread.state, thread.settings, thread.now_ns)) {
            adaptive_poll_record_yield(&thread.state, thread.now_ns, thread.now_ns + yield_ns);
            thread.now_ns += yield_ns;
            thread.yield_count++;
        }
        thread.sleep_count += thread.now_ns < end_ns;
        thread.now_ns = max(thread.now_ns, end_ns);
        thread.delay_ns += thread.now_ns - end_ns;
        adaptive_poll_end_wait(&thread.state, has_work, thread.now_ns);
    }
}

static void short_waits_never_sleep(void **)
{
    run_waits(1000, 20 * US, IDLE_YIELD_NS, true);
    assert_int_equal(thread.sleep_count, 0);
}

static void time_of_other_threads_does_not_end_a_poll(void **)
{
    run_waits(1000, 200 * US, 100 * US, true);
    assert_int_equal(thread.sleep_count, 0);
}

static void idle_thread_polls_only_once(void **)
{
    run_waits(1000, 20 * US, IDLE_YIELD_NS, true);
    run_waits(1000, 100 * MS, IDLE_YIELD_NS, true);
    assert_int_equal(thread.yield_count, ADAPTIVE_POLL_SPIN_NS / IDLE_YIELD_NS);
    run_waits(1000, 20 * US, IDLE_YIELD_NS, false);
    assert_int_equal(thread.yield_count, 0);
}

static void failed_polls_become_rare_until_waits_are_short_again(void **)
{
    run_waits(1000, 100 * US, IDLE_YIELD_NS, true);
    run_waits(10 * ADAPTIVE_POLL_SKIPS_MAX, 100 * US, IDLE_YIELD_NS, true);
    assert_int_equal(thread.yield_count, 10 * ADAPTIVE_POLL_SPIN_NS / IDLE_YIELD_NS);
    run_waits(ADAPTIVE_POLL_SKIPS_MAX, 20 * US, IDLE_YIELD_NS, true);
    run_waits(1000, 20 * US, IDLE_YIELD_NS, true);
    assert_int_equal(thread.sleep_count, 0);
}

static void busy_thread_causes_a_bounded_delay(void **)
{
    for (int is_forced = 0; is_forced < 2; is_forced++) {
        thread.settings.is_forced = is_forced;
        uint64_t start_ns = thread.now_ns;
        run_waits(1'000'000, 20 * US, 3 * MS, true);
        assert_true(thread.delay_ns < (thread.now_ns - start_ns) / 50);
        assert_true(thread.yield_count > 0);
    }
}

static void occasional_slow_yield_does_not_pause_polling(void **)
{
    run_waits(10000, 20 * US, IDLE_YIELD_NS, true);
    run_waits(1, 20 * US, 3 * MS, true);
    run_waits(1000, 20 * US, IDLE_YIELD_NS, true);
    assert_int_equal(thread.sleep_count, 0);
}

static void pause_after_a_very_slow_yield_is_limited(void **)
{
    run_waits(1, 20 * US, 60'000 * MS, true);
    run_waits(2 * ADAPTIVE_POLL_PAUSE_MAX_NS / (20 * US), 20 * US, IDLE_YIELD_NS, true);
    assert_int_equal(thread.sleep_count, ADAPTIVE_POLL_PAUSE_MAX_NS / (20 * US));
}

static void thread_under_a_cpu_quota_never_polls(void **)
{
    thread.settings = adaptive_poll_make_settings(ADAPTIVE_POLL_SPIN_NS, true);
    run_waits(1000, 20 * US, IDLE_YIELD_NS, true);
    assert_int_equal(thread.yield_count, 0);
}

static void forced_polling_skips_no_wait(void **)
{
    thread.settings.is_forced = true;
    run_waits(100, 100 * MS, IDLE_YIELD_NS, true);
    assert_int_equal(thread.yield_count, 100 * ADAPTIVE_POLL_SPIN_NS / IDLE_YIELD_NS);
}

static void poll_ends_on_a_frozen_clock(void **)
{
    run_waits(1, MS, 0, true);
    assert_int_equal(thread.sleep_count, 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(short_waits_never_sleep, reset_thread),
        cmocka_unit_test_setup(time_of_other_threads_does_not_end_a_poll, reset_thread),
        cmocka_unit_test_setup(idle_thread_polls_only_once, reset_thread),
        cmocka_unit_test_setup(failed_polls_become_rare_until_waits_are_short_again, reset_thread),
        cmocka_unit_test_setup(busy_thread_causes_a_bounded_delay, reset_thread),
        cmocka_unit_test_setup(occasional_slow_yield_does_not_pause_polling, reset_thread),
        cmocka_unit_test_setup(pause_after_a_very_slow_yield_is_limited, reset_thread),
        cmocka_unit_test_setup(thread_under_a_cpu_quota_never_polls, reset_thread),
        cmocka_unit_test_setup(forced_polling_skips_no_wait, reset_thread),
        cmocka_unit_test_setup(poll_ends_on_a_frozen_clock, reset_thread),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
