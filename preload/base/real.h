/* preload/base/real.h: defines wrappers, and calls the C library functions behind them.
 * Thread-safe.
 *
 * The library calls an intercepted function only as REAL(name), because a direct call would
 * re-enter its wrapper. */
#pragma once
#include <aio.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/select.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

/* clang-format off */
#define REAL_FUNCTIONS(X)                                                                          \
    X(accept) X(accept4) X(aio_read) X(aio_write) X(close) X(closefrom) X(connect) X(dup) X(dup2)  \
    X(dup3) X(epoll_create) X(epoll_create1) X(epoll_ctl) X(epoll_pwait) X(epoll_pwait2)           \
    X(epoll_wait) X(execv) X(execve) X(execveat) X(execvp) X(execvpe) X(fcntl) X(fdopen)           \
    X(fexecve) X(getpeername) X(getsockopt) X(ioctl) X(lio_listio) X(poll) X(popen) X(posix_spawn) \
    X(posix_spawn_file_actions_adddup2) X(posix_spawnp) X(ppoll) X(prctl) X(preadv2) X(pselect)    \
    X(pwritev2) X(read) X(readv) X(recv) X(recvfrom) X(recvmmsg) X(recvmsg) X(select) X(send)      \
    X(sendfile) X(sendmmsg) X(sendmsg) X(sendto) X(setsockopt) X(shutdown) X(socket) X(splice)     \
    X(syscall) X(system) X(vdprintf) X(write) X(writev) X(__vdprintf_chk) X(__chk_fail) \
    X(sigaction) X(signal) X(sigset) X(__sysv_signal) X(open) X(openat) X(__open_2) X(__openat_2) \
    X(creat) X(eventfd) X(timerfd_create) X(signalfd) X(inotify_init1) X(pipe) X(pipe2)            \
    X(socketpair) X(fopen) X(opendir) X(unshare) X(_Fork) X(clone)
/* clang-format on */

/* glibc exports these, but declares them only under _FORTIFY_SOURCE or internally. */
int __vdprintf_chk(int fd, int flag, const char *format, va_list args);
[[noreturn]] void __chk_fail(void);

/* musl, or an older glibc, may lack these. */
#if !defined(__GLIBC__) || __GLIBC_MINOR__ < 35
void closefrom(int first);
int epoll_pwait2(int set_fd, struct epoll_event *events, int max_events,
                 const struct timespec *timeout, const sigset_t *mask);
int execveat(int directory_fd, const char *path, char *const *arguments, char *const *environment,
             int flags);
ssize_t preadv2(int fd, const struct iovec *vectors, int count, off_t offset, int flags);
ssize_t pwritev2(int fd, const struct iovec *vectors, int count, off_t offset, int flags);
#endif

#ifndef __GLIBC__
sighandler_t __sysv_signal(int number, sighandler_t handler);
#endif

#define REAL_INDEX(name) REAL_##name,
enum real_function {
    REAL_FUNCTIONS(REAL_INDEX) REAL_COUNT
};

typedef void real_fn(void);
extern real_fn *_Atomic real_functions[REAL_COUNT];

/* Whether REAL() calls another library's function, which may in turn call any wrapper. */
extern bool real_is_interposed[REAL_COUNT];

/* Finds the next definition of every function, on the first call. It does not use dlsym(), which
 * allocates memory, because an allocator may call a wrapper before the constructor has run. */
void real_resolve_all(void);

static inline real_fn *real_get(enum real_function function)
{
    real_fn *found = real_functions[function];
    if (found != nullptr)
        return found;
    real_resolve_all();
    return real_functions[function];
}

#define REAL(name) ((typeof(&(name)))real_get(REAL_##name))

/* Defines the function that the library exports as `name`. Its C identifier is wrap_NAME, so its
 * prototype may differ from the one in the C library's header. */
#define WRAP(type, name, ...)                                                                      \
    [[gnu::visibility("default")]] type wrap_##name(__VA_ARGS__) __asm__(#name);                   \
    type wrap_##name(__VA_ARGS__)

/* Exports the wrapper of `name` also as `other`, as glibc does for the large-file variants. */
#define WRAP_ALIAS(other, name)                                                                    \
    [[gnu::visibility("default"), gnu::alias(#name)]] typeof(wrap_##name) wrap_##other __asm__(    \
        #other)
