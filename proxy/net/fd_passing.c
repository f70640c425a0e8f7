#include "net/fd_passing.h"

#include <assert.h>
#include <string.h>

union control_buffer {
    uint8_t bytes[CMSG_SPACE(FD_PASSING_MAX * sizeof(int))];
    struct cmsghdr header;
};

ssize_t fd_passing_send(int socket_fd, const struct iovec *parts, size_t part_count, const int *fds,
                        size_t fd_count)
{
    assert(fd_count <= FD_PASSING_MAX);
    size_t fds_len = fd_count * sizeof *fds;
    union control_buffer control = {};
    struct msghdr message = {.msg_iov = (struct iovec *)parts, .msg_iovlen = part_count};
    if (fd_count > 0) {
        control.header.cmsg_len = CMSG_LEN(fds_len);
        control.header.cmsg_level = SOL_SOCKET;
        control.header.cmsg_type = SCM_RIGHTS;
        memcpy(control.bytes + CMSG_LEN(0), fds, fds_len);
        message.msg_control = &control;
        message.msg_controllen = CMSG_SPACE(fds_len);
    }
    return sendmsg(socket_fd, &message, MSG_NOSIGNAL);
}

ssize_t fd_passing_receive(int socket_fd, void *buffer, size_t size, int *fds, size_t fd_count,
                           int *flags)
{
    assert(fd_count <= FD_PASSING_MAX);
    union control_buffer control = {};
    /* Not CMSG_SPACE(), whose padding could hold one descriptor more than `fd_count`. */
    struct msghdr message = {.msg_iov = &(struct iovec){.iov_base = buffer, .iov_len = size},
                             .msg_iovlen = 1,
                             .msg_control = &control,
                             .msg_controllen = CMSG_LEN(fd_count * sizeof *fds)};
    ssize_t len = recvmsg(socket_fd, &message, MSG_CMSG_CLOEXEC);
    for (size_t i = 0; i < fd_count; i++)
        fds[i] = -1;
    if (len >= 0 && control.header.cmsg_type == SCM_RIGHTS)
        memcpy(fds, control.bytes + CMSG_LEN(0), control.header.cmsg_len - CMSG_LEN(0));
    if (flags != nullptr)
        *flags = message.msg_flags & (MSG_TRUNC | MSG_CTRUNC);
    return len;
}
