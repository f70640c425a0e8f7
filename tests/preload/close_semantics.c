/* tests/preload/close_semantics.c: close(), shutdown(), connection resets and process exit. */
#include "wait_methods.h"

#include <poll.h>

static char buffer[16];

CASE(eof_follows_the_last_bytes)
{
    struct socket_pair pair = open_large_ring_pair();
    write_pattern(pair.local, 0, 200 * KIB);
    expect_no_socket_traffic(&pair);
    EXPECT_RESULT(close(pair.local), 0);
    expect_pattern(pair.remote, 0, 200 * KIB);
    EXPECT_RESULT(read(pair.remote, buffer, 1), 0);
}

CASE(close_with_full_buffers_loses_no_data)
{
    struct socket_pair pair = open_large_ring_pair();
    size_t total = fill_send_path(&pair);
    expect_no_socket_traffic(&pair);
    EXPECT_RESULT(close(pair.local), 0);
    expect_pattern(pair.remote, 0, total);
    EXPECT_RESULT(read(pair.remote, buffer, 1), 0);
}

CASE(close_with_unread_data_sends_reset)
{
    struct socket_pair pair = open_attached_pair();
    deliver_text(&pair, "unread");
    write_text(pair.local, "request");
    expect_no_socket_traffic(&pair);
    EXPECT_RESULT(close(pair.local), 0);
    expect_text(pair.remote, "request");
    EXPECT_ERRNO(read(pair.remote, buffer, 1), ECONNRESET);
}

CASE(close_with_zero_linger_sends_reset)
{
    struct socket_pair pair = open_attached_pair();
    close_with_reset(pair.local);
    EXPECT_ERRNO(read(pair.remote, buffer, 1), ECONNRESET);
}

/* A child with the only copy of the local socket runs `final_action`. It is then killed by
 * `signal`, or exits if that is 0. */
static struct socket_pair
terminate_child_after(void (*final_action)(const struct socket_pair *pair), int signal)
{
    struct socket_pair pair = open_pair();
    pid_t child = fork_child();
    if (child == 0) {
        attach_rings(&pair);
        final_action(&pair);
        expect_no_socket_traffic(&pair);
        raise(signal);
        _exit(0);
    }
    REQUIRE(close(pair.local) == 0);
    EXPECT_RESULT(wait_for_child(child), signal != 0 ? 128 + signal : 0);
    return pair;
}

static void write_final_bytes(const struct socket_pair *pair)
{
    write_pattern(pair->local, 0, 10 * KIB);
}

static void check_final_bytes(int signal)
{
    struct socket_pair pair = terminate_child_after(write_final_bytes, signal);
    expect_pattern(pair.remote, 0, 10 * KIB);
    EXPECT_RESULT(read(pair.remote, buffer, 1), 0);
}

CASE(data_written_before_exit_arrives)
{
    check_final_bytes(0);
}

CASE(data_written_before_sigkill_arrives)
{
    check_final_bytes(SIGKILL);
}

static void deliver_unread_bytes(const struct socket_pair *pair)
{
    deliver_text(pair, "unread");
}

CASE(sigkill_with_unread_data_sends_reset)
{
    struct socket_pair pair = terminate_child_after(deliver_unread_bytes, SIGKILL);
    EXPECT_ERRNO(read(pair.remote, buffer, 1), ECONNRESET);
}

CASE(local_half_close_keeps_reads_working)
{
    struct socket_pair pair = open_attached_pair();
    deliver_text(&pair, "early");
    write_text(pair.local, "request");
    expect_no_socket_traffic(&pair);
    EXPECT_RESULT(shutdown(pair.local, SHUT_WR), 0);
    EXPECT_ERRNO(write(pair.local, "?", 1), EPIPE);
    expect_text(pair.remote, "request");
    EXPECT_RESULT(read(pair.remote, buffer, 1), 0);
    write_text(pair.remote, "late");
    REQUIRE(close(pair.remote) == 0);
    expect_text(pair.local, "earlylate");
    EXPECT_RESULT(read(pair.local, buffer, 1), 0);
}

CASE(remote_half_close_keeps_writes_working)
{
    struct socket_pair pair = open_attached_pair();
    int set = create_epoll_set(pair.local, EPOLLRDHUP);
    deliver_text(&pair, "request");
    expect_no_socket_traffic(&pair);
    REQUIRE(shutdown(pair.remote, SHUT_WR) == 0);
    EXPECT_RESULT(wait_epoll_events(set, -1), EPOLLRDHUP);
    EXPECT_RESULT(poll_events(pair.local, POLLIN | POLLOUT | POLLRDHUP, 0),
                  POLLIN | POLLOUT | POLLRDHUP);
    EXPECT_RESULT(recv(pair.local, buffer, sizeof buffer, MSG_WAITALL), 7);
    EXPECT_RESULT(read(pair.local, buffer, 1), 0);
    for (size_t i = 0; i < 40; i++)
        write_pattern(pair.local, i, 1);
    REQUIRE(close(pair.local) == 0);
    expect_pattern(pair.remote, 0, 40);
    EXPECT_RESULT(read(pair.remote, buffer, 1), 0);
}

CASE(received_data_is_readable_after_shutdown)
{
    for (int how = SHUT_RD; how <= SHUT_RDWR; how++) {
        struct socket_pair pair = open_attached_pair();
        deliver_text(&pair, "early");
        expect_no_socket_traffic(&pair);
        EXPECT_RESULT(shutdown(pair.local, how), 0);
        EXPECT_RESULT(recv(pair.local, buffer, sizeof buffer, MSG_DONTWAIT), 5);
    }
}

