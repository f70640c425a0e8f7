/* The loop's limits on the tasks of one iteration, and its messages from other threads. */
#include "event/loop.h"
#include "event/loop_thread.h"
#include "support/check.h"

#include "support/virtual_clock.h"
#include <event2/event.h>
#include <sched.h>

constexpr int TASK_COUNT = 1000;

static struct loop_task tasks[TASK_COUNT];
static size_t completed_count;

static void count_in_order(struct loop_task *task)
{
    assert_ptr_equal(task, &tasks[completed_count++]);
}

static void first_tasks_run_inline_and_the_others_in_batches(void **)
{
    struct loop loop;
    loop_init(&loop, nullptr, 0);
    for (size_t i = 0; i < TASK_COUNT; i++) {
        loop_task_init(&tasks[i], count_in_order);
        loop_run_or_queue_task(&loop, &tasks[i]);
    }
    assert_int_equal(completed_count, LOOP_INLINE_TASKS_PER_ITERATION);
    loop_cancel_task(&tasks[TASK_COUNT - 1]);

    for (bool may_sleep = false; !may_sleep;) {
        size_t expected =
            min(completed_count + LOOP_BACKGROUND_TASKS_PER_ITERATION, TASK_COUNT - 1);
        may_sleep = loop_finish_iteration(&loop);
        assert_int_equal(completed_count, expected);
    }
    assert_int_equal(completed_count, TASK_COUNT - 1);
    loop_run_or_queue_task(&loop, &tasks[TASK_COUNT - 1]);
    assert_int_equal(completed_count, TASK_COUNT);
}

static void run_for_one_millisecond(struct loop_task *task)
{
    count_in_order(task);
    virtual_clock_advance(1);
}

static void slow_tasks_are_limited_by_the_time_budget(void **)
{
    struct loop loop;
    loop_init(&loop, nullptr, 0);
    completed_count = 0;
    for (size_t i = 0; i < 7; i++) {
        loop_task_init(&tasks[i], run_for_one_millisecond);
        loop_run_or_queue_task(&loop, &tasks[i]);
    }
    for (size_t expected = 2; expected < 7; expected += 2) {
        assert_int_equal(completed_count, expected);
        loop_finish_iteration(&loop);
    }
    loop_run_or_queue_task(&loop, &tasks[completed_count = 0]);
    assert_int_equal(completed_count, 1);
}

static size_t yield_count, yields_until_work;
static bool has_input;

/* Overrides the C library's function. */
int sched_yield(void)
{
    has_input = ++yield_count == yields_until_work;
    return 0;
}

static bool consume_input(struct loop_poller *)
{
    bool had_input = has_input;
    has_input = false;
    return had_input;
}

static bool arm_input(struct loop_poller *)
{
    return !has_input;
}

/* Returns the number of yields until the loop sleeps. */
static size_t run_until_sleep(struct loop *loop, bool starts_with_input)
{
    yield_count = 0;
    has_input = starts_with_input;
    while (!loop_finish_iteration(loop))
        continue;
    return yield_count;
}

static void loop_yields_only_after_work_on_rings(void **)
{
    struct loop loop;
    struct loop_poller poller = {.poll = consume_input, .arm = arm_input};
    loop_init(&loop, nullptr, 0);
    loop.idle_policy.yield = adaptive_poll_make_settings(ADAPTIVE_POLL_SPIN_NS, false);
    loop_add_poller(&loop, &poller);
    assert_int_equal(run_until_sleep(&loop, true), 0);
    loop_permit_yielding(&loop);
    assert_int_equal(run_until_sleep(&loop, false), 0);

    /* The clock is frozen, so their count ends the second poll. */
    yields_until_work = 3;
    assert_int_equal(run_until_sleep(&loop, true),
                     3 + ADAPTIVE_POLL_SPIN_NS / ADAPTIVE_POLL_YIELD_MIN_NS + 1);
    for (int tick = 0; tick < 100; tick++) {
        virtual_clock_advance(100);
        assert_int_equal(run_until_sleep(&loop, true), 0);
    }
}

static struct message_queue *queue;
static struct message messages[3];
static size_t received; /* each delivery appends the message's index plus one as a digit */

static void record_message(struct message *message)
{
    received = received * 10 + (size_t)(message - messages) + 1;
}

static void record_and_repost(struct message *message)
{
    record_message(message);
    message_queue_post(queue, message);
}

static void record_and_free_queue(struct message *message)
{
    record_message(message);
    message_queue_free(queue);
}

static void callback_may_repost_for_the_next_iteration_or_free_the_queue(void **)
{
    struct event_base *base = event_base_new();
    queue = message_queue_new(base);
    received = 0;
    for (size_t i = 0; i < COUNT_OF(messages); i++) {
        message_init(&messages[i], record_and_repost);
        message_queue_post(queue, &messages[i]);
        message_queue_post(queue, &messages[0]);
    }
    message_queue_cancel(queue, &messages[1]);
    event_base_loop(base, EVLOOP_ONCE);
    assert_int_equal(received, 13);

    messages[0].on_receive = record_and_free_queue;
    event_base_loop(base, EVLOOP_ONCE);
    assert_int_equal(received, 131);
    event_base_free(base);
}

static bool copy_received(void *out)
{
    *(size_t *)out = received;
    return true;
}

static void loop_thread_delivers_posted_messages_before_it_stops(void **)
{
    struct error err;
    struct loop_thread *thread = loop_thread_start("test", (struct loop_idle_policy){}, &err);
    size_t received_at_stop = 0;
    received = 0;
    for (size_t i = 0; i < COUNT_OF(messages); i++) {
        message_init(&messages[i], record_message);
        loop_thread_post(thread, &messages[i]);
    }
    loop_thread_stop(thread, copy_received, &received_at_stop);
    assert_int_equal(received_at_stop, 123);
}

int main(void)
{
    virtual_clock_start();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(first_tasks_run_inline_and_the_others_in_batches),
        cmocka_unit_test(slow_tasks_are_limited_by_the_time_budget),
        cmocka_unit_test(loop_yields_only_after_work_on_rings),
        cmocka_unit_test(callback_may_repost_for_the_next_iteration_or_free_the_queue),
        cmocka_unit_test(loop_thread_delivers_posted_messages_before_it_stops),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
