#include "socket/descriptor.h"

#include "base/process.h"
#include "base/real.h"
#include "socket/capture.h"
#include "socket/fd_reclaim.h"
#include "socket/tracked_socket.h"

#include <errno.h>
#include <limits.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <sys/syscall.h>

/* CLOSE_RANGE_UNSHARE and CLOSE_RANGE_CLOEXEC, which older headers lack. */
constexpr int CLOSE_RANGE_UNSHARES = 2;
constexpr int CLOSE_RANGE_SETS_CLOEXEC = 4;

static atomic_bool has_several_tables;

/* The smallest power of two above every descriptor that an intercepted call has returned. */
static atomic_int table_size = FD_SETSIZE;

int descriptors_get_fd_limit(void)
{
    return MAX(tracked_sockets_get_fd_limit(), epoll_sets_get_fd_limit());
}

static bool is_internal(int fd)
{
    return fd >= 0 && internal_fd_find_in_range((unsigned)fd, (unsigned)fd) >= 0;
}

static void untrack_fd(int fd, bool is_open)
{
    tracked_socket_remove(fd, is_open);
    if (is_reentrant_call())
        epoll_set_disable(fd);
    else
        epoll_set_remove(fd);
}

static bool has_state(int fd)
{
    return tracked_socket_has_state(fd) || epoll_set_find(fd) != nullptr;
}

int descriptor_record_open(int fd)
{
    for (int size = table_size; size <= fd && size <= INT_MAX / 2; size = table_size)
        atomic_compare_exchange_strong(&table_size, &size, 2 * size);
    if ((has_state(fd) || is_internal(fd)) && !process_is_vfork_child()) {
        internal_fd_invalidate(fd);
        untrack_fd(fd, false);
    }
    return fd;
}

bool descriptor_prepare_tracking(int fd)
{
    descriptor_record_open(fd);
    /* If `fd` still has state, this is a vfork() child and the state is its parent's. */
    return fd >= 0 && process.active && !has_several_tables && !is_reentrant_call() &&
           !has_state(fd);
}

void descriptor_disable_rings(int fd)
{
    tracked_socket_disable_rings(fd);
    tracked_sockets_disable_epoll_set(fd);
}

void descriptors_disable_tracking(void)
{
    if (process_is_vfork_child())
        return;
    process.active = false;
    for (int fd = 0; fd < descriptors_get_fd_limit(); fd++)
        descriptor_disable_rings(fd);
}

static bool is_single_threaded(void)
{
    SCOPED_CALL_GUARD;
    struct stat tasks = {};
    /* glibc exports stat() only since 2.33. The directory has two links, and one for each thread.
     */
    REAL(syscall)(SYS_newfstatat, AT_FDCWD, "/proc/self/task", &tasks, 0);
    return tasks.st_nlink == 3;
}

void descriptors_prepare_unshare(void)
{
    if (!process.active || process_is_vfork_child() || is_single_threaded())
        return;
    has_several_tables = true;
    for (int fd = 0; fd < descriptors_get_fd_limit(); fd++)
        descriptor_disable_rings(fd);
    if (!is_reentrant_call())
        fd_reclaim_all();
}

int descriptors_clamp_select_count(int count)
{
    int size = table_size;
    if (count <= size || !internal_fds_exceed(size))
        return count;
    SCOPED_CALL_GUARD;
    bool is_last_open = !is_internal(count - 1) && REAL(fcntl)(count - 1, F_GETFD) >= 0;
    return is_last_open ? count : size;
}

int descriptor_close(int fd)
{
    if (is_internal(fd) && !process_is_vfork_child()) {
        errno = EBADF;
        return -1;
    }
    bool removed = tracked_socket_remove_if_never_attached(fd);
    if (!removed && has_state(fd) && !process_is_vfork_child())
        untrack_fd(fd, true);
    return REAL(close)(fd);
}

static int call_close_range(unsigned first, unsigned last, int flags)
{
    return (int)REAL(syscall)(SYS_close_range, first, last, flags);
}

int descriptor_close_range(unsigned first, unsigned last, int flags)
{
    if (first <= last && (flags & CLOSE_RANGE_UNSHARES) != 0)
        descriptors_prepare_unshare();
    if (first > last || (flags & CLOSE_RANGE_SETS_CLOEXEC) != 0 || process_is_vfork_child())
        return call_close_range(first, last, flags);
    for (unsigned fd = first; fd <= last && fd < (unsigned)descriptors_get_fd_limit(); fd++)
        untrack_fd((int)fd, true);
    for (int internal; (internal = internal_fd_find_in_range(first, last)) >= 0;
         first = (unsigned)internal + 1)
        if ((unsigned)internal > first &&
            call_close_range(first, (unsigned)internal - 1, flags) != 0)
            return -1;
    return first <= last ? call_close_range(first, last, flags) : 0;
}

void descriptor_prepare_dup2(int fd, int target)
{
    if (fd == target)
        return;
    descriptor_disable_rings(fd);
    /* Rings are disabled first, because dup2() may fail and leave `target` open, and because writes
     * to `target` by a vfork() child must not reach its parent's rings. */
    tracked_socket_disable_rings(target);
    if ((!has_state(target) && !is_internal(target)) || process_is_vfork_child())
        return;
    tracked_sockets_disable_epoll_set(target);
    untrack_fd(target, true);
    internal_fd_relocate(target);
}

int descriptor_record_dup(int fd, int copy)
{
    if (copy >= 0 && copy != fd)
        capture_copy_peer_name(fd, descriptor_record_open(copy));
    return copy;
}
