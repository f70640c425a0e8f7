/* load/histogram.h: a log-linear histogram, with a relative error below 0.1%. */
#pragma once
#include "base/util.h"

constexpr int HISTOGRAM_BITS = 10;

/* A zeroed histogram is empty. */
struct histogram {
    uint64_t total;
    uint32_t counts[(65 - HISTOGRAM_BITS) << HISTOGRAM_BITS];
};

void histogram_add(struct histogram *histogram, uint64_t value);

/* Returns the smallest value that `percent` of the samples do not exceed; 0 without samples. */
uint64_t histogram_get_percentile(const struct histogram *histogram, unsigned percent);
