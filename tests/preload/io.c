/* tests/preload/io.c: I/O calls that use the rings, and socket calls that leave them attached. */
#include "wait_methods.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/uio.h>

CASE(all_write_functions_use_rings)
{
    struct socket_pair pair = open_attached_pair();
    struct iovec vectors[] = {{"cd", 2}, {nullptr, 0}, {"e", 1}};
    EXPECT_RESULT(write(pair.local, "ab", 2), 2);
    EXPECT_RESULT(writev(pair.local, vectors, 3), 3);
    EXPECT_RESULT(send(pair.local, "f", 1, MSG_MORE | MSG_NOSIGNAL), 1);
    EXPECT_RESULT(sendto(pair.local, "g", 1, MSG_DONTWAIT, nullptr, 0), 1);
    EXPECT_RESULT(sendmsg(pair.local, &(struct msghdr){.msg_iov = vectors, .msg_iovlen = 3}, 0), 3);
    expect_text(pair.remote, "abcdefgcde");
    expect_on_rings(&pair);
}

CASE(all_read_functions_use_rings)
{
    struct socket_pair pair = open_attached_pair();
    char received[16] = "";
    char control[64];
    struct sockaddr_storage from;
    socklen_t from_len = sizeof from;
    struct msghdr message = {.msg_name = &from,
                             .msg_namelen = sizeof from,
                             .msg_iov = &(struct iovec){received + 8, 7},
                             .msg_iovlen = 1,
                             .msg_control = control,
                             .msg_controllen = sizeof control,
                             .msg_flags = -1};
    deliver_text(&pair, "abcdefghij");
    EXPECT_RESULT(read(pair.local, received, 2), 2);
    EXPECT_RESULT(
        readv(pair.local, (struct iovec[]){{received + 2, 1}, {nullptr, 0}, {received + 3, 2}}, 3),
        3);
    EXPECT_RESULT(recv(pair.local, received + 5, 1, 0), 1);
    EXPECT_RESULT(recvfrom(pair.local, received + 6, 2, 0, (struct sockaddr *)&from, &from_len), 2);
    EXPECT_RESULT(from_len, 0);
    EXPECT_RESULT(recvmsg(pair.local, &message, 0), 2);
    EXPECT_TRUE(message.msg_namelen == 0 && message.msg_controllen == 0 && message.msg_flags == 0);
    EXPECT_TRUE(strcmp(received, "abcdefghij") == 0);
    expect_on_rings(&pair);
}

CASE(msg_peek_and_msg_dontwait_use_rings)
{
    struct socket_pair pair = open_attached_pair();
    char received[8] = "";
    EXPECT_ERRNO(recv(pair.local, received, 7, MSG_DONTWAIT), EAGAIN);
    EXPECT_ERRNO(recv(pair.local, received, 7, MSG_DONTWAIT | MSG_PEEK), EAGAIN);
    deliver_text(&pair, "hello");
    EXPECT_RESULT(recv(pair.local, received, 2, MSG_PEEK), 2);
    EXPECT_RESULT(recv(pair.local, received, 7, MSG_PEEK), 5);
    EXPECT_TRUE(strcmp(received, "hello") == 0);
    EXPECT_RESULT(recv(pair.local, received, 7, MSG_DONTWAIT | MSG_WAITALL), 5);
    expect_on_rings(&pair);
}

CASE(zero_length_calls_return_zero)
{
    struct socket_pair pair = open_attached_pair();
    char byte = 0;
    EXPECT_RESULT(write(pair.local, "", 0), 0);
    EXPECT_RESULT(writev(pair.local, &(struct iovec){&byte, 0}, 1), 0);
    EXPECT_RESULT(read(pair.local, &byte, 0), 0);
    expect_on_rings(&pair);
    EXPECT_RESULT(readv(pair.local, &(struct iovec){&byte, 0}, 1), 0);
    run_round_trip(&pair);
}

CASE(invalid_arguments_fail_as_in_kernel)
{
    static struct iovec many[IOV_MAX + 1];
    volatile int negative = -1;
    void *volatile null_buffer = nullptr;
    struct socket_pair pair = open_attached_pair();
    EXPECT_ERRNO(writev(pair.local, many, IOV_MAX + 1), EINVAL);
    EXPECT_ERRNO(writev(pair.local, many, negative), EINVAL);
    EXPECT_ERRNO(write(pair.local, null_buffer, 1), EFAULT);
    EXPECT_ERRNO(lseek(pair.local, 0, SEEK_SET), ESPIPE);
    expect_on_rings(&pair);
    deliver_text(&pair, "kept");
    EXPECT_ERRNO(readv(pair.local, many, IOV_MAX + 1), EINVAL);
    expect_text(pair.local, "kept");
}

