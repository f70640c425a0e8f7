#include "support/prng.h"

#include <stdlib.h>
#include <string.h>

/* A prime, so that a sequence does not match again after a lost or duplicated buffer. */
constexpr int PERIOD = 65521;

size_t prng_next_below(struct prng *prng, size_t count)
{
    prng->state = prng->state * 6364136223846793005U + 1442695040888963407U;
    return (size_t)((prng->state >> 32) * count >> 32);
}

size_t prng_next_size(struct prng *prng, size_t max_size_bytes)
{
    size_t scale = (size_t)1 << prng_next_below(prng, 65 - (size_t)__builtin_clzl(max_size_bytes));
    return 1 + prng_next_below(prng, min(scale, max_size_bytes));
}

/* The result points to at least PERIOD bytes. */
static const uint8_t *get_sequence_bytes(uint64_t sequence_id, uint64_t offset)
{
    static uint8_t table[2 * PERIOD];
    static bool is_initialized;
    struct prng prng = {1};
    for (size_t i = 0; !is_initialized && i < PERIOD; i++)
        table[i] = table[PERIOD + i] = (uint8_t)prng_next_below(&prng, 256);
    is_initialized = true;
    return table + (sequence_id * 7919 + offset) % PERIOD;
}

void sequence_write(uint64_t sequence_id, uint64_t offset, uint8_t *out, size_t len)
{
    for (size_t position = 0; position < len; position += PERIOD)
        memcpy(out + position, get_sequence_bytes(sequence_id, offset + position),
               min(len - position, PERIOD));
}

bool sequence_matches(uint64_t sequence_id, uint64_t offset, const uint8_t *data, size_t len)
{
    for (size_t position = 0; position < len; position += PERIOD)
        if (memcmp(data + position, get_sequence_bytes(sequence_id, offset + position),
                   min(len - position, PERIOD)) != 0)
            return false;
    return true;
}

uint64_t get_env_number(const char *variable, uint64_t default_value)
{
    const char *text = getenv(variable);
    return text != nullptr ? strtoull(text, nullptr, 10) : default_value;
}
