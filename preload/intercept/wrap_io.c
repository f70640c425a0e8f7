/* preload/intercept/wrap_io.c: wraps the functions that read and write data. */
#include "base/real.h"
#include "socket/capture.h"
#include "socket/descriptor.h"
#include "socket/io_call.h"
#include "socket/socket_transfer.h"

#include <limits.h>

static struct io_call make_read_call(int fd, const struct iovec *vectors, size_t count, int flags)
{
    return (struct io_call){
        .kind = IO_CALL_READ, .fd = fd, .vectors = vectors, .count = count, .flags = flags};
}

static struct io_call make_write_call(int fd, const struct iovec *vectors, size_t count, int flags)
{
    return (struct io_call){
        .kind = IO_CALL_WRITE, .fd = fd, .vectors = vectors, .count = count, .flags = flags};
}

WRAP(ssize_t, read, int fd, void *buffer, size_t len)
{
    struct io_call call = make_read_call(fd, &(struct iovec){buffer, len}, 1, 0);
    if (len > 0 && io_call_try_rings(&call))
        return call.result;
    return io_call_end_kernel_call(&call, REAL(read)(fd, buffer, len));
}

WRAP(ssize_t, readv, int fd, const struct iovec *vectors, int count)
{
    struct io_call call = make_read_call(fd, vectors, (size_t)count, 0);
    if (io_call_try_rings(&call))
        return call.result;
    return io_call_end_kernel_call(&call, REAL(readv)(fd, vectors, count));
}

WRAP(ssize_t, recv, int fd, void *buffer, size_t len, int flags)
{
    struct io_call call = make_read_call(fd, &(struct iovec){buffer, len}, 1, flags);
    if (io_call_try_rings(&call))
        return call.result;
    return io_call_end_kernel_call(&call, REAL(recv)(fd, buffer, len, flags));
}

WRAP(ssize_t, recvfrom, int fd, void *buffer, size_t len, int flags, struct sockaddr *from,
     socklen_t *from_len)
{
    struct io_call call = make_read_call(fd, &(struct iovec){buffer, len}, 1, flags);
    if (!io_call_try_rings(&call))
        return io_call_end_kernel_call(&call,
                                       REAL(recvfrom)(fd, buffer, len, flags, from, from_len));
    if (call.result >= 0 && from != nullptr && from_len != nullptr)
        *from_len = 0;
    return call.result;
}

static ssize_t receive_in_kernel(int fd, struct msghdr *message, int flags)
{
    ssize_t result = REAL(recvmsg)(fd, message, flags);
    if (result >= 0 && message != nullptr && message->msg_controllen > 0)
        socket_transfer_record_receive(fd, message, flags);
    return result;
}

WRAP(ssize_t, recvmsg, int fd, struct msghdr *message, int flags)
{
    if (message == nullptr || !tracked_socket_is_active(fd))
        return receive_in_kernel(fd, message, flags);
    /* NOLINTNEXTLINE(readability-redundant-casting): msg_iovlen is an int in musl. */
    struct io_call call = make_read_call(fd, message->msg_iov, (size_t)message->msg_iovlen, flags);
    if (!io_call_try_rings(&call))
        return io_call_end_kernel_call(&call, receive_in_kernel(fd, message, flags));
    if (call.result >= 0)
        io_call_complete_message(&call, message);
    return call.result;
}

WRAP(ssize_t, write, int fd, const void *data, size_t len)
{
    struct io_call call = make_write_call(fd, &(struct iovec){(void *)data, len}, 1, 0);
    if (io_call_try_rings(&call))
        return call.result;
    return io_call_end_kernel_call(&call, REAL(write)(fd, data, len));
}

WRAP(ssize_t, writev, int fd, const struct iovec *vectors, int count)
{
    struct io_call call = make_write_call(fd, vectors, (size_t)count, 0);
    if (io_call_try_rings(&call))
        return call.result;
    return io_call_end_kernel_call(&call, REAL(writev)(fd, vectors, count));
}

WRAP(ssize_t, send, int fd, const void *data, size_t len, int flags)
{
    struct io_call call = make_write_call(fd, &(struct iovec){(void *)data, len}, 1, flags);
    if (io_call_try_rings(&call))
        return call.result;
    return io_call_end_kernel_call(&call, REAL(send)(fd, data, len, flags));
}

WRAP(ssize_t, sendto, int fd, const void *data, size_t len, int flags, const struct sockaddr *to,
     socklen_t to_len)
{
    if ((flags & MSG_FASTOPEN) != 0 && !capture_prepare_fast_open(fd, to, to_len, &flags))
        return -1;
    struct io_call call = make_write_call(fd, &(struct iovec){(void *)data, len}, 1, flags);
    if (io_call_try_rings(&call))
        return call.result;
    return io_call_end_kernel_call(&call, REAL(sendto)(fd, data, len, flags, to, to_len));
}

/* Rings cannot carry ancillary data. */
static void inspect_control_messages(int fd, const struct msghdr *message)
{
    if (message->msg_control == nullptr || message->msg_controllen == 0)
        return;
    tracked_socket_disable_rings(fd);
    socket_transfer_prepare_send(fd, message);
}

