/* tests/preload/kernel_fallback.c: calls that disable rings permanently. Each case starts with data
 * in flight in both directions, which must arrive in order. */
#include "wait_methods.h"

#include <aio.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdarg.h>
#include <sys/ioctl.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>
#include <sys/uio.h>

static struct socket_pair open_busy_pair(void)
{
    struct socket_pair pair = open_attached_pair();
    deliver_text(&pair, "down");
    write_text(pair.local, "up");
    expect_no_socket_traffic(&pair);
    return pair;
}

/* `unread` is the unread suffix of "down", and `written` is the text written after "up". */
static void check_fallback(const struct socket_pair *pair, const char *unread, const char *written)
{
    expect_text(pair->local, unread);
    expect_text(pair->remote, "up");
    expect_text(pair->remote, written);
    expect_on_socket(pair);
}

static char received[8];
static struct iovec read_vector = {received, 4}, write_vector = {"more", 4};

static void check_fallback_after_read(const struct socket_pair *pair)
{
    EXPECT_TRUE(strcmp(received, "down") == 0);
    check_fallback(pair, "", "");
}

CASE(fallback_on_sendmmsg)
{
    struct socket_pair pair = open_busy_pair();
    struct mmsghdr message = {.msg_hdr = {.msg_iov = &write_vector, .msg_iovlen = 1}};
    EXPECT_RESULT(sendmmsg(pair.local, &message, 1, 0), 1);
    check_fallback(&pair, "down", "more");
}

CASE(fallback_on_recvmmsg)
{
    struct socket_pair pair = open_busy_pair();
    struct mmsghdr message = {.msg_hdr = {.msg_iov = &read_vector, .msg_iovlen = 1}};
    EXPECT_RESULT(recvmmsg(pair.local, &message, 1, 0, nullptr), 1);
    check_fallback_after_read(&pair);
}

#ifdef __GLIBC__
int __dprintf_chk(int fd, int flag, const char *format, ...);

CASE(fallback_on_preadv2)
{
    struct socket_pair pair = open_busy_pair();
    EXPECT_RESULT(preadv2(pair.local, &read_vector, 1, -1, 0), 4);
    check_fallback_after_read(&pair);
}

CASE(fallback_on_pwritev2)
{
    struct socket_pair pair = open_busy_pair();
    EXPECT_RESULT(pwritev2(pair.local, &write_vector, 1, -1, 0), 4);
    check_fallback(&pair, "down", "more");
}

CASE(fallback_on_fortified_dprintf)
{
    struct socket_pair pair = open_busy_pair();
    EXPECT_TRUE(__dprintf_chk(pair.local, 1, "%s%d", "more", 7) == 5);
    check_fallback(&pair, "down", "more7");
}
#endif

CASE(fallback_on_dprintf)
{
    struct socket_pair pair = open_busy_pair();
    EXPECT_TRUE(dprintf(pair.local, "%s%d", "more", 7) == 5);
    check_fallback(&pair, "down", "more7");
}

static long wait_for_aio(struct aiocb *request)
{
    while (aio_error(request) == EINPROGRESS)
        sleep_us(200);
    return aio_return(request);
}

CASE(fallback_on_aio_read)
{
    struct socket_pair pair = open_busy_pair();
    struct aiocb request = {.aio_fildes = pair.local, .aio_buf = received, .aio_nbytes = 4};
    EXPECT_TRUE(aio_read(&request) == 0 && wait_for_aio(&request) == 4);
    check_fallback_after_read(&pair);
}

CASE(fallback_on_aio_write)
{
    struct socket_pair pair = open_busy_pair();
    struct aiocb request = {.aio_fildes = pair.local, .aio_buf = "more", .aio_nbytes = 4};
    EXPECT_TRUE(aio_write(&request) == 0 && wait_for_aio(&request) == 4);
    check_fallback(&pair, "down", "more");
}

CASE(fallback_on_lio_listio)
{
    struct socket_pair pair = open_busy_pair();
    struct aiocb request = {
        .aio_fildes = pair.local, .aio_lio_opcode = LIO_WRITE, .aio_buf = "more", .aio_nbytes = 4};
    EXPECT_TRUE(lio_listio(LIO_WAIT, (struct aiocb *[]){nullptr, &request}, 2, nullptr) == 0);
    check_fallback(&pair, "down", "more");
}

/* The proxy does not forward urgent data, so the call fails because there is none. */
CASE(fallback_on_msg_oob)
{
    struct socket_pair pair = open_busy_pair();
    EXPECT_ERRNO(recv(pair.local, received, 1, MSG_OOB), EINVAL);
    check_fallback(&pair, "down", "");
}

CASE(fallback_on_msg_zerocopy)
{
    struct socket_pair pair = open_busy_pair();
    EXPECT_RESULT(send(pair.local, "more", 4, MSG_ZEROCOPY), 4);
    check_fallback(&pair, "down", "more");
}

