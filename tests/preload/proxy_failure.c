/* tests/preload/proxy_failure.c: the proxy of the local socket is killed or suspended. */
#include "wait_methods.h"

#include <poll.h>

static char buffer[16];

static void signal_proxy(int signal)
{
    REQUIRE(config.proxy_pid > 1 && kill(config.proxy_pid, signal) == 0);
}

CASE(killed_proxy_wakes_blocked_threads)
{
    struct socket_pair pairs[WAIT_METHOD_COUNT];
    struct test_thread waiters[WAIT_METHOD_COUNT];
    for (size_t i = 0; i < WAIT_METHOD_COUNT; i++) {
        pairs[i] = open_attached_pair();
        thread_start_blocked(&waiters[i], wait_methods[i].wait, &pairs[i]);
    }
    for (size_t i = 0; i < WAIT_METHOD_COUNT; i++)
        expect_no_socket_traffic(&pairs[i]);
    signal_proxy(SIGKILL);
    EXPECT_ERRNO(thread_join(&waiters[0]), ECONNRESET);
    for (size_t i = 1; i < WAIT_METHOD_COUNT; i++) {
        log_line("with %s:", wait_methods[i].name);
        EXPECT_RESULT(thread_join(&waiters[i]), 1);
        EXPECT_ERRNO(read(pairs[i].local, buffer, 1), ECONNRESET);
    }
}

static long spin_on_read(struct socket_pair *pair)
{
    long result = 0;
    do
        result = recv(pair->local, buffer, 1, MSG_DONTWAIT);
    while (result < 0 && errno == EAGAIN);
    return result;
}

static long spin_on_write(struct socket_pair *pair)
{
    long result = 0;
    do
        result = send(pair->local, "?", 1, MSG_DONTWAIT);
    while (result > 0 || errno == EAGAIN);
    return result;
}

static long spin_on_poll(struct socket_pair *pair)
{
    while (poll_events(pair->local, POLLIN, 0) == 0)
        continue;
    return read(pair->local, buffer, 1);
}

static long spin_on_epoll(struct socket_pair *pair)
{
    for (int set = create_epoll_set(pair->local, EPOLLIN); wait_epoll_events(set, 0) == 0;)
        continue;
    return read(pair->local, buffer, 1);
}

/* Each loop runs in a separate process, so that it must detect the proxy's exit by itself. */
CASE(killed_proxy_is_detected_by_busy_polling)
{
    thread_fn *const spins[] = {spin_on_read, spin_on_write, spin_on_poll, spin_on_epoll};
    pid_t children[COUNT_OF(spins)];
    int ready[2];
    REQUIRE(pipe(ready) == 0);
    get_backend_listener();
    for (size_t i = 0; i < COUNT_OF(spins); i++) {
        children[i] = fork_child();
        if (children[i] == 0) {
            struct socket_pair pair = open_attached_pair();
            write_text(ready[1], "!");
            REQUIRE(nice(10) >= 0);
            _exit(spins[i](&pair) == -1 && errno == ECONNRESET ? 0 : EXIT_UNEXPECTED);
        }
        expect_text(ready[0], "!");
    }
    signal_proxy(SIGKILL);
    for (size_t i = 0; i < COUNT_OF(spins); i++)
        EXPECT_RESULT(wait_for_child(children[i]), 0);
}

/* Waits for state T, because the proxy's threads stop only when they are next scheduled. */
static void suspend_proxy(void)
{
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/stat", (int)config.proxy_pid);
    signal_proxy(SIGSTOP);
    for (char line[256] = ""; strstr(line, ") T ") == nullptr; sleep_us(200)) {
        FILE *file = fopen(path, "re");
        REQUIRE(file != nullptr && fgets(line, sizeof line, file) != nullptr);
        fclose(file);
    }
}

CASE(suspended_proxy_blocks_no_nonblocking_call)
{
    struct socket_pair pair = open_attached_pair();
    int set = create_epoll_set(pair.local, EPOLLIN);
    set_blocking(pair.local, false);
    suspend_proxy();
    EXPECT_RESULT(write(pair.local, "hello", 5), 5);
    EXPECT_ERRNO(read(pair.local, buffer, 1), EAGAIN);
    EXPECT_RESULT(wait_epoll_events(set, 0), 0);
    EXPECT_RESULT(poll_events(pair.local, POLLIN | POLLOUT, 0), POLLOUT);
    signal_proxy(SIGCONT);
    expect_text(pair.remote, "hello");
    expect_on_rings(&pair);
}

