/* admin/json.h: appends members to a JSON text, and the commas between them. */
#pragma once
#include "base/buffer.h"

/* In every function, `name` is nullptr for an array element or the top-level value. The caller
 * appends the closing bracket. */
void json_open(struct buffer *out, const char *name, char bracket);

/* A `value` of nullptr is written as null. */
void json_add_string(struct buffer *out, const char *name, const char *value);
void json_add_number(struct buffer *out, const char *name, uint64_t value);
void json_add_bool(struct buffer *out, const char *name, bool value);
