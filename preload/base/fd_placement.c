#include "base/fd_placement.h"

#include "base/lock.h"
#include "base/real.h"

#include <limits.h>
#include <sys/param.h>
#include <sys/resource.h>

/* The kernel's descriptor table has 8 bytes for each number, and fork() copies it. So numbers
 * exceed this only if the application's come close to it. */
constexpr int PREFERRED_FD_LIMIT = 65536;

constexpr int LIMIT_INCREMENT = 4096;
constexpr int DUPLICATE_ATTEMPTS_MAX = 256;

static struct spinlock limit_lock; /* held while the soft limit is raised */
static struct rlimit original_limit;
static atomic_bool is_limit_raised;

int fd_placement_get_limit(void)
{
    struct rlimit limit = {};
    SCOPED_LOCK(&limit_lock);
    getrlimit(RLIMIT_NOFILE, &limit);
    return (int)MIN(limit.rlim_cur, INT_MAX);
}

int fd_placement_get_margin(int limit)
{
    return MIN(limit / 16, FD_MARGIN_MAX);
}

/* The limit applies only when a number is allocated, so it is raised for one system call. */
static int duplicate_above_limit(int fd)
{
    SCOPED_LOCK(&limit_lock);
    struct rlimit raised = {};
    getrlimit(RLIMIT_NOFILE, &raised);
    if (raised.rlim_cur >= raised.rlim_max || raised.rlim_cur > PREFERRED_FD_LIMIT)
        return -1;
    original_limit = raised;
    raised.rlim_cur = MIN(raised.rlim_cur + LIMIT_INCREMENT, raised.rlim_max);
    is_limit_raised = true;
    int copy = -1;
    if (prlimit(0, RLIMIT_NOFILE, &raised, &original_limit) == 0) {
        copy = REAL(fcntl)(fd, F_DUPFD_CLOEXEC, (int)original_limit.rlim_cur);
        struct rlimit replaced = raised;
        prlimit(0, RLIMIT_NOFILE, &original_limit, &replaced);
        if (replaced.rlim_cur != raised.rlim_cur) /* another thread has just set it */
            prlimit(0, RLIMIT_NOFILE, &replaced, nullptr);
    }
    is_limit_raised = false;
    return copy;
}

int fd_placement_duplicate(int fd, bool (*is_internal)(int fd))
{
    int copy = duplicate_above_limit(fd);
    if (copy >= 0)
        return copy;
    long limit = fd_placement_get_limit();
    int candidate = (int)MIN(limit, MAX(PREFERRED_FD_LIMIT, 2L * fd));
    for (int attempt = 0;
         copy < 0 && attempt < DUPLICATE_ATTEMPTS_MAX && --candidate > STDERR_FILENO;) {
        if (is_internal(candidate))
            continue;
        copy = REAL(fcntl)(fd, F_DUPFD_CLOEXEC, candidate);
        attempt++;
    }
    return copy;
}

void fd_placement_reset_after_fork(void)
{
    if (!limit_lock.held)
        return;
    if (is_limit_raised)
        prlimit(0, RLIMIT_NOFILE, &original_limit, nullptr);
    is_limit_raised = false;
    limit_lock.held = false;
}
