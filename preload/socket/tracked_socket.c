#include "socket/tracked_socket.h"

#include "base/deadline.h"
#include "base/memory.h"
#include "base/process.h"
#include "base/real.h"

constexpr int RESIDUAL_TIMEOUT_MS = 250;
constexpr int RESIDUAL_POLL_INTERVAL_NS = 20000;

/* A fork() adds holder records to at most this many sockets that have none, at five system calls
 * each. The others get no rings after a later transfer. */
constexpr int FORK_RECORDS_MAX = 16;

static struct fd_table tracked_sockets;

static struct tracked_socket *find_socket(int fd)
{
    return fd_table_find(&tracked_sockets, fd, sizeof(struct tracked_socket));
}

bool tracked_socket_is_active(int fd)
{
    const struct tracked_socket *tracked = find_socket(fd);
    return tracked != nullptr && tracked->state != SOCKET_UNTRACKED;
}

static bool has_blocked_call(const struct tracked_socket *tracked)
{
    return tracked->blocked_calls[RING_READER] != nullptr ||
           tracked->blocked_calls[RING_WRITER] != nullptr;
}

bool tracked_socket_has_state(int fd)
{
    const struct tracked_socket *tracked = find_socket(fd);
    return tracked != nullptr && (tracked->state != SOCKET_UNTRACKED ||
                                  tracked->epoll_item.set != nullptr || has_blocked_call(tracked));
}

int tracked_sockets_get_fd_limit(void)
{
    return tracked_sockets.fd_limit;
}

/* Only the first reason is kept, so an unintercepted write must take precedence over `reason`. */
static void close_rings(struct tracked_socket *tracked, enum ring_reason reason)
{
    struct app_ring *ring = &tracked->ring;
    if (!app_ring_is_closed(ring) && attach_has_missed_write(&tracked->attach, tracked->fd))
        reason = RING_UNINTERCEPTED_WRITE;
    app_ring_close(ring, reason);
}

/* The receive buffer may not hold more than RING_SIZE_MIN bytes. */
static bool has_residual_bytes_arrived(const struct tracked_socket *tracked)
{
    size_t residual_bytes = app_ring_get_unread_bytes(&tracked->ring);
    int unread = 0;
    return residual_bytes == 0 || app_ring_is_flushed(&tracked->ring) ||
           app_notifier_is_dead(tracked->ring.notifier) ||
           REAL(ioctl)(tracked->fd, FIONREAD, &unread) != 0 || (size_t)unread >= residual_bytes ||
           (size_t)unread >= RING_SIZE_MIN;
}

/* The proxy resends unread ring data on the socket. This wait keeps a non-blocking call from
 * finding no data in between. If it expires, the data only arrives late. */
static void wait_for_residual_bytes(struct tracked_socket *tracked)
{
    SCOPED_CALL_GUARD;
    uint64_t deadline_ms = clock_read_coarse_ms() + RESIDUAL_TIMEOUT_MS;
    struct pollfd socket = {.fd = tracked->fd, .events = POLLRDHUP};
    while (socket.revents == 0 && !has_residual_bytes_arrived(tracked)) {
        if (ring_control_is_proxy_paused() || clock_read_coarse_ms() >= deadline_ms) {
            ring_control_record_pause();
            tracked->has_unflushed_data = true;
            return;
        }
        REAL(ppoll)(&socket, 1, &(struct timespec){.tv_nsec = RESIDUAL_POLL_INTERVAL_NS}, nullptr);
    }
}

/* Lock-free. apply_pending_state() completes the transition. */
static void mark_rings_disabled(struct tracked_socket *tracked)
{
    enum tracked_socket_state expected = SOCKET_TRACKED;
    atomic_compare_exchange_strong(&tracked->state, &expected, SOCKET_RINGS_DISABLED);
}

static void detach_rings(struct tracked_socket *tracked)
{
    close_rings(tracked, RING_APPLICATION);
    wait_for_residual_bytes(tracked);
    epoll_item_move_to_kernel(&tracked->epoll_item);
    socket_options_on_detach(&tracked->options, tracked->fd);
    enum ring_reason reason = app_ring_unmap(&tracked->ring);
    process_log_debug("descriptor %d detached from its rings", tracked->fd);
    bool can_reattach = attach_record_close(&tracked->attach, reason);
    if (!socket_owner_set_has_rings(&tracked->owner, false) || !can_reattach)
        mark_rings_disabled(tracked);
}

/* Like the kernel, makes the last close() of a socket with unread data send a reset. If this may
 * not be the last, the data must be in the socket by then. */
