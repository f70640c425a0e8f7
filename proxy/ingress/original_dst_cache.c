#include "ingress/original_dst_cache.h"

#include "base/clock.h"
#include "base/list.h"
#include "net/address.h"

#include <event2/event.h>
#include <stdlib.h>

constexpr int SWEEPS_PER_IDLE_TIMEOUT = 4;
constexpr int CHECKS_PER_EVICTION = 64;

struct original_dst_entry {
    struct list node;
    struct hash_node address_node;
    struct address address;
    void *route;
    unsigned idle_sweeps;
};

struct original_dst_cache {
    const struct original_dst_cache_events *events;
    struct list lru; /* the least recently used entry first */
    struct hash_table by_address;
    size_t max_entries;
    uint32_t sweep_interval_ms;
    struct event *sweep_timer; /* pending while there is an entry */
};

static struct original_dst_entry *entry_from_node(struct list *node)
{
    return container_of(node, struct original_dst_entry, node);
}

static void remove_entry(struct original_dst_cache *cache, struct original_dst_entry *entry)
{
    list_remove(&entry->node);
    hash_table_remove(&cache->by_address, &entry->address_node);
    cache->events->on_evict(entry->route);
    free(entry);
}

static void schedule_sweep(const struct original_dst_cache *cache)
{
    struct timeval delay = timeval_from_ms(cache->sweep_interval_ms);
    if (!list_is_empty(&cache->lru) && !evtimer_pending(cache->sweep_timer, nullptr))
        evtimer_add(cache->sweep_timer, &delay);
}

static void on_sweep_timer(evutil_socket_t, short, void *user)
{
    struct original_dst_cache *cache = user;
    list_for_each_safe (node, &cache->lru) {
        struct original_dst_entry *entry = entry_from_node(node);
        bool busy = cache->events->get_usage(entry->route) == ORIGINAL_DST_BUSY;
        entry->idle_sweeps = busy ? 0 : entry->idle_sweeps + 1;
        if (entry->idle_sweeps > SWEEPS_PER_IDLE_TIMEOUT)
            remove_entry(cache, entry);
    }
    schedule_sweep(cache);
}

/* Skipped entries move to the tail, so that the next call checks different ones. */
static void evict_idle_entry(struct original_dst_cache *cache, bool needs_link)
{
    for (size_t i = min(cache->by_address.count, CHECKS_PER_EVICTION); i > 0; i--) {
        struct original_dst_entry *entry = entry_from_node(list_pop(&cache->lru));
        enum original_dst_usage usage = cache->events->get_usage(entry->route);
        if (needs_link ? usage == ORIGINAL_DST_IDLE_WITH_LINK : usage != ORIGINAL_DST_BUSY) {
            remove_entry(cache, entry);
            return;
        }
        list_append(&cache->lru, &entry->node);
    }
}

struct original_dst_cache *original_dst_cache_new(struct event_base *base,
                                                  const struct original_dst_cache_events *events,
                                                  uint32_t idle_timeout_ms, size_t max_entries)
{
    struct original_dst_cache *cache = malloc(sizeof *cache);
    if (cache == nullptr)
        return nullptr;
    *cache =
        (struct original_dst_cache){.events = events,
                                    .max_entries = max_entries,
                                    .sweep_interval_ms = idle_timeout_ms / SWEEPS_PER_IDLE_TIMEOUT,
                                    .sweep_timer = evtimer_new(base, on_sweep_timer, cache)};
    list_init(&cache->lru);
    if (cache->sweep_timer != nullptr)
        return cache;
    free(cache);
    return nullptr;
}

void original_dst_cache_free(struct original_dst_cache *cache)
{
    if (cache == nullptr)
        return;
    list_for_each_safe (node, &cache->lru)
        remove_entry(cache, entry_from_node(node));
    event_free(cache->sweep_timer);
    free(cache);
}

void *original_dst_cache_find(struct original_dst_cache *cache, const struct address *address)
{
    hash_for_each (node, &cache->by_address, address_hash(HASH_SEED, address)) {
        struct original_dst_entry *entry =
            container_of(node, struct original_dst_entry, address_node);
        if (!address_equal(&entry->address, address))
            continue;
        entry->idle_sweeps = 0;
        list_remove(&entry->node);
        list_append(&cache->lru, &entry->node);
        return entry->route;
    }
    return nullptr;
}

bool original_dst_cache_add(struct original_dst_cache *cache, const struct address *address,
                            void *route)
{
    struct original_dst_entry *entry = malloc(sizeof *entry);
    if (entry == nullptr)
        return false;
    if (cache->by_address.count >= cache->max_entries)
        evict_idle_entry(cache, false);
    *entry = (struct original_dst_entry){.address = *address, .route = route};
    list_append(&cache->lru, &entry->node);
    hash_table_insert(&cache->by_address, &entry->address_node, address_hash(HASH_SEED, address));
    schedule_sweep(cache);
    return true;
}

void original_dst_cache_evict_idle_link(struct original_dst_cache *cache)
{
    evict_idle_entry(cache, true);
}

void original_dst_cache_for_each(const struct original_dst_cache *cache,
                                 void (*visit)(void *user, const struct address *address),
                                 void *user)
{
    list_for_each (node, &cache->lru)
        visit(user, &entry_from_node(node)->address);
}
