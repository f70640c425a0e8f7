/* tests/preload/blocking_calls.c: behaviour common to all wait methods, and the specifics of
 * blocking I/O, poll() and select(). */
#include "wait_methods.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/select.h>

static void check_bytes_wake(struct socket_pair *pair, thread_fn *wait)
{
    struct test_thread waiter;
    thread_start_blocked(&waiter, wait, pair);
    EXPECT_TRUE(!waiter.finished);
    write_text(pair->remote, "!");
    EXPECT_RESULT(thread_join(&waiter), 1);
    expect_text(pair->local, "!");
    expect_on_rings(pair);
}

CASE(data_wakes_blocked_thread)
{
    for_each_wait_method(check_bytes_wake);
}

static void check_no_lost_wakeup(struct socket_pair *pair, thread_fn *wait)
{
    for (int i = 0; i < 200; i++) {
        write_text(pair->remote, "!");
        REQUIRE(wait(pair) == 1);
        expect_text(pair->local, "!");
    }
    expect_on_rings(pair);
}

CASE(no_wakeup_is_lost)
{
    for_each_wait_method(check_no_lost_wakeup);
}

CASE(blocked_thread_still_wakes_after_attach_threshold)
{
    for (size_t method = 0; method < WAIT_METHOD_COUNT; method++) {
        log_line("with %s:", wait_methods[method].name);
        struct socket_pair pair = open_pair();
        struct test_thread waiter;
        thread_start_blocked(&waiter, wait_methods[method].wait, &pair);
        for (size_t i = 0; i < 40; i++)
            write_pattern(pair.local, i, 1);
        expect_pattern(pair.remote, 0, 40);
        EXPECT_TRUE(!waiter.finished);
        write_text(pair.remote, "!");
        EXPECT_RESULT(thread_join(&waiter), 1);
        expect_text(pair.local, "!");
        attach_rings(&pair);
    }
}

static void check_detach_while_blocked(struct socket_pair *pair, thread_fn *wait)
{
    struct test_thread waiter;
    thread_start_blocked(&waiter, wait, pair);
    expect_no_socket_traffic(pair);
    REQUIRE(close(dup(pair->local)) == 0);
    thread_wait_until_blocked(&waiter);
    EXPECT_TRUE(!waiter.finished);
    write_text(pair->remote, "!");
    EXPECT_RESULT(thread_join(&waiter), 1);
    expect_text(pair->local, "!");
}

CASE(blocked_thread_still_wakes_after_detach)
{
    for_each_wait_method(check_detach_while_blocked);
}

static void check_two_waiters(struct socket_pair *pair, thread_fn *wait)
{
    struct test_thread waiters[2];
    thread_start_blocked(&waiters[0], wait, pair);
    thread_start_blocked(&waiters[1], wait_with_poll, pair);
    write_text(pair->remote, "!");
    EXPECT_RESULT(thread_join(&waiters[0]), 1);
    EXPECT_RESULT(thread_join(&waiters[1]), 1);
    expect_text(pair->local, "!");
}

CASE(data_wakes_two_threads_on_one_socket)
{
    for_each_wait_method(check_two_waiters);
}

static void check_cancel(struct socket_pair *pair, thread_fn *wait)
{
    struct test_thread waiter;
    void *result = nullptr;
    thread_start_blocked(&waiter, wait, pair);
    REQUIRE(pthread_cancel(waiter.handle) == 0);
    REQUIRE(pthread_join(waiter.handle, &result) == 0);
    EXPECT_TRUE(result == PTHREAD_CANCELED); // NOLINT(*-no-int-to-ptr)
    run_round_trip(pair);
    close_pair(pair);
}

CASE(blocked_thread_can_be_cancelled)
{
    for_each_wait_method(check_cancel);
}

static long write_after_cancel(struct socket_pair *pair)
{
    pthread_cancel(pthread_self());
    return write(pair->local, "never", 5);
}

CASE(write_that_does_not_block_is_a_cancellation_point)
{
    struct socket_pair pair = open_attached_pair();
    struct test_thread writer;
    thread_start(&writer, write_after_cancel, &pair);
    thread_join(&writer);
    EXPECT_TRUE(!writer.finished);
    expect_on_rings(&pair);
}

