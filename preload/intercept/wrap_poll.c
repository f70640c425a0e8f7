/* preload/intercept/wrap_poll.c: wraps poll() and select(), both on top of poll_wait(). */
#include "base/deadline.h"
#include "base/real.h"
#include "socket/descriptor.h"
#include "socket/poll_wait.h"
#include "socket/tracked_socket.h"

#include <alloca.h>
#include <errno.h>
#include <stdckdint.h>

WRAP(int, poll, struct pollfd *fds, nfds_t count, int timeout_ms)
{
    if (poll_can_use_kernel(fds, count))
        return REAL(poll)(fds, count, timeout_ms);
    return poll_wait(fds, count, deadline_from_ms(timeout_ms), nullptr);
}

WRAP(int, ppoll, struct pollfd *fds, nfds_t count, const struct timespec *timeout,
     const sigset_t *mask)
{
    if (!is_valid_timeout(timeout) || poll_can_use_kernel(fds, count))
        return REAL(ppoll)(fds, count, timeout, mask);
    return poll_wait(fds, count, deadline_from_timeout(timeout), mask);
}

WRAP(int, __poll_chk, struct pollfd *fds, nfds_t count, int timeout_ms, size_t size)
{
    if (count > size / sizeof *fds)
        REAL(__chk_fail)();
    return wrap_poll(fds, count, timeout_ms);
}

WRAP(int, __ppoll_chk, struct pollfd *fds, nfds_t count, const struct timespec *timeout,
     const sigset_t *mask, size_t size)
{
    if (count > size / sizeof *fds)
        REAL(__chk_fail)();
    return wrap_ppoll(fds, count, timeout, mask);
}

constexpr int SET_COUNT = 3;

struct select_sets {
    int count;               /* the `nfds` argument */
    fd_set *sets[SET_COUNT]; /* read, write and exception; each may be nullptr */
};

/* The poll() events that each set requests, and those that make a descriptor ready in that set. */
static const struct {
    short requested, reported;
} set_events[SET_COUNT] = {
    {.requested = POLLIN, .reported = POLLIN | POLLHUP | POLLERR},
    {.requested = POLLOUT, .reported = POLLOUT | POLLERR},
    {.requested = POLLPRI, .reported = POLLPRI},
};

/* Avoids FD_ISSET, whose fortified version aborts for sets that are larger than an fd_set. */
static bool is_fd_in_set(const fd_set *set, int fd)
{
    return set != nullptr && (((const unsigned long *)set)[fd / 64] >> fd % 64 & 1) != 0;
}

static short get_requested_events(const struct select_sets *sets, int fd)
{
    int events = 0;
    for (size_t i = 0; i < SET_COUNT; i++)
        events |= is_fd_in_set(sets->sets[i], fd) ? set_events[i].requested : 0;
    return (short)events;
}

/* Like poll_can_use_kernel(). */
static bool select_can_use_kernel(const struct select_sets *sets)
{
    /* Above FD_SETSIZE, the real length of the sets depends on the size of the kernel's fd table,
     * so such a call goes to the kernel. */
    bool fits_fd_set = sets->count <= FD_SETSIZE;
    int fd_limit = descriptors_get_fd_limit();
    bool can_use_kernel = true;
    for (int fd = 0; fd < sets->count && fd < fd_limit; fd++) {
        bool is_tracked = tracked_socket_is_active(fd);
        if ((!is_tracked && epoll_set_find(fd) == nullptr) || get_requested_events(sets, fd) == 0)
            continue;
        tracked_sockets_disable_epoll_set(fd);
        if (!fits_fd_set)
            tracked_socket_disable_rings(fd);
        can_use_kernel = can_use_kernel && !(is_tracked && fits_fd_set);
    }
    return can_use_kernel;
}

static bool is_ready_in_set(const struct pollfd *fd, size_t set)
{
    return (fd->events & set_events[set].requested) != 0 &&
           (fd->revents & set_events[set].reported) != 0;
}

