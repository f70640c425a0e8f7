/* preload/socket/tracked_socket.h: the state of each TCP socket that the application created or
 * accepted, with or without rings. Safe in any thread or signal handler unless noted otherwise. All
 * functions preserve errno, and ignore descriptors that are not tracked. */
#pragma once
#include "base/lock.h"
#include "socket/attach.h"
#include "socket/epoll_set.h"
#include "socket/socket_options.h"
#include "socket/socket_owner.h"

enum tracked_socket_state : uint8_t {
    SOCKET_UNTRACKED,
    SOCKET_TRACKED,
    /* These two can be set without the lock. The next holder of the lock cleans up, and sets
     * SOCKET_UNTRACKED. */
    SOCKET_RINGS_DISABLED,
    SOCKET_CLOSED
};

struct tracked_socket {
    struct spinlock lock; /* protects all fields but `state` */
    _Atomic enum tracked_socket_state state;
    /* The proxy may not have moved the unread data of closed rings to the socket yet. It outlives
     * the tracking of the socket, and needs no lock. */
    atomic_bool has_unflushed_data;
    int fd;
    uint32_t generation;        /* incremented when the socket is closed */
    unsigned kernel_call_count; /* system calls in progress, which prevent attaching */
    /* For each role, the waiter of the read or write that is blocked on the rings, or nullptr. */
    struct app_waiter *_Atomic blocked_calls[RING_ROLE_COUNT];
    struct app_ring ring;
    struct socket_options options;
    struct socket_owner owner;
    struct socket_holders holders;
    struct epoll_item epoll_item;
    struct attach_state attach;
};

/* Must not be called if is_reentrant_call(). */
void tracked_socket_add(int fd, bool accepted);

/* Like tracked_socket_add(), for a descriptor that this process got as `recipient`. Returns false,
 * and does not track it, unless the sender's library has left a token. */
bool tracked_socket_add_transferred(int fd, struct socket_recipient recipient);

/* Call it before `recipient` gets `fd`. The socket leaves its rings until only one process has it
 * open. */
void tracked_socket_prepare_transfer(int fd, struct socket_recipient recipient);

/* Call it just before `fd` is closed, or afterwards with `is_open` false. */
void tracked_socket_remove(int fd, bool is_open);

/* Removes `fd` only if it has transferred data but never requested rings, and returns whether it
 * did. In a vfork() child that only denies the parent rings, so no getpid() check is needed. */
bool tracked_socket_remove_if_never_attached(int fd);

/* Moves `fd` to the kernel permanently, before a use that cannot be intercepted. */
void tracked_socket_disable_rings(int fd);

/* Does the same before shutdown(), with RING_CLOSING as the reason. */
void tracked_socket_prepare_shutdown(int fd, int how);

/* Returns whether the state of `fd` is other than SOCKET_UNTRACKED. */
bool tracked_socket_is_active(int fd);

/* Also true for a socket that is no longer tracked but still has an epoll item or a blocked call.
 */
bool tracked_socket_has_state(int fd);

/* No descriptor at or above the result is tracked. */
int tracked_sockets_get_fd_limit(void);

/* Locks the socket and detaches its rings if they are closed. Returns nullptr if `fd` is not
 * tracked, and the caller must then use the kernel. A reentrant call disables rings and returns
 * nullptr. */
struct tracked_socket *tracked_socket_lock(int fd);

static inline void tracked_socket_unlock(struct tracked_socket *tracked)
{
    spinlock_release(&tracked->lock);
}

static inline void tracked_socket_unlock_at_scope_exit(struct tracked_socket *const *tracked)
{
    if (*tracked != nullptr)
        tracked_socket_unlock(*tracked);
}

/* For a variable that holds a locked socket or nullptr: unlocks it at the end of the block. */
#define AUTO_UNLOCK [[gnu::cleanup(tracked_socket_unlock_at_scope_exit)]]

/* Requires the lock. Attaches if the socket has made enough calls. Only the kernel knows whether an
 * EPOLLONESHOT item is armed, so such a socket may attach only just before it is re-armed. */
void tracked_socket_attach_if_busy(struct tracked_socket *tracked);

/* Requires the lock. The socket may attach again later. */
void tracked_socket_detach_rings(struct tracked_socket *tracked);

/* Detaches the rings of every socket. Must not be called if is_reentrant_call(). */
void tracked_sockets_detach_all(void);

/* A weak reference to an unlocked socket. */
struct tracked_socket_handle {
    struct tracked_socket *tracked;
    uint32_t generation;
};

struct tracked_socket_handle tracked_socket_unlock_for_wait(struct tracked_socket *tracked);

/* Returns the locked socket, or nullptr if it was closed during the wait. */
struct tracked_socket *tracked_socket_relock_after_wait(struct tracked_socket_handle handle);

/* Unlocks a socket without rings, and keeps it from attaching until
 * tracked_socket_end_kernel_call(). */
struct tracked_socket_handle tracked_socket_begin_kernel_call(struct tracked_socket *tracked);

/* Counts the call if it `transferred` data, and may attach. Ignores a zeroed `handle`. */
void tracked_socket_end_kernel_call(struct tracked_socket_handle handle, bool transferred);

/* Disables rings for every socket in the epoll set `set_fd`, and stops tracking the set. */
void tracked_sockets_disable_epoll_set(int set_fd);

/* Gives each socket an entry in a shared socket_owner_table. */
void tracked_sockets_prepare_fork(void);
void tracked_sockets_reset_after_fork(void);
