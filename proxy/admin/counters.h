/* admin/counters.h: describes every number in /status and /metrics. To add a counter, add a row to
 * counters.c and document it in docs/observability.md. */
#pragma once
#include "base/util.h"

/* The object that a counter describes, and the type that its `source` argument points to. */
enum counter_owner {
    COUNTER_OF_PROCESS = 1,  /* struct snapshot */
    COUNTER_OF_ROUTE = 2,    /* struct account_stats */
    COUNTER_OF_SERVICE = 4,  /* struct account_stats */
    COUNTER_OF_LINK = 8,     /* struct link_report */
    COUNTER_OF_OUTLIER = 16, /* an entry of struct outlier_stats */
    COUNTER_OF_HEALTH = 32   /* struct snapshot_health */
};

enum counter_type {
    COUNTER_TOTAL,
    COUNTER_GAUGE,
    COUNTER_HISTOGRAM /* in metrics only */
};

enum counter_unit {
    COUNTER_PLAIN,
    COUNTER_BYTES,        /* the table scales them */
    COUNTER_MICROSECONDS, /* seconds in metrics; in the table, 0 is "not measured" */
    COUNTER_FLAG          /* true or false in JSON */
};

/* Where a label's value appears while its count is 0. */
enum counter_zeros {
    COUNTER_ZEROS_IN_METRICS,
    COUNTER_ZEROS_EVERYWHERE,
    COUNTER_ZEROS_NOWHERE
};

/* Splits a counter: it is an object in JSON, one series for each value in metrics, and their sum
 * in the table. */
struct counter_label {
    const char *name;
    size_t count;
    const char *(*get_value_name)(size_t index);
    enum counter_zeros zeros;
};

/* A label with one value. */
struct counter_tag {
    const char *name, *value;
};

struct counter_buckets {
    size_t count;
    const uint64_t *bounds; /* the upper bound of each bucket except the last */
    uint64_t (*read_sum)(const void *source);
};

struct counter {
    unsigned owners; /* of enum counter_owner */
    enum counter_type type;
    enum counter_unit unit;

    /* An output format omits the counter if its name for that format is nullptr. */
    const char *field;  /* in JSON */
    const char *column; /* in the table */
    const char *metric; /* after sidelane_, sidelane_route_ and so on */
    const char *help;   /* nullptr to continue the metric of the row above, under another tag */
    struct counter_tag tag;

    /* The value is the result of `read` if that is set, or else the member of `source` at `offset`.
     * With a label or buckets, the member is an array of uint64_t. */
    size_t offset, size;
    uint64_t (*read)(const void *source, size_t index);
    const struct counter_label *label;
    const struct counter_buckets *buckets;
};

/* Returns the row of `owner` after `previous`, or the first for nullptr. Returns nullptr at the
 * end. */
const struct counter *counter_get_next(enum counter_owner owner, const struct counter *previous);

#define counter_for_each(row, owner)                                                               \
    for (const struct counter *(row) = counter_get_next(owner, nullptr); (row) != nullptr;         \
         (row) = counter_get_next(owner, row))

/* `index` picks a label's value or a bucket, and is otherwise 0. */
uint64_t counter_read(const struct counter *counter, const void *source, size_t index);

/* Returns the sum over all values of the counter's label. */
uint64_t counter_sum(const struct counter *counter, const void *source);
