/* admin/stream_page.h: one page of /streams: the oldest streams that match a query. The main thread
 * creates and prints it, and one worker at a time fills it. */
#pragma once
#include "admin/stream_query.h"

constexpr int STREAM_PAGE_BATCH_SIZE = 128;

struct stream_row {
    struct stream_report report; /* its strings point into `strings` */
    unsigned worker;
    pid_t replaced_process; /* the predecessor that serves it, or 0 */
    char strings[];
};

struct stream_page {
    const struct stream_query *query;
    const struct mux_reset *reset; /* unless nullptr, matching streams are reset with it */
    uint64_t now_us;               /* streams opened later are omitted */
    struct stream_row *rows[STREAM_QUERY_LIMIT_MAX]; /* oldest first */
    size_t count;
    size_t match_count, wait_counts[STREAM_WAIT_COUNT]; /* over all pages */
    bool has_more, failed;
    bool incomplete; /* a replaced process did not respond */
    bool is_iterating;
};

/* Returns the reset that /streams/end applies. It borrows `cause`. */
struct mux_reset stream_page_make_reset(const char *cause);

/* Borrows `query` and `reset`. Call stream_page_deinit() afterwards. */
void stream_page_init(struct stream_page *page, const struct stream_query *query,
                      const struct mux_reset *reset);
void stream_page_deinit(struct stream_page *page);

/* Call on the worker that owns `registry`, until it returns false. Each call visits up to
 * STREAM_PAGE_BATCH_SIZE streams. Sets page->failed when out of memory. */
bool stream_page_fill(struct stream_page *page, struct stream_registry *registry, unsigned worker);

/* Copies `report` if it is among the oldest query->limit rows. Does not update match_count. */
void stream_page_insert(struct stream_page *page, const struct stream_report *report,
                        unsigned worker, pid_t replaced_process);

void stream_page_print_json(const struct stream_page *page, struct buffer *out);
void stream_page_print_table(const struct stream_page *page, struct buffer *out);
