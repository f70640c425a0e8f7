#include "http/session/hpack_table.h"

#include "http/session/validator.h"

#include <pthread.h>

#define ENTRY(name, value)                                                                         \
    {.bytes = (const uint8_t *)(name value),                                                       \
     .name_len = sizeof(name) - 1,                                                                 \
     .value_len = sizeof(value) - 1}

/* RFC 7541, appendix A. Constant after classify_static_entries(). */
static struct hpack_entry static_entries[HPACK_STATIC_COUNT] = {
    ENTRY(":authority", ""),
    ENTRY(":method", "GET"),
    ENTRY(":method", "POST"),
    ENTRY(":path", "/"),
    ENTRY(":path", "/index.html"),
    ENTRY(":scheme", "http"),
    ENTRY(":scheme", "https"),
    ENTRY(":status", "200"),
    ENTRY(":status", "204"),
    ENTRY(":status", "206"),
    ENTRY(":status", "304"),
    ENTRY(":status", "400"),
    ENTRY(":status", "404"),
    ENTRY(":status", "500"),
    ENTRY("accept-charset", ""),
    ENTRY("accept-encoding", "gzip, deflate"),
    ENTRY("accept-language", ""),
    ENTRY("accept-ranges", ""),
    ENTRY("accept", ""),
    ENTRY("access-control-allow-origin", ""),
    ENTRY("age", ""),
    ENTRY("allow", ""),
    ENTRY("authorization", ""),
    ENTRY("cache-control", ""),
    ENTRY("content-disposition", ""),
    ENTRY("content-encoding", ""),
    ENTRY("content-language", ""),
    ENTRY("content-length", ""),
    ENTRY("content-location", ""),
    ENTRY("content-range", ""),
    ENTRY("content-type", ""),
    ENTRY("cookie", ""),
    ENTRY("date", ""),
    ENTRY("etag", ""),
    ENTRY("expect", ""),
    ENTRY("expires", ""),
    ENTRY("from", ""),
    ENTRY("host", ""),
    ENTRY("if-match", ""),
    ENTRY("if-modified-since", ""),
    ENTRY("if-none-match", ""),
    ENTRY("if-range", ""),
    ENTRY("if-unmodified-since", ""),
    ENTRY("last-modified", ""),
    ENTRY("link", ""),
    ENTRY("location", ""),
    ENTRY("max-forwards", ""),
    ENTRY("proxy-authenticate", ""),
    ENTRY("proxy-authorization", ""),
    ENTRY("range", ""),
    ENTRY("referer", ""),
    ENTRY("refresh", ""),
    ENTRY("retry-after", ""),
    ENTRY("server", ""),
    ENTRY("set-cookie", ""),
    ENTRY("strict-transport-security", ""),
    ENTRY("transfer-encoding", ""),
    ENTRY("user-agent", ""),
    ENTRY("vary", ""),
    ENTRY("via", ""),
    ENTRY("www-authenticate", ""),
};

static void classify_static_entries(void)
{
    for (size_t i = 0; i < HPACK_STATIC_COUNT; i++) {
        struct hpack_entry *entry = &static_entries[i];
        struct h2_header field = {.name = entry->bytes,
                                  .value = entry->bytes + entry->name_len,
                                  .name_len = entry->name_len,
                                  .value_len = entry->value_len};
        entry->field_class = h2_validator_classify_field(
            &field, h2_validator_classify_name(field.name, field.name_len));
    }
}

void hpack_table_init(struct hpack_table *table)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, classify_static_entries);
    table->size = table->count = table->end_offset = 0;
    table->insert_count = 0;
    table->size_limit = HPACK_TABLE_SIZE;
}

/* The newest entry has an `age` of 1. */
static size_t get_ring_index(const struct hpack_table *table, size_t age)
{
    return (table->insert_count - age) % HPACK_DYNAMIC_COUNT_MAX;
}

static void evict_entries(struct hpack_table *table, size_t required_size)
{
    for (; table->count > 0 && table->size + required_size > table->size_limit; table->count--) {
        const struct hpack_entry *oldest = &table->entries[get_ring_index(table, table->count)];
        table->size -= (size_t)oldest->name_len + oldest->value_len + H2_HEADER_OVERHEAD;
    }
}

static void compact_bytes(struct hpack_table *table)
{
    size_t used_bytes = table->size - table->count * H2_HEADER_OVERHEAD;
    size_t start_offset = table->end_offset - used_bytes;
    memmove(table->bytes, table->bytes + start_offset, used_bytes);
    for (size_t age = 1; age <= table->count; age++)
        table->entries[get_ring_index(table, age)].bytes -= start_offset;
    table->end_offset = used_bytes;
}

void hpack_table_resize(struct hpack_table *table, size_t size_limit)
{
    table->size_limit = size_limit;
    evict_entries(table, 0);
}

void hpack_table_insert(struct hpack_table *table, const struct h2_header *field,
                        struct h2_field_class field_class)
{
    size_t len = field->name_len + field->value_len;
    evict_entries(table, len + H2_HEADER_OVERHEAD);
    if (len + H2_HEADER_OVERHEAD > table->size_limit)
        return;
    if (table->end_offset + len > sizeof table->bytes)
        compact_bytes(table);
    table->entries[get_ring_index(table, 0)] =
        (struct hpack_entry){.bytes = memcpy(table->bytes + table->end_offset, field->name, len),
                             .name_len = (uint16_t)field->name_len,
                             .value_len = (uint16_t)field->value_len,
                             .field_class = field_class};
    table->end_offset += len;
    table->size += len + H2_HEADER_OVERHEAD;
    table->count++;
    table->insert_count++;
}

const struct hpack_entry *hpack_table_get_entry(const struct hpack_table *table, size_t index)
{
    if (index <= HPACK_STATIC_COUNT)
        return index > 0 ? &static_entries[index - 1] : nullptr;
    size_t age = index - HPACK_STATIC_COUNT;
    return age <= table->count ? &table->entries[get_ring_index(table, age)] : nullptr;
}

size_t hpack_table_find_static(const struct h2_header *field, bool *has_value)
{
    size_t name_index = 0;
    *has_value = false;
    /* The entries are sorted by their first byte. */
    for (size_t i = 0; i < HPACK_STATIC_COUNT && static_entries[i].bytes[0] <= field->name[0];
         i++) {
        const struct hpack_entry *entry = &static_entries[i];
        if (entry->name_len != field->name_len ||
            memcmp(entry->bytes, field->name, field->name_len) != 0)
            continue;
        name_index = i + 1;
        *has_value = entry->value_len == field->value_len &&
                     memcmp(entry->bytes + entry->name_len, field->value, field->value_len) == 0;
        if (*has_value)
            break;
    }
    return name_index;
}
