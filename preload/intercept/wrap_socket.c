/* preload/intercept/wrap_socket.c: wraps the functions that create, configure, duplicate and close
 * sockets. */
#include "base/process.h"
#include "base/real.h"
#include "socket/capture.h"
#include "socket/descriptor.h"
#include "socket/fd_reclaim.h"
#include "socket/tracked_socket.h"

#include <errno.h>
#include <limits.h>
#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>

/* The protocol is checked only when attaching, which saves a system call for most sockets. */
static int track_socket(int fd, bool accepted)
{
    if (descriptor_prepare_tracking(fd))
        tracked_socket_add(fd, accepted);
    return fd;
}

WRAP(int, socket, int family, int type, int protocol)
{
    int fd = -1;
    RETRY_ON_EMFILE(fd, REAL(socket)(family, type, protocol));
    bool stream = (type & ~(SOCK_NONBLOCK | SOCK_CLOEXEC)) == SOCK_STREAM;
    return stream && (family == AF_INET || family == AF_INET6) ? track_socket(fd, false)
                                                               : descriptor_record_open(fd);
}

WRAP(int, accept, int listener, struct sockaddr *from, socklen_t *len)
{
    int fd = -1;
    RETRY_ON_EMFILE(fd, REAL(accept)(listener, from, len));
    return track_socket(fd, true);
}

WRAP(int, accept4, int listener, struct sockaddr *from, socklen_t *len, int flags)
{
    int fd = -1;
    RETRY_ON_EMFILE(fd, REAL(accept4)(listener, from, len, flags));
    return track_socket(fd, true);
}

WRAP(int, connect, int fd, const struct sockaddr *address, socklen_t len)
{
    int result = 0;
    if (address != nullptr && len >= sizeof address->sa_family && address->sa_family == AF_UNSPEC)
        tracked_socket_disable_rings(fd); /* AF_UNSPEC disconnects the socket */
    return capture_connect(fd, address, len, &result) ? result : REAL(connect)(fd, address, len);
}

WRAP(int, getpeername, int fd, struct sockaddr *address, socklen_t *len)
{
    socklen_t capacity = len != nullptr ? *len : 0;
    int status = REAL(getpeername)(fd, address, len);
    if (status == 0 && capacity > 0)
        capture_override_peer_name(fd, address, capacity);
    return status;
}

WRAP(int, shutdown, int fd, int how)
{
    tracked_socket_prepare_shutdown(fd, how);
    return REAL(shutdown)(fd, how);
}

/* Returns the locked socket if `fd` has rings, and otherwise nullptr. */
static struct tracked_socket *lock_if_attached(int fd)
{
    struct tracked_socket *tracked = tracked_socket_lock(fd);
    if (tracked == nullptr || app_ring_is_mapped(&tracked->ring))
        return tracked;
    tracked_socket_unlock(tracked);
    return nullptr;
}

/* Returns `result`. */
static int invalidate_options(int fd, int result)
{
    AUTO_UNLOCK struct tracked_socket *tracked = lock_if_attached(fd);
    if (tracked != nullptr)
        tracked->options.is_cached = false;
    return result;
}

static bool is_cork(int level, int name, const void *value, socklen_t len)
{
    return level == IPPROTO_TCP && name == TCP_CORK && value != nullptr && len >= sizeof(int);
}

WRAP(int, setsockopt, int fd, int level, int name, const void *value, socklen_t len)
{
    if (socket_option_requires_kernel(level, name))
        tracked_socket_disable_rings(fd);
    /* nginx sets TCP_CORK twice per request, so it is emulated without a system call. */
    AUTO_UNLOCK struct tracked_socket *tracked =
        is_cork(level, name, value, len) ? lock_if_attached(fd) : nullptr;
    if (tracked != nullptr) {
        tracked->options.corked = *(const int *)value != 0;
        return 0;
    }
    int result = REAL(setsockopt)(fd, level, name, value, len);
    tracked = level == IPPROTO_TCP && name == OPTION_TCP_INQ ? lock_if_attached(fd) : nullptr;
    if (tracked != nullptr)
        socket_options_read_inq(&tracked->options, fd);
    return level == SOL_SOCKET ? invalidate_options(fd, result) : result;
}

