#include "http/session/hpack_encoder.h"

/* A larger field would evict most others. */
constexpr size_t INDEXED_FIELD_MAX = HPACK_TABLE_SIZE / 4 * 3;

/* RFC 7541, 7.1.3: a shorter cookie could be guessed by probing the table. */
constexpr size_t INDEXED_COOKIE_MIN = 20;

void hpack_encoder_init(struct hpack_encoder *encoder)
{
    hpack_table_init(&encoder->table);
    encoder->is_resized = false;
    encoder->min_size_limit = HPACK_TABLE_SIZE;
    memset(encoder->slots, 0, sizeof encoder->slots);
}

void hpack_encoder_limit_table(struct hpack_encoder *encoder, size_t size_limit)
{
    hpack_table_resize(&encoder->table, min(size_limit, HPACK_TABLE_SIZE));
    encoder->min_size_limit = min(encoder->min_size_limit, size_limit);
    encoder->is_resized = true;
}

/* RFC 7541, 5.1. This and the other write functions return the end of their output. */
static inline uint8_t *write_integer(uint8_t *out, uint8_t type, uint8_t mask, size_t value)
{
    *out++ = (uint8_t)(type | min(value, mask));
    if (value < mask)
        return out;
    for (value -= mask; value > 0x7f; value >>= 7)
        *out++ = (uint8_t)(value | 0x80);
    *out++ = (uint8_t)value;
    return out;
}

static uint8_t *write_string(uint8_t *out, const uint8_t *bytes, size_t len)
{
    return mempcpy(write_integer(out, 0, HPACK_STRING_MASK, len), bytes, len);
}

static uint8_t *write_literal(uint8_t *out, uint8_t type, size_t name_index,
                              const struct h2_header *field)
{
    out = write_integer(
        out, type, type == HPACK_INSERTED ? HPACK_INSERTED_MASK : HPACK_LITERAL_MASK, name_index);
    if (name_index == 0)
        out = write_string(out, field->name, field->name_len);
    return write_string(out, field->value, field->value_len);
}

/* Reads whole words. The last one may overlap the previous one, or the field's prefix. */
static inline uint64_t hash_field(const struct h2_header *field)
{
    constexpr uint64_t multiplier = 0x9e3779b97f4a7c15;
    const uint8_t *last_word = field->value + field->value_len - sizeof(uint64_t);
    uint64_t hash = 0;
    uint64_t word = 0;
    for (const uint8_t *next = field->name; next < last_word; next += sizeof word) {
        memcpy(&word, next, sizeof word);
        hash = (hash ^ hash >> 32 ^ word) * multiplier;
    }
    memcpy(&word, last_word, sizeof word);
    return (hash ^ hash >> 32 ^ word) * multiplier;
}

/* Returns the index of the entry that `slot` refers to if it equals `field`, and otherwise 0. */
static inline size_t find_entry(const struct hpack_table *table, const struct hpack_slot *slot,
                                const struct h2_header *field)
{
    size_t index = slot->static_index != 0
                       ? slot->static_index
                       : HPACK_STATIC_COUNT + (uint8_t)(table->insert_count - slot->insert_count);
    const struct hpack_entry *entry = hpack_table_get_entry(table, index);
    bool is_equal = entry != nullptr && entry->name_len == field->name_len &&
                    entry->value_len == field->value_len &&
                    memcmp(entry->bytes, field->name, field->name_len + field->value_len) == 0;
    return is_equal ? index : 0;
}

/* Calls of different clients share the table of a backend connection. */
static bool is_secret(const struct h2_header *field)
{
    return field->sensitive || h2_header_has_name(field, "authorization") ||
           (h2_header_has_name(field, "cookie") && field->value_len < INDEXED_COOKIE_MIN);
}

/* For a field that `slot` does not refer to. `slot` is nullptr if the field is too large. */
static uint8_t *write_new_field(struct hpack_table *table, struct hpack_slot *slot, uint16_t tag,
                                const struct h2_header *field, uint8_t *out)
{
    bool has_value = false;
    size_t index = hpack_table_find_static(field, &has_value);
    if (is_secret(field))
        return write_literal(out, HPACK_NEVER_INDEXED, index, field);
    if (slot == nullptr)
        return write_literal(out, 0, index, field);

    bool is_repeated = slot->tag == tag;
    *slot = (struct hpack_slot){.tag = tag,
                                .static_index = has_value ? (uint8_t)index : 0,
                                .insert_count = (uint8_t)table->insert_count};
    if (has_value)
        return write_integer(out, HPACK_INDEXED, HPACK_INDEXED_MASK, index);
    if (is_repeated)
        hpack_table_insert(table, field, (struct h2_field_class){});
    return write_literal(out, is_repeated ? HPACK_INSERTED : 0, index, field);
}

static inline uint8_t *write_field(struct hpack_encoder *encoder, const struct h2_header *field,
                                   uint8_t *out)
{
    if (field->sensitive || field->name_len + field->value_len > INDEXED_FIELD_MAX)
        return write_new_field(&encoder->table, nullptr, 0, field, out);
    uint64_t hash = hash_field(field);
    struct hpack_slot *slot = &encoder->slots[hash >> (64 - HPACK_SLOT_BITS)];
    uint16_t tag = (uint16_t)(hash >> (48 - HPACK_SLOT_BITS));
    size_t index = slot->tag == tag ? find_entry(&encoder->table, slot, field) : 0;
    if (index == 0)
        return write_new_field(&encoder->table, slot, tag, field, out);
    return write_integer(out, HPACK_INDEXED, HPACK_INDEXED_MASK, index);
}

/* RFC 7541, 4.2 */
static uint8_t *write_size_updates(struct hpack_encoder *encoder, uint8_t *out)
{
    if (encoder->min_size_limit < encoder->table.size_limit)
        out =
            write_integer(out, HPACK_SIZE_UPDATE, HPACK_SIZE_UPDATE_MASK, encoder->min_size_limit);
    encoder->is_resized = false;
    encoder->min_size_limit = HPACK_TABLE_SIZE;
    return write_integer(out, HPACK_SIZE_UPDATE, HPACK_SIZE_UPDATE_MASK, encoder->table.size_limit);
}

size_t hpack_encoder_encode(struct hpack_encoder *encoder, struct cursor headers, uint8_t *block)
{
    uint8_t *out = encoder->is_resized ? write_size_updates(encoder, block) : block;
    for (struct h2_header field; h2_headers_read_field(&headers, &field);)
        out = write_field(encoder, &field, out);
    return (size_t)(out - block);
}
