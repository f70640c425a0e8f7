/* Interprets a fuzzer's input as a script of choices, so that a few bytes can describe much data.
 * Reads past its end return zero. */
#pragma once
#include "base/cursor.h"

static inline bool script_has_input(const struct cursor *script)
{
    return script->remaining > 0 && !script->failed;
}

/* Returns a number from 0 to `count` - 1, at most 255. */
static inline unsigned script_read_choice(struct cursor *script, unsigned count)
{
    return cursor_read_u8(script) % count;
}

/* Rarely true, so that most scripts run for long before a protocol violation ends them. */
static inline bool script_should_inject_fault(struct cursor *script)
{
    return cursor_read_u8(script) >= 248;
}

/* Returns -1, 0 or 1, to add to an unsigned number. */
static inline size_t script_read_delta(struct cursor *script)
{
    return (size_t)script_read_choice(script, 3) - 1;
}

/* Returns a size below 2 << `bits`. Each order of magnitude is equally likely, with a bias to
 * powers of two and their neighbours. */
static inline size_t script_read_size(struct cursor *script, unsigned bits)
{
    size_t scale = (size_t)1 << script_read_choice(script, bits + 1);
    size_t part = cursor_read_u8(script);
    return part < 96 ? min(scale + part % 3 - 1, 2 * scale - 1) : scale + scale * part / 256;
}