CASE(messages_wrap_around_the_ring)
{
    struct socket_pair pair = open_attached_pair();
    const size_t len = 1021;
    write_pattern(pair.remote, 0, len);
    for (size_t i = 0; i < 100; i++) {
        write_pattern(pair.remote, (i + 1) * len, len);
        expect_pattern(pair.local, i * len, len);
    }
    expect_pattern(pair.local, 100 * len, len);
    expect_on_rings(&pair);
}

CASE(fionread_and_siocoutq_include_ring_data)
{
    struct socket_pair pair = open_large_ring_pair();
    int bytes = -1;
    deliver_text(&pair, "hello");
    expect_text(pair.local, "he");
    EXPECT_RESULT(ioctl(pair.local, FIONREAD, &bytes), 0);
    EXPECT_RESULT(bytes, 3);
    expect_text(pair.local, "llo");
    /* The send path can appear full while the proxy is descheduled, so this retries. */
    bytes = 0;
    for (int tries = 0; tries < 10 && bytes == 0; tries++) {
        size_t total = fill_send_path(&pair);
        REQUIRE(ioctl(pair.local, SIOCOUTQ, &bytes) == 0);
        expect_pattern(pair.remote, 0, total);
    }
    EXPECT_TRUE(bytes > 0);
    while (bytes > 0)
        REQUIRE(ioctl(pair.local, SIOCOUTQ, &bytes) == 0);
    expect_on_rings(&pair);
}

static int get_option(int fd, int level, int name)
{
    int value = -1;
    socklen_t len = sizeof value;
    REQUIRE(getsockopt(fd, level, name, &value, &len) == 0);
    return value;
}

CASE(tcp_cork_state_is_preserved)
{
    struct socket_pair pair = open_attached_pair();
    set_option(pair.local, IPPROTO_TCP, TCP_CORK, 7);
    EXPECT_RESULT(get_option(pair.local, IPPROTO_TCP, TCP_CORK), 1);
    write_text(pair.local, "hello");
    set_option(pair.local, IPPROTO_TCP, TCP_CORK, 0);
    EXPECT_RESULT(get_option(pair.local, IPPROTO_TCP, TCP_CORK), 0);
    expect_text(pair.remote, "hello");
    expect_on_rings(&pair);
    set_option(pair.local, IPPROTO_TCP, TCP_CORK, 1);
    EXPECT_RESULT(get_option(dup(pair.local), IPPROTO_TCP, TCP_CORK), 1);
}

CASE(corked_data_precedes_ring_data)
{
    struct socket_pair pair = open_pair();
    set_option(pair.local, IPPROTO_TCP, TCP_CORK, 1);
    for (size_t i = 0; i < 40; i++)
        write_pattern(pair.local, i, 1);
    EXPECT_RESULT(get_option(pair.local, IPPROTO_TCP, TCP_CORK), 1);
    set_option(pair.local, IPPROTO_TCP, TCP_CORK, 0);
    expect_pattern(pair.remote, 0, 40);
    attach_rings(&pair);
}

CASE(socket_prefix_precedes_ring_data)
{
    struct socket_pair pair = open_pair();
    deliver_text(&pair, "first ");
    for (size_t i = 0; i < 40; i++)
        write_pattern(pair.local, i, 1);
    deliver_text(&pair, "second");
    EXPECT_RESULT(poll_events(pair.local, POLLIN, 0), POLLIN);
    expect_text(pair.local, "fir");
    expect_text(pair.local, "st second");
    expect_pattern(pair.remote, 0, 40);
    attach_rings(&pair);
}

CASE(socket_queries_are_unchanged)
{
    struct socket_pair pair = open_pair();
    struct sockaddr_storage before[2] = {};
    struct sockaddr_storage after[2] = {};
    socklen_t len = sizeof *before;
    struct stat status;
    REQUIRE(getsockname(pair.local, (struct sockaddr *)&before[0], &len) == 0);
    REQUIRE(getpeername(pair.local, (struct sockaddr *)&before[1], &len) == 0);
    attach_rings(&pair);
    EXPECT_RESULT(getsockname(pair.local, (struct sockaddr *)&after[0], &len), 0);
    EXPECT_RESULT(getpeername(pair.local, (struct sockaddr *)&after[1], &len), 0);
    EXPECT_TRUE(memcmp(&before[0], &after[0], len) == 0 && memcmp(&before[1], &after[1], len) == 0);
    EXPECT_ERRNO(bind(pair.local, (struct sockaddr *)&after[0], len), EINVAL);
    EXPECT_ERRNO(connect(pair.local, (struct sockaddr *)&after[1], len), EISCONN);
    EXPECT_RESULT(fstat(pair.local, &status), 0);
    EXPECT_TRUE(S_ISSOCK(status.st_mode));
    EXPECT_RESULT(get_option(pair.local, SOL_SOCKET, SO_ERROR), 0);
    EXPECT_RESULT(get_option(pair.local, IPPROTO_TCP, TCP_NODELAY), 1);
    EXPECT_RESULT(fcntl(pair.local, F_GETFD), FD_CLOEXEC);
    expect_on_rings(&pair);
}

