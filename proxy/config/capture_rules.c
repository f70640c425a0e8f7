#include "config/capture_rules.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

/* One range of a route's `capture`. Routes with equal `upstream_hash` and service share servers. */
struct capture_entry {
    const struct config_route *route;
    const struct address_range *range;
    uint64_t upstream_hash;
    struct ip_port first; /* the lowest address of `range` */
};

bool capture_has_multiple_addresses(const struct address_range *range)
{
    const uint8_t *ip = nullptr;
    return range->prefix_bits < 8 * address_get_ip(&range->base, &ip);
}

bool capture_is_listener_address(const struct endpoint *listen, const struct address *address)
{
    struct address connect_address;
    return listen->port == address_get_port(address) &&
           endpoint_get_connect_address(listen, address->any.sa_family, &connect_address) &&
           address_equal(&connect_address, address);
}

static uint16_t get_port(const struct address_range *range)
{
    return address_get_port(&range->base);
}

static bool contains_host(const struct address_range *range, const struct address *address)
{
    const uint8_t *ip = nullptr;
    size_t len = address_get_ip(address, &ip);
    struct address host = address_from_ip(ip, len, get_port(range));
    return address_range_contains(range, &host);
}

static bool is_listener(const struct config_route *route, const struct address_range *range)
{
    return !capture_has_multiple_addresses(range) &&
           capture_is_listener_address(&route->listen, &range->base);
}

static bool has_peer_in_range(const struct config_route *route, const struct address_range *range)
{
    struct address peer;
    for (size_t i = 0; i < route->peers.count; i++)
        if (endpoint_to_address(&route->peers.items[i], &peer) && contains_host(range, &peer))
            return true;
    return false;
}

/* True if each address of `range` is served by the peer at that address. */
static bool has_own_peers(const struct config_route *route, const struct address_range *range)
{
    return route->peer_port != 0 ||
           (!capture_has_multiple_addresses(range) && has_peer_in_range(route, range));
}

bool capture_rules_check_ports(const struct config_route *route, struct error *err)
{
    if (route->captures.count < 2)
        return true;
    const struct address_range *first = nullptr;
    const struct address_range *other = nullptr;
    const struct address_range *end = route->captures.items + route->captures.count;
    for (const struct address_range *range = route->captures.items; range != end; range++) {
        if (is_listener(route, range))
            continue;
        if (first == nullptr)
            first = range;
        else if (get_port(range) != get_port(first))
            other = range;
    }
    if (other == nullptr)
        return true;
    for (const struct address_range *range = first; range != end; range++) {
        if (is_listener(route, range) || has_own_peers(route, range))
            continue;
        error_set(err, 0, "capture has the ports %u and %u, and both would reach service '%.60s'",
                  get_port(first), get_port(other), route->service);
        error_add_hint(err, "give each port its own route; they may share the listener");
        return false;
    }
    return true;
}

static bool captures_multiple_addresses(const struct config_route *route)
{
    size_t count = 0;
    for (size_t i = 0; i < route->captures.count; i++) {
        const struct address_range *range = &route->captures.items[i];
        if (capture_has_multiple_addresses(range))
            return true;
        count += !is_listener(route, range);
    }
    return count > 1;
}

static bool captures_host(const struct config_route *route, const struct address *host)
{
    for (size_t i = 0; i < route->captures.count; i++) {
        const struct address_range *range = &route->captures.items[i];
        if (contains_host(range, host) && !is_listener(route, range))
            return true;
    }
    return false;
}

static bool captures_multiple_peers(const struct config_route *route)
{
    const char *first_host = nullptr;
    for (size_t i = 0; i < route->peers.count; i++) {
        const struct endpoint *peer = &route->peers.items[i];
        struct address address;
        if (!endpoint_to_address(peer, &address) || !captures_host(route, &address))
            continue;
        if (first_host != nullptr && strcmp(first_host, peer->host) != 0)
            return true;
        first_host = peer->host;
    }
    return false;
}

bool capture_rules_check_fallback(const struct config_route *route, struct error *err)
{
    if (route->fallback.endpoint.kind == ENDPOINT_NONE || route->captures.count == 0)
        return true;
    if (!(route->peer_port != 0 ? captures_multiple_addresses(route)
                                : captures_multiple_peers(route)))
        return true;
    error_set(err, 0, "capture has several servers, and the connections for all would go to %s",
              endpoint_format(&route->fallback.endpoint).text);
    error_add_hint(err, "use fallback = direct");
    return false;
}

