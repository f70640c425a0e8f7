/* admin/stream_query.h: parses and evaluates the query string of /streams. */
#pragma once
#include "base/error.h"
#include "stream/stream_report.h"

constexpr int STREAM_QUERY_LIMIT_DEFAULT = 100;
constexpr int STREAM_QUERY_LIMIT_MAX = 1000;
constexpr int STREAM_QUERY_TEXT_SIZE = 272;
constexpr int STREAM_POSITION_TEXT_SIZE = 34;

/* The pagination cursor, which orders the streams of all workers by age. It stays valid after its
 * stream has closed, so each page starts where the previous one ended. */
struct stream_position {
    uint64_t started_us, global_id;
};

struct stream_position_text {
    char text[STREAM_POSITION_TEXT_SIZE];
};

enum stream_filter {
    STREAM_FILTER_ROUTE,
    STREAM_FILTER_SERVICE,
    STREAM_FILTER_CLIENT,
    STREAM_FILTER_PEER,
    STREAM_FILTER_BACKEND,
    STREAM_FILTER_METHOD,
    STREAM_FILTER_TRACE,
    STREAM_FILTER_WAIT,
    STREAM_FILTER_COUNT
};

/* An empty or zero field matches every stream. */
struct stream_query {
    const char *text; /* the unparsed query, or nullptr */
    uint64_t global_id, min_age_s, min_idle_s;
    char filters[STREAM_FILTER_COUNT][STREAM_QUERY_TEXT_SIZE];
    struct stream_position after;
    size_t limit;
    bool table;
};

/* Borrows `text`, which is a URL's query or nullptr. */
[[nodiscard]] bool stream_query_parse(const char *text, struct stream_query *out,
                                      struct error *err);

/* Applies every field except `after` and `limit`. */
bool stream_query_matches(const struct stream_query *query, const struct stream_report *report,
                          uint64_t now_us);

struct stream_position stream_position_from_report(const struct stream_report *report);
bool stream_position_precedes(struct stream_position a, struct stream_position b);
struct stream_position_text stream_position_format(struct stream_position position);
