/* preload/intercept/wrap_syscall.c: wraps syscall() and prctl(), and detects seccomp filters. */
#include "base/process.h"
#include "base/real.h"
#include "intercept/wrap_fork.h"
#include "intercept/wrap_loader.h"
#include "socket/descriptor.h"
#include "socket/socket_transfer.h"
#include "socket/tracked_socket.h"

#include <errno.h>
#include <linux/aio_abi.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sys/syscall.h>

/* A filter could kill the application for the library's own system calls. A call without a filter
 * only probes for kernel support. */
static void inspect_seccomp(bool strict, long filter)
{
    if (strict || filter != 0)
        descriptors_disable_tracking();
}

static void inspect_prctl(const long *arguments)
{
    if ((int)arguments[0] == PR_SET_SECCOMP)
        inspect_seccomp(arguments[1] == SECCOMP_MODE_STRICT, arguments[2]);
}

static void inspect_poll(const struct pollfd *fds, size_t count)
{
    for (size_t i = 0; fds != nullptr && i < count; i++)
        descriptor_disable_rings(fds[i].fd);
}

static void inspect_io_submit(const struct iocb *const *requests, long count)
{
    for (long i = 0; requests != nullptr && i < count && requests[i] != nullptr; i++)
        descriptor_disable_rings((int)requests[i]->aio_fildes);
}

/* Disables rings for the descriptors that the system call will use. */
static void inspect_syscall(long number, const long *arguments)
{
    int fd = (int)arguments[0];
    switch (number) {
    case SYS_splice:
    case SYS_epoll_ctl:
        descriptor_disable_rings((int)arguments[2]);
        descriptor_disable_rings(fd);
        break;
    case SYS_sendfile:
        descriptor_disable_rings((int)arguments[1]);
        descriptor_disable_rings(fd);
        break;
#ifdef SYS_poll /* newer architectures lack all of poll, select, dup2 and epoll_wait */
    case SYS_epoll_wait:
#endif
#ifdef SYS_epoll_pwait2
    case SYS_epoll_pwait2:
#endif
    case SYS_epoll_pwait:
    case SYS_read:
    case SYS_readv:
    case SYS_preadv2:
    case SYS_recvfrom:
    case SYS_recvmsg:
    case SYS_recvmmsg:
    case SYS_write:
    case SYS_writev:
    case SYS_pwritev2:
    case SYS_sendto:
    case SYS_sendmsg:
    case SYS_sendmmsg:
    case SYS_shutdown:
    case SYS_setsockopt:
    case SYS_fcntl:
    case SYS_ioctl:
    case SYS_dup:
    case SYS_close:
        descriptor_disable_rings(fd);
        break;
#ifdef SYS_poll
    case SYS_dup2:
#endif
    case SYS_dup3:
        descriptor_prepare_dup2(fd, (int)arguments[1]);
        break;
#ifdef SYS_poll
    case SYS_poll:
#endif
    case SYS_ppoll:
        inspect_poll((const void *)arguments[0], (unsigned)arguments[1]); // NOLINT(*-no-int-to-ptr)
        break;
#ifdef SYS_poll
    case SYS_select:
#endif
    case SYS_pselect6:
        for (int i = 0; i < (int)arguments[0] && i < tracked_sockets_get_fd_limit(); i++)
            tracked_socket_disable_rings(i);
        break;
    case SYS_io_submit:
        inspect_io_submit((const void *)arguments[2], arguments[1]); // NOLINT(*-no-int-to-ptr)
        break;
    case SYS_io_uring_setup:
        loader_prepare_io_uring();
        break;
    case SYS_unshare:
        if ((arguments[0] & CLONE_FILES) != 0)
            descriptors_prepare_unshare();
        break;
    case SYS_execve:
    case SYS_execveat:
        socket_transfer_prepare_exec();
        break;
    case SYS_seccomp:
        if (arguments[0] <= SECCOMP_SET_MODE_FILTER)
            inspect_seccomp((int)arguments[0] == SECCOMP_SET_MODE_STRICT && (int)arguments[1] == 0,
                            arguments[2]);
        break;
    case SYS_prctl:
        inspect_prctl(arguments);
        break;
    default:
        break;
    }
}