/* Independent of the order of the peers. */
static uint64_t hash_upstream(const struct config_route *route)
{
    uint64_t hash = route->peer_port;
    for (size_t i = 0; i < route->peers.count; i++) {
        uint64_t peer_hash = endpoint_hash(HASH_SEED, &route->peers.items[i]);
        hash += hash_bytes(HASH_SEED, &peer_hash, sizeof peer_hash);
    }
    return hash;
}

static struct ip_port get_first_address(const struct address_range *range)
{
    struct ip_port first = address_to_ip_port(&range->base);
    for (unsigned bit = range->prefix_bits; bit < 8U * first.ip_len; bit++)
        first.ip[bit / 8] &= (uint8_t)~(0x80U >> bit % 8);
    return first;
}

static int compare_numbers(uint64_t a, uint64_t b)
{
    return (a > b) - (a < b);
}

static int compare_upstreams(const struct capture_entry *a, const struct capture_entry *b)
{
    int order = compare_numbers(a->upstream_hash, b->upstream_hash);
    return order != 0 ? order : strcmp(a->route->service, b->route->service);
}

/* For each upstream, a range directly precedes the ranges that it contains. */
static int compare_entries(const void *a_entry, const void *b_entry)
{
    const struct capture_entry *a = a_entry;
    const struct capture_entry *b = b_entry;
    int order = compare_upstreams(a, b);
    if (order == 0)
        order = compare_numbers(a->first.ip_len, b->first.ip_len);
    if (order == 0)
        order = memcmp(a->first.ip, b->first.ip, a->first.ip_len);
    if (order == 0)
        order = compare_numbers(a->range->prefix_bits, b->range->prefix_bits);
    return order != 0 ? order : compare_numbers(a->first.port, b->first.port);
}

static void append_entries(const struct config_route *route, struct buffer *entries)
{
    uint64_t upstream_hash = hash_upstream(route);
    for (size_t i = 0; i < route->captures.count; i++) {
        const struct address_range *range = &route->captures.items[i];
        struct capture_entry entry = {route, range, upstream_hash, get_first_address(range)};
        if (!is_listener(route, range))
            buffer_append(entries, &entry, sizeof entry);
    }
}

/* Returns the later of the two routes. */
static const struct config_route *report_overlap(const struct capture_entry *outer,
                                                 const struct capture_entry *inner,
                                                 struct error *err)
{
    bool is_outer_later = outer->route > inner->route;
    const struct config_route *earlier = is_outer_later ? inner->route : outer->route;
    error_set(err, 0,
              "the ports %u and %u of %s would both reach service '%.60s' of the same peers",
              outer->first.port, inner->first.port,
              endpoint_from_ip_address(&inner->range->base).host, earlier->service);
    if (outer->route == inner->route)
        error_add_hint(err, "give each port its own route and service");
    else
        error_add_hint(err, "request another service than route %.60s does", earlier->name);
    return is_outer_later ? outer->route : inner->route;
}

bool capture_rules_check_overlaps(const struct config *config, const struct config_route **invalid,
                                  struct error *err)
{
    struct buffer storage = {};
    *invalid = nullptr;
    for (size_t i = 0; i < config->route_count; i++)
        append_entries(&config->routes[i], &storage);
    if (storage.failed) {
        buffer_free(&storage);
        return error_set(err, ENOMEM, "cannot check the file");
    }

    struct capture_entry *entries = (void *)storage.data;
    size_t count = storage.len / sizeof *entries;
    if (count > 1)
        qsort(entries, count, sizeof *entries, compare_entries);
    const struct capture_entry *outer = entries;
    for (size_t i = 1; i < count && *invalid == nullptr; i++) {
        const struct capture_entry *entry = &entries[i];
        if (compare_upstreams(outer, entry) != 0 ||
            !contains_host(outer->range, &entry->range->base))
            outer = entry;
        else if (outer->first.port != entry->first.port)
            *invalid = report_overlap(outer, entry, err);
    }
    buffer_free(&storage);
    return *invalid == nullptr;
}
