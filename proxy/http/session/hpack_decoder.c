#include "http/session/hpack_decoder.h"

#include "http/session/hpack_huffman.h"
#include "http/session/validator.h"

constexpr unsigned INTEGER_SHIFT_MAX = 28;

/* Two bytes can repeat a long name, which must then be copied. So a literal fails its block once
 * the list has this multiple of its size limit. */
constexpr size_t EXPANSION_FACTOR_MAX = 32;

void hpack_decoder_init(struct hpack_decoder *decoder)
{
    hpack_huffman_init();
    hpack_table_init(&decoder->table);
    decoder->output = (struct buffer){};
}

/* RFC 7541, 5.1 */
static inline uint64_t read_integer(struct cursor *in, uint8_t mask)
{
    uint64_t value = cursor_read_u8(in) & mask;
    bool has_more = value == mask;
    for (unsigned shift = 0; has_more && !in->failed; shift += 7) {
        uint8_t byte = cursor_read_u8(in);
        value += (uint64_t)(byte & 0x7f) << shift;
        has_more = (byte & 0x80) != 0;
        in->failed |= has_more && shift == INTEGER_SHIFT_MAX;
    }
    return value;
}

/* RFC 7541, 5.2. Appends the string to `output`. */
static bool decode_string(struct cursor *in, struct buffer *output)
{
    bool is_huffman = in->remaining > 0 && (in->next[0] & HPACK_HUFFMAN) != 0;
    size_t len = read_integer(in, HPACK_STRING_MASK);
    const uint8_t *bytes = cursor_read_bytes(in, len);
    if (bytes == nullptr)
        return false;
    if (!is_huffman) {
        buffer_append(output, bytes, len);
        return !output->failed;
    }
    if (!buffer_reserve(output, hpack_huffman_get_decoded_max(len)))
        return false;
    ssize_t decoded_len = hpack_huffman_decode(bytes, len, output->data + output->len);
    output->len += (size_t)max(decoded_len, 0);
    return decoded_len >= 0;
}

static inline bool decode_indexed_field(struct hpack_decoder *decoder, uint64_t index,
                                        size_t size_limit, struct h2_header_list *list)
{
    struct buffer *output = &decoder->output;
    const struct hpack_entry *entry = hpack_table_get_entry(&decoder->table, index);
    if (entry == nullptr)
        return false;
    size_t len = (size_t)entry->name_len + entry->value_len;
    list->size += len + H2_HEADER_OVERHEAD;
    if (list->size > size_limit)
        return true;
    bool has_space = H2_HEADER_PREFIX_SIZE + len < output->capacity - output->len;
    if (!has_space && !buffer_reserve(output, H2_HEADER_PREFIX_SIZE + len))
        return false;
    uint8_t *prefix = output->data + output->len;
    h2_headers_write_prefix(
        prefix, &(struct h2_header){.name_len = entry->name_len, .value_len = entry->value_len});
    memcpy(prefix + H2_HEADER_PREFIX_SIZE, entry->bytes, len);
    output->len += H2_HEADER_PREFIX_SIZE + len;
    h2_header_list_add_field(list, entry->field_class, output->len - entry->value_len,
                             entry->value_len);
    return true;
}

static bool decode_name(struct hpack_decoder *decoder, struct cursor *in, uint8_t index_mask,
                        struct h2_field_class *name_class)
{
    struct buffer *output = &decoder->output;
    uint64_t index = read_integer(in, index_mask);
    if (index == 0) {
        size_t offset = output->len;
        if (!decode_string(in, output))
            return false;
        *name_class = h2_validator_classify_name(output->data + offset, output->len - offset);
        return true;
    }
    const struct hpack_entry *entry = hpack_table_get_entry(&decoder->table, index);
    if (entry == nullptr)
        return false;
    buffer_append(output, entry->bytes, entry->name_len);
    *name_class = entry->field_class;
    return true;
}

static bool decode_literal_field(struct hpack_decoder *decoder, struct cursor *in,
                                 size_t size_limit, struct h2_header_list *list)
{
    struct buffer *output = &decoder->output;
    bool is_inserted = (in->next[0] & HPACK_INSERTED) != 0;
    bool is_sensitive = !is_inserted && (in->next[0] & HPACK_NEVER_INDEXED) != 0;
    size_t field_offset = output->len;
    size_t name_offset = field_offset + H2_HEADER_PREFIX_SIZE;
    if (list->size / EXPANSION_FACTOR_MAX > size_limit ||
        !buffer_reserve(output, H2_HEADER_PREFIX_SIZE))
        return false;
    output->len = name_offset;
    struct h2_field_class name_class = {};
    if (!decode_name(decoder, in, is_inserted ? HPACK_INSERTED_MASK : HPACK_LITERAL_MASK,
                     &name_class))
        return false;
    size_t value_offset = output->len;
    if (!decode_string(in, output))
        return false;

    struct h2_header field = {.name = output->data + name_offset,
                              .value = output->data + value_offset,
                              .name_len = value_offset - name_offset,
                              .value_len = output->len - value_offset,
                              .sensitive = is_sensitive};
    h2_headers_write_prefix(output->data + field_offset, &field);
    list->size += field.name_len + field.value_len + H2_HEADER_OVERHEAD;
    struct h2_field_class field_class = h2_validator_classify_field(&field, name_class);
    if (is_inserted)
        hpack_table_insert(&decoder->table, &field, field_class);
    if (list->size > size_limit)
        output->len = field_offset;
    else
        h2_header_list_add_field(list, field_class, value_offset, field.value_len);
    return true;
}

/* RFC 7541, 4.2: an update must precede all fields of its block. */
static bool decode_size_update(struct hpack_decoder *decoder, uint64_t size,
                               const struct h2_header_list *list)
{
    if (list->size > 0 || size > HPACK_TABLE_SIZE)
        return false;
    hpack_table_resize(&decoder->table, size);
    return true;
}

bool hpack_decoder_decode(struct hpack_decoder *decoder, struct cursor block, size_t size_limit,
                          struct h2_header_list *list)
{
    decoder->output.len = 0;
    h2_header_list_init(list);
    while (block.remaining > 0) {
        bool is_valid = false;
        if (block.next[0] >= HPACK_INDEXED)
            is_valid = decode_indexed_field(decoder, read_integer(&block, HPACK_INDEXED_MASK),
                                            size_limit, list);
        else if (block.next[0] >= HPACK_SIZE_UPDATE && block.next[0] < HPACK_INSERTED)
            is_valid =
                decode_size_update(decoder, read_integer(&block, HPACK_SIZE_UPDATE_MASK), list);
        else
            is_valid = decode_literal_field(decoder, &block, size_limit, list);
        if (!is_valid || block.failed)
            return false;
    }
    list->bytes = cursor_from_bytes(decoder->output.data, decoder->output.len);
    return true;
}