CASE(fallback_on_msg_trunc)
{
    struct socket_pair pair = open_busy_pair();
    EXPECT_RESULT(recv(pair.local, received, 2, MSG_TRUNC), 2);
    EXPECT_RESULT(received[0], 0);
    check_fallback(&pair, "wn", "");
}

CASE(fallback_on_msg_peek_with_waitall)
{
    struct socket_pair pair = open_busy_pair();
    EXPECT_RESULT(recv(pair.local, received, 4, MSG_PEEK | MSG_WAITALL), 4);
    check_fallback(&pair, "down", "");
}

CASE(fallback_on_so_rcvlowat)
{
    struct socket_pair pair = open_busy_pair();
    set_option(pair.local, SOL_SOCKET, SO_RCVLOWAT, 6);
    EXPECT_RESULT(poll_events(pair.local, POLLIN, 20), 0);
    write_text(pair.remote, "++");
    EXPECT_RESULT(poll_events(pair.local, POLLIN, -1), POLLIN);
    set_option(pair.local, SOL_SOCKET, SO_RCVLOWAT, 1);
    check_fallback(&pair, "down++", "");
}

CASE(fallback_on_option_inherited_from_listener)
{
    set_option(get_backend_listener(), SOL_SOCKET, SO_TIMESTAMP, 1);
    config.local_accepts = true;
    struct socket_pair pair = open_pair();
    expect_on_socket(&pair);
}

/* Any attempt to set TCP_ULP disables rings, so this needs no kernel TLS support. */
CASE(fallback_on_tcp_ulp)
{
    struct socket_pair pair = open_busy_pair();
    EXPECT_ERRNO(setsockopt(pair.local, IPPROTO_TCP, TCP_ULP, "none", 4), ENOENT);
    check_fallback(&pair, "down", "");
}

static void expect_sigio(const struct socket_pair *pair)
{
    sigset_t io;
    sigemptyset(&io);
    sigaddset(&io, SIGIO);
    REQUIRE(sigprocmask(SIG_BLOCK, &io, nullptr) == 0);
    REQUIRE(fcntl(pair->local, F_SETOWN, getpid()) == 0);
    write_text(pair->remote, "+");
    EXPECT_RESULT(sigwaitinfo(&io, nullptr), SIGIO);
    check_fallback(pair, "down+", "");
}

CASE(fallback_on_o_async)
{
    struct socket_pair pair = open_busy_pair();
    EXPECT_RESULT(fcntl(pair.local, F_SETFL, O_ASYNC), 0);
    expect_sigio(&pair);
}

CASE(fallback_on_fioasync)
{
    struct socket_pair pair = open_busy_pair();
    EXPECT_RESULT(ioctl(pair.local, FIOASYNC, &(int){1}), 0);
    expect_sigio(&pair);
}

CASE(fallback_on_splice_from_socket)
{
    struct socket_pair pair = open_busy_pair();
    int pipe_fds[2];
    REQUIRE(pipe(pipe_fds) == 0);
    EXPECT_RESULT(splice(pair.local, nullptr, pipe_fds[1], nullptr, 4, 0), 4);
    expect_text(pipe_fds[0], "down");
    check_fallback(&pair, "", "");
}

CASE(fallback_on_splice_to_socket)
{
    struct socket_pair pair = open_busy_pair();
    int pipe_fds[2];
    REQUIRE(pipe(pipe_fds) == 0);
    write_text(pipe_fds[1], "more");
    EXPECT_RESULT(splice(pipe_fds[0], nullptr, pair.local, nullptr, 4, 0), 4);
    check_fallback(&pair, "down", "more");
}

CASE(fallback_on_stdio)
{
    struct socket_pair pair = open_busy_pair();
    FILE *stream = fdopen(pair.local, "r+");
    /* NOLINTNEXTLINE(clang-analyzer-unix.Stream): a failed call fails the test */
    EXPECT_TRUE(fread(received, 1, 4, stream) == 4 && strcmp(received, "down") == 0);
    /* NOLINTNEXTLINE(clang-analyzer-unix.Stream): a failed call fails the test */
    EXPECT_TRUE(fputs("more", stream) >= 0 && fflush(stream) == 0);
    check_fallback(&pair, "", "more");
    EXPECT_RESULT(fclose(stream), 0);
    EXPECT_RESULT(read(pair.remote, received, 1), 0);
}

static void check_fallback_with_duplicate(const struct socket_pair *pair, int copy)
{
    /* NOLINTNEXTLINE(clang-analyzer-unix.StdCLibraryFunctions): a failed call fails the test */
    EXPECT_RESULT(recv(copy, received, sizeof received, MSG_DONTWAIT | MSG_PEEK), 4);
    expect_text(copy, "do");
    write_text(copy, "mo");
    write_text(pair->local, "re");
    REQUIRE(close(copy) == 0);
    check_fallback(pair, "wn", "more");
}

CASE(fallback_on_dup)
{
    struct socket_pair pair = open_busy_pair();
    check_fallback_with_duplicate(&pair, dup(pair.local));
}

