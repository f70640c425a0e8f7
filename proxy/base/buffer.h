/* base/buffer.h: a growable byte array. A zeroed buffer is empty; the owner calls buffer_free().
 * Allocation failure is sticky: later appends do nothing, so check `failed` once at the end. */
#pragma once
#include "base/util.h"

struct buffer {
    uint8_t *data;
    size_t len, capacity;
    bool failed;
};

/* Ensures capacity for `len` more bytes. Returns false if `failed` is set. */
bool buffer_reserve(struct buffer *buffer, size_t len);

void buffer_append(struct buffer *buffer, const void *data, size_t len);
PRINTF_LIKE(2, 3) void buffer_printf(struct buffer *buffer, const char *format, ...);

/* Returns the content as a C string, valid until `buffer` next changes. */
const char *buffer_get_string(struct buffer *buffer);

/* Leaves the buffer empty and usable. */
void buffer_free(struct buffer *buffer);
