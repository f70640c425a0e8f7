#include "pattern.h"

/* Prime, so that a lost or duplicated buffer always shifts the sequence. Small, so that verifying
 * it costs little compared with the copy in recv(). */
constexpr int PERIOD_BYTES = 65521;

static uint8_t table[PERIOD_BYTES + PATTERN_SPAN_BYTES];

void pattern_init(void)
{
    uint64_t state = 1;
    for (size_t i = 0; i < sizeof table; i++) {
        state = state * 6364136223846793005U + 1;
        table[i] = i < PERIOD_BYTES ? (uint8_t)(state >> 56) : table[i - PERIOD_BYTES];
    }
}

const uint8_t *pattern_get_bytes(uint64_t offset)
{
    return table + offset % PERIOD_BYTES;
}
