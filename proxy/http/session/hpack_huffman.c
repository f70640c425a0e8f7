#include "http/session/hpack_huffman.h"

#include <pthread.h>

constexpr unsigned CODE_BITS_MAX = 30;
constexpr unsigned EOS = 256;

/* RFC 7541, appendix B. The code is canonical, so the lengths determine it. */
static const uint8_t code_bits[EOS + 1] = {
    13, 23, 28, 28, 28, 28, 28, 28, 28, 24, 30, 28, 28, 30, 28, 28, 28, 28, 28, 28, 28, 28, 30, 28,
    28, 28, 28, 28, 28, 28, 28, 28, 6,  10, 10, 12, 13, 6,  8,  11, 10, 10, 8,  11, 8,  6,  6,  6,
    5,  5,  5,  6,  6,  6,  6,  6,  6,  6,  7,  8,  15, 6,  12, 10, 13, 6,  7,  7,  7,  7,  7,  7,
    7,  7,  7,  7,  7,  7,  7,  7,  7,  7,  7,  7,  7,  7,  7,  7,  8,  7,  8,  13, 19, 13, 14, 6,
    15, 5,  6,  5,  6,  5,  6,  6,  6,  5,  7,  7,  6,  6,  6,  5,  6,  7,  6,  5,  5,  6,  7,  7,
    7,  7,  7,  15, 11, 14, 13, 28, 20, 22, 20, 20, 22, 22, 22, 23, 22, 23, 23, 23, 23, 23, 24, 23,
    24, 24, 22, 23, 24, 23, 23, 23, 23, 21, 22, 23, 22, 23, 23, 24, 22, 21, 20, 22, 22, 23, 23, 21,
    23, 22, 22, 24, 21, 22, 23, 23, 21, 21, 22, 21, 23, 22, 23, 23, 20, 22, 22, 22, 23, 22, 22, 23,
    26, 26, 20, 19, 22, 23, 22, 25, 26, 26, 26, 27, 27, 26, 24, 25, 19, 21, 26, 27, 27, 26, 27, 24,
    21, 21, 26, 26, 28, 27, 27, 27, 20, 24, 20, 21, 22, 21, 21, 23, 22, 22, 25, 25, 24, 24, 26, 23,
    26, 27, 26, 26, 27, 27, 27, 27, 27, 28, 27, 27, 27, 27, 27, 26, 30};

struct huffman_symbol {
    uint16_t value, bit_count;
};

/* All are constant after build_tables(). */
static uint16_t symbols_by_code[EOS + 1];
static uint16_t symbol_counts[CODE_BITS_MAX + 1];  /* by code length */
static struct huffman_symbol symbols_by_byte[256]; /* valid if bit_count is at most 8 */

/* Decodes the symbol in the most significant bits of `bits`. */
static struct huffman_symbol find_symbol(uint64_t bits)
{
    uint64_t first_code = 0;
    size_t first_index = 0;
    for (uint16_t bit_count = 1;; bit_count++) {
        uint64_t offset = (bits >> (64 - bit_count)) - first_code;
        if (offset < symbol_counts[bit_count])
            return (struct huffman_symbol){symbols_by_code[first_index + offset], bit_count};
        first_index += symbol_counts[bit_count];
        first_code = 2 * (first_code + symbol_counts[bit_count]);
    }
}

static void build_tables(void)
{
    size_t index = 0;
    for (unsigned bit_count = 1; bit_count <= CODE_BITS_MAX; bit_count++) {
        for (unsigned value = 0; value <= EOS; value++) {
            if (code_bits[value] != bit_count)
                continue;
            symbols_by_code[index++] = (uint16_t)value;
            symbol_counts[bit_count]++;
        }
    }
    for (uint64_t byte = 0; byte < COUNT_OF(symbols_by_byte); byte++)
        symbols_by_byte[byte] = find_symbol(byte << 56);
}

void hpack_huffman_init(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, build_tables);
}

ssize_t hpack_huffman_decode(const uint8_t *input, size_t len, uint8_t *output)
{
    uint64_t bits = 0; /* the unread bits, from the most significant one; then zeros */
    unsigned bit_count = 0;
    size_t offset = 0;
    for (ssize_t output_len = 0;; output_len++) {
        if (bit_count < CODE_BITS_MAX)
            for (; bit_count <= 56 && offset < len; bit_count += 8)
                bits |= (uint64_t)input[offset++] << (56 - bit_count);
        struct huffman_symbol symbol = symbols_by_byte[bits >> 56];
        if (symbol.bit_count > 8)
            symbol = find_symbol(bits);
        if (symbol.bit_count > bit_count) /* only padding may be left: at most seven ones */
            return bit_count < 8 && bits == ~(UINT64_MAX >> bit_count) ? output_len : -1;
        if (symbol.value == EOS)
            return -1;
        output[output_len] = (uint8_t)symbol.value;
        bits <<= symbol.bit_count;
        bit_count -= symbol.bit_count;
    }
}