CASE(fallback_on_dup2)
{
    struct socket_pair pair = open_busy_pair();
    check_fallback_with_duplicate(&pair, dup2(pair.local, STDIN_FILENO));
}

CASE(fallback_on_dup3)
{
    struct socket_pair pair = open_busy_pair();
    check_fallback_with_duplicate(&pair, dup3(pair.local, 50, O_CLOEXEC));
}

CASE(fallback_on_f_dupfd)
{
    struct socket_pair pair = open_busy_pair();
    check_fallback_with_duplicate(&pair, fcntl(pair.local, F_DUPFD, 0));
}

CASE(fallback_on_f_dupfd_cloexec)
{
    struct socket_pair pair = open_busy_pair();
    check_fallback_with_duplicate(&pair, fcntl(pair.local, F_DUPFD_CLOEXEC, 0));
}

CASE(fallback_on_scm_rights)
{
    struct socket_pair pair = open_busy_pair();
    int channel[2];
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(sizeof(int))];
    } rights = {.header = {.cmsg_len = CMSG_LEN(sizeof(int)),
                           .cmsg_level = SOL_SOCKET,
                           .cmsg_type = SCM_RIGHTS}};
    struct msghdr message = {.msg_iov = &read_vector,
                             .msg_iovlen = 1,
                             .msg_control = &rights,
                             .msg_controllen = sizeof rights};
    int copy = -1;
    REQUIRE(socketpair(AF_UNIX, SOCK_DGRAM, 0, channel) == 0);
    memcpy(rights.bytes + CMSG_LEN(0), &pair.local, sizeof(int));
    EXPECT_RESULT(sendmsg(channel[0], &message, 0), 4);
    EXPECT_RESULT(recvmsg(channel[1], &message, 0), 4);
    memcpy(&copy, rights.bytes + CMSG_LEN(0), sizeof copy);
    check_fallback_with_duplicate(&pair, copy);
}

CASE(fallback_on_syscall_read)
{
    struct socket_pair pair = open_busy_pair();
    EXPECT_RESULT(syscall(SYS_read, pair.local, received, 4), 4);
    check_fallback_after_read(&pair);
}

CASE(fallback_on_syscall_write)
{
    struct socket_pair pair = open_busy_pair();
    EXPECT_RESULT(syscall(SYS_write, pair.local, "more", 4), 4);
    check_fallback(&pair, "down", "more");
}

CASE(fallback_on_syscall_ppoll)
{
    struct socket_pair pair = open_busy_pair();
    struct pollfd entry = {.fd = pair.local, .events = POLLIN};
    EXPECT_RESULT(syscall(SYS_ppoll, &entry, 1, nullptr, nullptr, 0), 1);
    check_fallback(&pair, "down", "");
}

CASE(fallback_on_second_epoll_set)
{
    struct socket_pair pair = open_busy_pair();
    int first = create_epoll_set(pair.local, EPOLLIN);
    int second = create_epoll_set(pair.local, EPOLLIN);
    EXPECT_RESULT(wait_epoll_events(first, -1), EPOLLIN);
    EXPECT_RESULT(wait_epoll_events(second, -1), EPOLLIN);
    check_fallback(&pair, "down", "");
}

CASE(fallback_on_untracked_epoll_set)
{
    int set = (int)syscall(SYS_epoll_create1, 0);
    struct socket_pair pair = open_busy_pair();
    EXPECT_RESULT(change_epoll_item(set, EPOLL_CTL_ADD, pair.local, EPOLLIN), 0);
    EXPECT_RESULT(wait_epoll_events(set, -1), EPOLLIN);
    check_fallback(&pair, "down", "");
}

CASE(fallback_on_nested_epoll_set)
{
    struct socket_pair pair = open_busy_pair();
    int inner = create_epoll_set(pair.local, EPOLLIN);
    EXPECT_RESULT(wait_epoll_events(create_epoll_set(inner, EPOLLIN), -1), EPOLLIN);
    EXPECT_RESULT(wait_epoll_events(inner, 0), EPOLLIN);
    check_fallback(&pair, "down", "");
    EXPECT_RESULT(poll_events(inner, POLLIN, 0), 0);
}

CASE(fallback_on_polled_epoll_set)
{
    struct socket_pair pair = open_busy_pair();
    int set = create_epoll_set(pair.local, EPOLLIN);
    EXPECT_RESULT(poll_events(set, POLLIN, -1), POLLIN);
    EXPECT_RESULT(wait_epoll_events(set, 0), EPOLLIN);
    check_fallback(&pair, "down", "");
}

CASE(fallback_on_duplicated_epoll_set)
{
    struct socket_pair pair = open_busy_pair();
    int set = create_epoll_set(pair.local, EPOLLIN);
    int copy = dup(set);
    REQUIRE(close(set) == 0);
    EXPECT_RESULT(wait_epoll_events(copy, -1), EPOLLIN);
    check_fallback(&pair, "down", "");
}
