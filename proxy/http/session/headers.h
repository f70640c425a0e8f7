/* http/session/headers.h: the uncompressed encoding of an HTTP/2 header list on a link. */
#pragma once
#include "base/buffer.h"
#include "base/cursor.h"
#include "mux/stream.h"

/* The per-field overhead in RFC 9113's definition of a header list's size. */
constexpr int H2_HEADER_OVERHEAD = 32;

/* The limit on header lists in one direction of a call: informational, initial and trailers. */
constexpr int H2_BLOCKS_MAX = 16;

/* Each field starts with a flags byte, and the 32-bit lengths of its name and its value. */
constexpr int H2_HEADER_PREFIX_SIZE = 9;
constexpr int H2_HEADER_SENSITIVE = 1;

extern const struct mux_reset h2_headers_too_large;

/* One field. `name` and `value` are borrowed, and not NUL-terminated. */
struct h2_header {
    const uint8_t *name, *value;
    size_t name_len, value_len;
    bool sensitive; /* must never enter a compression table */
};

/* A complete encoded header list. Release it with block_cache_free(). */
struct h2_header_block {
    struct h2_header_block *next;
    size_t len;
    uint8_t bytes[] COUNTED_BY(len);
};

void h2_headers_append(struct buffer *headers, const struct h2_header *header);
void h2_headers_append_text(struct buffer *headers, const char *name, const char *value);

/* Uses only the lengths and the flag of `header`. */
static inline void h2_headers_write_prefix(uint8_t prefix[H2_HEADER_PREFIX_SIZE],
                                           const struct h2_header *header)
{
    struct writer out = writer_from_buffer(prefix, H2_HEADER_PREFIX_SIZE);
    writer_put_u8(&out, header->sensitive ? H2_HEADER_SENSITIVE : 0);
    writer_put_u32(&out, (uint32_t)header->name_len);
    writer_put_u32(&out, (uint32_t)header->value_len);
}

static inline bool h2_header_has_name(const struct h2_header *field, const char *name)
{
    return field->name_len == strlen(name) && memcmp(field->name, name, field->name_len) == 0;
}

/* Returns false at the end of the list, or if it is malformed, in which case in->failed is set. */
static inline bool h2_headers_read_field(struct cursor *in, struct h2_header *out)
{
    if (in->remaining < H2_HEADER_PREFIX_SIZE) {
        in->failed |= in->remaining > 0;
        return false;
    }
    struct cursor prefix = cursor_from_bytes(in->next, H2_HEADER_PREFIX_SIZE);
    out->sensitive = (cursor_read_u8(&prefix) & H2_HEADER_SENSITIVE) != 0;
    out->name_len = cursor_read_u32(&prefix);
    out->value_len = cursor_read_u32(&prefix);
    size_t len = H2_HEADER_PREFIX_SIZE + out->name_len + out->value_len;
    if (out->name_len == 0 || len > in->remaining) {
        in->failed = true;
        return false;
    }
    out->name = in->next + H2_HEADER_PREFIX_SIZE;
    out->value = out->name + out->name_len;
    in->next += len;
    in->remaining -= len;
    return true;
}

/* Returns the size as RFC 9113 defines it, which is what limits apply to. */
size_t h2_headers_get_size(struct cursor headers);

static inline bool h2_status_is_informational(int status)
{
    return status >= 100 && status < 200;
}

/* Copies `bytes`. Returns nullptr when out of memory. */
struct h2_header_block *h2_header_block_new(const void *bytes, size_t len);

static inline struct cursor h2_header_block_get_cursor(const struct h2_header_block *block)
{
    return cursor_from_bytes(block->bytes, block->len);
}
