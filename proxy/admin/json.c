#include "admin/json.h"

#include "base/string_util.h"

#include <inttypes.h>
#include <string.h>

static void append_separator(struct buffer *out)
{
    if (out->len > 0 && strchr("{[ ", out->data[out->len - 1]) == nullptr)
        buffer_printf(out, ", ");
}

static void append_key(struct buffer *out, const char *name)
{
    append_separator(out);
    if (name != nullptr)
        buffer_printf(out, "\"%s\": ", name);
}

void json_open(struct buffer *out, const char *name, char bracket)
{
    append_key(out, name);
    buffer_printf(out, "%c", bracket);
}

void json_add_string(struct buffer *out, const char *name, const char *value)
{
    append_key(out, name);
    string_append_json(out, value);
}

void json_add_number(struct buffer *out, const char *name, uint64_t value)
{
    append_key(out, name);
    buffer_printf(out, "%" PRIu64, value);
}

void json_add_bool(struct buffer *out, const char *name, bool value)
{
    append_key(out, name);
    buffer_printf(out, "%s", value ? "true" : "false");
}