int wrap_socket(int family, int type, int protocol) __asm__("socket");
int wrap_connect(int fd, const struct sockaddr *address, socklen_t len) __asm__("connect");
int wrap_getpeername(int fd, struct sockaddr *address, socklen_t *len) __asm__("getpeername");
ssize_t wrap_sendto(int fd, const void *data, size_t len, int flags, const struct sockaddr *to,
                    socklen_t to_len) __asm__("sendto");
ssize_t wrap_sendmsg(int fd, const struct msghdr *message, int flags) __asm__("sendmsg");
int wrap_sendmmsg(int fd, struct mmsghdr *messages, unsigned count, int flags) __asm__("sendmmsg");

/* Returns the function whose wrapper must run for the system call, because it takes part in capture
 * or can pass descriptors. Returns REAL_syscall for any other. */
static enum real_function get_equivalent_function(long number)
{
    switch (number) {
    case SYS_socket:
        return REAL_socket;
    case SYS_connect:
        return REAL_connect;
    case SYS_getpeername:
        return REAL_getpeername;
    case SYS_sendto:
        return REAL_sendto;
    case SYS_sendmsg:
        return REAL_sendmsg;
    case SYS_sendmmsg:
        return REAL_sendmmsg;
    default:
        return REAL_syscall;
    }
}

// NOLINTBEGIN(*-no-int-to-ptr)
static long call_wrapper(enum real_function function, const long *arguments)
{
    int first = (int)arguments[0];
    void *second = (void *)arguments[1];
    switch (function) {
    case REAL_socket:
        return wrap_socket(first, (int)arguments[1], (int)arguments[2]);
    case REAL_connect:
        return wrap_connect(first, second, (socklen_t)arguments[2]);
    case REAL_getpeername:
        return wrap_getpeername(first, second, (void *)arguments[2]);
    case REAL_sendto:
        return wrap_sendto(first, second, (size_t)arguments[2], (int)arguments[3],
                           (void *)arguments[4], (socklen_t)arguments[5]);
    case REAL_sendmsg:
        return wrap_sendmsg(first, second, (int)arguments[2]);
    default:
        return wrap_sendmmsg(first, second, (unsigned)arguments[2], (int)arguments[3]);
    }
}
// NOLINTEND(*-no-int-to-ptr)

static long call_wrapper_without_cancellation(enum real_function function, const long *arguments)
{
    int cancel_state = 0;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
    long result = call_wrapper(function, arguments);
    pthread_setcancelstate(cancel_state, nullptr);
    return result;
}

/* Another library's replacement of a function may be the caller, and must not be called again. */
WRAP(long, syscall, long number, ...)
{
    long arguments[6];
    va_list list;
    va_start(list, number);
    for (size_t i = 0; i < 6; i++)
        arguments[i] = va_arg(list, long);
    va_end(list);

    /* Node.js closes sockets this way. */
    if (number == SYS_close && !real_is_interposed[REAL_close])
        return descriptor_close((int)arguments[0]);
    if (number == SYS_close_range)
        return descriptor_close_range((unsigned)arguments[0], (unsigned)arguments[1],
                                      (int)arguments[2]);
    /* I/O through io_uring cannot be intercepted, and its users have a fallback for ENOSYS. */
    if (number == SYS_io_uring_setup && process.active && !process.allows_io_uring) {
        errno = ENOSYS;
        return -1;
    }
    long result = 0;
    if (fork_try_syscall(number, arguments, &result))
        return result;
    inspect_syscall(number, arguments);
    enum real_function function = get_equivalent_function(number);
    if (function != REAL_syscall && !real_is_interposed[function])
        return call_wrapper_without_cancellation(function, arguments);
    return REAL(syscall)(number, arguments[0], arguments[1], arguments[2], arguments[3],
                         arguments[4], arguments[5]);
}

WRAP(int, prctl, int option, ...)
{
    long arguments[5] = {option};
    va_list list;
    va_start(list, option);
    for (size_t i = 1; i < 5; i++)
        arguments[i] = va_arg(list, long);
    va_end(list);
    inspect_prctl(arguments);
    return REAL(prctl)(option, arguments[1], arguments[2], arguments[3], arguments[4]);
}
