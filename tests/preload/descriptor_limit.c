/* tests/preload/descriptor_limit.c: a program gets every descriptor below RLIMIT_NOFILE, in the
 * kernel's order, and may close or unshare descriptors while other threads use them. */
#include "wait_methods.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/select.h>

constexpr int FD_LIMIT = 128;

static void set_fd_limit(rlim_t soft, rlim_t hard)
{
    REQUIRE(setrlimit(RLIMIT_NOFILE, &(struct rlimit){.rlim_cur = soft, .rlim_max = hard}) == 0);
}

static int open_file(void)
{
    return open("/dev/null", O_RDONLY);
}

static int open_socket(void)
{
    return socket(AF_INET, SOCK_STREAM, 0);
}

static int open_duplicate(void)
{
    return dup(STDIN_FILENO);
}

static int open_stream(void)
{
    FILE *file = fopen("/dev/null", "r");
    return file != nullptr ? fileno(file) : -1; // NOLINT(*unix.Stream): it must stay open
}

static int open_epoll_set(void)
{
    return epoll_create1(0);
}

/* Allocates descriptors until EMFILE, and returns the first. */
static int exhaust_descriptors(int (*open_fd)(void), int limit)
{
    int first = open_fd();
    for (int fd = first + 1; fd < limit; fd++)
        REQUIRE(open_fd() == fd);
    EXPECT_ERRNO(open_fd(), EMFILE);
    return first;
}

static void close_descriptors(int first, int limit)
{
    for (int fd = first; fd < limit; fd++)
        REQUIRE(close(fd) == 0);
}

CASE(soft_limit_is_reached_with_rings_open)
{
    set_fd_limit(FD_LIMIT, 2 * FD_LIMIT);
    struct socket_pair pair = open_attached_pair();
    struct test_thread thread;
    thread_start_blocked(&thread, wait_with_peek, &pair);
    log_line("the first descriptor is %d", exhaust_descriptors(open_file, FD_LIMIT));
    write_text(pair.remote, "!");
    EXPECT_RESULT(thread_join(&thread), 1);
    expect_text(pair.local, "!");
    expect_on_rings(&pair);
    struct rlimit limit;
    REQUIRE(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    EXPECT_RESULT(limit.rlim_cur, FD_LIMIT);

    log_line("after the limit is raised:");
    close_descriptors(FD_LIMIT - 1, FD_LIMIT);
    set_fd_limit(2 * FD_LIMIT, 2 * FD_LIMIT);
    EXPECT_TRUE(exhaust_descriptors(open_file, 2 * FD_LIMIT) == FD_LIMIT - 1);
    run_round_trip(&pair);
}

CASE(hard_limit_is_reached_by_every_call)
{
    int (*const calls[])(void) = {open_file, open_socket, open_duplicate, open_stream,
                                  open_epoll_set};
    set_fd_limit(FD_LIMIT, FD_LIMIT);
    for (size_t i = 0; i < COUNT_OF(calls); i++) {
        struct socket_pair pair = open_attached_pair();
        deliver_text(&pair, "down");
        write_text(pair.local, "up");
        expect_no_socket_traffic(&pair);
        close_descriptors(exhaust_descriptors(calls[i], FD_LIMIT), FD_LIMIT);
        expect_text(pair.local, "down");
        expect_text(pair.remote, "up");
        if (i == 0)
            attach_rings(&pair);
    }
}

static void exhaust_during_wait(struct socket_pair *pair, thread_fn *wait)
{
    struct test_thread thread;
    thread_start_blocked(&thread, wait, pair);
    /* The thread may have created its epoll set while a lower descriptor was open on /proc. */
    int filler_fd = open_file();
    close_descriptors(exhaust_descriptors(open_file, FD_LIMIT), FD_LIMIT);
    REQUIRE(close(filler_fd) == 0);
    EXPECT_TRUE(!thread.finished);
    write_text(pair->remote, "!");
    EXPECT_RESULT(thread_join(&thread), 1);
    expect_text(pair->local, "!");
}

CASE(hard_limit_is_reached_while_a_thread_waits)
{
    set_fd_limit(FD_LIMIT, FD_LIMIT);
    for_each_wait_method(exhaust_during_wait);
}

CASE(emfile_is_retried_after_unintercepted_allocations)
{
    set_fd_limit(FD_LIMIT, FD_LIMIT);
    struct socket_pair pair = open_attached_pair();
    for (int fd = 0; fd >= 0 && fd < FD_LIMIT - 3;)
        fd = memfd_create("filler", 0);
    int pipe_fds[2];
    EXPECT_RESULT(pipe(pipe_fds), 0);
    run_round_trip(&pair);
}

/* The kernel reads only as much of each set as its descriptor table is large. */
CASE(select_with_rlimit_nofile_stays_within_its_sets)
{
    set_fd_limit(4096, 4096);
    struct socket_pair pair = open_attached_pair();
    fd_set sets[4];
    memset(sets, 0xff, sizeof sets);
    FD_ZERO(&sets[0]);
    FD_SET(pair.local, &sets[0]);
    deliver_text(&pair, "!");
    EXPECT_RESULT(select(getdtablesize(), &sets[0], nullptr, nullptr, nullptr), 1);
    EXPECT_TRUE(FD_ISSET(0, &sets[1]));
}

#ifdef __GLIBC__
static long close_in_private_table(struct socket_pair *pair)
{
    REQUIRE(close_range(3, ~0U, CLOSE_RANGE_UNSHARE) == 0);
    return write(pair->local, "?", 1);
}

CASE(close_range_unshare_affects_only_its_thread)
{
    struct socket_pair pair = open_attached_pair();
    int set = create_epoll_set(pair.local, EPOLLIN);
    struct test_thread thread;
    thread_start(&thread, close_in_private_table, &pair);
    EXPECT_ERRNO(thread_join(&thread), EBADF);
    write_text(pair.remote, "!");
    EXPECT_RESULT(wait_epoll_events(set, -1), EPOLLIN);
    expect_text(pair.local, "!");
    run_round_trip(&pair);
}
#endif
