/* tests/preload/polling.c: events that occur while the library polls, before a wait sleeps. */
#include "wait_methods.h"

#include <sched.h>
#include <sys/syscall.h>

typedef void action_fn(void);

static action_fn *_Atomic pending_action;
static struct test_thread waiter;

static bool run_pending_action(void)
{
    action_fn *action = atomic_exchange(&pending_action, nullptr);
    if (action != nullptr)
        action();
    return action != nullptr;
}

/* Replaces the C library's function, which the library calls between two checks of its rings. */
int sched_yield(void)
{
    int saved_errno = errno;
    if (pending_action != nullptr && gettid() == waiter.tid)
        run_pending_action();
    errno = saved_errno;
    return (int)syscall(SYS_sched_yield);
}

/* Runs `action` once. Returns true if that was in the first yield of `wait`, and false if it was
 * after `wait` had begun to sleep without one. */
static bool start_wait(struct socket_pair *pair, thread_fn *wait, action_fn *action)
{
    pending_action = action;
    thread_start_blocked(&waiter, wait, pair);
    return !run_pending_action();
}

static void send_signal(void)
{
    REQUIRE(tgkill(getpid(), waiter.tid, SIGUSR1) == 0);
}

/* Only the signal from a yield is certain to arrive within the call. */
static long interrupt_wait(struct socket_pair *pair, thread_fn *wait, action_fn *action)
{
    return start_wait(pair, wait, action) ? thread_join(&waiter) : thread_interrupt(&waiter);
}

static void check_interruption(struct socket_pair *pair, thread_fn *wait)
{
    EXPECT_ERRNO(interrupt_wait(pair, wait, send_signal), EINTR);
    expect_on_rings(pair);
}

CASE(one_signal_during_polling_interrupts_every_wait_method)
{
    install_signal_counter(0);
    for_each_wait_method(check_interruption);
}

CASE(sa_restart_signal_during_polling_restarts_a_read)
{
    struct socket_pair pair = open_attached_pair();
    install_signal_counter(SA_RESTART);
    start_wait(&pair, wait_with_peek, send_signal);
    while (signal_count == 0)
        sleep_us(100);
    thread_wait_until_blocked(&waiter);
    EXPECT_TRUE(!waiter.finished);
    write_text(pair.remote, "!");
    EXPECT_RESULT(thread_join(&waiter), 1);
    EXPECT_RESULT(signal_count, 1);
}

static void signal_and_detach_rings(void)
{
    send_signal();
    REQUIRE(dup(waiter.pair->local) >= 0);
}

CASE(signal_interrupts_a_read_whose_rings_close_during_polling)
{
    struct socket_pair pair = open_attached_pair();
    install_signal_counter(0);
    EXPECT_ERRNO(interrupt_wait(&pair, wait_with_peek, signal_and_detach_rings), EINTR);
}

static long wait_on_emptied_epoll_set(struct socket_pair *pair)
{
    int set = create_epoll_set(pair->local, EPOLLIN);
    REQUIRE(change_epoll_item(set, EPOLL_CTL_DEL, pair->local, 0) == 0);
    REQUIRE(change_epoll_item(set, EPOLL_CTL_ADD, pair->remote, EPOLLIN) == 0);
    return wait_epoll_events(set, -1);
}

static void skip_action(void)
{
}

CASE(epoll_set_without_rings_does_not_poll)
{
    struct socket_pair pair = open_attached_pair();
    EXPECT_TRUE(!start_wait(&pair, wait_on_emptied_epoll_set, skip_action));
    write_text(pair.local, "!");
    EXPECT_RESULT(thread_join(&waiter), EPOLLIN);
}

/* A reader that sleeps would consume the text before deliver_text() sees it. */
static void deliver_text_and_signal(void)
{
    if (gettid() == waiter.tid)
        deliver_text(waiter.pair, "34");
    send_signal();
}

CASE(signal_beside_data_during_polling_ends_a_partial_read)
{
    struct socket_pair pair = open_attached_pair();
    install_signal_counter(SA_RESTART);
    deliver_text(&pair, "012");
    long received = interrupt_wait(&pair, read_ten_bytes, deliver_text_and_signal);
    EXPECT_TRUE(received == 3 || received == 5);
}

static atomic_bool is_closed;

static void close_and_reuse_descriptor(void)
{
    REQUIRE(close(waiter.pair->local) == 0);
    REQUIRE(create_pattern_file(10) == waiter.pair->local);
    is_closed = true;
}

CASE(read_continues_after_close_during_polling)
{
    struct socket_pair pair = open_attached_pair();
    deliver_text(&pair, "012");
    start_wait(&pair, read_ten_bytes, close_and_reuse_descriptor);
    while (!is_closed)
        sleep_us(100);
    write_text(pair.remote, "3456789");
    EXPECT_RESULT(thread_join(&waiter), 10);
}
