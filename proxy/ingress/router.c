#include "ingress/router.h"

#include "net/address.h"

#include <assert.h>
#include <stdlib.h>
#include <strings.h>

struct router_entry {
    struct hash_node node;
    struct router_entry *next;
    struct route *route;
    const struct address_range *capture; /* or nullptr */
    size_t path_len, authority_len;
};

/* The exact values that a route must have to match. */
struct router_key {
    const struct address *destination;
    size_t capture_len;
    struct cursor path, authority;
};

/* Adds 1, so that even a /0 capture has precedence over a route with none. */
static size_t get_capture_len(const struct address_range *capture)
{
    return capture != nullptr ? capture->prefix_bits + 1 : 0;
}

static uint64_t hash_key(const struct router_key *key)
{
    uint64_t hash = hash_bytes(HASH_SEED, key->path.next, key->path.remaining);
    hash = hash_bytes_ignore_case(hash, key->authority.next, key->authority.remaining);
    if (key->capture_len == 0)
        return hash;
    return address_range_hash(hash, key->destination, (unsigned)key->capture_len - 1);
}

static const size_t *get_lengths(const struct buffer *lengths)
{
    return (const void *)lengths->data;
}

static size_t count_lengths(const struct buffer *lengths)
{
    return lengths->len / sizeof(size_t);
}

static void insert_length(struct buffer *lengths, size_t len)
{
    size_t count = count_lengths(lengths);
    size_t index = 0;
    while (index < count && get_lengths(lengths)[index] > len)
        index++;
    if (index < count && get_lengths(lengths)[index] == len)
        return;
    buffer_append(lengths, &len, sizeof len);
    if (lengths->failed)
        return;
    size_t *values = (void *)lengths->data;
    memmove(values + index + 1, values + index, (count - index) * sizeof len);
    values[index] = len;
}

struct router *router_new(struct account *unrouted, size_t capacity)
{
    struct router *router = malloc(sizeof *router);
    struct route **routes = calloc(capacity + 1, sizeof(struct route *));
    if (router == nullptr || routes == nullptr) {
        free(router);
        free(routes);
        return nullptr;
    }
    *router = (struct router){.unrouted = account_ref(unrouted),
                              .table = {.routes = routes, .capacity = capacity},
                              .ref_count = 1};
    return router;
}

struct router *router_ref(struct router *router)
{
    router->ref_count++;
    return router;
}

void router_unref(struct router *router)
{
    if (--router->ref_count > 0)
        return;
    struct router_table *table = &router->table;
    while (table->entries != nullptr) {
        struct router_entry *entry = table->entries;
        table->entries = entry->next;
        free(entry);
    }
    for (size_t i = 0; i < table->count; i++)
        route_unref(table->routes[i]);
    free(table->routes);
    hash_table_clear(&table->by_match);
    buffer_free(&table->capture_lengths);
    buffer_free(&table->path_lengths);
    buffer_free(&table->authority_lengths);
    account_unref(router->unrouted);
    free(router);
}

static bool add_entry(struct router_table *table, struct route *route,
                      const struct address_range *capture)
{
    struct router_entry *entry = malloc(sizeof *entry);
    if (entry == nullptr)
        return false;
    *entry = (struct router_entry){.next = table->entries,
                                   .route = route,
                                   .capture = capture,
                                   .path_len = strlen(route->path_prefix),
                                   .authority_len = strlen(route->authority)};
    table->entries = entry;
    struct router_key key = {.destination = capture != nullptr ? &capture->base : nullptr,
                             .capture_len = get_capture_len(capture),
                             .path = cursor_from_bytes(route->path_prefix, entry->path_len),
                             .authority =
                                 cursor_from_bytes(route->authority, entry->authority_len)};
    hash_table_insert(&table->by_match, &entry->node, hash_key(&key));
    insert_length(&table->capture_lengths, key.capture_len);
    insert_length(&table->path_lengths, entry->path_len);
    insert_length(&table->authority_lengths, entry->authority_len);
    return !table->capture_lengths.failed && !table->path_lengths.failed &&
           !table->authority_lengths.failed;
}

bool router_add_route(struct router *router, struct route *route)
{
    struct router_table *table = &router->table;
    assert(table->count < table->capacity);
    table->routes[table->count++] = route;
    if (route->capture_count == 0)
        return add_entry(table, route, nullptr);
    for (size_t i = 0; i < route->capture_count; i++)
        if (!add_entry(table, route, &route->captures[i]))
            return false;
    return true;
}

void router_swap_routes(struct router *a, struct router *b)
{
    struct router_table table = a->table;
    a->table = b->table;
    b->table = table;
}

static bool entry_matches_key(const struct router_entry *entry, const struct router_key *key)
{
    struct cursor path = key->path;
    struct cursor authority = key->authority;
    if (entry->path_len != path.remaining || entry->authority_len != authority.remaining ||
        get_capture_len(entry->capture) != key->capture_len)
        return false;
    if (path.remaining > 0 && memcmp(entry->route->path_prefix, path.next, path.remaining) != 0)
        return false;
    if (authority.remaining > 0 &&
        strncasecmp(entry->route->authority, (const char *)authority.next, authority.remaining) !=
            0)
        return false;
    return entry->capture == nullptr || address_range_contains(entry->capture, key->destination);
}

static struct route *find_exact_route(const struct router_table *table,
                                      const struct router_key *key)
{
    hash_for_each (node, &table->by_match, hash_key(key)) {
        const struct router_entry *entry = container_of(node, struct router_entry, node);
        if (entry_matches_key(entry, key))
            return entry->route;
    }
    return nullptr;
}

/* An authority with no port matches every port. */
static struct route *match_authority(const struct router_table *table, struct router_key key)
{
    struct cursor full_authority = key.authority;
    struct route *route = nullptr;
    for (size_t i = 0; route == nullptr && i < count_lengths(&table->authority_lengths); i++) {
        size_t len = key.authority.remaining = get_lengths(&table->authority_lengths)[i];
        if (len == 0 || len == full_authority.remaining ||
            (len < full_authority.remaining && full_authority.next[len] == ':'))
            route = find_exact_route(table, &key);
    }
    return route;
}

static struct route *match_path(const struct router_table *table, struct router_key key)
{
    size_t full_len = key.path.remaining;
    struct route *route = nullptr;
    for (size_t i = 0; route == nullptr && i < count_lengths(&table->path_lengths); i++) {
        key.path.remaining = get_lengths(&table->path_lengths)[i];
        if (key.path.remaining <= full_len)
            route = match_authority(table, key);
    }
    return route;
}

struct route *router_match_route(const struct router *router, const struct address *destination,
                                 struct cursor authority, struct cursor path)
{
    const struct router_table *table = &router->table;
    struct router_key key = {.destination = destination, .path = path, .authority = authority};
    struct route *route = nullptr;
    for (size_t i = 0; route == nullptr && i < count_lengths(&table->capture_lengths); i++) {
        key.capture_len = get_lengths(&table->capture_lengths)[i];
        route = match_path(table, key);
    }
    return route;
}
