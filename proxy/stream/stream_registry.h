/* stream/stream_registry.h: the list of one worker's streams, oldest first, with iterators that
 * stay valid across loop iterations. */
#pragma once
#include "base/hash.h"
#include "base/list.h"
#include "net/address.h"

/* The registry stores one position for each of these. */
enum stream_iterator {
    STREAM_ITERATOR_ADMIN,
    STREAM_ITERATOR_SHUTDOWN,
    STREAM_ITERATOR_COUNT
};

/* Must not be moved. It needs no destructor, since it holds no memory when empty. */
struct stream_registry {
    struct list streams;
    struct list *iterators[STREAM_ITERATOR_COUNT];
    uint64_t last_global_id;
    struct hash_table addresses;
};

/* A reference-counted address, which saves each stream its own copy. */
struct interned_address {
    struct hash_node node;
    unsigned ref_count;
    struct address address;
};

void stream_registry_init(struct stream_registry *registry);
void stream_registry_add(struct stream_registry *registry, struct list *node);
void stream_registry_remove(struct stream_registry *registry, struct list *node);

void stream_registry_rewind(struct stream_registry *registry, enum stream_iterator iterator);

static inline bool stream_registry_is_at_end(const struct stream_registry *registry,
                                             enum stream_iterator iterator)
{
    return registry->iterators[iterator] == &registry->streams;
}

/* Advances `iterator`. Returns nullptr at the end. Any node may be removed between two calls. */
struct list *stream_registry_get_next(struct stream_registry *registry,
                                      enum stream_iterator iterator);

/* Returns a nonzero id that is unique in this worker, and random relative to other workers. */
uint64_t stream_registry_generate_id(struct stream_registry *registry);

/* Returns a reference, or nullptr if `address` is AF_UNSPEC or memory is exhausted.
 * stream_registry_unref_address() accepts nullptr. */
struct interned_address *stream_registry_intern_address(struct stream_registry *registry,
                                                        const struct address *address);
void stream_registry_unref_address(struct stream_registry *registry,
                                   struct interned_address *interned);
