/* admin/snapshot.h: a copy of the state that /status and /metrics show. Workers only copy their
 * counters into it; the main thread formats it. */
#pragma once
#include "base/buffer.h"
#include "link/report.h"
#include "net/address.h"
#include "stream/account.h"

/* The health check result of one backend address. */
struct snapshot_health {
    struct address address;
    bool is_healthy;
    char failure_reason[ERROR_TEXT_SIZE]; /* empty if healthy */
};

/* A route's settings. The snapshot owns the lists, which are in the syntax of the file. */
struct snapshot_route {
    const char *service, *protocol, *configured_protocol;
    char *capture, *peer, *fallback; /* each may be nullptr */
    uint64_t peer_port;              /* or 0 */
};

/* A route or service, summed over the workers. */
struct snapshot_account {
    const char *name;
    const struct endpoint *endpoints; /* a route's listen, a service's backends */
    size_t endpoint_count;
    struct snapshot_route route; /* zeroed for a service */
    struct account_stats stats;
    struct outlier_stats outliers;
    struct buffer health_results; /* of struct snapshot_health; services only */
};

static inline size_t snapshot_get_health_count(const struct snapshot_account *account)
{
    return account->health_results.len / sizeof(struct snapshot_health);
}

static inline const struct snapshot_health *
snapshot_get_health(const struct snapshot_account *account, size_t index)
{
    return (const struct snapshot_health *)account->health_results.data + index;
}

enum snapshot_reload {
    SNAPSHOT_RELOAD_OK,
    SNAPSHOT_RELOAD_FAILED,
    SNAPSHOT_RELOAD_COUNT
};

/* Its strings are borrowed from the active configuration, so it must not outlive a reload. */
struct snapshot {
    const char *name;
    bool failed; /* an allocation failed, so it is incomplete */
    bool draining;
    size_t pinned_bytes, pinned_limit_bytes;
    size_t buffered_bytes; /* the part of max_buffered that is in use */
    uint64_t reloads[SNAPSHOT_RELOAD_COUNT], handshake_failures;
    uint64_t dropped_log_lines;
    uint64_t replaced_processes, replaced_streams; /* running predecessors, and their streams */
    uint64_t certificate_expiry;                   /* seconds since 1970, or 0 */
    bool certificate_overdue;
    struct link_report *links;
    struct snapshot_account *routes, *services;
    size_t link_count, route_count, service_count;
    /* Streams that matched no route, and that named no service. */
    struct account_stats unrouted, unserved;
};

void snapshot_deinit(struct snapshot *snapshot);

/* Both format the counters that counters.c lists. */
void snapshot_print_json(const struct snapshot *snapshot, struct buffer *out);
void snapshot_print_table(const struct snapshot *snapshot, struct buffer *out);
