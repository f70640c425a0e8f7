#include "base/cursor.h"

void cursor_copy_bytes(struct cursor *in, void *out, size_t len)
{
    const uint8_t *bytes = cursor_read_bytes(in, len);
    if (bytes != nullptr)
        memcpy(out, bytes, len);
    else
        memset(out, 0, len);
}

void cursor_read_string(struct cursor *in, char *out, size_t size)
{
    size_t len = in->remaining;
    if (len >= size || (len > 0 && memchr(in->next, 0, len) != nullptr)) {
        in->failed = true;
        len = 0;
    }
    cursor_copy_bytes(in, out, len);
    out[len] = '\0';
}

bool cursor_read_field(struct cursor *in, uint8_t *tag, struct cursor *value)
{
    if (in->remaining == 0)
        return false;
    *tag = cursor_read_u8(in);
    size_t len = cursor_read_u16(in);
    *value = cursor_from_bytes(cursor_read_bytes(in, len), len);
    return !in->failed;
}

void writer_put_bytes(struct writer *out, const void *data, size_t len)
{
    uint8_t *buffer = writer_reserve_bytes(out, len);
    if (buffer != nullptr && len > 0)
        memcpy(buffer, data, len);
}

static void put_field_header(struct writer *out, uint8_t tag, size_t len)
{
    out->failed |= len > UINT16_MAX;
    writer_put_u8(out, tag);
    writer_put_u16(out, (uint16_t)len);
}

void writer_put_field(struct writer *out, uint8_t tag, const void *value, size_t len)
{
    put_field_header(out, tag, len);
    writer_put_bytes(out, value, len);
}

void writer_put_uint_field(struct writer *out, uint8_t tag, uint64_t value, size_t width)
{
    put_field_header(out, tag, width);
    writer_put_uint(out, value, width);
}

void writer_put_string_field(struct writer *out, uint8_t tag, const char *value)
{
    writer_put_field(out, tag, value, strlen(value));
}
