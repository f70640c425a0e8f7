/* base/cursor.h: bounds-checked reading and writing of wire bytes, all big-endian.
 * Neither struct owns its memory. Failure is sticky: after one access past the end, writes do
 * nothing and reads return zero, so check `failed` once, before using the values read. */
#pragma once
#include "base/util.h"

#include <endian.h>
#include <string.h>

struct cursor {
    const uint8_t *next;
    size_t remaining;
    bool failed;
};

struct writer {
    uint8_t *start;
    size_t len, capacity;
    bool failed;
};

static inline struct cursor cursor_from_bytes(const void *data, size_t len)
{
    return (struct cursor){.next = data, .remaining = len};
}

/* Consumes `len` bytes and returns a pointer to them, or nullptr on failure. */
static inline const uint8_t *cursor_read_bytes(struct cursor *in, size_t len)
{
    if (in->failed || len > in->remaining) {
        in->failed = true;
        return nullptr;
    }
    const uint8_t *bytes = in->next;
    if (len > 0)
        in->next += len;
    in->remaining -= len;
    return bytes;
}

static inline uint64_t cursor_read_uint(struct cursor *in, size_t width)
{
    const uint8_t *bytes = cursor_read_bytes(in, width);
    uint64_t value = 0;
    if (bytes != nullptr)
        memcpy((uint8_t *)&value + sizeof value - width, bytes, width);
    return be64toh(value);
}

static inline uint8_t cursor_read_u8(struct cursor *in)
{
    return (uint8_t)cursor_read_uint(in, 1);
}

static inline uint16_t cursor_read_u16(struct cursor *in)
{
    return (uint16_t)cursor_read_uint(in, 2);
}

static inline uint32_t cursor_read_u32(struct cursor *in)
{
    return (uint32_t)cursor_read_uint(in, 4);
}

static inline uint64_t cursor_read_u64(struct cursor *in)
{
    return cursor_read_uint(in, 8);
}

/* Consumes `len` bytes into `out`, which is zeroed on failure. */
void cursor_copy_bytes(struct cursor *in, void *out, size_t len);

/* Consumes all remaining bytes as a C string. Fails if they contain a NUL or exceed `size` - 1.
 */
void cursor_read_string(struct cursor *in, char *out, size_t size);

/* Consumes one TLV field: u8 tag, u16 length, value. Returns false at the end or on failure. */
bool cursor_read_field(struct cursor *in, uint8_t *tag, struct cursor *value);

static inline struct writer writer_from_buffer(void *buffer, size_t capacity)
{
    return (struct writer){.start = buffer, .capacity = capacity};
}

/* Appends `len` bytes for the caller to fill. Returns a pointer to them, or nullptr on failure. */
static inline uint8_t *writer_reserve_bytes(struct writer *out, size_t len)
{
    if (out->failed || len > out->capacity - out->len) {
        out->failed = true;
        return nullptr;
    }
    out->len += len;
    return out->start + out->len - len;
}

static inline void writer_put_uint(struct writer *out, uint64_t value, size_t width)
{
    uint8_t *buffer = writer_reserve_bytes(out, width);
    value = htobe64(value);
    if (buffer != nullptr)
        memcpy(buffer, (uint8_t *)&value + sizeof value - width, width);
}

static inline void writer_put_u8(struct writer *out, uint8_t value)
{
    writer_put_uint(out, value, 1);
}

static inline void writer_put_u16(struct writer *out, uint16_t value)
{
    writer_put_uint(out, value, 2);
}

static inline void writer_put_u32(struct writer *out, uint32_t value)
{
    writer_put_uint(out, value, 4);
}

static inline void writer_put_u64(struct writer *out, uint64_t value)
{
    writer_put_uint(out, value, 8);
}

void writer_put_bytes(struct writer *out, const void *data, size_t len);

/* Each writes one TLV field, as cursor_read_field() reads it. */
void writer_put_field(struct writer *out, uint8_t tag, const void *value, size_t len);
void writer_put_uint_field(struct writer *out, uint8_t tag, uint64_t value, size_t width);
void writer_put_string_field(struct writer *out, uint8_t tag, const char *value);
