#include "peer/handshake/handshake_limiter.h"

#include "base/cleanup.h"
#include "base/clock.h"

constexpr int STALL_TIMEOUT_MIN_MS = 20;
constexpr int STALL_TIMEOUT_INITIAL_MS = 100;
constexpr int STALL_TIMEOUT_MAX_MS = 1000;
constexpr int POLLS_PER_STALL_TIMEOUT = 32;

/* A key exchange can cost a hundred times more on one machine than on another. */
constexpr int CONCURRENCY_MIN = 2;
constexpr int SLOW_SETUP_MS = 1000;
constexpr int FAST_SETUP_MS = 500;

void handshake_limiter_init(struct handshake_limiter *limiter)
{
    *limiter = (struct handshake_limiter){.mutex = PTHREAD_MUTEX_INITIALIZER,
                                          .max_concurrent = HANDSHAKE_CONCURRENCY_MAX,
                                          .stall_timeout_ms = STALL_TIMEOUT_INITIAL_MS};
}

static void set_stall_timeout(struct handshake_limiter *limiter, uint64_t timeout_ms)
{
    limiter->stall_timeout_ms =
        (uint32_t)min(max(timeout_ms, STALL_TIMEOUT_MIN_MS), STALL_TIMEOUT_MAX_MS);
}

uint32_t handshake_limiter_get_delay_ms(struct handshake_limiter *limiter)
{
    LOCK_GUARD(&limiter->mutex);
    if (limiter->active_count >= limiter->max_concurrent &&
        clock_now_ms() - limiter->last_progress_ms >= limiter->stall_timeout_ms) {
        limiter->generation++;
        limiter->active_count = 0;
        set_stall_timeout(limiter, limiter->stall_timeout_ms - limiter->stall_timeout_ms / 4);
    }
    if (limiter->active_count < limiter->max_concurrent)
        return 0;
    return 1 + limiter->stall_timeout_ms / POLLS_PER_STALL_TIMEOUT;
}

struct handshake_permit handshake_limiter_acquire_permit(struct handshake_limiter *limiter)
{
    LOCK_GUARD(&limiter->mutex);
    limiter->active_count++;
    limiter->last_progress_ms = clock_now_ms();
    return (struct handshake_permit){.limiter = limiter,
                                     .generation = limiter->generation,
                                     .acquired_ms = limiter->last_progress_ms};
}

void handshake_permit_record_response(struct handshake_permit *permit)
{
    struct handshake_limiter *limiter = permit->limiter;
    if (limiter == nullptr)
        return;
    LOCK_GUARD(&limiter->mutex);
    limiter->active_count += permit->generation != limiter->generation;
    permit->generation = limiter->generation;
    limiter->last_progress_ms = clock_now_ms();
    set_stall_timeout(limiter, STALL_TIMEOUT_MAX_MS);
}

static void record_setup_time(struct handshake_limiter *limiter, uint64_t duration_ms)
{
    set_stall_timeout(limiter, 2 * duration_ms);
    if (duration_ms >= SLOW_SETUP_MS && limiter->max_concurrent > CONCURRENCY_MIN)
        limiter->max_concurrent--;
    else if (duration_ms < FAST_SETUP_MS && limiter->max_concurrent < HANDSHAKE_CONCURRENCY_MAX)
        limiter->max_concurrent++;
}

static void release_permit(struct handshake_permit *permit, bool has_completed)
{
    struct handshake_limiter *limiter = permit->limiter;
    if (limiter == nullptr)
        return;
    LOCK_GUARD(&limiter->mutex);
    limiter->active_count -= permit->generation == limiter->generation;
    if (has_completed) {
        limiter->last_progress_ms = clock_now_ms();
        record_setup_time(limiter, limiter->last_progress_ms - permit->acquired_ms);
    }
    permit->limiter = nullptr;
}

void handshake_permit_complete(struct handshake_permit *permit)
{
    release_permit(permit, true);
}

void handshake_permit_cancel(struct handshake_permit *permit)
{
    release_permit(permit, false);
}
