/* preload/socket/attach.h: decides when a socket requests rings from the proxy, and sends the
 * request. The caller holds the tracked socket's lock unless noted otherwise. */
#pragma once
#include "ring/app_ring.h"
#include "socket/socket_holders.h"

/* Zeroed for a new socket. */
struct attach_state {
    bool accepted;       /* created by accept() rather than socket() */
    uint32_t call_count; /* I/O calls that transferred data since the last request */
    uint32_t backoff_ms; /* the most recent backoff, or 0 */
    uint64_t not_before_ms, attached_at_ms;
    /* Why another process may have the socket open; RING_CAUSE_UNSPECIFIED if none may. Needs no
     * lock. */
    _Atomic enum ring_cause transfer_cause;
    bool has_reported_cause;
    uint64_t bytes_written; /* to the socket before attaching */
};

/* The break-even point: rings save about the cost of attaching in this many calls. */
constexpr int ATTACH_AFTER_CALLS = 16;

static inline bool attach_has_reached_threshold(const struct attach_state *attach)
{
    return attach->call_count >= ATTACH_AFTER_CALLS;
}

/* Returns true only for a socket that has transferred data. */
static inline bool attach_was_never_attempted(const struct attach_state *attach)
{
    return attach->call_count > 0 && attach->backoff_ms == 0 && attach->attached_at_ms == 0;
}

static inline bool attach_is_transferred(const struct attach_state *attach)
{
    return attach->transfer_cause != RING_CAUSE_UNSPECIFIED;
}

enum attach_result {
    ATTACH_DONE,
    ATTACH_RETRY_LATER,
    ATTACH_DENIED
};

/* Returns true, and clears `transfer_cause`, once no other process has `fd` open. Needs a call
 * guard. */
bool attach_check_exclusive(struct attach_state *attach, struct socket_holders *holders, int fd);

/* Maps `ring` on success. No other thread may be in a system call on `fd`. Needs a call guard. */
enum attach_result attach_request_rings(struct attach_state *attach, struct app_ring *ring, int fd);

/* Returns whether an unintercepted call wrote to `fd` while it had rings. Preserves errno. */
bool attach_has_missed_write(const struct attach_state *attach, int fd);

/* Updates the backoff after the rings close. Returns false if `reason` rules out reattaching. */
bool attach_record_close(struct attach_state *attach, enum ring_reason reason);

/* Makes the proxy permanently close the rings that any process has for `fd`, and write their unread
 * data to the socket. Returns false if the proxy has not confirmed that. With `must_wait`, it waits
 * for as long as the proxy is paused. Needs no lock; preserves errno. */
bool attach_evict_rings(const struct attach_state *attach, int fd, bool must_wait);

void attach_reset_after_fork(void);
