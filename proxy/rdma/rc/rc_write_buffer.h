/* rdma/rc/rc_write_buffer.h: both sides of the buffer that a receiver grants to a busy sender for
 * RDMA WRITE. The sender requests it and releases it, so it is never revoked during a write.
 *
 *   sender (rc_remote_buffer)                     receiver (rc_write_target)
 *        ── BUFFER_REQUEST ─▶   ◀─ BUFFER_GRANT ──
 *        ── BULK_PROBE ─▶   ── BULK ─▶ ...   ── BUFFER_RELEASE ─▶
 *
 * The buffer has no credits of its own: the receiver returns the slot of a write's notification
 * only after it has consumed the bytes. */
#pragma once
#include "rdma/rc/fifo_allocator.h"
#include "rdma/rc/rc_header.h"
#include "rdma/rc/rc_qp.h"

/* One write uses at most this fraction of the buffer. The receiver returns credits as soon as it
 * has consumed more than that. */
constexpr int RC_WRITE_BUFFER_DIVISOR = 4;

/* The receiver's side */

enum rc_write_target_state {
    RC_WRITE_TARGET_NONE,
    RC_WRITE_TARGET_REGISTERING,
    RC_WRITE_TARGET_GRANT_PENDING, /* the grant declines the request if `region` is nullptr */
    RC_WRITE_TARGET_GRANTED
};

struct rc_write_target {
    /* The owner sets these, and zeroes the other fields. */
    struct rc_qp *rc_qp;
    bool is_enabled, is_encrypted;
    void (*on_grant_pending)(void *user); /* runs from the event loop */
    void *user;

    enum rc_write_target_state state;
    const struct mr_slice *region; /* or nullptr; `rc_qp` owns it */
    uint8_t *private_copy;         /* of the last write, if `is_encrypted` */
    size_t unreturned_bytes;       /* consumed since the last credit return */
};

void rc_write_target_deinit(struct rc_write_target *target);

/* Both return false if the message is unexpected in the current state. */
[[nodiscard]] bool rc_write_target_handle_request(struct rc_write_target *target,
                                                  size_t requested_bytes);
[[nodiscard]] bool rc_write_target_handle_release(struct rc_write_target *target);

/* Returns the `size` bytes that the peer wrote at `position`, valid until the next call. Returns
 * nullptr if they are out of bounds. */
uint8_t *rc_write_target_read(struct rc_write_target *target, uint32_t position, size_t size);

/* Returns whether the sender needs a grant or a credit return. */
bool rc_write_target_has_pending_message(const struct rc_write_target *target);

/* If a grant is pending, writes it to `header` and returns true. The caller must then send it. */
bool rc_write_target_pop_grant(struct rc_write_target *target, struct rc_header *header);

/* Call for every message sent, since each returns credits. */
static inline void rc_write_target_record_credit_return(struct rc_write_target *target)
{
    target->unreturned_bytes = 0;
}

/* The sender's side */

enum rc_remote_buffer_state {
    RC_REMOTE_BUFFER_NONE,
    RC_REMOTE_BUFFER_REQUEST_PENDING,
    RC_REMOTE_BUFFER_AWAITING_GRANT,
    RC_REMOTE_BUFFER_PROBE_PENDING, /* granted; the first write must be a probe */
    RC_REMOTE_BUFFER_READY,
    RC_REMOTE_BUFFER_RELEASE_PENDING
};

struct rc_remote_buffer {
    enum rc_remote_buffer_state state;
    bool is_enabled;
    uint64_t address;
    uint32_t rkey;
    size_t requested_bytes;
    struct fifo_allocator allocator;
    uint64_t *marks; /* for each remote slot, the allocator's head after the message in it */
    size_t mark_count;
    size_t demand_bytes; /* sent during this tick in sends that exceed one slot */
    unsigned idle_ticks, backoff_ticks;
};

/* Returns false when out of memory. */
[[nodiscard]] bool rc_remote_buffer_init(struct rc_remote_buffer *buffer, bool is_enabled,
                                         uint32_t remote_slots);
void rc_remote_buffer_deinit(struct rc_remote_buffer *buffer);

/* Records `len` bytes of a send that exceeds one slot; `is_stalled` if its remainder had to wait.
 * `window_bytes` is the limit on bytes in flight, and determines the size to request. */
void rc_remote_buffer_record_demand(struct rc_remote_buffer *buffer, size_t len, bool is_stalled,
                                    size_t window_bytes);

/* Schedules a release if the buffer is idle, or too small for `window_bytes`. */
void rc_remote_buffer_on_tick(struct rc_remote_buffer *buffer, size_t window_bytes);

static inline bool rc_remote_buffer_has_pending_message(const struct rc_remote_buffer *buffer)
{
    return buffer->state == RC_REMOTE_BUFFER_REQUEST_PENDING ||
           buffer->state == RC_REMOTE_BUFFER_RELEASE_PENDING;
}

/* If a request or a release is pending, writes it to `header`. The caller must then send it. */
void rc_remote_buffer_pop_message(struct rc_remote_buffer *buffer, struct rc_header *header);

/* Returns false if `grant` is unexpected or too small. */
[[nodiscard]] bool rc_remote_buffer_handle_grant(struct rc_remote_buffer *buffer,
                                                 const struct rc_header *grant);

/* Commits an `allocation` from fifo_allocator_find() for a write. */
void rc_remote_buffer_commit(struct rc_remote_buffer *buffer,
                             const struct fifo_allocation *allocation);

/* `used` and `returned` are the cumulative counts of payload credits. Call these whenever they
 * increase. */
void rc_remote_buffer_record_slot(struct rc_remote_buffer *buffer, uint32_t used);
void rc_remote_buffer_handle_credit_return(struct rc_remote_buffer *buffer, uint32_t returned);
