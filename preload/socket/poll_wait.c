#include "socket/poll_wait.h"

#include "base/deadline.h"
#include "base/memory.h"
#include "base/real.h"
#include "base/wait_scope.h"
#include "base/yield_spin.h"
#include "socket/tracked_socket.h"

#include <errno.h>

constexpr short WRITE_EVENTS = POLLOUT | POLLWRNORM;

/* The state of one pollfd during one iteration. */
struct poll_entry {
    struct tracked_socket_handle handle;
    struct app_waiter *waiter; /* registered with its rings, or nullptr */
    bool on_ring;
};

struct poll_wait_state {
    struct pollfd *fds;
    /* A copy of `fds`. A socket on rings is replaced by -1, or by its waiter's pipe, because the
     * kernel rejects more entries than RLIMIT_NOFILE. */
    struct pollfd *kernel_fds;
    struct poll_entry *entries;
    nfds_t count;
    size_t ring_count, kernel_count;
    int ready_ring_count;
    size_t waiter_count;
    struct app_waiter *waiters[RING_NOTIFIERS_MAX];
    uint64_t polled_notifiers; /* bit N is set if `kernel_fds` has the pipe for notifier N */
    uint64_t deadline;
    const sigset_t *mask;
};

bool poll_can_use_kernel(const struct pollfd *fds, nfds_t count)
{
    bool can_use_kernel = true;
    for (nfds_t i = 0; fds != nullptr && i < count; i++) {
        if (epoll_set_find(fds[i].fd) != nullptr)
            tracked_sockets_disable_epoll_set(fds[i].fd);
        can_use_kernel = can_use_kernel && !tracked_socket_is_active(fds[i].fd);
    }
    return can_use_kernel;
}

static struct app_waiter *get_waiter(struct poll_wait_state *state, struct app_notifier *notifier)
{
    for (size_t i = 0; i < state->waiter_count; i++)
        if (state->waiters[i]->notifier == notifier)
            return state->waiters[i];
    struct app_waiter *waiter = app_notifier_acquire_waiter(notifier);
    if (waiter == nullptr)
        return nullptr;
    waiter->bitmap->needs_wakeup = 1;
    state->waiters[state->waiter_count++] = waiter;
    return waiter;
}

/* An entry that requests no events registers as a reader, so that it wakes when the rings close. */
static bool register_waiter(struct app_ring *ring, short events, const struct app_waiter *waiter)
{
    if ((events & WRITE_EVENTS) != 0 && !app_ring_register_waiter(ring, RING_WRITER, waiter))
        return false;
    bool only_writes = (events & WRITE_EVENTS) != 0 && (events & (POLLIN | POLLRDNORM)) == 0;
    return only_writes || app_ring_register_waiter(ring, RING_READER, waiter);
}

/* Returns false if it detached the rings. */
static bool poll_ring(struct poll_wait_state *state, nfds_t i, struct tracked_socket *tracked,
                      bool arm_wakeup)
{
    struct pollfd *fd = &state->fds[i];
    struct app_ring *ring = &tracked->ring;
    bool registered = true;
    if (arm_wakeup) {
        struct app_waiter *waiter = state->entries[i].waiter = get_waiter(state, ring->notifier);
        registered = waiter != nullptr && register_waiter(ring, fd->events, waiter);
    }
    app_notifier_check_liveness(ring->notifier);
    fd->revents = (short)app_ring_poll_events(ring, (unsigned short)fd->events);
    if (registered && !app_ring_is_closed(ring))
        return true;
    tracked_socket_detach_rings(tracked);
    return false;
}

/* Returns the kernel's entry for a socket on rings that is registered with `waiter` or nullptr. */
static struct pollfd make_pipe_entry(struct poll_wait_state *state, const struct app_waiter *waiter)
{
    if (waiter == nullptr)
        return (struct pollfd){.fd = -1};
    uint64_t bit = UINT64_C(1) << app_notifier_get_index(waiter->notifier);
    bool is_polled = (state->polled_notifiers & bit) != 0;
    state->polled_notifiers |= bit;
    return (struct pollfd){.fd = is_polled ? -1 : internal_fd_get(&waiter->pipe), .events = POLLIN};
}

