#include "admin/stream_query.h"

#include "admin/query_string.h"
#include "base/string_util.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

constexpr int HEX_DIGITS_MAX = 16;

static const char *const filter_keys[STREAM_FILTER_COUNT] = {
    [STREAM_FILTER_ROUTE] = "route",     [STREAM_FILTER_SERVICE] = "service",
    [STREAM_FILTER_CLIENT] = "client",   [STREAM_FILTER_PEER] = "peer",
    [STREAM_FILTER_BACKEND] = "backend", [STREAM_FILTER_METHOD] = "method",
    [STREAM_FILTER_TRACE] = "trace_id",  [STREAM_FILTER_WAIT] = "waits_for",
};

static bool has_prefix(const char *text, const char *prefix)
{
    return text != nullptr && strncmp(text, prefix, strlen(prefix)) == 0;
}

/* Returns the text after the number, or nullptr if `text` does not start with a number. */
static const char *parse_hex(const char *text, uint64_t *out)
{
    size_t len = strspn(text, "0123456789abcdefABCDEF");
    char digits[HEX_DIGITS_MAX + 1];
    if (len == 0 || len > HEX_DIGITS_MAX)
        return nullptr;
    string_copy(digits, len + 1, text);
    *out = strtoull(digits, nullptr, 16);
    return text + len;
}

static bool parse_stream_id(const char *text, uint64_t *out, struct error *err)
{
    const char *remainder = parse_hex(text, out);
    if (remainder != text + strlen(text) || strlen(text) != HEX_DIGITS_MAX || *out == 0)
        return error_set(err, 0, "id must be 16 hex digits and nonzero, not '%s'", text);
    return true;
}

static bool parse_position(const char *text, struct stream_position *out, struct error *err)
{
    const char *remainder = parse_hex(text, &out->started_us);
    remainder = has_prefix(remainder, "-") ? parse_hex(remainder + 1, &out->global_id) : nullptr;
    if (remainder == nullptr || *remainder != '\0')
        return error_set(err, 0, "after must be the previous page's value of next, not '%s'", text);
    return true;
}

static bool parse_limit(const char *text, size_t *out, struct error *err)
{
    *out = text[strspn(text, "0123456789")] == '\0' ? strtoull(text, nullptr, 10) : 0;
    if (*out == 0 || *out > STREAM_QUERY_LIMIT_MAX)
        return error_set(err, 0, "limit must be from 1 to %d, not '%s'", STREAM_QUERY_LIMIT_MAX,
                         text);
    return true;
}

static bool is_wait_reason_prefix(const char *text)
{
    for (enum stream_wait wait = 0; wait < STREAM_WAIT_COUNT; wait++)
        if (has_prefix(stream_wait_get_name(wait), text))
            return true;
    return false;
}

static bool parse_filter(const char *key, const char *text, struct stream_query *out,
                         struct error *err)
{
    enum stream_filter filter = 0;
    while (filter < STREAM_FILTER_COUNT && strcmp(key, filter_keys[filter]) != 0)
        filter++;
    if (filter == STREAM_FILTER_COUNT)
        return error_set(
            err, 0,
            "unknown parameter '%s'; expected id, route, service, client, peer, backend, "
            "method, trace_id, waits_for, min_age, min_quiet, limit or after",
            key);
    if (text[0] == '\0' || strlen(text) >= STREAM_QUERY_TEXT_SIZE)
        return error_set(err, 0, "%s must have 1 to %d bytes", key, STREAM_QUERY_TEXT_SIZE - 1);
    if (filter == STREAM_FILTER_WAIT && !is_wait_reason_prefix(text))
        return error_set(
            err, 0, "no value of waits_for starts with '%s'; try client, backend or link", text);
    string_copy(out->filters[filter], STREAM_QUERY_TEXT_SIZE, text);
    return true;
}

