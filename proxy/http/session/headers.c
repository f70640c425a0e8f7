#include "http/session/headers.h"

#include "base/block_cache.h"

const struct mux_reset h2_headers_too_large = {.reason = MUX_HEADERS_TOO_LARGE,
                                               .text = "the headers exceed max_header_size"};

void h2_headers_append(struct buffer *headers, const struct h2_header *header)
{
    uint8_t prefix[H2_HEADER_PREFIX_SIZE];
    h2_headers_write_prefix(prefix, header);
    buffer_append(headers, prefix, sizeof prefix);
    buffer_append(headers, header->name, header->name_len);
    buffer_append(headers, header->value, header->value_len);
}

void h2_headers_append_text(struct buffer *headers, const char *name, const char *value)
{
    h2_headers_append(headers, &(struct h2_header){(const uint8_t *)name, (const uint8_t *)value,
                                                   strlen(name), strlen(value), false});
}

size_t h2_headers_get_size(struct cursor headers)
{
    size_t size = 0;
    for (struct h2_header header; h2_headers_read_field(&headers, &header);)
        size += header.name_len + header.value_len + H2_HEADER_OVERHEAD;
    return size;
}

struct h2_header_block *h2_header_block_new(const void *bytes, size_t len)
{
    struct h2_header_block *block = block_cache_malloc(sizeof *block + len);
    if (block == nullptr)
        return nullptr;
    *block = (struct h2_header_block){.len = len};
    if (len > 0)
        memcpy(block->bytes, bytes, len);
    return block;
}
