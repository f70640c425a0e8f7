#include "net/address_map.h"

#include <stdlib.h>

void address_map_init(struct address_map *map)
{
    *map = (struct address_map){};
    list_init(&map->entries);
}

void address_map_clear(struct address_map *map)
{
    hash_table_clear(&map->by_address);
    for (struct list *node; (node = list_pop(&map->entries)) != nullptr;)
        free(container_of(node, struct address_entry, node));
}

void *address_map_find(const struct address_map *map, const struct address *address)
{
    hash_for_each (node, &map->by_address, address_hash(HASH_SEED, address)) {
        struct address_entry *entry = container_of(node, struct address_entry, hash_node);
        if (address_equal(&entry->address, address))
            return entry;
    }
    return nullptr;
}

void *address_map_find_or_add(struct address_map *map, const struct address *address,
                              size_t entry_size)
{
    struct address_entry *entry = address_map_find(map, address);
    if (entry != nullptr)
        return entry;
    entry = calloc(1, entry_size);
    if (entry == nullptr)
        return nullptr;
    entry->address = *address;
    list_append(&map->entries, &entry->node);
    hash_table_insert(&map->by_address, &entry->hash_node, address_hash(HASH_SEED, address));
    return entry;
}

void address_map_remove(struct address_map *map, void *entry)
{
    struct address_entry *header = entry;
    list_remove(&header->node);
    hash_table_remove(&map->by_address, &header->hash_node);
    free(header);
}

void *address_map_get_next(const struct address_map *map, const void *entry)
{
    const struct address_entry *header = entry;
    struct list *next = header != nullptr ? header->node.next : map->entries.next;
    return next != &map->entries ? container_of(next, struct address_entry, node) : nullptr;
}
