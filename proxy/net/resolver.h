/* net/resolver.h: keeps the addresses of host names up to date for one event loop, which a lookup
 * never blocks. Call only from the loop's thread. */
#pragma once
#include "net/dns_lookup.h"

constexpr uint64_t RESOLVER_MIN_REFRESH_MS = 250;

struct resolver_name;

/* Must not move. It holds no resources while it has no watch, so it needs no deinit. */
struct resolver {
    struct event_base *base;
    uint32_t refresh_ms;
    struct hash_table names;
    struct message_queue *result_queue; /* exists while subscription_count > 0 */
    size_t subscription_count;
};

/* A nonexistent name has no addresses; after any other failure, the previous ones stay. Their
 * order changes only when the set of addresses does. */
struct resolver_answer {
    struct address *addresses;
    size_t count;
    bool is_resolved;     /* the first lookup has finished */
    struct error failure; /* of the latest lookup; the text is empty after a success */
};

/* Embedded by its owner. Watches of the same endpoint share one answer. */
struct resolver_watch {
    struct list node;
    struct resolver_name *name;
    /* Called when the answer has changed. It may remove any watch. */
    void (*on_answer)(struct resolver_watch *watch);
};

void resolver_init(struct resolver *resolver, struct event_base *base, uint32_t refresh_ms);

/* If `endpoint` is an IP address, a Unix socket or a name for which the process has a result, its
 * answer is resolved on return, with no callback. Returns false when out of memory or descriptors.
 */
[[nodiscard]] bool resolver_add_watch(struct resolver *resolver, const struct endpoint *endpoint,
                                      struct resolver_watch *watch,
                                      void (*on_answer)(struct resolver_watch *));

/* Accepts a zeroed `watch`. */
void resolver_remove_watch(struct resolver_watch *watch);

/* The answer is valid until the event loop next runs. */
const struct resolver_answer *resolver_get_answer(const struct resolver_watch *watch);

/* For an answer that seems stale: looks the name up as soon as RESOLVER_MIN_REFRESH_MS have passed
 * since the last result. */
void resolver_refresh_name(const struct resolver_watch *watch);
