/* admin/metrics.h: prints a snapshot in the Prometheus text format. Main thread only. */
#pragma once
#include "admin/snapshot.h"
#include "base/hash.h"

/* The values of the `link` label at the last scrape. That label distinguishes links whose other
 * labels are equal: a link keeps its number, and a new link gets the lowest unused one.
 * Zero-initialize. */
struct link_numbers {
    struct link_number *entries;
    struct hash_table by_link;
};

/* `links` is all links of the process. Returns false when out of memory. */
[[nodiscard]] bool link_numbers_assign(struct link_numbers *numbers,
                                       const struct link_report *links, size_t count);

/* Returns the number of links[index] of the last link_numbers_assign(). */
size_t link_numbers_get(const struct link_numbers *numbers, size_t index);
void link_numbers_deinit(struct link_numbers *numbers);

/* Also updates `numbers`. Sets out->failed when out of memory. */
void metrics_print(const struct snapshot *snapshot, struct link_numbers *numbers,
                   struct buffer *out);