WRAP(ssize_t, sendmsg, int fd, const struct msghdr *message, int flags)
{
    if (message == nullptr)
        return REAL(sendmsg)(fd, message, flags);
    if ((flags & MSG_FASTOPEN) != 0 &&
        !capture_prepare_fast_open(fd, message->msg_name, message->msg_namelen, &flags))
        return -1;
    inspect_control_messages(fd, message);
    struct io_call call = make_write_call(fd, message->msg_iov, (size_t)message->msg_iovlen, flags);
    if (io_call_try_rings(&call))
        return call.result;
    return io_call_end_kernel_call(&call, REAL(sendmsg)(fd, message, flags));
}

WRAP(ssize_t, sendfile, int fd, int file_fd, off_t *offset, size_t len)
{
    tracked_socket_disable_rings(file_fd);
    struct io_call call = {
        .kind = IO_CALL_SENDFILE, .fd = fd, .file_fd = file_fd, .offset = offset, .count = len};
    if (len > 0 && io_call_try_rings(&call))
        return call.result;
    return io_call_end_kernel_call(&call, REAL(sendfile)(fd, file_fd, offset, len));
}
WRAP_ALIAS(sendfile64, sendfile);

/* The variants that programs built with _FORTIFY_SOURCE call. */

WRAP(ssize_t, __read_chk, int fd, void *buffer, size_t len, size_t size)
{
    if (len > size)
        REAL(__chk_fail)();
    return wrap_read(fd, buffer, len);
}

WRAP(ssize_t, __recv_chk, int fd, void *buffer, size_t len, size_t size, int flags)
{
    if (len > size)
        REAL(__chk_fail)();
    return wrap_recv(fd, buffer, len, flags);
}

WRAP(ssize_t, __recvfrom_chk, int fd, void *buffer, size_t len, size_t size, int flags,
     struct sockaddr *from, socklen_t *from_len)
{
    if (len > size)
        REAL(__chk_fail)();
    return wrap_recvfrom(fd, buffer, len, flags, from, from_len);
}

/* The remaining functions are rare on TCP sockets, or do their I/O inside the C library where it
 * cannot be intercepted. They disable rings for the socket permanently. */

WRAP(int, sendmmsg, int fd, struct mmsghdr *messages, unsigned count, int flags)
{
    if ((flags & MSG_FASTOPEN) != 0 && messages != nullptr && count > 0 &&
        !capture_prepare_fast_open(fd, messages->msg_hdr.msg_name, messages->msg_hdr.msg_namelen,
                                   &flags))
        return -1;
    tracked_socket_disable_rings(fd);
    for (unsigned i = 0; messages != nullptr && i < count && i < IOV_MAX; i++)
        inspect_control_messages(fd, &messages[i].msg_hdr);
    return REAL(sendmmsg)(fd, messages, count, flags);
}

WRAP(int, recvmmsg, int fd, struct mmsghdr *messages, unsigned count, int flags,
     struct timespec *timeout)
{
    tracked_socket_disable_rings(fd);
    return REAL(recvmmsg)(fd, messages, count, flags, timeout);
}

WRAP(ssize_t, preadv2, int fd, const struct iovec *vectors, int count, off_t offset, int flags)
{
    tracked_socket_disable_rings(fd);
    return REAL(preadv2)(fd, vectors, count, offset, flags);
}
WRAP_ALIAS(preadv64v2, preadv2);

WRAP(ssize_t, pwritev2, int fd, const struct iovec *vectors, int count, off_t offset, int flags)
{
    tracked_socket_disable_rings(fd);
    return REAL(pwritev2)(fd, vectors, count, offset, flags);
}
WRAP_ALIAS(pwritev64v2, pwritev2);

WRAP(ssize_t, splice, int from, off_t *from_offset, int to, off_t *to_offset, size_t len,
     unsigned flags)
{
    tracked_socket_disable_rings(from);
    tracked_socket_disable_rings(to);
    return REAL(splice)(from, from_offset, to, to_offset, len, flags);
}

WRAP(FILE *, fdopen, int fd, const char *mode)
{
    tracked_socket_disable_rings(fd);
    return REAL(fdopen)(fd, mode);
}

WRAP(int, vdprintf, int fd, const char *format, va_list args)
{
    tracked_socket_disable_rings(fd);
    return REAL(vdprintf)(fd, format, args);
}

WRAP(int, __vdprintf_chk, int fd, int flag, const char *format, va_list args)
{
    tracked_socket_disable_rings(fd);
    return REAL(__vdprintf_chk)(fd, flag, format, args);
}

WRAP(int, dprintf, int fd, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    int len = wrap_vdprintf(fd, format, args);
    va_end(args);
    return len;
}

WRAP(int, __dprintf_chk, int fd, int flag, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    int len = wrap___vdprintf_chk(fd, flag, format, args);
    va_end(args);
    return len;
}

WRAP(int, aio_read, struct aiocb *request)
{
    tracked_socket_disable_rings(request->aio_fildes);
    return REAL(aio_read)(request);
}
WRAP_ALIAS(aio_read64, aio_read);

WRAP(int, aio_write, struct aiocb *request)
{
    tracked_socket_disable_rings(request->aio_fildes);
    return REAL(aio_write)(request);
}
WRAP_ALIAS(aio_write64, aio_write);

WRAP(int, lio_listio, int mode, struct aiocb *const *requests, int count,
     struct sigevent *notification)
{
    for (int i = 0; i < count; i++)
        if (requests[i] != nullptr)
            tracked_socket_disable_rings(requests[i]->aio_fildes);
    return REAL(lio_listio)(mode, requests, count, notification);
}
WRAP_ALIAS(lio_listio64, lio_listio);
