#include "base/string_util.h"

#include <stdlib.h>
#include <string.h>

static char out_of_memory_text[] = "out of memory";

void owned_string_set(struct owned_string *string, const char *text)
{
    char *copy = strdup(text);
    owned_string_clear(string);
    string->text = copy != nullptr ? copy : out_of_memory_text;
}

void owned_string_clear(struct owned_string *string)
{
    if (string->text != out_of_memory_text)
        free(string->text);
    string->text = nullptr;
}

bool string_equal(const char *a, const char *b)
{
    return a == nullptr || b == nullptr ? a == b : strcmp(a, b) == 0;
}

void string_copy(char *out, size_t size, const char *text)
{
    size_t len = strnlen(text, size - 1);
    memcpy(out, text, len);
    out[len] = '\0';
}

size_t string_get_utf8_char_len(const char *text)
{
    static const uint32_t min_code_points[] = {0, 0, 0x80, 0x800, 0x10000};
    const uint8_t *bytes = (const uint8_t *)text;
    if (bytes[0] < 0x80)
        return 1;
    if (bytes[0] < 0xc0 || bytes[0] >= 0xf8)
        return 0;

    size_t len = bytes[0] >= 0xf0 ? 4 : bytes[0] >= 0xe0 ? 3 : 2;
    uint32_t code_point = bytes[0] & (0x7FU >> len);
    for (size_t i = 1; i < len; i++) {
        if ((bytes[i] & 0xc0) != 0x80)
            return 0;
        code_point = code_point << 6 | (bytes[i] & 0x3FU);
    }
    bool surrogate = code_point >= 0xd800 && code_point <= 0xdfff;
    return code_point < min_code_points[len] || code_point > 0x10ffff || surrogate ? 0 : len;
}

/* C0, DEL and C1; terminals interpret all three. */
static bool is_control_char(const char *text)
{
    const uint8_t *bytes = (const uint8_t *)text;
    return bytes[0] < 0x20 || bytes[0] == 0x7f || (bytes[0] == 0xc2 && bytes[1] < 0xa0);
}

void string_append_printable(struct buffer *out, const char *text)
{
    while (*text != '\0') {
        size_t len = string_get_utf8_char_len(text);
        if (len == 0 || is_control_char(text)) {
            buffer_printf(out, "\\x%02x", (uint8_t)*text++);
            continue;
        }
        buffer_append(out, text, len);
        text += len;
    }
}

void string_append_json(struct buffer *out, const char *text)
{
    if (text == nullptr) {
        buffer_printf(out, "null");
        return;
    }
    buffer_append(out, "\"", 1);
    while (*text != '\0') {
        size_t len = string_get_utf8_char_len(text);
        if (len == 0)
            buffer_printf(out, "\\ufffd");
        else if (is_control_char(text))
            buffer_printf(out, "\\u%04x", (uint8_t)text[len - 1]);
        else if (*text == '"' || *text == '\\')
            buffer_printf(out, "\\%c", *text);
        else
            buffer_append(out, text, len);
        text += max(len, 1);
    }
    buffer_append(out, "\"", 1);
}
