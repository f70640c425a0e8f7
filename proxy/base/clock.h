/* base/clock.h: monotonic time, and its conversion for libevent's timers. */
#pragma once
#include "base/util.h"

#include <sys/time.h>
#include <time.h>

static inline uint64_t clock_now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

static inline uint64_t clock_now_us(void)
{
    return clock_now_ns() / 1000;
}

static inline uint64_t clock_now_ms(void)
{
    return clock_now_ns() / 1000000;
}

/* Lags by a few milliseconds, but needs no system call with any clock source. */
static inline uint32_t clock_coarse_s(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    return (uint32_t)now.tv_sec;
}

static inline struct timeval timeval_from_us(uint64_t us)
{
    return (struct timeval){.tv_sec = (time_t)(us / 1000000), .tv_usec = (long)(us % 1000000)};
}

static inline struct timeval timeval_from_ms(uint64_t ms)
{
    return timeval_from_us(ms * 1000);
}
