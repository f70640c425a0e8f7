/* peer/handshake/handshake_limiter.h: limits the number of concurrent link setups. Without a limit,
 * many setups would share the CPU evenly and all time out. Thread-safe.
 *
 * An active setup may be waiting for a dead peer or fabric instead of the CPU. So if none completes
 * within `stall_timeout_ms`, the active permits stop counting against the limit. */
#pragma once
#include "base/util.h"

#include <pthread.h>

constexpr int HANDSHAKE_CONCURRENCY_MAX = 8; /* the limit decreases while setups are slow */

struct handshake_limiter {
    pthread_mutex_t mutex;
    unsigned max_concurrent, active_count;
    uint64_t generation; /* only permits of this generation are in `active_count` */
    uint64_t last_progress_ms;
    uint32_t stall_timeout_ms; /* about twice the duration of the last setup */
};

/* A zeroed permit is released. A permit may be moved by copying. */
struct handshake_permit {
    struct handshake_limiter *limiter;
    uint64_t generation, acquired_ms;
};

void handshake_limiter_init(struct handshake_limiter *limiter);

/* Returns 0 if a setup may start now, or else the delay after which to call again. */
uint32_t handshake_limiter_get_delay_ms(struct handshake_limiter *limiter);

/* Always succeeds, even above the limit. */
struct handshake_permit handshake_limiter_acquire_permit(struct handshake_limiter *limiter);

/* The peer has responded, so the setup is alive: counts `permit` again and extends the timeout. */
void handshake_permit_record_response(struct handshake_permit *permit);

/* Both release `permit`, and are idempotent. Only the first records the duration of the setup. */
void handshake_permit_complete(struct handshake_permit *permit);
void handshake_permit_cancel(struct handshake_permit *permit);
