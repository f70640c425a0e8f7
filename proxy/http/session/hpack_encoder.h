/* http/session/hpack_encoder.h: encodes header lists with HPACK, for a peer on the same host. So it
 * saves time, not bytes: it uses no Huffman code, and a field enters the dynamic table only on its
 * second use, so that unique values evict nothing. Private to http/session/. */
#pragma once
#include "http/session/hpack_table.h"

constexpr unsigned HPACK_SLOT_BITS = 8;

/* Must not be moved. Only hpack_encoder.c writes its members. */
struct hpack_encoder {
    struct hpack_table table;
    bool is_resized;       /* the next block must start with size updates */
    size_t min_size_limit; /* since the previous block */
    /* A direct-mapped cache of recent fields. A slot is only a hint: it is used after comparing the
     * field with the table's current entry. */
    struct hpack_slot {
        uint16_t tag;
        uint8_t static_index; /* or 0 for a dynamic entry */
        uint8_t insert_count; /* the low bits of the table's count before that entry */
    } slots[1 << HPACK_SLOT_BITS];
};

void hpack_encoder_init(struct hpack_encoder *encoder);

/* Applies the peer's SETTINGS_HEADER_TABLE_SIZE. */
void hpack_encoder_limit_table(struct hpack_encoder *encoder, size_t size_limit);

/* Returns the maximum length of the block for a list of `len` bytes. */
static inline size_t hpack_encoder_get_block_max(size_t len)
{
    return len + len / 64 + 8;
}

/* `headers` is well-formed, and `block` has space for hpack_encoder_get_block_max() bytes. Returns
 * the length of the block, which must be sent before any later one. */
size_t hpack_encoder_encode(struct hpack_encoder *encoder, struct cursor headers, uint8_t *block);
