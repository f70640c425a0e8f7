/* net/address_map.h: a hash map from a socket address to a struct of the caller's, whose first
 * member is a struct address_entry. The map owns its entries. Not thread-safe. */
#pragma once
#include "base/list.h"
#include "net/address.h"

/* Only `address` may be read. */
struct address_entry {
    struct list node;
    struct hash_node hash_node;
    struct address address;
};

/* Must not move. */
struct address_map {
    struct list entries; /* in insertion order */
    struct hash_table by_address;
};

void address_map_init(struct address_map *map);

/* Frees all entries, and leaves `map` usable. */
void address_map_clear(struct address_map *map);

/* Returns the entry for `address`, or nullptr. */
void *address_map_find(const struct address_map *map, const struct address *address);

/* Returns the entry for `address`. If there is none, adds a zeroed one of `entry_size` bytes, or
 * returns nullptr when out of memory. */
void *address_map_find_or_add(struct address_map *map, const struct address *address,
                              size_t entry_size);

/* Frees `entry`. */
void address_map_remove(struct address_map *map, void *entry);

/* Returns the entry after `entry`, or the first if that is nullptr; nullptr at the end. */
void *address_map_get_next(const struct address_map *map, const void *entry);

static inline size_t address_map_get_count(const struct address_map *map)
{
    return map->by_address.count;
}

/* Declares `entry` as a pointer to `type`. The body may remove `entry`, but no other. */
#define address_map_for_each(type, entry, map)                                                     \
    for (typeof(type) *(entry) = address_map_get_next(map, nullptr), *entry##_after = nullptr;     \
         (entry) != nullptr && (entry##_after = address_map_get_next(map, entry), true);           \
         (entry) = entry##_after)
