#include "admin/table.h"

#include "base/string_util.h"

#include <assert.h>
#include <string.h>

constexpr int COLUMNS_MAX = 32;

void table_append_cell(struct buffer *rows, const char *text)
{
    string_append_printable(rows, text);
    buffer_printf(rows, "\t");
}

void table_append_size(struct buffer *out, uint64_t bytes)
{
    double scaled = (double)bytes;
    const char *unit = "BKMGTPE";
    for (; scaled >= 1024; unit++)
        scaled /= 1024;
    buffer_printf(out, *unit == 'B' ? "%.0f%c" : "%.1f%c", scaled, *unit);
}

static size_t count_utf8_characters(const char *text, size_t len)
{
    size_t count = 0;
    for (size_t i = 0; i < len; i++)
        count += ((uint8_t)text[i] & 0xc0) != 0x80;
    return count;
}

/* The first pass measures the columns, and the second writes them. */
void table_append_aligned(struct buffer *rows, struct buffer *out)
{
    size_t widths[COLUMNS_MAX] = {};
    buffer_printf(out, "\n");
    for (int writing = 0; writing <= 1; writing++) {
        size_t column = 0;
        for (const char *cell = buffer_get_string(rows); *cell != '\0' && !rows->failed;) {
            size_t len = strcspn(cell, "\t");
            size_t width = count_utf8_characters(cell, len);
            bool last = cell[len + 1] == '\n';
            assert(column < COLUMNS_MAX);
            widths[column] = max(widths[column], width);
            if (writing)
                buffer_printf(out, "%.*s%*s%s", (int)len, cell,
                              last ? 0 : (int)(widths[column] - width), "", last ? "\n" : "  ");
            column = last ? 0 : column + 1;
            cell += len + 1 + last;
        }
    }
    out->failed |= rows->failed;
    buffer_free(rows);
}
