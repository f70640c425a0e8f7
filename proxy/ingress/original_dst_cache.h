/* ingress/original_dst_cache.h: for a route with peer_port, an LRU cache from each original
 * destination address to its own route, which is opaque here. Call only from its worker. */
#pragma once
#include "net/address.h"

struct original_dst_cache;
struct event_base;

enum original_dst_usage {
    ORIGINAL_DST_BUSY,
    ORIGINAL_DST_IDLE_WITH_LINK,
    ORIGINAL_DST_IDLE
};

struct original_dst_cache_events {
    enum original_dst_usage (*get_usage)(const void *route);
    void (*on_evict)(void *route);
};

/* Borrows `events`. Evicts a route that has been idle for `idle_timeout_ms`, or sooner above
 * `max_entries`. Returns nullptr when out of memory. */
struct original_dst_cache *original_dst_cache_new(struct event_base *base,
                                                  const struct original_dst_cache_events *events,
                                                  uint32_t idle_timeout_ms, size_t max_entries);

/* Evicts all routes. Accepts nullptr. */
void original_dst_cache_free(struct original_dst_cache *cache);

/* Returns the route for `address` and restarts its idle time; or nullptr. */
void *original_dst_cache_find(struct original_dst_cache *cache, const struct address *address);

/* Returns false when out of memory, and the caller then still owns `route`. */
[[nodiscard]] bool original_dst_cache_add(struct original_dst_cache *cache,
                                          const struct address *address, void *route);

/* Evicts the least recently used route that is ORIGINAL_DST_IDLE_WITH_LINK, if it finds one. */
void original_dst_cache_evict_idle_link(struct original_dst_cache *cache);

void original_dst_cache_for_each(const struct original_dst_cache *cache,
                                 void (*visit)(void *user, const struct address *address),
                                 void *user);
