/* tests/preload/signals.c: interrupted waits, and handlers that re-enter the library. */
#include "wait_methods.h"

#include <poll.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <sys/select.h>
#include <sys/time.h>

static void check_interruption(struct socket_pair *pair, thread_fn *wait)
{
    struct test_thread waiter;
    thread_start_blocked(&waiter, wait, pair);
    EXPECT_ERRNO(thread_interrupt(&waiter), EINTR);
    expect_on_rings(pair);
}

CASE(signal_interrupts_every_wait_method)
{
    install_signal_counter(0);
    for_each_wait_method(check_interruption);
}

CASE(sa_restart_restarts_only_a_blocking_call)
{
    struct socket_pair pair = open_attached_pair();
    struct test_thread reader;
    install_signal_counter(SA_RESTART);
    thread_start(&reader, wait_with_peek, &pair);
    while (signal_count < 5) {
        thread_wait_until_blocked(&reader);
        REQUIRE(pthread_kill(reader.handle, SIGUSR1) == 0);
    }
    EXPECT_TRUE(!reader.finished);
    write_text(pair.remote, "!");
    EXPECT_RESULT(thread_join(&reader), 1);
    expect_text(pair.local, "!");
    for (size_t method = 1; method < WAIT_METHOD_COUNT; method++)
        check_interruption(&pair, wait_methods[method].wait);

    set_timeout(pair.local, SO_RCVTIMEO, 600000);
    check_interruption(&pair, wait_with_peek);
}

CASE(interrupted_read_returns_partial_count)
{
    struct socket_pair pair = open_attached_pair();
    struct test_thread reader;
    install_signal_counter(SA_RESTART);
    deliver_text(&pair, "012");
    thread_start_blocked(&reader, read_ten_bytes, &pair);
    EXPECT_RESULT(thread_interrupt(&reader), 3);
    expect_on_rings(&pair);

    log_line("with the rings closed during the call:");
    deliver_text(&pair, "012");
    thread_start_blocked(&reader, read_ten_bytes, &pair);
    REQUIRE(close(dup(pair.local)) == 0);
    thread_wait_until_blocked(&reader);
    EXPECT_RESULT(thread_interrupt(&reader), 3);
}

CASE(interrupted_write_returns_partial_count)
{
    struct socket_pair pair = open_large_ring_pair();
    struct test_thread writer;
    install_signal_counter(SA_RESTART);
    thread_start_blocked(&writer, write_oversized, &pair);
    REQUIRE(poll_events(pair.remote, POLLIN, -1) == POLLIN);
    long sent = thread_interrupt(&writer);
    EXPECT_TRUE(sent > 0);
    for (size_t i = 0; i < (size_t)sent / OVERSIZED_PERIOD; i++)
        expect_pattern(pair.remote, 0, OVERSIZED_PERIOD);
    expect_pattern(pair.remote, 0, (size_t)sent % OVERSIZED_PERIOD);
    expect_on_rings(&pair);
}

constexpr int MASKED_WAITS = 3;

static int wait_with_mask(int variant, int fd, int ms, const sigset_t *mask)
{
    struct timespec time = {.tv_sec = ms / 1000, .tv_nsec = ms % 1000 * 1000000L};
    if (variant == 0)
        return ppoll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, &time, mask);
    if (variant == 1) {
        fd_set reads;
        FD_ZERO(&reads);
        FD_SET(fd, &reads);
        return pselect(fd + 1, &reads, nullptr, nullptr, &time, mask);
    }
    struct epoll_event event;
    int set = create_epoll_set(fd, EPOLLIN);
    int count = epoll_pwait(set, &event, 1, ms, mask);
    close(set);
    return count;
}

CASE(signal_mask_applies_only_during_wait)
{
    struct socket_pair pair = open_attached_pair();
    sigset_t blocked;
    sigset_t unblocked;
    sigset_t after;
    install_signal_counter(SA_RESTART);
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGUSR1);
    REQUIRE(sigprocmask(SIG_BLOCK, &blocked, &unblocked) == 0);
    for (int variant = 0; variant < MASKED_WAITS; variant++) {
        REQUIRE(raise(SIGUSR1) == 0);
        EXPECT_RESULT(wait_with_mask(variant, pair.local, 5, &blocked), 0);
        EXPECT_RESULT(signal_count, variant);
        EXPECT_ERRNO(wait_with_mask(variant, pair.local, 600000, &unblocked), EINTR);
        EXPECT_RESULT(signal_count, variant + 1);
        REQUIRE(sigprocmask(SIG_BLOCK, nullptr, &after) == 0);
        EXPECT_TRUE(sigismember(&after, SIGUSR1) && !sigismember(&after, SIGUSR2));
    }
    expect_on_rings(&pair);
}

static sigjmp_buf jump_buffer;

static void longjmp_from_handler(int)
{
    siglongjmp(jump_buffer, 1);
}

static long read_until_longjmp(struct socket_pair *pair)
{
    if (sigsetjmp(jump_buffer, 1) == 0)
        return wait_with_peek(pair);
    run_round_trip(pair);
    return 0;
}

CASE(handler_can_longjmp_from_blocked_read)
{
    struct socket_pair pair = open_attached_pair();
    struct test_thread reader;
    install_signal_counter(0);
    /* The first wait requests a waiter from the proxy under a lock, where longjmp() is unsafe. */
    check_interruption(&pair, wait_with_peek);
    signal(SIGUSR1, longjmp_from_handler);
    thread_start_blocked(&reader, read_until_longjmp, &pair);
    REQUIRE(pthread_kill(reader.handle, SIGUSR1) == 0);
    EXPECT_TRUE(thread_join(&reader) == 0);
    close_pair(&pair);
}

