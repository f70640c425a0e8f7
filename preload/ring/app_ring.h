/* preload/ring/app_ring.h: the application's side of one connection's rings. It writes to the up
 * ring and reads from the down ring. The caller holds the tracked socket's lock unless noted
 * otherwise. */
#pragma once
#include "ring/app_notifier.h"

#include <sys/uio.h>

/* A zeroed struct has no rings mapped. */
struct app_ring {
    struct ring_header *_Atomic header;
    /* The rings that the parent had at fork(), which this process may only close. */
    struct ring_header *_Atomic inherited_header;
    struct app_notifier *notifier;
    size_t size;
    uint32_t ring_index;
    /* Bytes that the proxy sent before attaching. They precede the first byte of the down ring. */
    _Atomic uint64_t socket_prefix_bytes;
    atomic_bool write_blocked; /* the up ring was full; the epoll set clears it on the next edge */
};

/* A position in an iovec array. */
struct iovec_cursor {
    const struct iovec *vector;
    size_t offset;    /* within `vector` */
    size_t remaining; /* in the whole array */
};

/* Returns the next contiguous range, of at most `max_len` bytes. `remaining` must be positive. */
struct iovec iovec_cursor_peek(struct iovec_cursor *cursor, size_t max_len);

static inline void iovec_cursor_advance(struct iovec_cursor *cursor, size_t len)
{
    cursor->offset += len;
    cursor->remaining -= len;
}

static inline bool app_ring_is_mapped(const struct app_ring *ring)
{
    return ring->header != nullptr;
}

/* Returns an unused ring index, or RING_INDEX_COUNT if there is none. Only one thread at a time may
 * call this function and app_ring_map(). */
uint32_t app_ring_find_free_index(void);

/* Maps the rings in the reply to a RING_ATTACH `call`. Requires a call guard. */
[[nodiscard]] bool app_ring_map(struct app_ring *ring, struct ring_control_call *call);

/* The rings must be closed. Returns the reason for which they were closed. */
enum ring_reason app_ring_unmap(struct app_ring *ring);

/* Turns the child's copy of the parent's rings into inherited rings. */
void app_ring_reset_after_fork(struct app_ring *ring);

/* Closes the inherited rings without waking the worker. Returns false if there are none. Under
 * mappings_pin() it needs no lock. */
bool app_ring_close_inherited(struct app_ring *ring);

/* A no-op if there are no inherited rings. It must precede app_ring_map(). */
void app_ring_unmap_inherited(struct app_ring *ring);

/* Tells the proxy why the rings are about to close. Otherwise like app_ring_close(). */
void app_ring_set_cause(struct app_ring *ring, enum ring_cause cause);

/* Returns whether the proxy has written the unread data of closed rings to the socket. */
static inline bool app_ring_is_flushed(const struct app_ring *ring)
{
    return ring->header->flushed != 0;
}

/* Makes both sides use the socket again. Idempotent, and a no-op if no rings are mapped. Under
 * mappings_pin() it needs no lock. */
void app_ring_close(struct app_ring *ring, enum ring_reason reason);

/* For the next five functions, the lock of the epoll set that watches `ring` is also sufficient. */
bool app_ring_is_closed(const struct app_ring *ring);
size_t app_ring_get_unread_bytes(const struct app_ring *ring);
size_t app_ring_get_unsent_bytes(const struct app_ring *ring);

/* Returns the total that the proxy has written to the down ring. */
uint64_t app_ring_get_bytes_received(const struct app_ring *ring);

/* Returns the subset of the poll() events in `requested` that is ready. If POLLOUT is requested but
 * not ready, it requests a notification from the proxy. */
unsigned app_ring_poll_events(struct app_ring *ring, unsigned requested);

/* Each returns the bytes transferred, which is 0 if the rings are closed. Instead of a partial
 * write, a ring below RING_SIZE_BLOCKING closes, so that a larger one can replace it. */
size_t app_ring_read(struct app_ring *ring, struct iovec_cursor *to, bool peek);
size_t app_ring_write(struct app_ring *ring, struct iovec_cursor *from);

/* Like app_ring_write(), from `file_fd` at `offset`. Returns -1 at end of file or on error. */
ssize_t app_ring_write_file(struct app_ring *ring, int file_fd, off_t offset, size_t len);

/* Makes the proxy wake `waiter` for `role`. Returns false if another waiter has that role, except
 * for RING_EPOLL, where `waiter` replaces it. */
bool app_ring_register_waiter(struct app_ring *ring, enum ring_role role,
                              const struct app_waiter *waiter);

/* Does nothing unless `waiter` is registered for `role`. */
void app_ring_unregister_waiter(struct app_ring *ring, enum ring_role role,
                                const struct app_waiter *waiter);

/* Returns false if the rings with which `waiter` was registered have been unmapped. */
bool app_ring_has_waiter(const struct app_ring *ring, enum ring_role role,
                         const struct app_waiter *waiter);