CASE(msg_waitall_blocks_until_buffer_is_full)
{
    struct socket_pair pair = open_attached_pair();
    struct test_thread reader;
    deliver_text(&pair, "01234");
    thread_start_blocked(&reader, read_ten_bytes, &pair);
    write_text(pair.remote, "56789+");
    EXPECT_RESULT(thread_join(&reader), 10);
    expect_text(pair.local, "+");
    expect_on_rings(&pair);

    deliver_text(&pair, "01234");
    thread_start_blocked(&reader, read_ten_bytes, &pair);
    REQUIRE(close(dup(pair.local)) == 0);
    write_text(pair.remote, "56789");
    EXPECT_RESULT(thread_join(&reader), 10);
}

CASE(blocking_mode_change_takes_effect)
{
    struct socket_pair pair = open_attached_pair();
    char byte = 0;
    EXPECT_RESULT(fcntl(pair.local, F_SETFL, O_NONBLOCK), 0);
    EXPECT_ERRNO(read(pair.local, &byte, 1), EAGAIN);
    EXPECT_RESULT(ioctl(pair.local, FIONBIO, &(int){}), 0);
    check_bytes_wake(&pair, wait_with_peek);
    EXPECT_RESULT(ioctl(pair.local, FIONBIO, &(int){1}), 0);
    EXPECT_ERRNO(read(pair.local, &byte, 1), EAGAIN);
#ifdef __GLIBC__
    EXPECT_RESULT(fcntl64(pair.local, F_SETFL, 0), 0);
    check_bytes_wake(&pair, wait_with_peek);
#endif
}

/* The kernel counts these timeouts in jiffies, so one may expire slightly early. */
CASE(so_rcvtimeo_expires)
{
    struct socket_pair pair = open_attached_pair();
    char byte = 0;
    set_timeout(pair.local, SO_RCVTIMEO, 40);
    uint64_t start = get_time_ms();
    EXPECT_ERRNO(read(pair.local, &byte, 1), EAGAIN);
    EXPECT_TRUE(get_time_ms() - start >= 25);
    deliver_text(&pair, "012");
    EXPECT_RESULT(read_ten_bytes(&pair), 3);
    set_timeout(pair.local, SO_RCVTIMEO, 0);
    check_bytes_wake(&pair, wait_with_peek);
}

/* A call that restarted on the socket would find no timeout there, and never return. */
CASE(so_rcvtimeo_continues_after_detach)
{
    struct socket_pair pair = open_attached_pair();
    struct test_thread reader;
    set_timeout(pair.local, SO_RCVTIMEO, 150);
    thread_start_blocked(&reader, read_ten_bytes, &pair);
    set_timeout(pair.local, SO_RCVTIMEO, 0);
    REQUIRE(close(dup(pair.local)) == 0);
    EXPECT_ERRNO(thread_join(&reader), EAGAIN);
    expect_on_socket(&pair);
}

CASE(so_sndtimeo_expires)
{
    static char chunk[1000 * KIB];
    struct socket_pair pair = open_large_ring_pair();
    size_t total = 0;
    uint64_t start = 0;
    /* Short enough to expire twice before the proxy closes the rings as stalled. */
    set_timeout(pair.local, SO_SNDTIMEO, 16);
    for (ssize_t sent = 0; sent >= 0;) {
        total += (size_t)sent;
        pattern_fill(chunk, total, sizeof chunk);
        start = get_time_ms();
        sent = write(pair.local, chunk, sizeof chunk);
    }
    EXPECT_TRUE(errno == EAGAIN);
    EXPECT_TRUE(get_time_ms() - start >= 10);
    expect_pattern(pair.remote, 0, total);
    expect_on_rings(&pair);
}

constexpr size_t DUPLEX_LEN = 4000 * KIB;

static long write_local(struct socket_pair *pair)
{
    write_pattern(pair->local, 0, DUPLEX_LEN);
    return 0;
}

static long echo_remote(struct socket_pair *pair)
{
    char chunk[16 * KIB];
    for (size_t done = 0; done < DUPLEX_LEN;) {
        ssize_t received = read(pair->remote, chunk, sizeof chunk);
        REQUIRE(received > 0 && write(pair->remote, chunk, (size_t)received) == received);
        done += (size_t)received;
    }
    return 0;
}

CASE(one_thread_reads_while_another_writes)
{
    struct socket_pair pair = open_large_ring_pair();
    struct test_thread threads[2];
    thread_start(&threads[0], write_local, &pair);
    thread_start(&threads[1], echo_remote, &pair);
    expect_pattern(pair.local, 0, DUPLEX_LEN);
    thread_join(&threads[0]);
    thread_join(&threads[1]);
    expect_on_rings(&pair);
}

