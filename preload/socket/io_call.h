/* preload/socket/io_call.h: performs one read, write or sendfile call on the rings, with the
 * blocking, timeout and signal semantics of a socket. A wrapper uses it like this:
 *
 *     struct io_call call = {...};
 *     if (io_call_try_rings(&call))
 *         return call.result;
 *     return io_call_end_kernel_call(&call, REAL(name)(...)); */
#pragma once
#include "socket/capture.h"
#include "socket/tracked_socket.h"

#include <errno.h>

enum io_call_kind {
    IO_CALL_READ,
    IO_CALL_WRITE,
    IO_CALL_SENDFILE
};

struct io_call {
    enum io_call_kind kind;
    int fd;
    int flags; /* MSG_* */
    const struct iovec *vectors;
    size_t count; /* the number of `vectors`, or the byte count for IO_CALL_SENDFILE */
    int file_fd;
    off_t *offset; /* nullptr to use and update the position of `file_fd` */

    ssize_t result;
    bool reports_unread_bytes; /* after a read on rings, whether the socket has TCP_INQ */
    int unread_bytes;
    struct tracked_socket_handle handle;
};

/* Returns false if the caller must make the real call. Otherwise it sets `call->result` and errno
 * as the real call would. */
bool io_call_try_rings(struct io_call *call);

/* Sets the output fields of `message` after a successful recvmsg() on rings. */
void io_call_complete_message(const struct io_call *call, struct msghdr *message);

/* Call it with the `result` of the real call, which it returns. May attach rings. */
static inline ssize_t io_call_end_kernel_call(const struct io_call *call, ssize_t result)
{
    if (call->handle.tracked != nullptr)
        tracked_socket_end_kernel_call(call->handle, result > 0);
    if (result < 0 && errno == ECONNRESET)
        errno = capture_translate_error(call->fd, errno);
    return result;
}
