#include "ring/app_notifier.h"

#include "base/deadline.h"
#include "base/lock.h"
#include "base/real.h"

#include <errno.h>
#include <sys/eventfd.h>
#include <sys/mman.h>

constexpr int LIVENESS_INTERVAL_MS = 8;

struct app_notifier {
    struct ring_notifier_memory *_Atomic memory; /* nullptr while this struct is unused */
    _Atomic uint64_t checked_at_ms;
    struct internal_fd wakeup_fd;
    struct internal_fd control_fd; /* a hangup on it signals that the other process has exited */
    uint64_t id;
    atomic_bool dead;

    struct spinlock lock; /* protects the fields below */
    unsigned ref_count;
    struct ring_control_target control_target;
    struct app_waiter *free_waiters;
};

static struct app_notifier notifiers[RING_NOTIFIERS_MAX];
static struct app_waiter waiters[RING_NOTIFIERS_MAX][RING_WAITERS_MAX];

unsigned app_notifier_get_index(const struct app_notifier *notifier)
{
    return (unsigned)(notifier - notifiers);
}

static void destroy_notifier(struct app_notifier *notifier)
{
    SCOPED_CALL_GUARD;
    for (size_t i = 0; i < RING_WAITERS_MAX; i++) {
        struct app_waiter *waiter = &waiters[app_notifier_get_index(notifier)][i];
        if (internal_fd_get(&waiter->pipe) >= 0)
            internal_fd_close(&waiter->pipe);
        if (internal_fd_get(&waiter->socket_copy) >= 0)
            internal_fd_close(&waiter->socket_copy);
    }
    internal_fd_close(&notifier->wakeup_fd);
    internal_fd_close(&notifier->control_fd);
    munmap(notifier->memory, sizeof *notifier->memory);
    notifier->free_waiters = nullptr;
    notifier->ref_count = 0;
    notifier->memory = nullptr;
}

static bool ref_if_alive(struct app_notifier *notifier)
{
    if (notifier->memory == nullptr)
        return false;
    spinlock_acquire(&notifier->lock);
    bool is_mapped = notifier->memory != nullptr;
    notifier->ref_count += is_mapped;
    spinlock_release(&notifier->lock);
    if (!is_mapped)
        return false;
    app_notifier_check_liveness(notifier);
    if (!notifier->dead)
        return true;
    app_notifier_unref(notifier);
    return false;
}

void app_notifier_unref(struct app_notifier *notifier)
{
    SCOPED_LOCK(&notifier->lock);
    if (--notifier->ref_count == 0 && notifier->dead)
        destroy_notifier(notifier);
}

bool app_notifiers_fill_request(struct ring_request *request)
{
    for (struct app_notifier *notifier = notifiers; notifier < notifiers + RING_NOTIFIERS_MAX;
         notifier++) {
        if (ref_if_alive(notifier)) {
            request->notifier_ids[request->notifier_count++] = notifier->id;
            app_notifier_unref(notifier);
        }
    }
    return request->notifier_count > 0 ? internal_fds_allow_request()
                                       : internal_fds_have_capacity();
}

void app_notifiers_retire_all(void)
{
    for (struct app_notifier *notifier = notifiers; notifier < notifiers + RING_NOTIFIERS_MAX;
         notifier++) {
        if (ref_if_alive(notifier)) {
            notifier->dead = true;
            app_notifier_unref(notifier);
        }
    }
}

static bool adopt_fd(struct internal_fd *internal, int *fd)
{
    int received_fd = *fd;
    *fd = -1;
    return internal_fd_adopt(internal, received_fd);
}

static bool init_notifier(struct app_notifier *notifier, struct ring_control_call *call)
{
    void *memory = mmap(nullptr, sizeof *notifier->memory, PROT_READ | PROT_WRITE, MAP_SHARED,
                        call->received_fds[RING_FD_NOTIFIER], 0);
    if (memory == MAP_FAILED)
        return false;
    SCOPED_LOCK(&notifier->lock);
    notifier->id = call->reply.notifier_id;
    notifier->dead = false;
    notifier->ref_count = 1;
    notifier->memory = memory;
    bool has_wakeup_fd = adopt_fd(&notifier->wakeup_fd, &call->received_fds[RING_FD_WAKEUP]);
    bool has_control_fd = adopt_fd(&notifier->control_fd, &call->control_fd);
    if (!has_wakeup_fd || !has_control_fd)
        destroy_notifier(notifier);
    return has_wakeup_fd && has_control_fd;
}

struct app_notifier *app_notifier_from_reply(struct ring_control_call *call)
{
    bool is_new = call->received_fds[RING_FD_NOTIFIER] >= 0;
    for (struct app_notifier *notifier = notifiers; notifier < notifiers + RING_NOTIFIERS_MAX;
         notifier++) {
        if (is_new ? notifier->memory != nullptr : notifier->id != call->reply.notifier_id)
            continue;
        if (!(is_new ? init_notifier(notifier, call) : ref_if_alive(notifier)))
            return nullptr;
        /* A reload of the proxy may have closed the control socket that was stored earlier. */
        SCOPED_LOCK(&notifier->lock);
        notifier->control_target = call->target;
        return notifier;
    }
    return nullptr;
}

