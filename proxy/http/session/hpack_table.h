/* http/session/hpack_table.h: the static table and one dynamic table of HPACK (RFC 7541, section
 * 2.3), which allocate nothing. Private to http/session/. */
#pragma once
#include "http/session/header_list.h"

/* The default of SETTINGS_HEADER_TABLE_SIZE. No larger table is offered or used. */
constexpr size_t HPACK_TABLE_SIZE = 4096;
constexpr size_t HPACK_STATIC_COUNT = 61;
constexpr size_t HPACK_DYNAMIC_COUNT_MAX = HPACK_TABLE_SIZE / H2_HEADER_OVERHEAD;

/* The first bits of each representation, and the masks of the integers that follow them. */
constexpr uint8_t HPACK_INDEXED = 0x80;
constexpr uint8_t HPACK_INDEXED_MASK = 0x7f;
constexpr uint8_t HPACK_INSERTED = 0x40;
constexpr uint8_t HPACK_INSERTED_MASK = 0x3f;
constexpr uint8_t HPACK_SIZE_UPDATE = 0x20;
constexpr uint8_t HPACK_SIZE_UPDATE_MASK = 0x1f;
constexpr uint8_t HPACK_NEVER_INDEXED = 0x10;
constexpr uint8_t HPACK_LITERAL_MASK = 0x0f;
constexpr uint8_t HPACK_HUFFMAN = 0x80;
constexpr uint8_t HPACK_STRING_MASK = 0x7f;

struct hpack_entry {
    const uint8_t *bytes; /* the name, followed by the value */
    uint16_t name_len, value_len;
    struct h2_field_class field_class;
};

/* Must not be moved. Only hpack_table.c writes its members. */
struct hpack_table {
    size_t size, size_limit, count;
    uint32_t insert_count;                               /* wraps around */
    size_t end_offset;                                   /* in `bytes` */
    struct hpack_entry entries[HPACK_DYNAMIC_COUNT_MAX]; /* a ring, indexed by insert_count */
    uint8_t bytes[HPACK_TABLE_SIZE + KIB(1)];            /* the excess makes compaction rare */
};

void hpack_table_init(struct hpack_table *table);

/* `size_limit` is at most HPACK_TABLE_SIZE. */
void hpack_table_resize(struct hpack_table *table, size_t size_limit);

/* Copies `field`, whose value must directly follow its name, outside `table`. A field above the
 * size limit empties the table. */
void hpack_table_insert(struct hpack_table *table, const struct h2_header *field,
                        struct h2_field_class field_class);

/* Returns nullptr if there is no such `index`. The entry is valid until the table changes. */
const struct hpack_entry *hpack_table_get_entry(const struct hpack_table *table, size_t index);

/* Returns the index of a static entry with the name of `field`, or 0. Sets *has_value if the entry
 * also has its value. */
size_t hpack_table_find_static(const struct h2_header *field, bool *has_value);