static void check_eof_wakes(struct socket_pair *pair, thread_fn *wait)
{
    struct test_thread waiter;
    thread_start_blocked(&waiter, wait, pair);
    REQUIRE(close(pair->remote) == 0);
    EXPECT_RESULT(thread_join(&waiter), wait == wait_with_peek ? 0 : 1);
    EXPECT_RESULT(read(pair->local, buffer, 1), 0);
}

CASE(eof_wakes_blocked_thread)
{
    for_each_wait_method(check_eof_wakes);
}

static void check_shutdown_wakes(struct socket_pair *pair, thread_fn *wait)
{
    struct test_thread waiter;
    thread_start_blocked(&waiter, wait, pair);
    EXPECT_RESULT(shutdown(pair->local, SHUT_RD), 0);
    EXPECT_RESULT(thread_join(&waiter), wait == wait_with_peek ? 0 : 1);
}

CASE(shutdown_wakes_blocked_thread)
{
    for_each_wait_method(check_shutdown_wakes);
}

static void check_reset_wakes(struct socket_pair *pair, thread_fn *wait)
{
    struct test_thread waiter;
    thread_start_blocked(&waiter, wait, pair);
    close_with_reset(pair->remote);
    if (wait == wait_with_peek) {
        EXPECT_ERRNO(thread_join(&waiter), ECONNRESET);
    } else {
        EXPECT_RESULT(thread_join(&waiter), 1);
        EXPECT_ERRNO(read(pair->local, buffer, 1), ECONNRESET);
    }
    EXPECT_ERRNO(write(pair->local, "?", 1), EPIPE);
}

CASE(reset_wakes_blocked_thread)
{
    for_each_wait_method(check_reset_wakes);
}

CASE(reset_sets_so_error_and_then_raises_sigpipe)
{
    struct socket_pair pair = open_attached_pair();
    int error = 0;
    sigset_t pending;
    sigemptyset(&pending);
    sigaddset(&pending, SIGPIPE);
    REQUIRE(sigprocmask(SIG_BLOCK, &pending, nullptr) == 0);
    close_with_reset(pair.remote);
    EXPECT_TRUE((poll_events(pair.local, 0, -1) & POLLERR) != 0);
    EXPECT_RESULT(getsockopt(pair.local, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error}),
                  0);
    EXPECT_RESULT(error, ECONNRESET);
    EXPECT_ERRNO(send(pair.local, "?", 1, MSG_NOSIGNAL), EPIPE);
    EXPECT_TRUE(sigpending(&pending) == 0 && !sigismember(&pending, SIGPIPE));
    EXPECT_ERRNO(write(pair.local, "?", 1), EPIPE);
    EXPECT_TRUE(sigpending(&pending) == 0 && sigismember(&pending, SIGPIPE));
}

CASE(reset_is_reported_after_partial_read)
{
    struct socket_pair pair = open_attached_pair();
    struct test_thread reader;
    deliver_text(&pair, "012");
    thread_start_blocked(&reader, read_ten_bytes, &pair);
    expect_no_socket_traffic(&pair);
    close_with_reset(pair.remote);
    EXPECT_RESULT(thread_join(&reader), 3);
    EXPECT_ERRNO(read(pair.local, buffer, 1), ECONNRESET);
}

CASE(reset_is_reported_after_partial_write)
{
    struct socket_pair pair = open_large_ring_pair();
    struct test_thread writer;
    thread_start_blocked(&writer, write_oversized, &pair);
    REQUIRE(poll_events(pair.remote, POLLIN, -1) == POLLIN);
    expect_no_socket_traffic(&pair);
    close_with_reset(pair.remote);
    EXPECT_ERRNO(thread_join(&writer) < 0 ? -1 : read(pair.local, buffer, 1), ECONNRESET);
}

CASE(close_with_unread_data_sends_reset_after_fork)
{
    for (int i = 0; i < 5; i++) {
        struct socket_pair pair = open_attached_pair();
        pid_t child = fork_child();
        if (child == 0)
            _exit(0);
        REQUIRE(wait_for_child(child) == 0);
        deliver_text(&pair, "unread");
        expect_no_socket_traffic(&pair);
        EXPECT_RESULT(close(pair.local), 0);
        EXPECT_ERRNO(read(pair.remote, buffer, 1), ECONNRESET);
    }
}

CASE(blocked_read_continues_after_close)
{
    struct socket_pair pair = open_attached_pair();
    struct test_thread reader;
    deliver_text(&pair, "012");
    thread_start_blocked(&reader, read_ten_bytes, &pair);
    EXPECT_RESULT(close(pair.local), 0);
    EXPECT_RESULT(create_pattern_file(10), pair.local);
    thread_wait_until_blocked(&reader);
    EXPECT_ERRNO(recv(pair.remote, buffer, 1, MSG_DONTWAIT), EAGAIN);
    write_text(pair.remote, "3456789");
    EXPECT_RESULT(thread_join(&reader), 10);
    EXPECT_RESULT(read(pair.remote, buffer, 1), 0);
}

CASE(blocked_read_sees_eof_after_shutdown_and_close)
{
    struct socket_pair pair = open_attached_pair();
    struct test_thread reader;
    thread_start_blocked(&reader, wait_with_peek, &pair);
    REQUIRE(shutdown(pair.local, SHUT_RDWR) == 0 && close(pair.local) == 0);
    EXPECT_RESULT(thread_join(&reader), 0);
}
