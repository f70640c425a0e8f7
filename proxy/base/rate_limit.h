/* base/rate_limit.h: a token bucket for each direction, shared by all workers without a lock. */
#pragma once
#include "base/util.h"

/* RATE_IN is read from the local connection, RATE_OUT written to it. */
enum rate_direction {
    RATE_IN,
    RATE_OUT
};

struct rate_limit;

/* Returns one reference, or nullptr when out of memory. A `burst_bytes` of 0 means 50 ms of data.
 */
struct rate_limit *rate_limit_new(uint64_t bytes_per_second, uint64_t burst_bytes);

/* Both accept nullptr. */
struct rate_limit *rate_limit_ref(struct rate_limit *limit);
void rate_limit_unref(struct rate_limit *limit);

/* Returns the maximum bytes to reserve in one call, which keeps streams fair to each other. */
size_t rate_limit_get_quantum(const struct rate_limit *limit);

/* Reserves `bytes`. Returns the delay in nanoseconds until they may be transferred. */
uint64_t rate_limit_reserve(struct rate_limit *limit, enum rate_direction direction, size_t bytes,
                            uint64_t now_ns);

/* Returns `bytes` that were reserved but not transferred to the bucket. */
void rate_limit_release(struct rate_limit *limit, enum rate_direction direction, size_t bytes);
