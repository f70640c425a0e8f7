/* preload/base/deadline.h: clocks and deadlines. A deadline is a CLOCK_MONOTONIC time in
 * nanoseconds. A zero timeout gives the deadline 0, so a non-blocking poll reads no clock. */
#pragma once
#include <stdint.h>
#include <time.h>

constexpr int NS_PER_MS = 1'000'000;
constexpr int NS_PER_SECOND = 1'000'000'000;
constexpr uint64_t NO_DEADLINE = UINT64_MAX;

/* A longer timeout counts as infinite, so that a deadline cannot overflow. */
constexpr time_t TIMEOUT_MAX_SECONDS = 100L * 365 * 86400;

static inline uint64_t clock_read_ns(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (uint64_t)now.tv_sec * NS_PER_SECOND + (uint64_t)now.tv_nsec;
}

/* Cheaper than CLOCK_MONOTONIC, with a resolution of a few milliseconds. */
static inline uint64_t clock_read_coarse_ms(void)
{
    return clock_read_ns(CLOCK_MONOTONIC_COARSE) / NS_PER_MS;
}

/* Returns whether the kernel accepts `timeout`, which is nullptr for no timeout. */
static inline bool is_valid_timeout(const struct timespec *timeout)
{
    return timeout == nullptr ||
           (timeout->tv_sec >= 0 && timeout->tv_nsec >= 0 && timeout->tv_nsec < NS_PER_SECOND);
}

static inline uint64_t deadline_from_ns(uint64_t timeout_ns)
{
    return timeout_ns == 0 ? 0 : clock_read_ns(CLOCK_MONOTONIC) + timeout_ns;
}

/* A negative `timeout_ms` means no timeout. */
static inline uint64_t deadline_from_ms(int timeout_ms)
{
    return timeout_ms < 0 ? NO_DEADLINE : deadline_from_ns((uint64_t)timeout_ms * NS_PER_MS);
}

/* `timeout` must satisfy is_valid_timeout(). */
static inline uint64_t deadline_from_timeout(const struct timespec *timeout)
{
    if (timeout == nullptr || timeout->tv_sec > TIMEOUT_MAX_SECONDS)
        return NO_DEADLINE;
    return deadline_from_ns((uint64_t)timeout->tv_sec * NS_PER_SECOND + (uint64_t)timeout->tv_nsec);
}

/* Fills and returns `remaining`, or returns nullptr for NO_DEADLINE, as ppoll() expects. */
static inline const struct timespec *deadline_get_remaining(uint64_t deadline,
                                                            struct timespec *remaining)
{
    if (deadline == NO_DEADLINE)
        return nullptr;
    uint64_t now = deadline == 0 ? 0 : clock_read_ns(CLOCK_MONOTONIC);
    uint64_t ns = deadline > now ? deadline - now : 0;
    *remaining = (struct timespec){.tv_sec = (time_t)(ns / NS_PER_SECOND),
                                   .tv_nsec = (long)(ns % NS_PER_SECOND)};
    return remaining;
}
