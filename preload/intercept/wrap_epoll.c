/* preload/intercept/wrap_epoll.c: wraps epoll, and merges the events of rings with the kernel's. */
#include "base/deadline.h"
#include "base/memory.h"
#include "base/process.h"
#include "base/real.h"
#include "base/wait_scope.h"
#include "base/yield_spin.h"
#include "socket/descriptor.h"
#include "socket/fd_reclaim.h"
#include "socket/tracked_socket.h"

#include <errno.h>
#include <limits.h>
#include <sys/param.h>

static int track_epoll_fd(int fd)
{
    if (descriptor_prepare_tracking(fd))
        epoll_set_add(fd);
    return fd;
}

WRAP(int, epoll_create, int size)
{
    int fd = -1;
    RETRY_ON_EMFILE(fd, REAL(epoll_create)(size));
    return track_epoll_fd(fd);
}

WRAP(int, epoll_create1, int flags)
{
    int fd = -1;
    RETRY_ON_EMFILE(fd, REAL(epoll_create1)(flags));
    return track_epoll_fd(fd);
}

/* Returns nullptr unless `fd` is a tracked set whose lock this call may acquire. */
static struct epoll_set *find_usable_set(int fd)
{
    struct epoll_set *set = epoll_set_find(fd);
    if (set == nullptr || (!epoll_set_is_disabled(set) && !is_reentrant_call()))
        return set;
    tracked_sockets_disable_epoll_set(fd);
    return nullptr;
}

struct epoll_change {
    int set_fd, operation, fd;
    struct epoll_event *event;
};

static int apply_in_kernel(const struct epoll_change *change)
{
    return REAL(epoll_ctl)(change->set_fd, change->operation, change->fd, change->event);
}

static bool can_track_change(const struct epoll_change *change, const struct epoll_item *item,
                             const struct epoll_set *set)
{
    if (set == nullptr ||
        (epoll_item_get_set(item) != nullptr && epoll_item_get_set(item) != set) ||
        epoll_item_is_in_untracked_set(item))
        return false;
    if (change->operation == EPOLL_CTL_DEL)
        return true;
    return (change->operation == EPOLL_CTL_ADD || change->operation == EPOLL_CTL_MOD) &&
           change->event != nullptr &&
           (change->event->events & (EPOLLEXCLUSIVE | EPOLLWAKEUP)) == 0;
}

static int apply_to_item(const struct epoll_change *change, struct tracked_socket *tracked,
                         struct epoll_set *set)
{
    struct epoll_item *item = &tracked->epoll_item;
    const struct epoll_event *event = change->operation != EPOLL_CTL_DEL ? change->event : nullptr;
    bool is_valid_operation =
        (epoll_item_get_set(item) == nullptr) == (change->operation == EPOLL_CTL_ADD);
    if (is_valid_operation && event != nullptr && (event->events & EPOLLONESHOT) != 0)
        tracked_socket_attach_if_busy(tracked);

    if (app_ring_is_mapped(&tracked->ring)) {
        if (!is_valid_operation) {
            errno = change->operation == EPOLL_CTL_ADD ? EEXIST : ENOENT;
            return -1;
        }
        if (event == nullptr)
            epoll_item_remove(item);
        if (event == nullptr || epoll_item_watch_ring(item, set, change->fd, &tracked->ring, event))
            return 0;
        tracked_socket_detach_rings(tracked);
    }
    int status = apply_in_kernel(change);
    if (status == 0)
        epoll_item_record_kernel_state(item, set, change->fd, event);
    return status;
}

WRAP(int, epoll_ctl, int set_fd, int operation, int fd, struct epoll_event *event)
{
    struct epoll_change change = {
        .set_fd = set_fd, .operation = operation, .fd = fd, .event = event};
    struct epoll_set *set = find_usable_set(set_fd);
    struct tracked_socket *tracked = tracked_socket_lock(fd);
    if (tracked != nullptr) {
        bool is_tracked = can_track_change(&change, &tracked->epoll_item, set);
        int status = is_tracked ? apply_to_item(&change, tracked, set) : 0;
        tracked_socket_unlock(tracked);
        if (is_tracked)
            return status;
    }
    descriptor_disable_rings(fd);
    return apply_in_kernel(&change);
}

