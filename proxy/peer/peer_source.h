/* peer/peer_source.h: one entry of a route's `peer` setting. It tracks the DNS name and holds a
 * dialer for each address. Routes with the same entry and identity share it. One worker. */
#pragma once
#include "net/resolver.h"
#include "peer/dialer_set.h"
#include "peer/host_history.h"

/* The sources of one worker. Others may read it. Must not move. */
struct peer_source_set {
    struct loop *loop;
    struct resolver *resolver;
    struct dialer_set *dialer_set;
    struct loop_task *on_change; /* deferred when the dialers of any source change */
    uint64_t version;            /* incremented at the same time */
    struct hash_table by_endpoint;
    struct list named;      /* the sources that are DNS names */
    struct list incomplete; /* the sources whose last update ran out of memory */
    uint64_t seen_disconnect_sequence;
};

/* Others may read it. */
struct peer_source {
    struct hash_node node;
    struct list named_node, incomplete_node;
    struct peer_source_set *sources;
    struct endpoint endpoint;
    char *identity; /* or nullptr */
    unsigned ref_count;
    struct resolver_watch watch;
    struct loop_task update_task;
    struct dialer **dialers; /* a reference to each; may have duplicates */
    size_t count;
    struct host_history hosts;
    uint64_t version; /* the set's `version` when `dialers` last changed */
    bool is_resolved; /* the lookup has finished, and each of its addresses has a dialer */
};

/* Borrows all its arguments. */
void peer_source_set_init(struct peer_source_set *sources, struct resolver *resolver,
                          struct dialer_set *dialer_set);

/* Refreshes the names of peers that have disconnected or started to drain, and retries incomplete
 * updates. Call after dialer_set_tick(). */
void peer_source_set_tick(struct peer_source_set *sources);

/* If a name has IPv4 and IPv6 addresses and only one family has ever had a link, assumes that both
 * lead to the same hosts and hides the other's dialers. Call before dialer_set_append_reports(). */
void peer_source_set_hide_unused_family(const struct peer_source_set *sources);

/* Returns a new reference to the source for `endpoint` and `identity`, which it creates if needed;
 * nullptr when out of memory. Copies both; `identity` is as for dialer_acquire(). */
struct peer_source *peer_source_acquire(struct peer_source_set *sources,
                                        const struct endpoint *endpoint, const char *identity);

/* Accepts nullptr. */
void peer_source_unref(struct peer_source *source);

/* Returns why `source` has no dialer. The text is valid until the event loop next runs. */
const char *peer_source_get_failure(const struct peer_source *source);
