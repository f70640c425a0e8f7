/* base/hash.h: an intrusive hash table and a hash function. The table stores only hashes; the
 * caller compares keys. The hash is unkeyed, so never insert keys chosen by an untrusted party. */
#pragma once
#include "base/util.h"

#include <string.h>

constexpr uint64_t HASH_SEED = 0xcbf29ce484222325;

/* FNV-1a. Each function extends `hash`; start with HASH_SEED. */
static inline uint64_t hash_number(uint64_t hash, uint64_t number)
{
    return (hash ^ number) * UINT64_C(0x100000001b3);
}

static inline uint64_t hash_bytes(uint64_t hash, const void *bytes, size_t len)
{
    for (size_t i = 0; i < len; i++)
        hash = hash_number(hash, ((const uint8_t *)bytes)[i]);
    return hash;
}

/* Ignores the case of ASCII letters. */
static inline uint64_t hash_bytes_ignore_case(uint64_t hash, const void *bytes, size_t len)
{
    for (size_t i = 0; i < len; i++)
        hash = hash_number(hash, ((const uint8_t *)bytes)[i] | 0x20U);
    return hash;
}

/* Accepts nullptr. */
static inline uint64_t hash_string(uint64_t hash, const char *text)
{
    return text != nullptr ? hash_bytes(hash, text, strlen(text)) : hash;
}

struct hash_node {
    struct hash_node *next;
    uint64_t hash;
};

/* A zeroed table is empty, and an empty table owns no memory. The struct may be moved. */
struct hash_table {
    struct hash_node **buckets; /* 1 << bits of them, or nullptr while `inline_bucket` is used */
    struct hash_node *inline_bucket;
    size_t count;
    unsigned bits;
};

/* Cannot fail: if the table cannot grow, its chains get longer. */
void hash_table_insert(struct hash_table *table, struct hash_node *node, uint64_t hash);
void hash_table_remove(struct hash_table *table, struct hash_node *node);

/* Empties `table` without accessing its nodes. */
void hash_table_clear(struct hash_table *table);

/* Iterate over the nodes with `hash`, in no defined order. Both return nullptr at the end. */
struct hash_node *hash_table_find_first(const struct hash_table *table, uint64_t hash);
struct hash_node *hash_table_find_next(const struct hash_node *node);

#define hash_for_each(node, table, hash)                                                           \
    for (struct hash_node * (node) = hash_table_find_first(table, hash); (node) != nullptr;        \
         (node) = hash_table_find_next(node))