static void reset_if_unread(struct tracked_socket *tracked)
{
    const struct linger reset = {.l_onoff = 1};
    SCOPED_CALL_GUARD;
    if (socket_owner_is_inherited(&tracked->owner) || has_blocked_call(tracked))
        wait_for_residual_bytes(tracked);
    else if (app_ring_get_unread_bytes(&tracked->ring) > 0)
        REAL(setsockopt)(tracked->fd, SOL_SOCKET, SO_LINGER, &reset, sizeof reset);
}

/* In the kernel, a blocked call keeps its socket open after close(). */
static void unlink_blocked_calls(struct tracked_socket *tracked, bool is_open)
{
    SCOPED_CALL_GUARD;
    for (size_t role = 0; role < RING_ROLE_COUNT; role++) {
        struct app_waiter *waiter = atomic_exchange(&tracked->blocked_calls[role], nullptr);
        if (waiter != nullptr && is_open)
            internal_fd_duplicate(&waiter->socket_copy, tracked->fd);
    }
}

static void clear_socket_state(struct tracked_socket *tracked, bool is_open)
{
    epoll_item_remove(&tracked->epoll_item);
    if (app_ring_is_mapped(&tracked->ring)) {
        if (is_open && tracked->state == SOCKET_TRACKED) {
            close_rings(tracked, RING_CLOSING);
            reset_if_unread(tracked);
        }
        app_ring_close(&tracked->ring, RING_CLOSING);
        app_ring_unmap(&tracked->ring);
        socket_owner_set_has_rings(&tracked->owner, false);
    }
    if (is_open && tracked->state == SOCKET_TRACKED)
        socket_holders_prepare_close(&tracked->holders, tracked->fd);
    app_ring_unmap_inherited(&tracked->ring);
    socket_owner_deinit(&tracked->owner);
    if (has_blocked_call(tracked))
        unlink_blocked_calls(tracked, is_open);
    tracked->generation++;
    tracked->kernel_call_count = 0;
    atomic_store_explicit(&tracked->state, SOCKET_UNTRACKED, memory_order_release);
}

/* The rings of another process must be closed before this one writes to the socket. Only the proxy
 * can close those that this process has not inherited, so then no timeout is safe. */
static void mark_shared(struct tracked_socket *tracked)
{
    if (!socket_owner_mark_shared(&tracked->owner))
        return;
    bool is_closed =
        socket_owner_has_current_rings(&tracked->owner) && app_ring_close_inherited(&tracked->ring);
    tracked->has_unflushed_data = !attach_evict_rings(&tracked->attach, tracked->fd, !is_closed);
}

static void leave_fork_owners(struct tracked_socket *tracked)
{
    mark_shared(tracked);
    app_ring_unmap_inherited(&tracked->ring);
    socket_owner_deinit(&tracked->owner);
}

/* Completes changes that a signal handler, another process or the proxy made without the lock. */
static void apply_pending_state(struct tracked_socket *tracked)
{
    if (tracked->state == SOCKET_CLOSED)
        clear_socket_state(tracked, false);
    if (app_ring_is_mapped(&tracked->ring) &&
        (tracked->state == SOCKET_RINGS_DISABLED || app_ring_is_closed(&tracked->ring)))
        detach_rings(tracked);
    if (tracked->state != SOCKET_RINGS_DISABLED)
        return;
    socket_holders_mark_unknown(&tracked->holders, tracked->fd);
    leave_fork_owners(tracked);
    tracked->state = SOCKET_UNTRACKED;
}

static void disable_rings_without_lock(struct tracked_socket *tracked)
{
    mappings_pin();
    mark_rings_disabled(tracked);
    socket_holders_mark_unknown(&tracked->holders, tracked->fd);
    app_ring_close(&tracked->ring, RING_APPLICATION);
    mark_shared(tracked);
    mappings_unpin();
}

static void disable_rings(struct tracked_socket *tracked)
{
    mark_rings_disabled(tracked);
    apply_pending_state(tracked);
}

struct tracked_socket *tracked_socket_lock(int fd)
{
    struct tracked_socket *tracked = find_socket(fd);
    if (tracked == nullptr || tracked->state == SOCKET_UNTRACKED)
        return nullptr;
    if (is_reentrant_call()) {
        disable_rings_without_lock(tracked);
        return nullptr;
    }
    spinlock_acquire(&tracked->lock);
    if (socket_owner_is_inherited(&tracked->owner) && !socket_owner_acquire(&tracked->owner)) {
        app_ring_set_cause(&tracked->ring, RING_CAUSE_FORKED);
        disable_rings(tracked);
    }
    if (tracked->state != SOCKET_TRACKED ||
        (app_ring_is_mapped(&tracked->ring) && app_ring_is_closed(&tracked->ring)))
        apply_pending_state(tracked);
    if (tracked->state == SOCKET_TRACKED)
        return tracked;
    tracked_socket_unlock(tracked);
    return nullptr;
}