/* A page fault in the I/O buffer runs a handler deterministically while the library copies. The
 * kernel raises no signal for such a fault, so without the library the action runs first. */
static char *fault_page;
static void (*fault_action)(void);
static struct socket_pair interrupted, unrelated;

static void on_fault(int)
{
    int interrupted_errno = errno;
    REQUIRE(mprotect(fault_page, 1, PROT_READ | PROT_WRITE) == 0); // NOLINT(*-signal-handler)
    fault_action();
    errno = interrupted_errno;
}

static char *prepare_fault_page(void (*action)(void))
{
    fault_page = mmap(nullptr, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    REQUIRE(fault_page != MAP_FAILED);
    memcpy(fault_page, "outer", 6);
    fault_action = action;
    REQUIRE(sigaction(SIGSEGV, &(struct sigaction){.sa_handler = on_fault}, nullptr) == 0);
    if (config.has_library)
        REQUIRE(mprotect(fault_page, 1, PROT_NONE) == 0);
    else
        action();
    return fault_page;
}

static void write_inner(void)
{
    write_text(interrupted.local, "inner");
}

CASE(handler_writes_during_write)
{
    interrupted = open_attached_pair();
    write_text(interrupted.local, "first");
    EXPECT_RESULT(write(interrupted.local, prepare_fault_page(write_inner), 5), 5);
    expect_text(interrupted.remote, "firstinnerouter");
    expect_on_socket(&interrupted);
}

static void read_inner(void)
{
    expect_text(interrupted.local, "01");
}

CASE(handler_reads_during_read)
{
    interrupted = open_attached_pair();
    deliver_text(&interrupted, "0123456");
    EXPECT_RESULT(read(interrupted.local, prepare_fault_page(read_inner), 5), 5);
    EXPECT_TRUE(strcmp(fault_page, "23456") == 0);
    expect_on_socket(&interrupted);
}

static void close_unrelated(void)
{
    write_text(unrelated.local, "bye");
    REQUIRE(poll_events(unrelated.local, POLLOUT, -1) == POLLOUT);
    REQUIRE(close(unrelated.local) == 0);
}

CASE(handler_closes_another_socket)
{
    char byte = 0;
    interrupted = open_attached_pair();
    unrelated = open_attached_pair();
    int set = create_epoll_set(unrelated.local, EPOLLOUT);
    EXPECT_RESULT(write(interrupted.local, prepare_fault_page(close_unrelated), 5), 5);
    expect_text(interrupted.remote, "outer");
    expect_text(unrelated.remote, "bye");
    EXPECT_RESULT(read(unrelated.remote, &byte, 1), 0);
    EXPECT_RESULT(wait_epoll_events(set, 0), 0);
    EXPECT_ERRNO(write(unrelated.local, "?", 1), EBADF);
    expect_on_rings(&interrupted);
}

static void write_to_unrelated(void)
{
    write_text(unrelated.local, "hello");
}

CASE(handler_writes_to_socket_in_epoll_set)
{
    interrupted = open_attached_pair();
    unrelated = open_attached_pair();
    int set = create_epoll_set(unrelated.local, EPOLLIN);
    EXPECT_RESULT(write(interrupted.local, prepare_fault_page(write_to_unrelated), 5), 5);
    expect_text(interrupted.remote, "outer");
    expect_text(unrelated.remote, "hello");
    write_text(unrelated.remote, "!");
    EXPECT_RESULT(wait_epoll_events(set, -1), EPOLLIN);
    expect_text(unrelated.local, "!");
    expect_on_rings(&interrupted);
}

static void fork_and_wait(void)
{
    pid_t child = fork_child();
    if (child == 0) {
        write_text(interrupted.local, "child");
        _exit(0);
    }
    REQUIRE(wait_for_child(child) == 0);
}

CASE(handler_forks_during_write)
{
    interrupted = open_attached_pair();
    EXPECT_RESULT(write(interrupted.local, prepare_fault_page(fork_and_wait), 5), 5);
    expect_text(interrupted.remote, "childouter");
    run_round_trip(&interrupted);
}

static atomic_size_t ticks;

static void write_tick(int)
{
    int interrupted_errno = errno;
    char byte = 0;
    pattern_fill(&byte, ticks++, 1);
    REQUIRE(write(unrelated.local, &byte, 1) == 1);
    errno = interrupted_errno;
}

CASE(frequent_handlers_lose_no_data)
{
    interrupted = open_attached_pair();
    unrelated = open_attached_pair();
    struct sigaction action = {.sa_handler = write_tick, .sa_flags = SA_RESTART};
    struct itimerval interval = {.it_interval.tv_usec = 200, .it_value.tv_usec = 200};
    REQUIRE(sigaction(SIGALRM, &action, nullptr) == 0);
    REQUIRE(setitimer(ITIMER_REAL, &interval, nullptr) == 0);
    while (ticks < 500)
        run_round_trip(&interrupted);
    REQUIRE(setitimer(ITIMER_REAL, &(struct itimerval){}, nullptr) == 0);
    expect_pattern(unrelated.remote, 0, ticks);
    run_round_trip(&unrelated);
    expect_on_rings(&interrupted);
}
