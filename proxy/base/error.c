#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static void append_text(struct error *err, const char *separator, const char *text)
{
    size_t len = strlen(err->text);
    snprintf(err->text + len, sizeof err->text - len, "%s%s", separator, text);
}

bool error_set(struct error *err, int code, const char *format, ...)
{
    struct error result = {.code = code};
    va_list args;
    va_start(args, format);
    vsnprintf(result.text, sizeof result.text, format, args);
    va_end(args);

    if (code != 0)
        append_text(&result, ": ", strerror(code));
    *err = result;
    return false;
}

void error_add_hint(struct error *err, const char *format, ...)
{
    char hint[ERROR_TEXT_SIZE];
    va_list args;
    va_start(args, format);
    vsnprintf(hint, sizeof hint, format, args);
    va_end(args);
    append_text(err, "; ", hint);
}
