/* base/string_util.h: copying, comparing and escaping C strings. */
#pragma once
#include "base/buffer.h"

/* Copies `text` to `out`, truncated to `size` - 1 bytes and always terminated. */
void string_copy(char *out, size_t size, const char *text);

/* Either may be nullptr, which equals only itself. */
bool string_equal(const char *a, const char *b);

/* For logs and terminals: control characters and invalid UTF-8 become \xNN. */
void string_append_printable(struct buffer *out, const char *text);

/* Appends `text` as a quoted JSON string, or null for nullptr. Invalid UTF-8 becomes U+FFFD. */
void string_append_json(struct buffer *out, const char *text);

/* Returns the length of the UTF-8 character at the start of `text`, or 0 if it is invalid. */
size_t string_get_utf8_char_len(const char *text);

/* An optional heap string, for an error message in objects too numerous to embed a struct error.
 * A zeroed one is empty; the owner calls owned_string_clear(). */
struct owned_string {
    char *text;
};

/* Copies `text`, which may point into `string`. If that fails, it stores "out of memory". */
void owned_string_set(struct owned_string *string, const char *text);
void owned_string_clear(struct owned_string *string);

static inline bool owned_string_is_empty(const struct owned_string *string)
{
    return string->text == nullptr;
}

/* The result is valid until `string` next changes. */
static inline const char *owned_string_get(const struct owned_string *string)
{
    return string->text != nullptr ? string->text : "";
}
