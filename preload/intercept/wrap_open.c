/* preload/intercept/wrap_open.c: wraps the common functions that allocate descriptors other than
 * TCP sockets, so that the library's own never cause EMFILE or a different number. */
#include "base/real.h"
#include "socket/descriptor.h"
#include "socket/fd_reclaim.h"

#include <dirent.h>
#include <sys/eventfd.h>
#include <sys/inotify.h>
#include <sys/signalfd.h>
#include <sys/timerfd.h>

#define RETURN_NEW_FD(call)                                                                        \
    int new_fd = -1;                                                                               \
    RETRY_ON_EMFILE(new_fd, call);                                                                 \
    return descriptor_record_open(new_fd)

#define RETURN_NEW_FD_PAIR(fds, call)                                                              \
    int second_fd = -1;                                                                            \
    RETRY_ON_EMFILE(second_fd, (call) == 0 ? (fds)[1] : -1);                                       \
    if (second_fd < 0)                                                                             \
        return -1;                                                                                 \
    descriptor_record_open((fds)[0]);                                                              \
    descriptor_record_open(second_fd);                                                             \
    return 0

/* `mode` is optional, which the ABI passes like any other argument. */
WRAP(int, open, const char *path, int flags, mode_t mode)
{
    RETURN_NEW_FD(REAL(open)(path, flags, mode));
}
WRAP_ALIAS(open64, open);

WRAP(int, openat, int directory_fd, const char *path, int flags, mode_t mode)
{
    RETURN_NEW_FD(REAL(openat)(directory_fd, path, flags, mode));
}
WRAP_ALIAS(openat64, openat);

/* The variants that programs built with _FORTIFY_SOURCE call. */
#ifdef __GLIBC__
int __open_2(const char *path, int flags);
int __openat_2(int directory_fd, const char *path, int flags);

WRAP(int, __open_2, const char *path, int flags)
{
    RETURN_NEW_FD(REAL(__open_2)(path, flags));
}
WRAP_ALIAS(__open64_2, __open_2);

WRAP(int, __openat_2, int directory_fd, const char *path, int flags)
{
    RETURN_NEW_FD(REAL(__openat_2)(directory_fd, path, flags));
}
WRAP_ALIAS(__openat64_2, __openat_2);
#endif

WRAP(int, creat, const char *path, mode_t mode)
{
    RETURN_NEW_FD(REAL(creat)(path, mode));
}
WRAP_ALIAS(creat64, creat);

WRAP(int, eventfd, unsigned value, int flags)
{
    RETURN_NEW_FD(REAL(eventfd)(value, flags));
}

WRAP(int, timerfd_create, int clock, int flags)
{
    RETURN_NEW_FD(REAL(timerfd_create)(clock, flags));
}

WRAP(int, signalfd, int fd, const sigset_t *mask, int flags)
{
    RETURN_NEW_FD(REAL(signalfd)(fd, mask, flags));
}

WRAP(int, inotify_init1, int flags)
{
    RETURN_NEW_FD(REAL(inotify_init1)(flags));
}

WRAP(int, pipe, int *fds)
{
    RETURN_NEW_FD_PAIR(fds, REAL(pipe)(fds));
}

WRAP(int, pipe2, int *fds, int flags)
{
    RETURN_NEW_FD_PAIR(fds, REAL(pipe2)(fds, flags));
}

WRAP(int, socketpair, int family, int type, int protocol, int *fds)
{
    RETURN_NEW_FD_PAIR(fds, REAL(socketpair)(family, type, protocol, fds));
}

WRAP(FILE *, fopen, const char *path, const char *mode)
{
    FILE *file = nullptr;
    int fd = -1;
    RETRY_ON_EMFILE(fd, (file = REAL(fopen)(path, mode)) != nullptr ? fileno(file) : -1);
    descriptor_record_open(fd);
    return file;
}
WRAP_ALIAS(fopen64, fopen);

WRAP(DIR *, opendir, const char *path)
{
    DIR *directory = nullptr;
    int fd = -1;
    RETRY_ON_EMFILE(fd, (directory = REAL(opendir)(path)) != nullptr ? dirfd(directory) : -1);
    descriptor_record_open(fd);
    return directory;
}
