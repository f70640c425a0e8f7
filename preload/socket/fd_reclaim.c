#include "socket/fd_reclaim.h"

#include "base/deadline.h"
#include "base/process.h"
#include "socket/tracked_socket.h"

#include <errno.h>
#include <limits.h>

/* A blocked thread releases its waiter only after the proxy wakes it, and not at all while a signal
 * handler that interrupted its wait is running. */
constexpr int RELEASE_TIMEOUT_MS = 1000;
constexpr int RELEASE_POLL_INTERVAL_NS = 200'000;

static void release_descriptors(void)
{
    tracked_sockets_detach_all();
    epoll_sets_close_internal_fds();
    app_notifiers_retire_all();
}

void fd_reclaim_all(void)
{
    /* The descriptor that remained after the last timeout, so that only one call waits for it. */
    static atomic_int remaining_fd = -1;
    SCOPED_CALL_GUARD;
    process_log_debug("the program needs the library's descriptors");
    internal_fds_set_reclaiming(true);
    uint64_t deadline_ms = clock_read_coarse_ms() + RELEASE_TIMEOUT_MS;
    int fd = -1;
    for (;;) {
        release_descriptors();
        fd = internal_fd_find_in_range(0, INT_MAX);
        if (fd < 0 || fd == remaining_fd || clock_read_coarse_ms() >= deadline_ms)
            break;
        nanosleep(&(struct timespec){.tv_nsec = RELEASE_POLL_INTERVAL_NS}, nullptr);
    }
    remaining_fd = fd;
    internal_fds_set_reclaiming(false);
}

bool fd_reclaim_should_retry(int fd)
{
    [[gnu::tls_model("initial-exec")]] static thread_local unsigned seen_close_count;
    if (fd < 0 && errno != EMFILE)
        return false;
    if (!is_reentrant_call() && process.active && internal_fds_are_near(fd >= 0 ? fd : INT_MAX) &&
        !process_is_vfork_child())
        fd_reclaim_all();
    if (fd >= 0)
        return false;
    /* Another thread may have closed them since the call failed. */
    unsigned previous_count = seen_close_count;
    seen_close_count = internal_fds_get_close_count();
    return seen_close_count != previous_count;
}
