/* tests/preload/descriptors.c: internal descriptors are hidden, and every close is tracked. */
#include "wait_methods.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/syscall.h>

constexpr int FD_LIMIT = 1024;

/* Makes the library open every kind of internal descriptor. */
static struct socket_pair open_pair_with_set(int *set)
{
    struct rlimit limit;
    REQUIRE(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    if (limit.rlim_max > FD_LIMIT) /* places them below FD_LIMIT */
        REQUIRE(setrlimit(RLIMIT_NOFILE, &(struct rlimit){FD_LIMIT, FD_LIMIT}) == 0);
    struct socket_pair pair = open_attached_pair();
    struct test_thread waiter;
    *set = create_epoll_set(pair.local, EPOLLIN);
    thread_start_blocked(&waiter, wait_with_peek, &pair);
    write_text(pair.remote, "!");
    REQUIRE(thread_join(&waiter) == 1);
    expect_text(pair.local, "!");
    return pair;
}

static void check_pair_and_set(const struct socket_pair *pair, int set)
{
    write_text(pair->remote, "!");
    EXPECT_RESULT(wait_epoll_events(set, -1), EPOLLIN);
    expect_text(pair->local, "!");
    expect_on_rings(pair);
}

CASE(descriptor_numbers_are_unchanged)
{
    int set = -1;
    struct socket_pair pair = open_pair_with_set(&set);
    log_line("the sockets are %d and %d, and the epoll set is %d", pair.local, pair.remote, set);
    for (int i = 1; i <= 500; i++)
        REQUIRE(open("/dev/null", O_RDONLY) == set + i);
    check_pair_and_set(&pair, set);
}

CASE(rings_attach_under_low_rlimit_nofile)
{
    REQUIRE(setrlimit(RLIMIT_NOFILE, &(struct rlimit){.rlim_cur = 32, .rlim_max = 32}) == 0);
    int set = -1;
    struct socket_pair pair = open_pair_with_set(&set);
    check_pair_and_set(&pair, set);
}

CASE(descriptor_exhaustion_prevents_attach)
{
    struct socket_pair pair = open_pair();
    REQUIRE(setrlimit(RLIMIT_NOFILE, &(struct rlimit){.rlim_cur = 32, .rlim_max = 32}) == 0);
    while (open("/dev/null", O_RDONLY) >= 0)
        continue;
    expect_on_socket(&pair);
}

CASE(close_loop_skips_internal_descriptors)
{
    int set = -1;
    int closed = 0;
    struct socket_pair pair = open_pair_with_set(&set);
    for (int fd = set + 1; fd < FD_LIMIT; fd++)
        closed += close(fd) == 0;
    EXPECT_RESULT(closed, 0);
    check_pair_and_set(&pair, set);
}

static void check_bulk_close(void (*close_from)(int first))
{
    int set = -1;
    char byte = 0;
    struct socket_pair kept = open_pair_with_set(&set);
    struct socket_pair closed = open_attached_pair();
    int remote = dup2(closed.remote, STDIN_FILENO);
    write_text(closed.local, "last");
    expect_no_socket_traffic(&closed);
    close_from(set + 1);
    EXPECT_ERRNO(write(closed.local, "?", 1), EBADF);
    expect_text(remote, "last");
    EXPECT_RESULT(read(remote, &byte, 1), 0);
    check_pair_and_set(&kept, set);
}

static void close_range_by_syscall(int first)
{
    EXPECT_RESULT(syscall(SYS_close_range, first, ~0U, 0), 0);
}

CASE(close_range_syscall_skips_internal_descriptors)
{
    check_bulk_close(close_range_by_syscall);
}

#ifdef __GLIBC__
static void close_range_by_libc(int first)
{
    EXPECT_RESULT(close_range((unsigned)first, ~0U, 0), 0);
}

CASE(close_range_skips_internal_descriptors)
{
    check_bulk_close(close_range_by_libc);
}

CASE(closefrom_skips_internal_descriptors)
{
    check_bulk_close(closefrom);
}

CASE(close_range_cloexec_keeps_rings)
{
    struct socket_pair pair = open_attached_pair();
    EXPECT_RESULT(close_range(3, ~0U, CLOSE_RANGE_CLOEXEC), 0);
    EXPECT_ERRNO(close_range(9, 3, 0), EINVAL);
    expect_on_rings(&pair);
}
#endif

CASE(dup2_relocates_internal_descriptors)
{
    int set = -1;
    int sink[2];
    char byte = 0;
    struct socket_pair pair = open_pair_with_set(&set);
    REQUIRE(pipe2(sink, O_NONBLOCK) == 0);
    for (int fd = FD_LIMIT - 100; fd < FD_LIMIT; fd++)
        REQUIRE(dup2(sink[1], fd) == fd);
    check_pair_and_set(&pair, set);
    REQUIRE(close(sink[1]) == 0);
    for (int fd = FD_LIMIT - 100; fd < FD_LIMIT; fd++)
        REQUIRE(close(fd) == 0);
    EXPECT_RESULT(read(sink[0], &byte, 1), 0);
    check_pair_and_set(&pair, set);
}

/* Checks that writes to `pair->local` now reach `reader`, and that the socket closed. */
static void check_replaced(const struct socket_pair *pair, int reader)
{
    char byte = 0;
    write_text(pair->local, "new");
    expect_text(reader, "new");
    expect_text(pair->remote, "last");
    EXPECT_RESULT(read(pair->remote, &byte, 1), 0);
}

CASE(dup2_replaces_attached_socket)
{
    struct socket_pair pair = open_attached_pair();
    int pipe_fds[2];
    REQUIRE(pipe(pipe_fds) == 0);
    EXPECT_RESULT(dup2(pair.local, pair.local), pair.local);
    write_text(pair.local, "last");
    expect_no_socket_traffic(&pair);
    EXPECT_RESULT(dup2(pipe_fds[1], pair.local), pair.local);
    check_replaced(&pair, pipe_fds[0]);
}

CASE(failed_dup2_keeps_its_target)
{
    struct socket_pair pair = open_attached_pair();
    int set = create_epoll_set(pair.local, EPOLLIN);
    deliver_text(&pair, "kept");
    EXPECT_ERRNO(dup2(99, pair.local), EBADF);
    EXPECT_RESULT(wait_epoll_events(set, -1), EPOLLIN);
    expect_text(pair.local, "kept");
}

static void check_fd_reused(int (*close_fd)(int fd))
{
    struct socket_pair pair = open_attached_pair();
    int pipe_fds[2];
    REQUIRE(pipe(pipe_fds) == 0);
    write_text(pair.local, "last");
    expect_no_socket_traffic(&pair);
    EXPECT_RESULT(close_fd(pair.local), 0);
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", pipe_fds[1]);
    EXPECT_RESULT(open(path, O_WRONLY), pair.local);
    check_replaced(&pair, pipe_fds[0]);
}

static int close_by_syscall(int fd)
{
    return (int)syscall(SYS_close, fd);
}

CASE(descriptor_is_reusable_after_close)
{
    check_fd_reused(close);
}

CASE(descriptor_is_reusable_after_close_syscall)
{
    check_fd_reused(close_by_syscall);
}

static int count_mappings(void)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    int lines = 0;
    /* NOLINTNEXTLINE(clang-analyzer-unix.Stream): a failed call fails the test */
    for (int character = 0; character != EOF; character = fgetc(maps))
        lines += character == '\n';
    fclose(maps);
    return lines;
}

static int count_descriptors(void)
{
    int count = 0;
    for (int fd = 0; fd < FD_LIMIT; fd++)
        count += fcntl(fd, F_GETFD) >= 0;
    return count;
}

CASE(connections_leak_no_mapping_or_descriptor)
{
    int mappings = 0;
    int descriptors = 0;
    for (int i = 0; i < 20; i++) {
        int set = -1;
        struct socket_pair pair = open_pair_with_set(&set);
        close_pair(&pair);
        REQUIRE(close(set) == 0);
        if (i == 0) {
            mappings = count_mappings();
            descriptors = count_descriptors();
        }
    }
    EXPECT_TRUE(count_mappings() == mappings);
    EXPECT_TRUE(count_descriptors() == descriptors);
}
