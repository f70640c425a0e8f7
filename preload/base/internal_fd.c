#include "base/internal_fd.h"

#include "base/fd_placement.h"
#include "base/lock.h"
#include "base/memory.h"
#include "base/real.h"

#include <limits.h>
#include <sys/eventfd.h>

typedef struct internal_fd *_Atomic internal_fd_entry;

static struct fd_table internal_fds;

static atomic_int lowest_fd_bound = INT_MAX; /* no internal descriptor is lower */
static atomic_uint reclaiming_count, close_count;

static bool is_internal(int fd)
{
    internal_fd_entry *entry = fd_table_find(&internal_fds, fd, sizeof *entry);
    return entry != nullptr && *entry != nullptr;
}

bool internal_fd_duplicate(struct internal_fd *internal, int fd)
{
    int copy = fd_placement_duplicate(fd, is_internal);
    internal_fd_entry *entry = fd_table_get_or_create(&internal_fds, copy, sizeof *entry);
    if (entry != nullptr)
        *entry = internal;
    else if (copy >= 0)
        REAL(close)(copy);
    internal->fd_plus_one = entry != nullptr ? copy + 1 : 0;
    int bound = lowest_fd_bound;
    while (entry != nullptr && copy < bound &&
           !atomic_compare_exchange_weak(&lowest_fd_bound, &bound, copy))
        continue;
    return entry != nullptr;
}

static struct internal_fd *remove_entry(int fd)
{
    internal_fd_entry *entry = fd_table_find(&internal_fds, fd, sizeof *entry);
    return entry != nullptr && *entry != nullptr ? atomic_exchange(entry, nullptr) : nullptr;
}

bool internal_fd_adopt(struct internal_fd *internal, int fd)
{
    if (fd < 0)
        return false;
    bool stored = internal_fd_duplicate(internal, fd);
    REAL(close)(fd);
    return stored;
}

void internal_fd_close(struct internal_fd *internal)
{
    int fd = atomic_exchange(&internal->fd_plus_one, 0) - 1;
    if (remove_entry(fd) == nullptr)
        return;
    REAL(close)(fd);
    close_count++;
}

int internal_fd_find_in_range(unsigned first, unsigned last)
{
    for (unsigned fd = first; fd <= last && fd < (unsigned)internal_fds.fd_limit; fd++) {
        internal_fd_entry *entry = fd_table_find(&internal_fds, (int)fd, sizeof *entry);
        if (entry == nullptr)
            fd |= FD_TABLE_CHUNK_ENTRIES - 1;
        else if (*entry != nullptr)
            return (int)fd;
    }
    return -1;
}

static bool is_open_in_application(int fd)
{
    return !is_internal(fd) && REAL(fcntl)(fd, F_GETFD) >= 0;
}

/* The kernel allocates in ascending order, so two samples show whether the table is nearly full. */
bool internal_fds_allow_request(void)
{
    int limit = fd_placement_get_limit();
    int sample = limit - 1 - fd_placement_get_margin(limit);
    return reclaiming_count == 0 &&
           !(is_open_in_application(sample) && is_open_in_application(sample - 1));
}

bool internal_fds_have_capacity(void)
{
    int lowest_free = internal_fds_allow_request() ? REAL(eventfd)(0, EFD_CLOEXEC) : -1;
    if (lowest_free < 0)
        return false;
    int next = fd_placement_duplicate(lowest_free, is_internal);
    REAL(close)(lowest_free);
    if (next < 0)
        return false;
    REAL(close)(next);
    int limit = fd_placement_get_limit();
    return next >= limit || next - lowest_free > 2 * fd_placement_get_margin(limit);
}

bool internal_fds_are_near(int fd)
{
    int bound = lowest_fd_bound;
    if (fd < bound - FD_MARGIN_MAX)
        return false;
    /* After EMFILE the search is complete, since a concurrent update can leave the bound too high.
     */
    int lowest = internal_fd_find_in_range(fd == INT_MAX ? 0 : (unsigned)bound, INT_MAX);
    atomic_compare_exchange_strong(&lowest_fd_bound, &bound, lowest >= 0 ? lowest : INT_MAX);
    if (lowest < 0)
        return false;
    int limit = fd_placement_get_limit();
    return lowest < limit && fd >= lowest - 1 - fd_placement_get_margin(limit);
}

void internal_fds_set_reclaiming(bool is_reclaiming)
{
    reclaiming_count += is_reclaiming ? 1 : UINT_MAX;
}

unsigned internal_fds_get_close_count(void)
{
    return close_count;
}

bool internal_fds_exceed(int fd_count)
{
    return internal_fds.fd_limit > fd_count;
}

void internal_fds_reset_after_fork(void)
{
    reclaiming_count = 0;
    fd_placement_reset_after_fork();
}

void internal_fd_relocate(int fd)
{
    struct internal_fd *internal = remove_entry(fd);
    if (internal == nullptr)
        return;
    SCOPED_CALL_GUARD;
    internal_fd_adopt(internal, fd);
}

void internal_fd_invalidate(int fd)
{
    struct internal_fd *internal = remove_entry(fd);
    if (internal != nullptr)
        internal->fd_plus_one = 0;
}
