#include "net/endpoint_map.h"

#include <assert.h>
#include <stdlib.h>

struct endpoint_map_entry {
    struct hash_node endpoint_node, port_node;
    const struct endpoint *endpoint;
    size_t value;
};

bool endpoint_map_init(struct endpoint_map *map, size_t capacity)
{
    *map = (struct endpoint_map){.entries = calloc(capacity + 1, sizeof *map->entries),
                                 .capacity = capacity};
    return map->entries != nullptr;
}

void endpoint_map_deinit(struct endpoint_map *map)
{
    hash_table_clear(&map->by_endpoint);
    hash_table_clear(&map->by_port);
    free(map->entries);
    *map = (struct endpoint_map){};
}

/* If two different endpoints overlap, this is true for at least one of them. */
static bool may_be_wildcard(const struct endpoint *endpoint)
{
    return endpoint->kind == ENDPOINT_NAME || strcmp(endpoint->host, "0.0.0.0") == 0 ||
           strcmp(endpoint->host, "::") == 0;
}

static uint64_t hash_port(uint16_t port, bool is_wildcard)
{
    return hash_number(hash_number(HASH_SEED, port), is_wildcard);
}

size_t endpoint_map_add(struct endpoint_map *map, const struct endpoint *endpoint, size_t value)
{
    size_t existing = endpoint_map_find(map, endpoint);
    if (existing != ENDPOINT_MAP_NONE)
        return existing;
    assert(map->count < map->capacity);
    struct endpoint_map_entry *entry = &map->entries[map->count++];
    *entry = (struct endpoint_map_entry){.endpoint = endpoint, .value = value};
    hash_table_insert(&map->by_endpoint, &entry->endpoint_node, endpoint_hash(HASH_SEED, endpoint));
    hash_table_insert(&map->by_port, &entry->port_node,
                      hash_port(endpoint->port, may_be_wildcard(endpoint)));
    return value;
}

size_t endpoint_map_find(const struct endpoint_map *map, const struct endpoint *endpoint)
{
    hash_for_each (node, &map->by_endpoint, endpoint_hash(HASH_SEED, endpoint)) {
        const struct endpoint_map_entry *entry =
            container_of(node, struct endpoint_map_entry, endpoint_node);
        if (endpoint_equal(entry->endpoint, endpoint))
            return entry->value;
    }
    return ENDPOINT_MAP_NONE;
}

static size_t find_overlap_among(const struct endpoint_map *map, const struct endpoint *endpoint,
                                 bool is_wildcard)
{
    size_t lowest = ENDPOINT_MAP_NONE;
    hash_for_each (node, &map->by_port, hash_port(endpoint->port, is_wildcard)) {
        const struct endpoint_map_entry *entry =
            container_of(node, struct endpoint_map_entry, port_node);
        if (endpoint_overlaps(entry->endpoint, endpoint) &&
            !endpoint_equal(entry->endpoint, endpoint))
            lowest = min(lowest, entry->value);
    }
    return lowest;
}

size_t endpoint_map_find_overlap(const struct endpoint_map *map, const struct endpoint *endpoint)
{
    size_t lowest = find_overlap_among(map, endpoint, true);
    return may_be_wildcard(endpoint) ? min(lowest, find_overlap_among(map, endpoint, false))
                                     : lowest;
}
