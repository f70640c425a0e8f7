#include "net/fd_limit.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdatomic.h>
#include <sys/resource.h>
#include <unistd.h>

static atomic_int limit = INT_MAX;

void fd_limit_refresh(void)
{
    struct rlimit files;
    if (getrlimit(RLIMIT_NOFILE, &files) == 0)
        limit = (int)min(files.rlim_cur, INT_MAX);
}

size_t fd_limit_get(void)
{
    return (size_t)limit;
}

void fd_limit_expand_table(size_t count)
{
    int highest = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, (int)min(count, fd_limit_get()) - 1);
    if (highest >= 0)
        close(highest);
}

bool fd_limit_allows(int fd, enum fd_class fd_class)
{
    static const int reserve_divisors[FD_CLASS_COUNT] = {
        [FD_CLASS_STREAM] = 8, [FD_CLASS_PEER] = 16, [FD_CLASS_ADMIN] = 32};
    int fd_count = limit;
    return fd < fd_count - fd_count / reserve_divisors[fd_class];
}

int fd_limit_enforce(int fd, enum fd_class fd_class)
{
    if (fd_limit_allows(fd, fd_class))
        return fd;
    close(fd);
    errno = EMFILE;
    return -1;
}

int fd_limit_dup(int fd, enum fd_class fd_class)
{
    return fd_limit_enforce(fcntl(fd, F_DUPFD_CLOEXEC, 0), fd_class);
}
