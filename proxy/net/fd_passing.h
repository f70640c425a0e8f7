/* net/fd_passing.h: passes file descriptors over a Unix socket with SCM_RIGHTS. Any thread. */
#pragma once
#include "base/util.h"

#include <sys/socket.h>

/* The maximum `fd_count`. */
constexpr size_t FD_PASSING_MAX = 8;

/* Sends `parts` as one message with duplicates of `fds`; `fd_count` may be 0. Returns the result
 * of sendmsg(), and raises no SIGPIPE. */
ssize_t fd_passing_send(int socket_fd, const struct iovec *parts, size_t part_count, const int *fds,
                        size_t fd_count);

/* Receives one message into `buffer` and returns the result of recvmsg(). Always sets all
 * `fd_count` elements of `fds`: first the received descriptors, which are close-on-exec and owned
 * by the caller, then -1. The kernel closes any excess. *flags gets MSG_TRUNC if data was
 * discarded and MSG_CTRUNC if descriptors were; `flags` may be nullptr. */
ssize_t fd_passing_receive(int socket_fd, void *buffer, size_t size, int *fds, size_t fd_count,
                           int *flags);