bool app_notifier_is_dead(const struct app_notifier *notifier)
{
    return notifier->dead;
}

void app_notifier_mark_dead(struct app_notifier *notifier)
{
    notifier->dead = true;
}

void app_notifier_check_liveness(struct app_notifier *notifier)
{
    uint64_t now_ms = clock_read_coarse_ms();
    if (now_ms - notifier->checked_at_ms < LIVENESS_INTERVAL_MS)
        return;
    notifier->checked_at_ms = now_ms;
    SCOPED_CALL_GUARD;
    struct pollfd control = {.fd = internal_fd_get(&notifier->control_fd), .events = POLLIN};
    if (control.fd < 0 || REAL(poll)(&control, 1, 0) > 0)
        notifier->dead = true;
}

void app_notifier_wake_worker(struct app_notifier *notifier, uint32_t ring_index)
{
    struct ready_bitmap *bitmap = &notifier->memory->worker;
    ready_bitmap_mark(bitmap, ring_index);
    if (!ready_bitmap_claim_wakeup(bitmap))
        return;
    SCOPED_CALL_GUARD;
    if (eventfd_write(internal_fd_get(&notifier->wakeup_fd), 1) != 0)
        notifier->dead = true;
}

static struct app_waiter *request_waiter(struct app_notifier *notifier,
                                         struct ring_control_target control_target)
{
    SCOPED_CALL_GUARD;
    if (!internal_fds_have_capacity())
        return nullptr;
    struct ring_control_call call = {
        .target = control_target,
        .request = {.kind = RING_ADD_WAITER, .notifier_count = 1, .notifier_ids = {notifier->id}},
        .socket_fd = -1};
    struct app_waiter *waiter = nullptr;
    if (ring_control_send_request(&call) == RING_CONTROL_OK && call.reply.status == RING_GRANTED &&
        call.reply.waiter_index < RING_WAITERS_MAX) {
        waiter = &waiters[app_notifier_get_index(notifier)][call.reply.waiter_index];
        waiter->notifier = notifier;
        waiter->index = call.reply.waiter_index;
        waiter->bitmap = &notifier->memory->waiters[waiter->index];
        waiter = adopt_fd(&waiter->pipe, &call.received_fds[0]) ? waiter : nullptr;
    }
    ring_control_close_call(&call);
    return waiter;
}

struct app_waiter *app_notifier_acquire_waiter(struct app_notifier *notifier)
{
    spinlock_acquire(&notifier->lock);
    struct app_waiter *waiter = notifier->free_waiters;
    struct ring_control_target control_target = notifier->control_target;
    if (waiter != nullptr)
        notifier->free_waiters = waiter->next_free;
    notifier->ref_count++;
    spinlock_release(&notifier->lock);

    if (waiter == nullptr)
        waiter = request_waiter(notifier, control_target);
    if (waiter == nullptr)
        app_notifier_unref(notifier);
    return waiter;
}

void app_notifier_release_waiter(struct app_waiter *waiter)
{
    struct app_notifier *notifier = waiter->notifier;
    if (internal_fd_get(&waiter->socket_copy) >= 0) {
        SCOPED_CALL_GUARD;
        internal_fd_close(&waiter->socket_copy);
    }
    atomic_store_explicit(&waiter->bitmap->needs_wakeup, 0, memory_order_relaxed);
    spinlock_acquire(&notifier->lock);
    waiter->next_free = notifier->free_waiters;
    notifier->free_waiters = waiter;
    spinlock_release(&notifier->lock);
    app_notifier_unref(notifier);
}

/* Returns 0 or EINTR. */
static int read_pipe(struct app_waiter *waiter)
{
    char wakeups[512];
    ssize_t len = REAL(read)(internal_fd_get(&waiter->pipe), wakeups, sizeof wakeups);
    if (len < 0 && errno == EINTR)
        return EINTR;
    if (len == 0 || (len < 0 && errno != EAGAIN))
        waiter->notifier->dead = true;
    return 0;
}

int app_waiter_wait(struct app_waiter *waiter, uint64_t deadline, bool restartable)
{
    struct pollfd pipe = {.fd = internal_fd_get(&waiter->pipe), .events = POLLIN};
    if (pipe.fd >= 0 && (deadline != NO_DEADLINE || !restartable)) {
        struct timespec remaining;
        int ready = REAL(ppoll)(&pipe, 1, deadline_get_remaining(deadline, &remaining), nullptr);
        if (ready <= 0)
            return ready == 0 ? EAGAIN : errno;
    }
    return read_pipe(waiter);
}

void app_waiter_drain_pipe(struct app_waiter *waiter)
{
    SCOPED_CALL_GUARD;
    read_pipe(waiter);
}

void app_notifiers_reset_after_fork(void)
{
    internal_fds_reset_after_fork();
    for (struct app_notifier *notifier = notifiers; notifier < notifiers + RING_NOTIFIERS_MAX;
         notifier++) {
        if (notifier->lock.held)
            notifier->lock.held = false;
        if (notifier->memory != nullptr)
            destroy_notifier(notifier);
    }
}
