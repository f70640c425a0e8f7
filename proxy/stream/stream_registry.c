#include "stream/stream_registry.h"

#include "base/random.h"
#include "net/address.h"

#include <stdlib.h>

void stream_registry_init(struct stream_registry *registry)
{
    *registry = (struct stream_registry){};
    list_init(&registry->streams);
    for (size_t iterator = 0; iterator < STREAM_ITERATOR_COUNT; iterator++)
        registry->iterators[iterator] = &registry->streams;
    random_fill_bytes(&registry->last_global_id, sizeof registry->last_global_id);
}

void stream_registry_add(struct stream_registry *registry, struct list *node)
{
    list_append(&registry->streams, node);
}

void stream_registry_remove(struct stream_registry *registry, struct list *node)
{
    for (size_t iterator = 0; iterator < STREAM_ITERATOR_COUNT; iterator++)
        if (registry->iterators[iterator] == node)
            registry->iterators[iterator] = node->next;
    list_remove(node);
}

void stream_registry_rewind(struct stream_registry *registry, enum stream_iterator iterator)
{
    registry->iterators[iterator] = registry->streams.next;
}

struct list *stream_registry_get_next(struct stream_registry *registry,
                                      enum stream_iterator iterator)
{
    struct list *node = registry->iterators[iterator];
    if (stream_registry_is_at_end(registry, iterator))
        return nullptr;
    registry->iterators[iterator] = node->next;
    return node;
}

/* An odd increment has a period of 2^64, and this one makes consecutive ids differ widely. */
uint64_t stream_registry_generate_id(struct stream_registry *registry)
{
    do
        registry->last_global_id += UINT64_C(0x9e3779b97f4a7c15);
    while (registry->last_global_id == 0);
    return registry->last_global_id;
}

struct interned_address *stream_registry_intern_address(struct stream_registry *registry,
                                                        const struct address *address)
{
    if (address->any.sa_family == AF_UNSPEC)
        return nullptr;
    uint64_t hash = address_hash(HASH_SEED, address);
    hash_for_each (node, &registry->addresses, hash) {
        struct interned_address *existing = container_of(node, struct interned_address, node);
        if (address_equal(&existing->address, address)) {
            existing->ref_count++;
            return existing;
        }
    }
    struct interned_address *interned = malloc(sizeof *interned);
    if (interned == nullptr)
        return nullptr;
    *interned = (struct interned_address){.ref_count = 1, .address = *address};
    hash_table_insert(&registry->addresses, &interned->node, hash);
    return interned;
}

void stream_registry_unref_address(struct stream_registry *registry,
                                   struct interned_address *interned)
{
    if (interned == nullptr || --interned->ref_count > 0)
        return;
    hash_table_remove(&registry->addresses, &interned->node);
    free(interned);
}