void tracked_socket_disable_rings(int fd)
{
    if (!tracked_socket_is_active(fd))
        return;
    struct tracked_socket *tracked = find_socket(fd);
    if (is_reentrant_call() || process_is_vfork_child()) {
        disable_rings_without_lock(tracked);
        return;
    }
    SCOPED_LOCK(&tracked->lock);
    disable_rings(tracked);
}

static void disable_rings_for_shutdown(int fd)
{
    AUTO_UNLOCK struct tracked_socket *tracked = tracked_socket_lock(fd);
    if (tracked == nullptr)
        return;
    if (app_ring_is_mapped(&tracked->ring))
        close_rings(tracked, RING_CLOSING);
    disable_rings(tracked);
}

void tracked_socket_prepare_shutdown(int fd, int how)
{
    disable_rings_for_shutdown(fd);
    /* After SHUT_RD, a socket reports end of file instead of waiting for data. */
    struct tracked_socket *tracked = find_socket(fd);
    if (how != SHUT_WR && tracked != nullptr && process.active &&
        atomic_exchange(&tracked->has_unflushed_data, false))
        attach_evict_rings(&tracked->attach, fd, true);
}

void tracked_socket_remove(int fd, bool is_open)
{
    if (!tracked_socket_has_state(fd))
        return;
    struct tracked_socket *tracked = find_socket(fd);
    if (is_reentrant_call()) {
        mappings_pin();
        tracked->state = SOCKET_CLOSED;
        app_ring_close(&tracked->ring, RING_CLOSING);
        mappings_unpin();
        return;
    }
    SCOPED_LOCK(&tracked->lock);
    clear_socket_state(tracked, is_open);
}

bool tracked_socket_remove_if_never_attached(int fd)
{
    if (!tracked_socket_is_active(fd) || is_reentrant_call())
        return false;
    struct tracked_socket *tracked = find_socket(fd);
    /* In the child of a raw clone(), no thread would ever release a lock that is held now. */
    if (tracked->lock.held || epoll_item_is_set_locked(&tracked->epoll_item))
        return false;
    SCOPED_LOCK(&tracked->lock);
    bool removable = attach_was_never_attempted(&tracked->attach) &&
                     !socket_owner_is_inherited(&tracked->owner) && !tracked->holders.has_records;
    if (removable)
        clear_socket_state(tracked, true);
    return removable;
}

static struct tracked_socket *create_socket(int fd)
{
    /* stdio uses descriptors 0 to 2 through internal calls that cannot be intercepted. */
    return fd > STDERR_FILENO
               ? fd_table_get_or_create(&tracked_sockets, fd, sizeof(struct tracked_socket))
               : nullptr;
}

static void add_socket(int fd, bool accepted, enum ring_cause transfer_cause)
{
    struct tracked_socket *tracked = create_socket(fd);
    if (tracked == nullptr)
        return;
    SCOPED_LOCK(&tracked->lock);
    clear_socket_state(tracked, false);
    tracked->fd = fd;
    atomic_store_explicit(&tracked->has_unflushed_data, false, memory_order_relaxed);
    tracked->attach = (struct attach_state){.accepted = accepted, .transfer_cause = transfer_cause};
    tracked->holders =
        (struct socket_holders){.has_records = transfer_cause != RING_CAUSE_UNSPECIFIED};
    atomic_store_explicit(&tracked->state, SOCKET_TRACKED, memory_order_release);
}

void tracked_socket_add(int fd, bool accepted)
{
    add_socket(fd, accepted, RING_CAUSE_UNSPECIFIED);
}

static enum ring_cause get_transfer_cause(struct socket_recipient recipient)
{
    return recipient.kind == RECIPIENT_UNIX_SOCKET ? RING_CAUSE_PASSED : RING_CAUSE_INHERITED;
}

bool tracked_socket_add_transferred(int fd, struct socket_recipient recipient)
{
    bool accepted = false;
    if (create_socket(fd) == nullptr || !socket_holders_redeem_token(fd, recipient, &accepted))
        return false;
    add_socket(fd, accepted, get_transfer_cause(recipient));
    return true;
}

