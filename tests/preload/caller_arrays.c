/* tests/preload/caller_arrays.c: the caller's arrays and buffers are used as the kernel uses them.
 */
#include "wait_methods.h"

#include <netinet/in.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/resource.h>

constexpr int ENTRY_COUNT = 256;

static long poll_full_array(struct socket_pair *pair)
{
    struct pollfd entries[ENTRY_COUNT];
    for (int i = 0; i < ENTRY_COUNT; i++)
        entries[i] = (struct pollfd){.fd = i == 1 ? pair->local : -1, .events = POLLIN};
    return poll(entries, ENTRY_COUNT, -1) == 1 ? entries[1].revents : -1;
}

CASE(poll_accepts_rlimit_nofile_entries)
{
    REQUIRE(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ENTRY_COUNT, ENTRY_COUNT}) == 0);
    struct socket_pair pair = open_attached_pair();
    struct test_thread thread;
    thread_start_blocked(&thread, poll_full_array, &pair);
    write_text(pair.remote, "!");
    EXPECT_RESULT(thread_join(&thread), POLLIN);
    expect_text(pair.local, "!");
    expect_on_rings(&pair);
}

static int waited_set, waited_capacity;

/* Returns the number of elements that epoll_wait() has modified. */
static long count_modified_events(struct socket_pair *)
{
    struct epoll_event events[ENTRY_COUNT] = {};
    epoll_wait(waited_set, events, waited_capacity, -1);
    long count = 0;
    for (int i = 0; i < ENTRY_COUNT; i++)
        count += events[i].events != 0 || events[i].data.u64 != 0;
    return count;
}

CASE(epoll_wait_writes_only_the_events_that_it_returns)
{
    struct socket_pair pair = open_attached_pair();
    struct test_thread thread;
    install_signal_counter(0);
    waited_set = create_epoll_set(pair.local, EPOLLPRI);
    for (waited_capacity = 1; waited_capacity <= ENTRY_COUNT; waited_capacity *= ENTRY_COUNT) {
        thread_start_blocked(&thread, count_modified_events, &pair);
        run_round_trip(&pair); /* wakes the library, but is no event */
        thread_wait_until_blocked(&thread);
        long modified_count = thread_interrupt(&thread);
        EXPECT_RESULT(modified_count, 0);
    }
    expect_on_rings(&pair);
}

CASE(epoll_wait_fills_a_large_array)
{
    struct socket_pair pair = open_attached_pair();
    struct epoll_event events[ENTRY_COUNT];
    int set = create_epoll_set(pair.local, EPOLLOUT);
    for (int i = 0; i < 100; i++)
        REQUIRE(change_epoll_item(set, EPOLL_CTL_ADD, eventfd(1, 0), EPOLLIN) == 0);
    EXPECT_RESULT(epoll_wait(set, events, ENTRY_COUNT, -1), 101);
}

constexpr int OPTION_TCP_INQ = 36;

/* Reads one byte, and returns the value of its control message. */
static int read_with_inq(int fd, socklen_t control_len, int flags)
{
    char byte = 0;
    union {
        struct cmsghdr header;
        char bytes[64];
    } control = {.bytes = {}};
    struct msghdr message = {.msg_iov = &(struct iovec){&byte, 1},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = control_len};
    REQUIRE(recvmsg(fd, &message, flags) == 1);
    log_line("flags %d, %d control bytes: length %d, level %d, type %d", message.msg_flags,
             (int)message.msg_controllen, (int)control.header.cmsg_len, control.header.cmsg_level,
             control.header.cmsg_type);
    int unread_bytes = 0;
    memcpy(&unread_bytes, control.bytes + CMSG_LEN(0), sizeof unread_bytes);
    return unread_bytes;
}

CASE(tcp_inq_reports_unread_bytes_on_rings)
{
    struct socket_pair pair = open_pair();
    set_option(pair.local, IPPROTO_TCP, OPTION_TCP_INQ, 1);
    attach_rings(&pair);
    deliver_text(&pair, "123456");
    EXPECT_RESULT(read_with_inq(pair.local, 64, MSG_PEEK), 6);
    EXPECT_RESULT(read_with_inq(pair.local, 64, 0), 5);
    EXPECT_RESULT(read_with_inq(pair.local, 0, 0), 0);
    EXPECT_RESULT(read_with_inq(pair.local, CMSG_LEN(0), 0), 0);
    set_option(pair.local, IPPROTO_TCP, OPTION_TCP_INQ, 0);
    EXPECT_RESULT(read_with_inq(pair.local, 64, 0), 0);
    set_option(pair.local, IPPROTO_TCP, OPTION_TCP_INQ, 1);
    EXPECT_RESULT(read_with_inq(pair.local, CMSG_LEN(sizeof(int)), 0), 1);
    EXPECT_RESULT(read_with_inq(pair.local, 64, 0), 0);
    expect_on_rings(&pair);
}