/* A wait blocks in the variant that the application called, because the kernel or a seccomp filter
 * may reject the others. */
enum epoll_wait_variant {
    VARIANT_EPOLL_WAIT,
    VARIANT_EPOLL_PWAIT,
    VARIANT_EPOLL_PWAIT2
};

constexpr int STACK_EVENT_COUNT = 64;
constexpr int KERNEL_EVENT_COUNT_MAX = 65536;

struct epoll_wait_call {
    int set_fd, capacity;
    struct epoll_event *events;
    /* The kernel writes here, since the library's own entries must not reach `events`. */
    struct epoll_event *kernel_events;
    int kernel_capacity;
    struct epoll_event stack_events[STACK_EVENT_COUNT];
    struct wait_scope scope;
    uint64_t deadline;
    enum epoll_wait_variant variant;
    const sigset_t *mask;
    struct epoll_wait_state wait_state;
};

static int wait_in_kernel(void *context)
{
    const struct epoll_wait_call *wait = context;
    struct timespec buffer;
    const struct timespec *remaining = deadline_get_remaining(wait->deadline, &buffer);
    if (wait->variant == VARIANT_EPOLL_PWAIT2)
        return REAL(epoll_pwait2)(wait->set_fd, wait->kernel_events, wait->kernel_capacity,
                                  remaining, wait->mask);
    int64_t ms = -1;
    if (remaining != nullptr)
        ms = remaining->tv_sec * 1000 + (remaining->tv_nsec + NS_PER_MS - 1) / NS_PER_MS;
    int timeout_ms = (int)MIN(ms, INT_MAX);
    if (wait->variant == VARIANT_EPOLL_WAIT)
        return REAL(epoll_wait)(wait->set_fd, wait->kernel_events, wait->kernel_capacity,
                                timeout_ms);
    return REAL(epoll_pwait)(wait->set_fd, wait->kernel_events, wait->kernel_capacity, timeout_ms,
                             wait->mask);
}

/* Appends to the first `count` elements of `wait->events`, and returns the new count. */
static int collect_ring_events(struct epoll_wait_call *wait, int count, bool reserve_for_kernel)
{
    struct epoll_wait_state *wait_state = &wait->wait_state;
    count += epoll_wait_collect_events(wait_state, wait->events + count, wait->capacity - count,
                                       reserve_for_kernel);
    /* Locking a socket detaches its closed rings, which moves its item to the kernel's set. */
    for (size_t i = 0; i < wait_state->closed_count; i++) {
        struct tracked_socket *tracked = tracked_socket_lock(wait_state->closed_fds[i]);
        if (tracked != nullptr)
            tracked_socket_unlock(tracked);
    }
    return count;
}

/* Appends the application's part of `kernel_count` kernel events, and returns the new count. */
static int copy_kernel_events(struct epoll_wait_call *wait, int count, int kernel_count)
{
    int kept = epoll_wait_filter_events(&wait->wait_state, wait->kernel_events, kernel_count);
    for (int i = 0; i < kept; i++)
        wait->events[count + i] = wait->kernel_events[i];
    return count + kept;
}

/* Runs on every call, so that busy rings cannot starve timers and listeners in the same set. */
static int add_kernel_events(struct epoll_wait_call *wait, int count)
{
    if (count == wait->capacity)
        return count;
    int saved_errno = errno;
    int kernel_count =
        REAL(epoll_pwait)(wait->set_fd, wait->kernel_events,
                          MIN(wait->capacity - count, wait->kernel_capacity), 0, nullptr);
    errno = saved_errno;
    int total = copy_kernel_events(wait, count, kernel_count);
    /* It may have consumed the wakeup of a blocked thread, which this repeats. */
    if (total - count < kernel_count)
        collect_ring_events(wait, wait->capacity, false);
    return total;
}

