/* ring/ring.h: the proxy's side of one connection's pair of rings. Call only from its worker.
 *
 * The application can write any of the shared memory at any time. So the proxy keeps private copies
 * of its own offsets, loads each of the application's offsets once and validates it, and copies
 * data out before parsing it. */
#pragma once
#include "base/util.h"
#include "common/ring_abi.h"

#include <sys/uio.h>

/* Only the functions of this header write these members. */
struct ring {
    struct ring_header *header;
    size_t size;
    /* up_tail <= up_committed <= up_loaded; reads stop at `up_committed`. */
    uint64_t up_tail, up_committed, up_loaded;
    uint64_t down_tail, down_head, down_base;
    bool closed;
    bool corrupt; /* the application stored an invalid offset; reads and writes return 0 */
};

/* `size` is a power of two. Returns a sealed memfd for the application, which the caller owns, or
 * -1 with errno. */
int ring_create(struct ring *ring, size_t size);
void ring_destroy(struct ring *ring);

/* Loads and validates the up ring's head. The new data is not readable until it is committed. */
void ring_load_head(struct ring *ring);

/* Makes the loaded data readable. Since the load, the caller must have seen that the socket has no
 * unread data, so that ring data cannot overtake socket data. */
static inline void ring_commit_head(struct ring *ring)
{
    ring->up_committed = ring->up_loaded;
}

static inline size_t ring_get_readable_bytes(const struct ring *ring)
{
    return (size_t)(ring->up_committed - ring->up_tail);
}

size_t ring_read(struct ring *ring, uint8_t *buffer, size_t len);

/* Returns a contiguous part of the readable data, which the application can still modify. */
struct iovec ring_peek(const struct ring *ring);

/* `len` is at most ring_get_readable_bytes(). */
void ring_consume(struct ring *ring, size_t len);

/* Returns true if the application is blocked on the up ring and the caller must now wake it. */
bool ring_claim_writer_wakeup(struct ring *ring);

/* Returns true if the up ring is full enough that its writer may be blocked. */
bool ring_is_up_nearly_full(const struct ring *ring);

/* Returns the number of bytes that fit, which may be 0. */
size_t ring_write(struct ring *ring, const struct iovec *iov, size_t count);

/* Requests a wakeup when the down ring has free space. Returns false if it already has. */
bool ring_arm_write_wakeup(struct ring *ring);

/* Returns the number of bytes in the down ring. */
size_t ring_get_unread_bytes(struct ring *ring);

/* Returns the total consumed from both rings, according to the offsets last loaded. */
static inline uint64_t ring_get_transferred_bytes(const struct ring *ring)
{
    return ring->up_tail + ring->down_tail;
}

static inline bool ring_is_closed_by_library(const struct ring *ring)
{
    return ((ring->header->up_head | ring->header->down_tail) & RING_CLOSED) != 0;
}

/* If this is false after the rings have closed, the library never wrote to them. */
static inline bool ring_is_activated(const struct ring *ring)
{
    return ring->header->activated != 0;
}

/* Closes both rings permanently, and loads the final head of the up ring. Returns `reason`, or the
 * library's reason if the library closed them first. */
enum ring_reason ring_close(struct ring *ring, enum ring_reason reason);

/* Residual bytes are those left in the down ring after a close. This returns a contiguous part. */
struct iovec ring_peek_residual(const struct ring *ring);
void ring_drop_residual(struct ring *ring, size_t len);

/* Tells the library that the socket has accepted what it can of the residual bytes. */
static inline void ring_mark_flushed(struct ring *ring)
{
    ring->header->flushed = 1;
}

/* Returns RING_CAUSE_UNSPECIFIED for a `value` that this release does not know. */
static inline enum ring_cause ring_cause_from_value(uint32_t value)
{
    return value < RING_CAUSE_COUNT ? (enum ring_cause)value : RING_CAUSE_UNSPECIFIED;
}

const char *ring_reason_get_name(enum ring_reason reason);

/* Returns a static phrase for users. `cause` applies only to RING_APPLICATION. */
const char *ring_reason_get_description(enum ring_reason reason, enum ring_cause cause);
