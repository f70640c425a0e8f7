#include "base/hash.h"

#include <stdlib.h>

constexpr size_t INLINE_BUCKET_MAX_NODES = 4;
constexpr unsigned INITIAL_BITS = 4;

/* Fibonacci hashing: the top bits of the product depend on every bit of `hash`. */
static size_t get_bucket_index(const struct hash_table *table, uint64_t hash)
{
    return (size_t)(hash * UINT64_C(0x9e3779b97f4a7c15) >> (64 - table->bits));
}

static struct hash_node **get_bucket(struct hash_table *table, uint64_t hash)
{
    return table->buckets != nullptr ? &table->buckets[get_bucket_index(table, hash)]
                                     : &table->inline_bucket;
}

static void push_node(struct hash_table *table, struct hash_node *node)
{
    struct hash_node **bucket = get_bucket(table, node->hash);
    node->next = *bucket;
    *bucket = node;
}

static void move_chain(struct hash_table *to, struct hash_node *chain)
{
    while (chain != nullptr) {
        struct hash_node *node = chain;
        chain = node->next;
        push_node(to, node);
    }
}

static void grow_table(struct hash_table *table)
{
    unsigned bits = table->buckets != nullptr ? table->bits + 1 : INITIAL_BITS;
    struct hash_table grown = {.buckets = calloc((size_t)1 << bits, sizeof(struct hash_node *)),
                               .count = table->count,
                               .bits = bits};
    if (grown.buckets == nullptr)
        return;
    move_chain(&grown, table->inline_bucket);
    for (size_t i = 0; table->buckets != nullptr && i < (size_t)1 << table->bits; i++)
        move_chain(&grown, table->buckets[i]);
    free(table->buckets);
    *table = grown;
}

void hash_table_insert(struct hash_table *table, struct hash_node *node, uint64_t hash)
{
    if (table->count >=
        (table->buckets != nullptr ? (size_t)1 << table->bits : INLINE_BUCKET_MAX_NODES))
        grow_table(table);
    node->hash = hash;
    push_node(table, node);
    table->count++;
}

void hash_table_remove(struct hash_table *table, struct hash_node *node)
{
    struct hash_node **link = get_bucket(table, node->hash);
    while (*link != node)
        link = &(*link)->next;
    *link = node->next;
    if (--table->count == 0)
        hash_table_clear(table);
}

void hash_table_clear(struct hash_table *table)
{
    free(table->buckets);
    *table = (struct hash_table){};
}

static struct hash_node *find_in_chain(struct hash_node *node, uint64_t hash)
{
    while (node != nullptr && node->hash != hash)
        node = node->next;
    return node;
}

struct hash_node *hash_table_find_first(const struct hash_table *table, uint64_t hash)
{
    return find_in_chain(table->buckets != nullptr ? table->buckets[get_bucket_index(table, hash)]
                                                   : table->inline_bucket,
                         hash);
}

struct hash_node *hash_table_find_next(const struct hash_node *node)
{
    return find_in_chain(node->next, node->hash);
}