WRAP(int, getsockopt, int fd, int level, int name, void *value, socklen_t *len)
{
    int result = REAL(getsockopt)(fd, level, name, value, len);
    if (result == 0 && level == SOL_SOCKET && name == SO_ERROR && *len >= sizeof(int))
        *(int *)value = capture_translate_error(fd, *(int *)value);
    AUTO_UNLOCK struct tracked_socket *tracked =
        result == 0 && is_cork(level, name, value, *len) ? lock_if_attached(fd) : nullptr;
    if (tracked != nullptr)
        *(int *)value = tracked->options.corked;
    return result;
}

WRAP(int, fcntl, int fd, int command, ...)
{
    va_list args;
    va_start(args, command);
    long argument = va_arg(args, long);
    va_end(args);
    bool duplicates = command == F_DUPFD || command == F_DUPFD_CLOEXEC;
    if (duplicates || (command == F_SETFL && (argument & O_ASYNC) != 0))
        descriptor_disable_rings(fd);
    int result = -1;
    if (duplicates) {
        RETRY_ON_EMFILE(result, REAL(fcntl)(fd, command, argument));
        return descriptor_record_dup(fd, result);
    }
    result = REAL(fcntl)(fd, command, argument);
    return command == F_SETFL ? invalidate_options(fd, result) : result;
}
WRAP_ALIAS(fcntl64, fcntl);

static void add_ring_bytes(int fd, unsigned long request, int *bytes)
{
    AUTO_UNLOCK struct tracked_socket *tracked = lock_if_attached(fd);
    if (tracked == nullptr)
        return;
    if (request == FIONREAD)
        *bytes = (int)app_ring_get_unread_bytes(&tracked->ring);
    else
        *bytes += (int)app_ring_get_unsent_bytes(&tracked->ring);
}

WRAP(int, ioctl, int fd, unsigned long request, ...)
{
    va_list args;
    va_start(args, request);
    void *argument = va_arg(args, void *);
    va_end(args);
    request = (unsigned)request; /* truncated as in the kernel; musl passes an int */
    if (request == FIOASYNC && argument != nullptr && tracked_socket_is_active(fd) &&
        *(int *)argument)
        tracked_socket_disable_rings(fd);
    int result = REAL(ioctl)(fd, request, argument);
    if (result == 0 && (request == FIONREAD || request == SIOCOUTQ || request == SIOCOUTQNSD))
        add_ring_bytes(fd, request, argument);
    return request == FIONBIO ? invalidate_options(fd, result) : result;
}

WRAP(int, dup, int fd)
{
    descriptor_disable_rings(fd);
    int copy = -1;
    RETRY_ON_EMFILE(copy, REAL(dup)(fd));
    return descriptor_record_dup(fd, copy);
}

WRAP(int, dup2, int fd, int target)
{
    descriptor_prepare_dup2(fd, target);
    return descriptor_record_dup(fd, REAL(dup2)(fd, target));
}

WRAP(int, dup3, int fd, int target, int flags)
{
    descriptor_prepare_dup2(fd, target);
    return descriptor_record_dup(fd, REAL(dup3)(fd, target, flags));
}

WRAP(int, close, int fd)
{
    return descriptor_close(fd);
}

WRAP(int, close_range, unsigned first, unsigned last, int flags)
{
    return descriptor_close_range(first, last, flags);
}

WRAP(void, closefrom, int first)
{
    if (descriptor_close_range(first > 0 ? (unsigned)first : 0, UINT_MAX, 0) == 0)
        return;
    /* Without close_range(), the C library closes every descriptor, including the internal ones. */
    descriptors_disable_tracking();
    REAL(closefrom)(first);
}