static bool parse_parameter(const char *key, const char *text, void *user, struct error *err)
{
    struct stream_query *out = user;
    if (strcmp(key, "id") == 0)
        return parse_stream_id(text, &out->global_id, err);
    if (strcmp(key, "after") == 0)
        return parse_position(text, &out->after, err);
    if (strcmp(key, "min_age") == 0)
        return query_string_parse_seconds(key, text, &out->min_age_s, err);
    if (strcmp(key, "min_quiet") == 0)
        return query_string_parse_seconds(key, text, &out->min_idle_s, err);
    if (strcmp(key, "limit") == 0)
        return parse_limit(text, &out->limit, err);
    if (strcmp(key, "format") != 0)
        return parse_filter(key, text, out, err);
    out->table = strcmp(text, "table") == 0;
    return true;
}

bool stream_query_parse(const char *text, struct stream_query *out, struct error *err)
{
    *out = (struct stream_query){.text = text, .limit = STREAM_QUERY_LIMIT_DEFAULT};
    return query_string_parse(text, parse_parameter, out, err);
}

/* `pattern` is the whole address, its host, or ":PORT". */
static bool matches_address_text(const char *text, const char *pattern)
{
    const char *port = text != nullptr ? strrchr(text, ':') : nullptr;
    if (port == nullptr)
        return false;
    if (strcmp(text, pattern) == 0 || strcmp(port, pattern) == 0)
        return true;
    size_t bracket = text[0] == '[' && pattern[0] != '[' ? 1 : 0;
    return (size_t)(port - text) == strlen(pattern) + 2 * bracket &&
           has_prefix(text + bracket, pattern);
}

static bool matches_address(const struct address *address, const char *pattern)
{
    return matches_address_text(address_format(address).text, pattern);
}

static bool matches_source_port(const struct stream_report *report, const char *pattern)
{
    char port[sizeof ":65535"];
    snprintf(port, sizeof port, ":%u", report->source_port);
    return report->source_port != 0 && strcmp(port, pattern) == 0;
}

static bool matches_filter(const struct stream_report *report, enum stream_filter filter,
                           const char *pattern)
{
    switch (filter) {
    case STREAM_FILTER_CLIENT:
        return matches_address(&report->client, pattern);
    case STREAM_FILTER_PEER:
        if (report->fallback != nullptr)
            return strcmp(pattern, "fallback") == 0;
        return string_equal(report->peer, pattern) ||
               matches_address_text(report->peer_address, pattern);
    case STREAM_FILTER_BACKEND:
        return matches_address(&report->backend, pattern) || matches_source_port(report, pattern) ||
               matches_address_text(report->fallback, pattern);
    case STREAM_FILTER_METHOD:
        return report->method != nullptr && strstr(report->method, pattern) != nullptr;
    case STREAM_FILTER_TRACE:
        return string_equal(report->trace_id, pattern);
    case STREAM_FILTER_WAIT:
        return has_prefix(stream_wait_get_name(report->wait), pattern);
    default:
        return strcmp(report->kind, filter_keys[filter]) == 0 && strcmp(report->name, pattern) == 0;
    }
}

bool stream_query_matches(const struct stream_query *query, const struct stream_report *report,
                          uint64_t now_us)
{
    if ((query->global_id != 0 && report->global_id != query->global_id) ||
        report->idle_s < query->min_idle_s ||
        (now_us - report->started_us) / 1000000 < query->min_age_s)
        return false;
    for (enum stream_filter filter = 0; filter < STREAM_FILTER_COUNT; filter++)
        if (query->filters[filter][0] != '\0' &&
            !matches_filter(report, filter, query->filters[filter]))
            return false;
    return true;
}

struct stream_position stream_position_from_report(const struct stream_report *report)
{
    return (struct stream_position){.started_us = report->started_us,
                                    .global_id = report->global_id};
}

bool stream_position_precedes(struct stream_position a, struct stream_position b)
{
    return a.started_us != b.started_us ? a.started_us < b.started_us : a.global_id < b.global_id;
}

struct stream_position_text stream_position_format(struct stream_position position)
{
    struct stream_position_text out;
    snprintf(out.text, sizeof out.text, "%" PRIx64 "-%" PRIx64, position.started_us,
             position.global_id);
    return out;
}
