/* config/variables.c: ${NAME} and ${NAME:-default}, which refer to environment variables. */
#include "config/option.h"

#include "base/string_util.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define LETTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz_"
constexpr size_t NAME_MAX_BYTES = 255;
constexpr size_t SUBSTITUTED_MAX_BYTES = MIB(1);

/* Expands to nothing, so it can separate two characters that have a meaning together. */
#define EMPTY_REFERENCE "${:-}"

struct variable_reference {
    size_t len; /* of the reference as written */
    const char *value;
    size_t value_len;
};

/* `text` starts with "${". */
static bool resolve_reference(const char *text, struct variable_reference *out, struct error *err)
{
    const char *name = text + 2;
    size_t name_len = strspn(name, LETTERS) > 0 ? strspn(name, LETTERS "0123456789") : 0;
    bool has_default = strncmp(name + name_len, ":-", 2) == 0;
    const char *default_value = name + name_len + (has_default ? 2 : 0);
    size_t default_len = has_default ? strcspn(default_value, "}") : 0;
    if (default_value[default_len] != '}' || (name_len == 0 && !has_default) ||
        name_len > NAME_MAX_BYTES)
        return error_set(err, 0, "'%.60s' is neither ${NAME} nor ${NAME:-default}", text);
    if (memmem(default_value, default_len, "${", 2) != nullptr)
        return error_set(err, 0, "the default in '%.60s' may not hold another ${...}", text);

    char name_copy[NAME_MAX_BYTES + 1];
    string_copy(name_copy, name_len + 1, name);
    const char *value = name_len > 0 ? getenv(name_copy) : nullptr;
    if (value == nullptr && !has_default) {
        error_set(err, 0, "the environment variable %s is not set", name_copy);
        error_add_hint(err, "set it, or write ${%s:-default}", name_copy);
        return false;
    }
    bool uses_default = value == nullptr || (has_default && value[0] == '\0');
    *out = (struct variable_reference){.len = (size_t)(default_value - text) + default_len + 1,
                                       .value = uses_default ? default_value : value,
                                       .value_len = uses_default ? default_len : strlen(value)};
    return true;
}

bool variables_expand(const char *text, size_t *substituted_bytes, struct buffer *out,
                      struct error *err)
{
    for (const char *start; (start = strstr(text, "${")) != nullptr;) {
        struct variable_reference reference = {};
        if (!resolve_reference(start, &reference, err))
            return false;
        *substituted_bytes += reference.value_len;
        if (*substituted_bytes > SUBSTITUTED_MAX_BYTES)
            return error_set(err, 0, "the environment adds more than the limit of 1 MiB");
        buffer_append(out, text, (size_t)(start - text));
        buffer_append(out, reference.value, reference.value_len);
        text = start + reference.len;
    }
    buffer_append(out, text, strlen(text) + 1);
    return !out->failed || error_set(err, ENOMEM, "cannot read the file");
}

void variables_escape(const char *text, bool replaces_quotes, struct buffer *out)
{
    if (replaces_quotes)
        buffer_printf(out, EMPTY_REFERENCE);
    for (; *text != '\0'; text++) {
        buffer_append(out, text, 1);
        if (strncmp(text, "${", 2) == 0 || strncmp(text, NO_BREAK_SPACE, 2) == 0 ||
            (replaces_quotes && *text == ' '))
            buffer_printf(out, EMPTY_REFERENCE);
    }
}
