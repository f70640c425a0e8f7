/* net/dns_lookup.h: runs getaddrinfo() on a process-wide thread pool. All subscribers of a host
 * name share its lookups and their results. Any thread. */
#pragma once
#include "event/message_queue.h"
#include "net/address.h"

#include <stdatomic.h>

constexpr size_t DNS_THREADS_MAX = 8;

/* Immutable. A lookup that finds the same addresses, in any order, yields the same object. */
struct dns_result {
    atomic_uint ref_count;
    /* The text is empty if the lookup succeeded. A nonexistent name has no addresses; after any
     * other failure, the name keeps its previous ones. */
    struct error failure;
    size_t count;
    struct address addresses[] COUNTED_BY(count); /* with port 0 */
};

/* Embedded by its owner, and must not move. */
struct dns_subscription {
    struct message message; /* posted to `queue` after each lookup */
    struct message_queue *queue;
    struct dns_host *host; /* nullptr unless subscribed */
    struct list host_node;
};

/* Subscribes to `name`. `on_result` runs on the thread of `queue` after each lookup, and also if
 * `name` already has a result. Returns false when out of memory. */
[[nodiscard]] bool dns_subscribe(struct dns_subscription *subscription, const char *name,
                                 struct message_queue *queue, message_fn *on_result);

/* Call on the thread of the subscription's queue. Does not wait for a running lookup. */
void dns_unsubscribe(struct dns_subscription *subscription);

/* Starts a lookup unless one is pending or a result is undelivered; either way on_result follows.
 * With `is_urgent` it goes ahead of queued lookups. Returns false if no thread can start. */
[[nodiscard]] bool dns_request_lookup(struct dns_subscription *subscription, bool is_urgent);

/* Returns a new reference to the latest result, or nullptr if none could be allocated. */
struct dns_result *dns_ref_result(const struct dns_subscription *subscription);

/* Accepts nullptr. */
void dns_result_unref(struct dns_result *result);

/* Calls `visit`, with a lock held, for each name that has addresses. */
void dns_for_each_result(void (*visit)(void *user, const char *name,
                                       const struct dns_result *result),
                         void *user);

/* Makes a copy of `addresses` the latest result for `name`, unless `name` is in use or memory is
 * short. The result is kept without a subscriber until dns_refresh_inherited(). */
void dns_inherit_result(const char *name, const struct address *addresses, size_t count);

/* Starts a lookup of each inherited name that has a subscriber, and discards the others. */
void dns_refresh_inherited(void);
