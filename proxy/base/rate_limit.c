#include "base/rate_limit.h"

#include <stdatomic.h>
#include <stdlib.h>

constexpr double NS_PER_SECOND = 1e9;
constexpr uint64_t DEFAULT_BURSTS_PER_SECOND = 20;
constexpr uint64_t QUANTA_PER_SECOND = 100;

/* The generic cell rate algorithm (GCRA): a bucket is one number, its theoretical arrival time.
 * Reserved bytes may be transferred once that time is at most burst_ns in the future. */
struct rate_limit {
    double ns_per_byte;
    uint64_t burst_ns;
    size_t quantum;
    _Atomic uint64_t arrival_time_ns[2];
    atomic_uint ref_count;
};

static uint64_t get_cost_ns(const struct rate_limit *limit, uint64_t bytes)
{
    return (uint64_t)((double)bytes * limit->ns_per_byte);
}

struct rate_limit *rate_limit_new(uint64_t bytes_per_second, uint64_t burst_bytes)
{
    struct rate_limit *limit = calloc(1, sizeof *limit);
    if (limit == nullptr)
        return nullptr;
    if (burst_bytes == 0)
        burst_bytes = bytes_per_second / DEFAULT_BURSTS_PER_SECOND;
    limit->ns_per_byte = NS_PER_SECOND / (double)bytes_per_second;
    /* With a burst below one quantum, every late timer would lower the achieved rate. */
    limit->burst_ns =
        max(get_cost_ns(limit, burst_bytes), (uint64_t)NS_PER_SECOND / QUANTA_PER_SECOND);
    limit->quantum = max(bytes_per_second / QUANTA_PER_SECOND, 1);
    limit->ref_count = 1;
    return limit;
}

struct rate_limit *rate_limit_ref(struct rate_limit *limit)
{
    if (limit != nullptr)
        limit->ref_count++;
    return limit;
}

void rate_limit_unref(struct rate_limit *limit)
{
    if (limit != nullptr && --limit->ref_count == 0)
        free(limit);
}

size_t rate_limit_get_quantum(const struct rate_limit *limit)
{
    return limit->quantum;
}

uint64_t rate_limit_reserve(struct rate_limit *limit, enum rate_direction direction, size_t bytes,
                            uint64_t now_ns)
{
    uint64_t before = limit->arrival_time_ns[direction];
    uint64_t after = 0;
    do
        after = max(before, now_ns) + get_cost_ns(limit, bytes);
    while (!atomic_compare_exchange_weak(&limit->arrival_time_ns[direction], &before, after));
    return after - min(after, now_ns + limit->burst_ns);
}

void rate_limit_release(struct rate_limit *limit, enum rate_direction direction, size_t bytes)
{
    limit->arrival_time_ns[direction] -= get_cost_ns(limit, bytes);
}
