/* A deterministic random number generator, and payloads that can be verified without a copy. */
#pragma once
#include "base/util.h"

struct prng {
    uint64_t state;
};

/* Returns a number from 0 to `count` - 1. */
size_t prng_next_below(struct prng *prng, size_t count);

/* Returns a size from 1 to `max_size_bytes`; each order of magnitude is about equally likely. */
size_t prng_next_size(struct prng *prng, size_t max_size_bytes);

static inline bool prng_is_one_in(struct prng *prng, size_t count)
{
    return prng_next_below(prng, count) == 0;
}

/* Write or verify `len` bytes at `offset` of the infinite sequence `sequence_id`. */
void sequence_write(uint64_t sequence_id, uint64_t offset, uint8_t *out, size_t len);
bool sequence_matches(uint64_t sequence_id, uint64_t offset, const uint8_t *data, size_t len);

/* Returns the number in the environment variable `variable`, or `default_value` if it is unset. */
uint64_t get_env_number(const char *variable, uint64_t default_value);
