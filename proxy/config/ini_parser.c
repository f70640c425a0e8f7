/* config/ini_parser.c: the ini syntax.
 *
 * inih classifies each line, skips comments and splits keys from values. This file adds what inih
 * lacks: quotes, values beyond its 200-byte line buffer, section names beyond 49 bytes, a callback
 * for each section header, and indentation that does not continue the previous value. */
#include "config/option.h"

#include <errno.h>
#include <ini.h>
#include <stdio.h>
#include <string.h>

#define WHITESPACE " \t\f\v"

struct ini_parser {
    const struct ini_events *events;
    void *user;
    struct ini_status *status;
    struct error *err;
    char *remaining;       /* of a copy of the file, which is modified in place */
    char *line;            /* the whole current line */
    const char *inih_line; /* inih's copy of its start */
    unsigned line_number;
    struct buffer expanded;
    bool failed;
};

static char *trim_whitespace(char *text)
{
    text += strspn(text, WHITESPACE);
    size_t len = strlen(text);
    while (len > 0 && strchr(WHITESPACE, text[len - 1]) != nullptr)
        text[--len] = '\0';
    return text;
}

char *ini_find_closing_quote(char *text)
{
    return text[0] == '"' || text[0] == '\'' ? strchr(text + 1, text[0]) : nullptr;
}

/* Returns `text` itself unless one pair of quotes encloses all of it. */
static char *strip_quotes(char *text)
{
    char *closing = ini_find_closing_quote(text);
    if (closing == nullptr || closing[1] != '\0')
        return text;
    *closing = '\0';
    return text + 1;
}

/* Outside the leading quotes, ';' or '#' starts a comment at the start or after whitespace. */
static char *strip_comment(char *text)
{
    text += strspn(text, WHITESPACE);
    char *closing = ini_find_closing_quote(text);
    char *start = closing != nullptr ? closing + 1 : text;
    for (char *c = start; *c != '\0'; c++) {
        if ((*c == ';' || *c == '#') && (c == start || strchr(WHITESPACE, c[-1]) != nullptr)) {
            *c = '\0';
            break;
        }
    }
    return trim_whitespace(text);
}

/* This is the last step, so that no variable's value is read as a quote, a comment or a newline.
 * Returns `text` itself if it has no reference, and nullptr on failure. */
static char *expand_variables(struct ini_parser *parser, const char *key, char *text)
{
    if (strstr(text, "${") == nullptr || !parser->events->should_expand(parser->user, key))
        return text;
    buffer_free(&parser->expanded);
    if (!variables_expand(text, &parser->status->substituted_bytes, &parser->expanded, parser->err))
        return nullptr;
    return (char *)parser->expanded.data;
}

bool ini_name_needs_quotes(const char *name)
{
    return strpbrk(name, WHITESPACE) != nullptr || strspn(name, "\"';#") > 0;
}

/* A variable can expand to a name that config_print() could not write in a section header. */
static bool is_printable_name(const char *name)
{
    bool has_both_quotes = strchr(name, '"') != nullptr && strchr(name, '\'') != nullptr;
    return strchr(name, ']') == nullptr && !(has_both_quotes && ini_name_needs_quotes(name));
}

static bool parse_section_header(struct ini_parser *parser)
{
    struct error *err = parser->err;
    char *bracket = strchr(parser->line, ']');
    if (bracket == nullptr)
        return error_set(err, 0, "the section's ']' is missing");
    *bracket = '\0';
    if (*strip_comment(bracket + 1) != '\0')
        return error_set(err, 0, "unexpected text after ']'");

    char *kind = trim_whitespace(parser->line + 1);
    char *name = kind + strcspn(kind, WHITESPACE);
    if (*name != '\0')
        *name++ = '\0';
    name = trim_whitespace(name);
    char *unquoted = strip_quotes(name);
    if (unquoted == name && strpbrk(name, WHITESPACE) != nullptr)
        return error_set(err, 0, "a name with blanks in it needs quotes");
    if (unquoted == name && ini_name_needs_quotes(name))
        return error_set(err, 0, "a name that starts with %c needs quotes", name[0]);
    name = expand_variables(parser, "", unquoted);
    if (name == nullptr)
        return false;
    if (name != unquoted && !is_printable_name(name))
        return error_set(err, 0, "the name '%.60s' has a ']', or both kinds of quotes", name);
    return parser->events->on_section(parser->user, parser->line_number, kind, name, err);
}

