/* base/error.h: an error message for the operator: the cause, then an optional hint.
 * Functions that can fail return false or nullptr and fill the caller's struct error. */
#pragma once
#include "base/util.h"

constexpr int ERROR_TEXT_SIZE = 400;

struct error {
    int code; /* an errno value, or 0 */
    char text[ERROR_TEXT_SIZE];
};

/* Appends ": strerror(code)" unless `code` is 0. Returns false, for `return error_set(...)`.
 * The arguments may point into `err`. */
PRINTF_LIKE(3, 4) bool error_set(struct error *err, int code, const char *format, ...);

/* Appends "; " and a hint on how to fix the error. */
PRINTF_LIKE(2, 3) void error_add_hint(struct error *err, const char *format, ...);