/* Under mappings_pin() it needs no lock. */
static bool begin_transfer(struct tracked_socket *tracked, struct socket_recipient recipient)
{
    if (tracked->state != SOCKET_TRACKED ||
        !socket_holders_add_token(&tracked->holders, tracked->fd, recipient,
                                  tracked->attach.accepted))
        return false;
    tracked->attach.transfer_cause = get_transfer_cause(recipient);
    app_ring_set_cause(&tracked->ring, get_transfer_cause(recipient));
    return true;
}

static bool transfer_in_vfork_child(struct tracked_socket *tracked,
                                    struct socket_recipient recipient)
{
    mappings_pin();
    bool has_token = begin_transfer(tracked, recipient);
    app_ring_close(&tracked->ring, RING_APPLICATION);
    mark_shared(tracked);
    mappings_unpin();
    return has_token;
}

static bool transfer_with_lock(struct tracked_socket *tracked, struct socket_recipient recipient)
{
    SCOPED_LOCK(&tracked->lock);
    if (!begin_transfer(tracked, recipient))
        return false;
    if (app_ring_is_mapped(&tracked->ring))
        tracked_socket_detach_rings(tracked);
    leave_fork_owners(tracked);
    /* The recipient cannot know that data is still to come, and may call shutdown(). */
    if (atomic_exchange(&tracked->has_unflushed_data, false))
        attach_evict_rings(&tracked->attach, tracked->fd, true);
    return true;
}

void tracked_socket_prepare_transfer(int fd, struct socket_recipient recipient)
{
    if (!tracked_socket_is_active(fd))
        return;
    auto transfer = process_is_vfork_child() ? transfer_in_vfork_child : transfer_with_lock;
    if (is_reentrant_call() || !transfer(find_socket(fd), recipient))
        tracked_socket_disable_rings(fd);
}

void tracked_socket_detach_rings(struct tracked_socket *tracked)
{
    close_rings(tracked, RING_APPLICATION);
    apply_pending_state(tracked);
}

void tracked_sockets_detach_all(void)
{
    for (int fd = 0; fd < tracked_sockets.fd_limit; fd++) {
        struct tracked_socket *tracked = find_socket(fd);
        if (tracked == nullptr || !app_ring_is_mapped(&tracked->ring))
            continue;
        SCOPED_LOCK(&tracked->lock);
        if (app_ring_is_mapped(&tracked->ring))
            tracked_socket_detach_rings(tracked);
    }
}

static bool acquire_rings(struct tracked_socket *tracked)
{
    enum attach_result result = ATTACH_DENIED;
    app_ring_unmap_inherited(&tracked->ring);
    if (!epoll_item_is_in_untracked_set(&tracked->epoll_item) &&
        socket_owner_set_has_rings(&tracked->owner, true))
        result = attach_request_rings(&tracked->attach, &tracked->ring, tracked->fd);
    if (result == ATTACH_DONE)
        socket_options_on_attach(&tracked->options, tracked->fd);
    else
        socket_owner_set_has_rings(&tracked->owner, false);

    /* A signal handler or another process may have used the socket during the request. */
    if (result == ATTACH_DENIED || tracked->state != SOCKET_TRACKED ||
        !socket_owner_acquire(&tracked->owner))
        disable_rings(tracked);
    else if (app_ring_is_mapped(&tracked->ring) && attach_is_transferred(&tracked->attach))
        tracked_socket_detach_rings(tracked);
    return app_ring_is_mapped(&tracked->ring);
}

void tracked_socket_attach_if_busy(struct tracked_socket *tracked)
{
    if (!attach_has_reached_threshold(&tracked->attach) || tracked->kernel_call_count > 0 ||
        tracked->state != SOCKET_TRACKED || app_ring_is_mapped(&tracked->ring))
        return;
    SCOPED_CALL_GUARD;
    if (attach_check_exclusive(&tracked->attach, &tracked->holders, tracked->fd) &&
        acquire_rings(tracked) &&
        !epoll_item_move_to_user_space(&tracked->epoll_item, &tracked->ring))
        tracked_socket_detach_rings(tracked);
}

struct tracked_socket_handle tracked_socket_unlock_for_wait(struct tracked_socket *tracked)
{
    struct tracked_socket_handle handle = {.tracked = tracked, .generation = tracked->generation};
    tracked_socket_unlock(tracked);
    return handle;
}

struct tracked_socket *tracked_socket_relock_after_wait(struct tracked_socket_handle handle)
{
    spinlock_acquire(&handle.tracked->lock);
    if (handle.tracked->generation == handle.generation)
        return handle.tracked;
    tracked_socket_unlock(handle.tracked);
    return nullptr;
}

struct tracked_socket_handle tracked_socket_begin_kernel_call(struct tracked_socket *tracked)
{
    tracked->kernel_call_count++;
    return tracked_socket_unlock_for_wait(tracked);
}