static bool parse_value(struct ini_parser *parser, const char *key, char *text)
{
    text = strip_comment(text);
    char *unquoted = strip_quotes(text);
    struct ini_entry entry = {
        .line = parser->line_number,
        .key = key,
        .value = expand_variables(parser, key, unquoted),
        .is_quoted = unquoted != text,
        .is_partly_quoted = unquoted == text && (text[0] == '"' || text[0] == '\''),
    };
    if (entry.value == nullptr)
        return false;
    if (parser->events->on_entry(parser->user, &entry, parser->err))
        return true;
    if (entry.value != unquoted)
        error_add_hint(parser->err, "it is written as %.100s", text);
    return false;
}

/* inih's handler. Returning 0 makes inih report the line as malformed. */
static int on_inih_entry(void *user, const char *, const char *key, const char *value)
{
    struct ini_parser *parser = user;
    if (key[0] == '\0' || strpbrk(key, ";#" WHITESPACE) != nullptr)
        return 0;
    /* inih may have cut `value` short, so continue from the same offset in the whole line. */
    parser->failed = !parse_value(parser, key, parser->line + (value - parser->inih_line));
    return 1;
}

/* Keeps the '=' within inih's buffer, however much whitespace aligns it. */
static char *remove_padding_after_key(char *line)
{
    size_t key_len = strcspn(line, "=:" WHITESPACE);
    size_t padding = strspn(line + key_len, WHITESPACE);
    return padding > 1 ? memmove(line + padding - 1, line, key_len) : line;
}

/* inih's reader. A section header is handled here and passed on as an empty line. */
static char *read_line(char *out, int size, void *user)
{
    struct ini_parser *parser = user;
    if (parser->failed || *parser->remaining == '\0')
        return nullptr;
    char *line = parser->remaining;
    char *end = line + strcspn(line, "\r\n");
    parser->remaining = end + (end[0] == '\r' && end[1] == '\n' ? 2 : end[0] != '\0');
    parser->status->error_line = ++parser->line_number;
    *end = '\0';
    parser->line = trim_whitespace(line);
    parser->inih_line = out;
    if (parser->line[0] == '[') {
        parser->failed = !parse_section_header(parser);
        out[0] = '\0';
    } else {
        parser->line = remove_padding_after_key(parser->line);
        snprintf(out, (size_t)size, "%.*s", size - 2, parser->line); /* a full buffer is an error */
    }
    return out;
}

static bool check_encoding(const uint8_t *text, size_t len, unsigned *line, struct error *err)
{
    *line = 1;
    if (len >= 2 && ((text[0] == 0xff && text[1] == 0xfe) || (text[0] == 0xfe && text[1] == 0xff)))
        return error_set(err, 0, "the file is UTF-16; save it as UTF-8");
    for (size_t i = 0; i < len; i++) {
        if (text[i] == '\0')
            return error_set(err, 0, "a NUL byte: this is not a text file in UTF-8");
        *line += text[i] == '\n';
    }
    return true;
}

bool ini_parser_run(const void *text, size_t len, const struct ini_events *events, void *user,
                    struct ini_status *status, struct error *err)
{
    if (!check_encoding(text, len, &status->error_line, err))
        return false;
    struct buffer copy = {};
    buffer_append(&copy, text, len);
    buffer_append(&copy, "", 1);
    if (copy.failed) {
        buffer_free(&copy);
        return error_set(err, ENOMEM, "cannot read the file");
    }

    struct ini_parser parser = {.events = events,
                                .user = user,
                                .status = status,
                                .err = err,
                                .remaining = (char *)copy.data};
    if (strncmp(parser.remaining, "\xef\xbb\xbf", 3) == 0) /* a BOM */
        parser.remaining += 3;
    /* Text pasted from a web page contains no-break spaces, which look like ordinary ones. */
    for (char *space = parser.remaining; (space = strstr(space, NO_BREAK_SPACE)) != nullptr;)
        space[0] = space[1] = ' ';

    /* inih continues after a malformed line, so that line precedes any error of the callbacks. */
    int malformed_line = ini_parse_stream(read_line, &parser, on_inih_entry, &parser);
    if (malformed_line != 0) {
        status->error_line = (unsigned)max(malformed_line, 0);
        error_set(err, 0, "expected 'key = value' or '[section]'");
    }
    buffer_free(&parser.expanded);
    buffer_free(&copy);
    return malformed_line == 0 && !parser.failed;
}
