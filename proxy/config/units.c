/* config/units.c: parses and prints numbers, file modes, sizes and times. */
#include "config/option.h"

#include <ctype.h>
#include <inttypes.h>
#include <stdckdint.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

constexpr size_t FRACTION_DIGITS_MAX = 6;

/* Replaces a value that overflows. It fails every range check, and differs from CONFIG_AUTO. */
constexpr uint64_t OUT_OF_RANGE = UINT64_MAX / 2;

struct config_unit {
    const char *suffix;
    uint64_t factor;
};

/* In descending order. A factor prints with the first of its suffixes. */
static const struct config_unit size_units[] = {
    {"G", 1 << 30},   {"GB", 1 << 30},  {"GiB", 1 << 30}, {"Gi", 1 << 30}, {"M", 1 << 20},
    {"MB", 1 << 20},  {"MiB", 1 << 20}, {"Mi", 1 << 20},  {"K", 1 << 10},  {"KB", 1 << 10},
    {"KiB", 1 << 10}, {"Ki", 1 << 10},  {"", 1},          {"B", 1}};
static const struct config_unit time_units[] = {
    {"h", 3600000000}, {"m", 60000000}, {"min", 60000000}, {"s", 1000000}, {"ms", 1000}, {"us", 1}};
static const struct config_unit no_units[] = {{"", 1}};

static const struct config_unit *get_units(enum option_type type, size_t *count)
{
    *count = type == OPTION_BYTES  ? COUNT_OF(size_units)
             : type == OPTION_TIME ? COUNT_OF(time_units)
                                   : 1;
    return type == OPTION_BYTES ? size_units : type == OPTION_TIME ? time_units : no_units;
}

/* Consumes decimal digits into *value, which saturates. Returns the number of digits. */
static size_t parse_digits(const char **text, uint64_t *value)
{
    size_t count = 0;
    for (*value = 0; isdigit((unsigned char)**text); ++*text, count++)
        if (ckd_mul(value, *value, 10) || ckd_add(value, *value, **text - '0'))
            *value = OUT_OF_RANGE;
    return count;
}

/* Octal with or without a leading zero, as for chmod. */
static bool parse_mode(const char *text, uint64_t *out, struct error *err)
{
    const char *digits = strncasecmp(text, "0o", 2) == 0 ? text + 2 : text;
    size_t count = strspn(digits, "01234567");
    if (count < 3 || digits[count] != '\0')
        return error_set(err, 0, "'%s' is not a mode in octal, such as 0660", text);
    *out = min(strtoull(digits, nullptr, 8), UINT32_MAX);
    return true;
}

static bool parse_hex(const char *text, uint64_t *out, struct error *err)
{
    size_t count = strspn(text + 2, "0123456789abcdefABCDEF");
    if (count == 0 || text[2 + count] != '\0')
        return error_set(err, 0, "'%s' is not a whole number", text);
    *out = min(strtoull(text, nullptr, 16), OUT_OF_RANGE);
    return true;
}

bool units_parse(enum option_type type, const char *text, uint64_t *out, struct error *err)
{
    if (type == OPTION_MODE)
        return parse_mode(text, out, err);
    if (type == OPTION_NUMBER && strncasecmp(text, "0x", 2) == 0)
        return parse_hex(text, out, err);
    const char *remaining = text;
    uint64_t integer_part = 0;
    uint64_t fraction = 0;
    uint64_t scale = 1;
    bool valid = parse_digits(&remaining, &integer_part) > 0;
    if (*remaining == '.' && type != OPTION_NUMBER) {
        remaining++;
        size_t digits = parse_digits(&remaining, &fraction);
        valid &= digits > 0 && digits <= FRACTION_DIGITS_MAX;
        while (valid && digits-- > 0)
            scale *= 10;
    }
    remaining += strspn(remaining, " \t");
    if (type == OPTION_BYTES && isupper((unsigned char)remaining[0]) &&
        strcmp(remaining + 1, "b") == 0)
        return error_set(err, 0, "'%s' reads as bits; sizes are in bytes, such as 4M", text);

    size_t unit_count = 0;
    const struct config_unit *units = get_units(type, &unit_count);
    for (const struct config_unit *unit = units; valid && unit < units + unit_count; unit++) {
        if (strcasecmp(remaining, unit->suffix) != 0 && strcmp(text, "0") != 0)
            continue;
        bool overflows = ckd_mul(out, integer_part, unit->factor) ||
                         ckd_add(out, *out, fraction * unit->factor / scale);
        *out = overflows ? OUT_OF_RANGE : min(*out, OUT_OF_RANGE);
        return true;
    }
    return error_set(err, 0, "'%s' is not %s", text,
                     type == OPTION_BYTES  ? "a size, such as 512, 256K or 4M"
                     : type == OPTION_TIME ? "a time with its unit, such as 500ms or 5s"
                                           : "a whole number");
}

void units_print(enum option_type type, uint64_t value, struct buffer *out)
{
    if (type == OPTION_MODE) {
        buffer_printf(out, "%04" PRIo64, value);
        return;
    }
    size_t unit_count = 0;
    const struct config_unit *unit = get_units(type, &unit_count);
    while (--unit_count > 0 && value % unit->factor != 0)
        unit++;
    buffer_printf(out, "%" PRIu64 "%s", value / unit->factor, value > 0 ? unit->suffix : "");
}
