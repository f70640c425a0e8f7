/* net/endpoint_map.h: maps listening endpoints to indexes, with lookup by equality or by overlap.
 * It borrows the endpoints, which must not move. */
#pragma once
#include "net/address.h"

constexpr size_t ENDPOINT_MAP_NONE = SIZE_MAX;

/* A zeroed map is empty and has capacity 0. */
struct endpoint_map {
    struct endpoint_map_entry *entries;
    size_t count, capacity;
    struct hash_table by_endpoint, by_port;
};

/* Returns false when out of memory. Call endpoint_map_deinit() in either case. */
[[nodiscard]] bool endpoint_map_init(struct endpoint_map *map, size_t capacity);
void endpoint_map_deinit(struct endpoint_map *map);

/* Adds `endpoint` and returns `value`, or returns the value of an equal endpoint already added. */
size_t endpoint_map_add(struct endpoint_map *map, const struct endpoint *endpoint, size_t value);

/* Returns the value of the endpoint equal to `endpoint`, or ENDPOINT_MAP_NONE. */
size_t endpoint_map_find(const struct endpoint_map *map, const struct endpoint *endpoint);

/* Returns the lowest value of the other endpoints that overlap it, or ENDPOINT_MAP_NONE. */
size_t endpoint_map_find_overlap(const struct endpoint_map *map, const struct endpoint *endpoint);
