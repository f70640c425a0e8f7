/* http/session/hpack_huffman.h: decodes HPACK's Huffman code. Private to http/session/. */
#pragma once
#include "base/util.h"

#include <sys/types.h>

/* Call before the first use of hpack_huffman_decode(). Idempotent and thread-safe. */
void hpack_huffman_init(void);

/* The shortest code has five bits. */
static inline size_t hpack_huffman_get_decoded_max(size_t len)
{
    return len * 8 / 5;
}

/* `output` has space for hpack_huffman_get_decoded_max(len) bytes. Returns the decoded length, or
 * -1 if `input` contains EOS or invalid padding. */
ssize_t hpack_huffman_decode(const uint8_t *input, size_t len, uint8_t *output);