CASE(suspended_proxy_lets_timeouts_expire)
{
    struct socket_pair pair = open_attached_pair();
    struct test_thread waiter;
    suspend_proxy();
    write_text(pair.local, "hello");
    set_timeout(pair.local, SO_RCVTIMEO, 10);
    EXPECT_ERRNO(read(pair.local, buffer, 1), EAGAIN);
    EXPECT_RESULT(poll_events(pair.local, POLLIN, 10), 0);
    set_timeout(pair.local, SO_RCVTIMEO, 0);
    thread_start_blocked(&waiter, wait_with_peek, &pair);
    signal_proxy(SIGCONT);
    expect_text(pair.remote, "hello");
    write_text(pair.remote, "!");
    EXPECT_RESULT(thread_join(&waiter), 1);
}

CASE(suspended_proxy_times_out_attach_request)
{
    struct socket_pair pair = open_pair();
    suspend_proxy();
    for (size_t i = 0; i < 100; i++)
        write_pattern(pair.local, i, 1);
    signal_proxy(SIGCONT);
    expect_pattern(pair.remote, 0, 100);
    for (int i = 0; i < 40; i++)
        run_round_trip(&pair);
}

CASE(suspended_proxy_delivers_data_after_close)
{
    struct socket_pair pair = open_attached_pair();
    suspend_proxy();
    write_text(pair.local, "last");
    expect_no_socket_traffic(&pair);
    EXPECT_RESULT(close(pair.local), 0);
    signal_proxy(SIGCONT);
    expect_text(pair.remote, "last");
    EXPECT_RESULT(read(pair.remote, buffer, 1), 0);
}

/* Longer than any timeout of the library. */
constexpr long LONG_PAUSE_US = 400000;

static long resume_proxy_later(struct socket_pair *)
{
    sleep_us(LONG_PAUSE_US);
    signal_proxy(SIGCONT);
    return 0;
}

CASE(suspended_proxy_keeps_order_of_parent_and_child)
{
    struct socket_pair pair = open_attached_pair();
    suspend_proxy();
    write_text(pair.local, "parent,");
    expect_no_socket_traffic(&pair);
    pid_t child = fork_child();
    if (child == 0) {
        write_text(pair.local, "child,");
        _exit(0);
    }
    EXPECT_RESULT(wait_for_child(child), 0);
    write_text(pair.local, "parent");
    signal_proxy(SIGCONT);
    expect_text(pair.remote, "parent,child,parent");
}

CASE(suspended_proxy_keeps_order_with_rings_attached_after_fork)
{
    struct socket_pair pair = open_pair();
    struct test_thread resumer;
    int ready[2];
    REQUIRE(pipe(ready) == 0);
    pid_t child = fork_child();
    if (child == 0) {
        expect_text(ready[0], "!");
        write_text(pair.local, "child");
        _exit(0);
    }
    attach_rings(&pair);
    suspend_proxy();
    write_text(pair.local, "parent,");
    expect_no_socket_traffic(&pair);
    thread_start(&resumer, resume_proxy_later, &pair);
    write_text(ready[1], "!");
    EXPECT_RESULT(wait_for_child(child), 0);
    thread_join(&resumer);
    expect_text(pair.remote, "parent,child");
}

CASE(suspended_proxy_loses_no_unread_data_at_shutdown)
{
    struct socket_pair pair = open_attached_pair();
    struct test_thread resumer;
    deliver_text(&pair, "down");
    expect_no_socket_traffic(&pair);
    suspend_proxy();
    thread_start(&resumer, resume_proxy_later, &pair);
    EXPECT_RESULT(shutdown(pair.local, SHUT_WR), 0);
    EXPECT_RESULT(shutdown(pair.local, SHUT_RD), 0);
    EXPECT_RESULT(read(pair.local, buffer, sizeof buffer), 4);
    EXPECT_RESULT(read(pair.local, buffer, sizeof buffer), 0);
    thread_join(&resumer);
}

CASE(suspended_proxy_delays_only_the_first_call)
{
    struct socket_pair pairs[12];
    for (size_t i = 0; i < COUNT_OF(pairs); i++)
        pairs[i] = open_attached_pair();
    for (size_t i = 0; i < COUNT_OF(pairs); i++)
        deliver_text(&pairs[i], "down");
    suspend_proxy();
    uint64_t start_ms = get_time_ms();
    for (size_t i = 0; i < COUNT_OF(pairs); i++)
        REQUIRE(shutdown(pairs[i].local, SHUT_WR) == 0);
    uint64_t elapsed_ms = get_time_ms() - start_ms;
    signal_proxy(SIGCONT);
    EXPECT_TRUE(elapsed_ms < 1500);
    for (size_t i = 0; i < COUNT_OF(pairs); i++)
        expect_text(pairs[i].local, "down");
}