void tracked_socket_end_kernel_call(struct tracked_socket_handle handle, bool transferred)
{
    AUTO_UNLOCK struct tracked_socket *tracked =
        handle.tracked != nullptr ? tracked_socket_relock_after_wait(handle) : nullptr;
    if (tracked == nullptr)
        return;
    tracked->kernel_call_count -= tracked->kernel_call_count > 0;
    if (transferred && !attach_has_reached_threshold(&tracked->attach))
        tracked->attach.call_count++;
    const struct epoll_item *item = &tracked->epoll_item;
    if (epoll_item_get_set(item) == nullptr || (item->event.events & EPOLLONESHOT) == 0)
        tracked_socket_attach_if_busy(tracked);
}

void tracked_sockets_disable_epoll_set(int set_fd)
{
    struct epoll_set *set = epoll_set_find(set_fd);
    epoll_set_disable(set_fd);
    if (set == nullptr || is_reentrant_call() || process_is_vfork_child())
        return;
    for (int fd = 0; fd < tracked_sockets.fd_limit; fd++) {
        struct tracked_socket *tracked = find_socket(fd);
        if (tracked == nullptr || tracked->epoll_item.set != set)
            continue;
        SCOPED_LOCK(&tracked->lock);
        if (epoll_item_get_set(&tracked->epoll_item) == set) {
            disable_rings(tracked);
            epoll_item_move_to_kernel(&tracked->epoll_item); /* if inherited through fork() */
        }
    }
    epoll_set_remove(set_fd);
}

static void add_fork_tokens(void)
{
    struct socket_recipient child = {.kind = RECIPIENT_FORKED, .id = (uint32_t)process.pid};
    int new_record_count = 0;
    for (int fd = 0; fd < tracked_sockets.fd_limit; fd++) {
        if (!tracked_socket_is_active(fd))
            continue;
        struct tracked_socket *tracked = find_socket(fd);
        struct socket_holders *holders = &tracked->holders;
        if (is_reentrant_call()) {
            socket_holders_mark_unknown(holders, fd);
            continue;
        }
        SCOPED_LOCK(&tracked->lock);
        bool can_record = tracked->state == SOCKET_TRACKED &&
                          (holders->has_records || new_record_count++ < FORK_RECORDS_MAX);
        if (!can_record || !socket_holders_add_token(holders, fd, child, tracked->attach.accepted))
            socket_holders_mark_unknown(holders, fd);
    }
}

void tracked_sockets_prepare_fork(void)
{
    add_fork_tokens();
    int fd_limit = tracked_sockets.fd_limit;
    struct socket_owner_table *table = nullptr;
    for (int fd = 0; fd < fd_limit; fd++) {
        if (!tracked_socket_is_active(fd) || socket_owner_is_inherited(&find_socket(fd)->owner))
            continue;
        if (table == nullptr && !is_reentrant_call())
            table = socket_owner_table_new(fd_limit);
        if (table == nullptr) {
            tracked_socket_disable_rings(fd);
            continue;
        }
        struct tracked_socket *tracked = find_socket(fd);
        SCOPED_LOCK(&tracked->lock);
        if (tracked->state == SOCKET_TRACKED && !socket_owner_is_inherited(&tracked->owner))
            socket_owner_init(&tracked->owner, table, fd, app_ring_is_mapped(&tracked->ring));
    }
    if (table != nullptr)
        socket_owner_table_unref(table);
}

/* Writes only the fields that change, to avoid copy-on-write faults. */
void tracked_sockets_reset_after_fork(void)
{
    attach_reset_after_fork();
    for (int fd = 0; fd < tracked_sockets.fd_limit; fd++) {
        struct tracked_socket *tracked = find_socket(fd);
        if (tracked == nullptr)
            continue;
        if (tracked->lock.held)
            tracked->lock.held = false;
        if (tracked->kernel_call_count > 0)
            tracked->kernel_call_count = 0;
        if (has_blocked_call(tracked))
            unlink_blocked_calls(tracked, false);
        if (app_ring_is_mapped(&tracked->ring))
            tracked->has_unflushed_data = true;
        app_ring_reset_after_fork(&tracked->ring);
        if (tracked->state == SOCKET_TRACKED)
            socket_holders_reset_after_fork(&tracked->holders, fd);
        /* Another thread created the socket after tracked_sockets_prepare_fork(). */
        if (tracked->state == SOCKET_TRACKED && !socket_owner_is_inherited(&tracked->owner))
            tracked->state = SOCKET_RINGS_DISABLED;
    }
}
