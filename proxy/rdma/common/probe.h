/* rdma/common/probe.h: the body of the probes that validate a path before it carries payload. The
 * body is a function of a seed, so a receiver can check it without a copy. */
#pragma once
#include "base/util.h"

/* Exceeds the largest MTU, so a path that drops full-size packets fails validation. */
constexpr uint32_t RDMA_PROBE_MAX_BYTES = 4096 + 256;

/* The bytes vary by position, which exposes a provider that reorders or repeats words. */
static inline uint8_t rdma_probe_get_byte(uint64_t seed, size_t index)
{
    size_t word = index / 8;
    return (uint8_t)((seed >> index % 8 * 8) + word + (word >> 8));
}

static inline void rdma_probe_fill_body(uint64_t seed, uint8_t *body, size_t len)
{
    for (size_t i = 0; i < len; i++)
        body[i] = rdma_probe_get_byte(seed, i);
}

static inline bool rdma_probe_is_intact(uint64_t seed, const uint8_t *body, size_t len)
{
    for (size_t i = 0; i < len; i++)
        if (body[i] != rdma_probe_get_byte(seed, i))
            return false;
    return true;
}