/* Needs more buffering than the rings have, which the socket buffers provide after a fallback. */
CASE(large_writes_before_any_read_do_not_deadlock)
{
    allow_ring_stall();
    struct socket_pair pair = open_large_ring_pair();
    write_pattern(pair.remote, 0, 1000 * KIB);
    write_pattern(pair.local, 0, 1000 * KIB);
    expect_pattern(pair.local, 0, 1000 * KIB);
    expect_pattern(pair.remote, 0, 1000 * KIB);
}

CASE(poll_mixes_rings_with_other_descriptors)
{
    struct socket_pair busy = open_attached_pair();
    struct socket_pair idle = open_attached_pair();
    int pipe_fds[2];
    REQUIRE(pipe(pipe_fds) == 0);
    struct pollfd fds[] = {{.fd = busy.local, .events = POLLIN},
                           {.fd = idle.local, .events = POLLIN | POLLPRI, .revents = -1},
                           {.fd = pipe_fds[0], .events = POLLIN},
                           {.fd = -1, .events = POLLIN, .revents = -1},
                           {.fd = busy.local, .events = POLLRDNORM | POLLOUT},
                           {.fd = 99, .events = POLLIN}};
    uint64_t start = get_time_ms();
    EXPECT_RESULT(poll(fds, 4, 20), 0);
    EXPECT_TRUE(get_time_ms() - start >= 20);
    write_text(pipe_fds[1], "!");
    EXPECT_RESULT(poll(fds, 4, -1), 1);
    deliver_text(&busy, "!");
    EXPECT_RESULT(poll(fds, COUNT_OF(fds), -1), 4);
    for (size_t i = 0; i < COUNT_OF(fds); i++)
        log_line("descriptor %d has events %#x", fds[i].fd, (unsigned)fds[i].revents);
    EXPECT_ERRNO(ppoll(fds, 1, &(struct timespec){.tv_nsec = -1}, nullptr), EINVAL);
    expect_text(busy.local, "!");
    expect_on_rings(&busy);
    expect_on_rings(&idle);
}

static long poll_for_writable(struct socket_pair *pair)
{
    return poll_events(pair->local, POLLOUT, -1);
}

CASE(poll_blocks_until_writable)
{
    struct socket_pair pair = open_large_ring_pair();
    struct test_thread writer;
    size_t total = fill_send_path(&pair);
    thread_start_blocked(&writer, poll_for_writable, &pair);
    expect_pattern(pair.remote, 0, total);
    EXPECT_RESULT(thread_join(&writer), POLLOUT);
    expect_on_rings(&pair);
}

static fd_set make_fd_set(int first, int second)
{
    fd_set set;
    FD_ZERO(&set);
    FD_SET(first, &set);
    FD_SET(second, &set);
    return set;
}

CASE(select_reports_in_each_set)
{
    struct socket_pair pair = open_attached_pair();
    int pipe_fds[2];
    REQUIRE(pipe(pipe_fds) == 0);
    struct timeval time = {.tv_usec = 20000};
    fd_set reads = make_fd_set(pair.local, pipe_fds[0]);
    EXPECT_RESULT(select(FD_SETSIZE, &reads, nullptr, nullptr, &time), 0);
    EXPECT_TRUE(!FD_ISSET(pair.local, &reads) && !FD_ISSET(pipe_fds[0], &reads));
    log_line("the remaining timeout is %ld us", (long)time.tv_usec);

    deliver_text(&pair, "!");
    reads = make_fd_set(pair.local, pipe_fds[0]);
    fd_set writes = make_fd_set(pair.local, pipe_fds[1]);
    fd_set exceptions = reads;
    EXPECT_RESULT(select(FD_SETSIZE, &reads, &writes, &exceptions, nullptr), 3);
    EXPECT_TRUE(FD_ISSET(pair.local, &reads) && !FD_ISSET(pipe_fds[0], &reads));
    EXPECT_TRUE(FD_ISSET(pair.local, &writes) && FD_ISSET(pipe_fds[1], &writes));
    EXPECT_TRUE(!FD_ISSET(pair.local, &exceptions));

    REQUIRE(close(pipe_fds[0]) == 0);
    reads = make_fd_set(pair.local, pipe_fds[0]);
    EXPECT_ERRNO(select(FD_SETSIZE, &reads, nullptr, nullptr, nullptr), EBADF);
    expect_text(pair.local, "!");
    expect_on_rings(&pair);
}
