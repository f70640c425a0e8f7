/* ingress/router.h: selects among the routes that share one listener. A reload changes a router in
 * place, so the next call on an existing HTTP/2 connection uses the new routes. One worker. */
#pragma once
#include "base/buffer.h"
#include "base/cursor.h"
#include "ingress/route.h"

/* Others may read it. */
struct router_table {
    struct route **routes; /* all of one protocol */
    size_t count, capacity;
    struct router_entry *entries; /* one for each capture, and for each route that has none */
    struct hash_table by_match;
    /* The distinct key lengths, as size_t arrays in descending order. A match does one hash lookup
     * for each combination, so its cost does not depend on the number of routes. */
    struct buffer capture_lengths, path_lengths, authority_lengths;
};

struct router {
    struct account *unrouted; /* counts the streams that match no route */
    struct router_table table;
    unsigned ref_count;
};

/* Returns an empty router with one reference, or nullptr when out of memory. References `unrouted`.
 */
struct router *router_new(struct account *unrouted, size_t capacity);
struct router *router_ref(struct router *router);
void router_unref(struct router *router);

/* Takes over one reference to `route`, even on failure. Returns false when out of memory, and only
 * router_unref() may follow. */
[[nodiscard]] bool router_add_route(struct router *router, struct route *route);

void router_swap_routes(struct router *a, struct router *b);

/* Returns the best match, borrowed, or nullptr: the narrowest capture of `destination`, then the
 * longest prefix of `path`, then the most specific `authority`. Both are empty for TCP. */
struct route *router_match_route(const struct router *router, const struct address *destination,
                                 struct cursor authority, struct cursor path);
