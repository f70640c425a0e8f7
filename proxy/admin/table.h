/* admin/table.h: aligns columns for a terminal. The input has a tab after each cell, and a newline
 * after each row's last tab. Escaped text contains neither. */
#pragma once
#include "base/buffer.h"

/* Escapes the text, and ends the cell. */
void table_append_cell(struct buffer *rows, const char *text);

/* Appends a size such as "1.5K", without ending the cell. */
void table_append_size(struct buffer *out, uint64_t bytes);

/* Appends an empty line and the table to `out`, and frees `rows`. */
void table_append_aligned(struct buffer *rows, struct buffer *out);
