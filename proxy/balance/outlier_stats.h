/* balance/outlier_stats.h: fault and ejection counters for the peers of a route or the backends of
 * a service that failed recently. The list is bounded, because each entry becomes a metric label.
 * Not thread-safe. */
#pragma once
#include "balance/ejection.h"
#include "base/list.h"
#include "net/address.h"

constexpr int OUTLIER_STATS_MAX = 16;
constexpr int OUTLIER_NAME_SIZE = 256;
constexpr int OUTLIER_RETENTION_MS = 3600000;

struct outlier {
    struct address address;
    char name[OUTLIER_NAME_SIZE]; /* the peer's name; empty for a backend */
    uint64_t faults[OUTCOME_FAULT_COUNT];
    uint64_t ejections;
    uint64_t last_fault_ms, ejected_until_ms;
    bool ejected; /* set only by outlier_stats_merge() */
};

/* A zeroed struct is empty. */
struct outlier_stats {
    struct outlier *entries;
    size_t count;
};

/* Counts a fault in `sample`, and applies `decision`. When `stats` is full, a new `address`
 * replaces the entry with the oldest fault. When out of memory, nothing is counted. */
void outlier_stats_record(struct outlier_stats *stats, const struct address *address,
                          const char *name, const struct ejection_sample *sample,
                          struct ejection_decision decision);

/* Shows `address` as ejected if the inherited `ejection` is open. Counts nothing. */
void outlier_stats_restore_ejection(struct outlier_stats *stats, const struct address *address,
                                    const char *name, const struct ejection *ejection);

/* Adds to `sum` the entries of `addend` that have a fault within OUTLIER_RETENTION_MS of `now_ms`.
 * Accepts nullptr for `addend`. */
void outlier_stats_merge(struct outlier_stats *sum, const struct outlier_stats *addend,
                         uint64_t now_ms);

void outlier_stats_deinit(struct outlier_stats *stats);