/* Returns the result of select() for `fds`. It disables each entry whose events belong to no
 * requested set, such as POLLHUP, because that entry would end every further wait immediately. */
static int count_ready(struct pollfd *fds, nfds_t count)
{
    int total = 0;
    for (struct pollfd *fd = fds; fd < fds + count; fd++) {
        if ((fd->revents & POLLNVAL) != 0) {
            errno = EBADF;
            return -1;
        }
        int previous_total = total;
        for (size_t set = 0; set < SET_COUNT; set++)
            total += is_ready_in_set(fd, set);
        if (fd->revents != 0 && total == previous_total)
            *fd = (struct pollfd){.fd = -1};
    }
    return total;
}

static void write_results(const struct select_sets *sets, const struct pollfd *fds, nfds_t count)
{
    for (size_t set = 0; set < SET_COUNT; set++) {
        if (sets->sets[set] == nullptr)
            continue;
        memset(sets->sets[set], 0, (size_t)(sets->count + 63) / 64 * 8);
        for (const struct pollfd *fd = fds; fd < fds + count; fd++)
            if (is_ready_in_set(fd, set))
                FD_SET(fd->fd, sets->sets[set]);
    }
}

static int select_wait(const struct select_sets *sets, uint64_t deadline, const sigset_t *mask)
{
    nfds_t count = 0;
    short requested[FD_SETSIZE];
    for (int fd = 0; fd < sets->count; fd++) {
        requested[fd] = get_requested_events(sets, fd);
        count += requested[fd] != 0;
    }
    /* On the stack, so that siglongjmp() and cancellation release it. */
    struct pollfd *fds = alloca((count + 1) * sizeof *fds);
    count = 0;
    for (int fd = 0; fd < sets->count; fd++)
        if (requested[fd] != 0)
            fds[count++] = (struct pollfd){.fd = fd, .events = requested[fd]};
    int ready = 1;
    int total = 0;
    while (ready > 0 && total == 0) {
        ready = poll_wait(fds, count, deadline, mask);
        total = ready > 0 ? count_ready(fds, count) : ready;
    }
    if (total >= 0)
        write_results(sets, fds, count);
    return total;
}

WRAP(int, select, int count, fd_set *reads, fd_set *writes, fd_set *exceptions,
     struct timeval *timeout)
{
    count = descriptors_clamp_select_count(count);
    struct select_sets sets = {.count = count, .sets = {reads, writes, exceptions}};
    if ((timeout != nullptr && (timeout->tv_sec < 0 || timeout->tv_usec < 0)) ||
        select_can_use_kernel(&sets))
        return REAL(select)(count, reads, writes, exceptions, timeout);
    if (timeout == nullptr)
        return select_wait(&sets, NO_DEADLINE, nullptr);

    struct timespec time = {.tv_nsec = timeout->tv_usec % 1000000 * 1000};
    if (ckd_add(&time.tv_sec, timeout->tv_sec, timeout->tv_usec / 1000000))
        time.tv_sec = timeout->tv_sec;
    uint64_t deadline = deadline_from_timeout(&time);
    int ready = select_wait(&sets, deadline, nullptr);
#ifdef __GLIBC__ /* musl's select() does not update `timeout` */
    if (deadline_get_remaining(deadline, &time) != nullptr)
        *timeout = (struct timeval){.tv_sec = time.tv_sec, .tv_usec = time.tv_nsec / 1000};
#endif
    return ready;
}

WRAP(int, pselect, int count, fd_set *reads, fd_set *writes, fd_set *exceptions,
     const struct timespec *timeout, const sigset_t *mask)
{
    count = descriptors_clamp_select_count(count);
    struct select_sets sets = {.count = count, .sets = {reads, writes, exceptions}};
    if (!is_valid_timeout(timeout) || select_can_use_kernel(&sets))
        return REAL(pselect)(count, reads, writes, exceptions, timeout, mask);
    return select_wait(&sets, deadline_from_timeout(timeout), mask);
}