CASE(socket_from_accept_is_tracked)
{
    int listener = get_backend_listener();
    int connected = connect_to_route();
    int accepted = accept(listener, nullptr, nullptr);
    struct socket_pair pair = {.local = config.local_accepts ? accepted : connected,
                               .remote = config.local_accepts ? connected : accepted};
    EXPECT_RESULT(fcntl(accepted, F_GETFD), 0);
    attach_rings(&pair);
    expect_on_rings(&pair);
}

#ifndef __GLIBC__
#define sendfile64 sendfile
#endif

CASE(sendfile_updates_offset_or_file_position)
{
    struct socket_pair pair = open_attached_pair();
    int file = create_pattern_file(3000);
    off_t offset = 1000;
    EXPECT_RESULT(sendfile(pair.local, file, nullptr, 1000), 1000);
    EXPECT_RESULT(sendfile64(pair.local, file, &offset, 5000), 2000);
    EXPECT_RESULT(offset, 3000);
    EXPECT_RESULT(lseek(file, 0, SEEK_CUR), 1000);
    expect_pattern(pair.remote, 0, 3000);
    expect_on_rings(&pair);
    EXPECT_RESULT(sendfile(pair.local, file, &offset, 1), 0);
    EXPECT_ERRNO(sendfile(pair.local, -1, nullptr, 1), EBADF);
    run_round_trip(&pair);
}

constexpr size_t FILE_LEN = 3000 * KIB;

static long read_file(struct socket_pair *pair)
{
    expect_pattern(pair->remote, 0, FILE_LEN);
    return 0;
}

CASE(sendfile_larger_than_ring_completes)
{
    struct socket_pair sizes[] = {open_attached_pair(), open_large_ring_pair()};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        struct test_thread reader;
        thread_start(&reader, read_file, &sizes[i]);
        EXPECT_RESULT(sendfile(sizes[i].local, create_pattern_file(FILE_LEN), nullptr, FILE_LEN),
                      FILE_LEN);
        thread_join(&reader);
    }
    expect_on_rings(&sizes[1]);
}

#ifdef __GLIBC__
ssize_t __read_chk(int fd, void *buffer, size_t len, size_t size);
ssize_t __recv_chk(int fd, void *buffer, size_t len, size_t size, int flags);
ssize_t __recvfrom_chk(int fd, void *buffer, size_t len, size_t size, int flags, void *from,
                       socklen_t *from_len);
int __poll_chk(struct pollfd *fds, nfds_t count, int timeout_ms, size_t size);
int __ppoll_chk(struct pollfd *fds, nfds_t count, const struct timespec *timeout,
                const sigset_t *mask, size_t size);

constexpr int FORTIFIED_CALLS = 5;

/* Each variant requests one element, and declares a buffer of `capacity` elements. */
static long call_fortified(int variant, int fd, size_t capacity)
{
    char byte = 0;
    struct pollfd entry = {.fd = fd, .events = POLLIN};
    switch (variant) {
    case 0:
        return __poll_chk(&entry, 1, -1, capacity * sizeof entry);
    case 1:
        return __ppoll_chk(&entry, 1, nullptr, nullptr, capacity * sizeof entry);
    case 2:
        return __read_chk(fd, &byte, 1, capacity);
    case 3:
        return __recv_chk(fd, &byte, 1, capacity, 0);
    default:
        return __recvfrom_chk(fd, &byte, 1, capacity, 0, nullptr, nullptr);
    }
}

CASE(fortified_calls_use_rings_and_check_sizes)
{
    struct socket_pair pair = open_attached_pair();
    deliver_text(&pair, "abc");
    for (int variant = 0; variant < FORTIFIED_CALLS; variant++)
        EXPECT_RESULT(call_fortified(variant, pair.local, 1), 1);
    expect_on_rings(&pair);
    REQUIRE(setrlimit(RLIMIT_CORE, &(struct rlimit){}) == 0);
    for (int variant = 0; variant < FORTIFIED_CALLS; variant++) {
        pid_t child = fork_child();
        if (child == 0) {
            close(STDERR_FILENO);
            call_fortified(variant, pair.local, 0);
            _exit(0);
        }
        EXPECT_RESULT(wait_for_child(child), 128 + SIGABRT);
    }
}
#endif
