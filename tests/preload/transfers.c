/* tests/preload/transfers.c: sockets that are passed to another process with SCM_RIGHTS. */
#include "socket_pair.h"

#include <sys/syscall.h>

/* `number` is SYS_sendmsg or SYS_recvmsg. Returns the descriptor that the message holds. */
static int transfer_fd(long number, bool is_intercepted, int channel, int fd)
{
    union {
        struct cmsghdr header;
        char bytes[CMSG_SPACE(sizeof(int))];
    } rights = {.header = {.cmsg_len = CMSG_LEN(sizeof(int)),
                           .cmsg_level = SOL_SOCKET,
                           .cmsg_type = SCM_RIGHTS}};
    char byte = 0;
    struct msghdr message = {.msg_iov = &(struct iovec){&byte, 1},
                             .msg_iovlen = 1,
                             .msg_control = &rights,
                             .msg_controllen = sizeof rights};
    memcpy(rights.bytes + CMSG_LEN(0), &fd, sizeof fd);
    if (!is_intercepted)
        REQUIRE(call_unintercepted(number, channel, &message, 0) == 1);
    else if (number == SYS_sendmsg)
        REQUIRE(sendmsg(channel, &message, 0) == 1);
    else
        REQUIRE(recvmsg(channel, &message, 0) == 1);
    memcpy(&fd, rights.bytes + CMSG_LEN(0), sizeof fd);
    return fd;
}

static void send_fd(int channel, int fd)
{
    transfer_fd(SYS_sendmsg, true, channel, fd);
}

static int receive_fd(int channel)
{
    return transfer_fd(SYS_recvmsg, true, channel, -1);
}

struct child_process {
    pid_t pid;
    int channel;
};

/* Call it before opening a pair, so that the child does not inherit that. */
static struct child_process start_child(void (*run)(int channel))
{
    int channels[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, channels) == 0);
    pid_t pid = fork_child();
    if (pid == 0) {
        run(channels[1]);
        _exit(0);
    }
    REQUIRE(close(channels[1]) == 0);
    return (struct child_process){.pid = pid, .channel = channels[0]};
}

static void stop_child(struct child_process child)
{
    write_text(child.channel, "!");
    EXPECT_RESULT(wait_for_child(child.pid), 0);
}

static void serve_passed_pair(int channel)
{
    struct socket_pair pair = {};
    pair.local = receive_fd(channel);
    pair.remote = receive_fd(channel);
    expect_text(pair.local, "down");
    expect_text(pair.remote, "up");
    expect_on_socket(&pair);
    write_text(channel, "?");
    expect_text(channel, "!");
    attach_rings(&pair);
    expect_on_rings(&pair);
}

CASE(passed_socket_attaches_once_the_sender_closes_it)
{
    struct child_process child = start_child(serve_passed_pair);
    struct socket_pair pair = open_attached_pair();
    deliver_text(&pair, "down");
    write_text(pair.local, "up");
    send_fd(child.channel, pair.local);
    send_fd(child.channel, pair.remote);
    expect_text(child.channel, "?");
    close_pair(&pair);
    stop_child(child);
}

static void receive_on_request(int channel)
{
    expect_text(channel, "?");
    receive_fd(channel);
    write_text(channel, "?");
    expect_text(channel, "!");
}

CASE(sender_attaches_once_the_receiver_exits)
{
    struct child_process child = start_child(receive_on_request);
    struct socket_pair pair = open_attached_pair();
    write_text(child.channel, "?");
    send_fd(child.channel, pair.local);
    expect_text(child.channel, "?");
    expect_on_socket(&pair);
    stop_child(child);
    attach_rings(&pair);
    expect_on_rings(&pair);
}

CASE(socket_in_flight_stays_on_its_socket)
{
    struct socket_pair pair = open_attached_pair();
    int channels[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, channels) == 0);
    send_fd(channels[0], pair.local);
    expect_on_socket(&pair);
    REQUIRE(close(pair.local) == 0);
    pair.local = receive_fd(channels[1]);
    attach_rings(&pair);
    expect_on_rings(&pair);
}

static void return_without_library(int channel)
{
    transfer_fd(SYS_sendmsg, false, channel, transfer_fd(SYS_recvmsg, false, channel, -1));
    expect_text(channel, "!");
}

CASE(holder_without_library_prevents_attach)
{
    struct child_process child = start_child(return_without_library);
    struct socket_pair pair = open_attached_pair();
    send_fd(child.channel, pair.local);
    expect_on_socket(&pair);
    REQUIRE(close(pair.local) == 0);
    pair.local = receive_fd(child.channel);
    expect_on_socket(&pair);
    stop_child(child);
}

static void keep_in_forked_child(int channel)
{
    int fd = receive_fd(channel);
    pid_t child = fork_child();
    if (child == 0) {
        expect_text(channel, "!");
        _exit(0);
    }
    REQUIRE(close(fd) == 0);
    write_text(channel, "?");
    REQUIRE(wait_for_child(child) == 0);
}

static void keep_duplicate(int channel)
{
    int fd = receive_fd(channel);
    REQUIRE(dup(fd) >= 0 && close(fd) == 0);
    write_text(channel, "?");
    expect_text(channel, "!");
}

static void check_indirect_holder(void (*run)(int channel))
{
    struct child_process child = start_child(run);
    struct socket_pair pair = open_attached_pair();
    send_fd(child.channel, pair.local);
    expect_text(child.channel, "?");
    expect_on_socket(&pair);
    stop_child(child);
}

CASE(child_of_receiver_prevents_attach)
{
    check_indirect_holder(keep_in_forked_child);
}

CASE(duplicate_in_receiver_prevents_attach)
{
    check_indirect_holder(keep_duplicate);
}