static int run_wait_loop(struct epoll_wait_call *wait)
{
    for (;;) {
        int count = collect_ring_events(wait, 0, true);
        bool should_yield = count == 0 && wait->wait_state.has_rings &&
                            yield_spin_should_continue(wait->deadline, wait->mask);
        if (count > 0 || wait->wait_state.deferred_to_kernel || should_yield)
            count = add_kernel_events(wait, count);
        if (count > 0)
            return count;
        if (should_yield) {
            yield_spin_yield_cpu();
            continue;
        }
        if (wait->deadline != 0 && !epoll_wait_arm_wakeup(&wait->wait_state))
            continue;

        int kernel_count = wait_scope_sleep(&wait->scope, wait_in_kernel, wait->deadline, false);
        count = copy_kernel_events(wait, 0, kernel_count);
        if (kernel_count < 0) {
            collect_ring_events(wait, wait->capacity, false);
            return -1;
        }
        count = collect_ring_events(wait, count, false);
        if (count > 0 || (kernel_count == 0 && wait->wait_state.closed_count == 0))
            return count;
    }
}

static void acquire_kernel_events(struct epoll_wait_call *wait)
{
    wait->kernel_capacity = MIN(wait->capacity, KERNEL_EVENT_COUNT_MAX);
    /* A seccomp filter may forbid mmap(). */
    wait->kernel_events =
        wait->capacity > STACK_EVENT_COUNT && process.active
            ? scratch_acquire((size_t)wait->kernel_capacity * sizeof *wait->events)
            : nullptr;
    if (wait->kernel_events != nullptr)
        return;
    wait->kernel_events = wait->stack_events;
    wait->kernel_capacity = MIN(wait->capacity, STACK_EVENT_COUNT);
}

static void release_kernel_events(struct epoll_wait_call *wait)
{
    if (wait->kernel_events != wait->stack_events)
        scratch_release(wait->kernel_events);
}

static void abort_wait(void *context)
{
    struct epoll_wait_call *wait = context;
    collect_ring_events(wait, wait->capacity, false);
    release_kernel_events(wait);
}

static int wait_for_events(int set_fd, struct epoll_event *events, int capacity, uint64_t deadline,
                           enum epoll_wait_variant variant, const sigset_t *mask)
{
    struct epoll_wait_call wait; /* too large to zero on every call */
    wait.set_fd = set_fd;
    wait.events = events;
    wait.capacity = capacity;
    wait.deadline = deadline;
    wait.variant = variant;
    wait.mask = mask;
    wait.kernel_events = events;
    wait.kernel_capacity = capacity;
    if (events == nullptr || capacity <= 0 || (size_t)capacity > INT_MAX / sizeof *events)
        return wait_in_kernel(&wait);
    wait_scope_enter(&wait.scope, abort_wait, &wait);
    acquire_kernel_events(&wait);
    wait.wait_state = epoll_wait_begin(find_usable_set(set_fd));
    int count = run_wait_loop(&wait);
    yield_spin_end_wait(count > 0);
    release_kernel_events(&wait);
    wait_scope_leave(&wait.scope);
    return count;
}

WRAP(int, epoll_pwait, int set_fd, struct epoll_event *events, int capacity, int timeout_ms,
     const sigset_t *mask)
{
    return wait_for_events(set_fd, events, capacity, deadline_from_ms(timeout_ms),
                           VARIANT_EPOLL_PWAIT, mask);
}

WRAP(int, epoll_wait, int set_fd, struct epoll_event *events, int capacity, int timeout_ms)
{
    return wait_for_events(set_fd, events, capacity, deadline_from_ms(timeout_ms),
                           VARIANT_EPOLL_WAIT, nullptr);
}

WRAP(int, epoll_pwait2, int set_fd, struct epoll_event *events, int capacity,
     const struct timespec *timeout, const sigset_t *mask)
{
    if (!is_valid_timeout(timeout))
        return REAL(epoll_pwait2)(set_fd, events, capacity, timeout, mask);
    return wait_for_events(set_fd, events, capacity, deadline_from_timeout(timeout),
                           VARIANT_EPOLL_PWAIT2, mask);
}
