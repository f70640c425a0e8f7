#include "base/buffer.h"

#include <stdarg.h>
#include <stdckdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Keeps one extra byte for the terminator that buffer_get_string() writes. */
bool buffer_reserve(struct buffer *buffer, size_t len)
{
    if (buffer->failed)
        return false;
    if (len < buffer->capacity - buffer->len)
        return true;

    size_t needed = 0;
    bool overflows = ckd_add(&needed, buffer->len + 1, len);
    size_t capacity = max(needed, max(2 * buffer->capacity, 128));
    uint8_t *data = overflows ? nullptr : realloc(buffer->data, capacity);
    if (data == nullptr) {
        buffer->failed = true;
        return false;
    }
    buffer->data = data;
    buffer->capacity = capacity;
    return true;
}

void buffer_append(struct buffer *buffer, const void *data, size_t len)
{
    if (len == 0 || !buffer_reserve(buffer, len))
        return;
    memcpy(buffer->data + buffer->len, data, len);
    buffer->len += len;
}

/* Formats a second time only if the free space was too small. */
void buffer_printf(struct buffer *buffer, const char *format, ...)
{
    size_t free_bytes = buffer->failed ? 0 : buffer->capacity - buffer->len;
    va_list args;
    va_start(args, format);
    int len = vsnprintf(free_bytes > 0 ? (char *)buffer->data + buffer->len : nullptr, free_bytes,
                        format, args);
    va_end(args);
    if (len <= 0 || !buffer_reserve(buffer, (size_t)len))
        return;

    if ((size_t)len >= free_bytes) {
        va_start(args, format);
        vsnprintf((char *)buffer->data + buffer->len, (size_t)len + 1, format, args);
        va_end(args);
    }
    buffer->len += (size_t)len;
}

const char *buffer_get_string(struct buffer *buffer)
{
    if (buffer->data == nullptr)
        return "";
    buffer->data[buffer->len] = '\0';
    return (const char *)buffer->data;
}

void buffer_free(struct buffer *buffer)
{
    free(buffer->data);
    *buffer = (struct buffer){};
}