static void begin_iteration(struct poll_wait_state *state, bool arm_wakeup)
{
    state->ring_count = state->kernel_count = state->waiter_count = 0;
    state->ready_ring_count = 0;
    state->polled_notifiers = 0;
    for (nfds_t i = 0; i < state->count; i++) {
        struct pollfd *fd = &state->fds[i];
        struct poll_entry *entry = &state->entries[i];
        struct tracked_socket *tracked = tracked_socket_lock(fd->fd);
        *entry = (struct poll_entry){};
        if (tracked != nullptr && app_ring_is_mapped(&tracked->ring))
            entry->on_ring = poll_ring(state, i, tracked, arm_wakeup);
        if (tracked != nullptr)
            entry->handle = entry->on_ring ? tracked_socket_unlock_for_wait(tracked)
                                           : tracked_socket_begin_kernel_call(tracked);
        state->kernel_fds[i] = entry->on_ring ? make_pipe_entry(state, entry->waiter)
                                              : (struct pollfd){.fd = fd->fd, .events = fd->events};
        state->ring_count += entry->on_ring;
        state->kernel_count += !entry->on_ring && fd->fd >= 0;
        state->ready_ring_count += entry->on_ring && fd->revents != 0;
    }
}

/* `pipe_events` are the `revents` of the kernel's entry. */
static void unregister_waiter(const struct poll_entry *entry, short pipe_events)
{
    if ((pipe_events & POLLIN) != 0)
        app_waiter_drain_pipe(entry->waiter);
    if ((pipe_events & ~POLLIN) != 0)
        app_notifier_mark_dead(entry->waiter->notifier);
    AUTO_UNLOCK struct tracked_socket *tracked = tracked_socket_relock_after_wait(entry->handle);
    if (tracked == nullptr)
        return;
    app_ring_unregister_waiter(&tracked->ring, RING_READER, entry->waiter);
    app_ring_unregister_waiter(&tracked->ring, RING_WRITER, entry->waiter);
}

/* Releases what begin_iteration() acquired, and returns the number of ready descriptors. */
static int end_iteration(struct poll_wait_state *state)
{
    int ready = state->ready_ring_count;
    for (nfds_t i = 0; i < state->count; i++) {
        const struct poll_entry *entry = &state->entries[i];
        if (entry->on_ring && entry->waiter != nullptr)
            unregister_waiter(entry, state->kernel_fds[i].revents);
        if (entry->on_ring)
            continue;
        state->fds[i].revents = state->kernel_fds[i].revents;
        ready += state->fds[i].revents != 0;
        tracked_socket_end_kernel_call(entry->handle, false);
    }
    for (size_t i = 0; i < state->waiter_count; i++)
        app_notifier_release_waiter(state->waiters[i]);
    return ready;
}

/* A wait can be aborted only in ppoll(), and so only within an iteration. */
static void abort_wait(void *context)
{
    struct poll_wait_state *state = context;
    end_iteration(state);
    scratch_release(state->entries);
}

static int sleep_in_ppoll(void *context)
{
    const struct poll_wait_state *state = context;
    struct timespec remaining;
    return REAL(ppoll)(state->kernel_fds, state->count,
                       deadline_get_remaining(state->deadline, &remaining), state->mask);
}

/* Every iteration polls the rings. Wakeups are armed only after one that found no event. */
static int run_poll_loop(struct poll_wait_state *state, struct wait_scope *scope)
{
    static const struct timespec zero_timeout = {};
    for (bool arm_wakeup = false;;) {
        begin_iteration(state, arm_wakeup);
        bool blocks = state->ready_ring_count == 0 &&
                      (arm_wakeup || state->ring_count == 0 || state->deadline == 0);
        bool should_yield = !blocks && state->ready_ring_count == 0 &&
                            yield_spin_should_continue(state->deadline, state->mask);

        int status = 0;
        if (blocks)
            status = wait_scope_sleep(scope, sleep_in_ppoll, state->deadline, false);
        else if ((state->ready_ring_count > 0 || should_yield) && state->kernel_count > 0)
            REAL(ppoll)(state->kernel_fds, state->count, &zero_timeout, nullptr);
        int ready = end_iteration(state);
        if (status < 0)
            return -1;
        if (ready > 0 || (blocks && status == 0))
            return ready;

        if (should_yield)
            yield_spin_yield_cpu();
        arm_wakeup = !blocks && !should_yield;
    }
}

int poll_wait(struct pollfd *fds, nfds_t count, uint64_t deadline, const sigset_t *mask)
{
    struct poll_wait_state state;
    state.fds = fds;
    state.count = count;
    state.deadline = deadline;
    state.mask = mask;
    struct wait_scope scope;
    wait_scope_enter(&scope, abort_wait, &state);
    state.entries = scratch_acquire(count * (sizeof(struct poll_entry) + sizeof *fds));
    if (state.entries == nullptr) {
        wait_scope_leave(&scope);
        errno = ENOMEM;
        return -1;
    }
    state.kernel_fds = (struct pollfd *)(state.entries + count);
    int ready = run_poll_loop(&state, &scope);
    yield_spin_end_wait(ready > 0);
    scratch_release(state.entries);
    wait_scope_leave(&scope);
    return ready;
}
