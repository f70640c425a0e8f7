#include "histogram.h"

constexpr uint64_t BUCKETS_PER_OCTAVE = (uint64_t)1 << HISTOGRAM_BITS;

void histogram_add(struct histogram *histogram, uint64_t value)
{
    unsigned shift = 0;
    while (value >> shift >= 2 * BUCKETS_PER_OCTAVE)
        shift++;
    histogram->counts[shift * BUCKETS_PER_OCTAVE + (value >> shift)]++;
    histogram->total++;
}

static uint64_t get_bucket_minimum(size_t bucket)
{
    uint64_t shift = max(bucket / BUCKETS_PER_OCTAVE, 1) - 1;
    return (bucket - shift * BUCKETS_PER_OCTAVE) << shift;
}

uint64_t histogram_get_percentile(const struct histogram *histogram, unsigned percent)
{
    size_t bucket = 0;
    uint64_t seen = histogram->counts[0];
    while (seen * 100 < histogram->total * percent)
        seen += histogram->counts[++bucket];
    return get_bucket_minimum(bucket);
}
