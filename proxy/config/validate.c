/* config/validate.c: the rules that span keys and sections. */
#include "config/option.h"

#include "config/capture_rules.h"
#include "net/endpoint_map.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* What a route matches. It has one key for each capture range, or one if it has no range. */
struct route_match_key {
    struct hash_node node;
    const struct config_route *route;
};

struct config_validator {
    struct config_builder *builder;
    const struct config_section *section;
    struct error *err;

    /* Indexes of the routes checked so far, which avoid comparing every pair. */
    struct endpoint_map listeners;
    struct hash_table keys_by_match;
    struct route_match_key *keys;
    size_t key_count;
};

static unsigned get_key_line(const struct config_section *section, const char *key)
{
    const struct config_section_type *type = &section_types[section->kind];
    for (size_t i = 0; i < type->option_count; i++)
        if (strcmp(type->options[i].key, key) == 0)
            return section->key_lines[i];
    return 0;
}

/* Returns the error, located at the line of `key`, or of the section if `key` is absent. */
static struct error *locate_error(const struct config_validator *validator, const char *key)
{
    unsigned line = get_key_line(validator->section, key);
    validator->builder->status.error_line = line != 0 ? line : validator->section->line;
    return validator->err;
}

/* Some keys need another key in the same section. */
static bool check_dependencies(const struct config_validator *validator)
{
    static const struct {
        const char *key, *required_key;
    } rules[] = {
        {"old_secret_file", "secret_file"}, {"cert_file", "key_file"}, {"cert_file", "ca_file"},
        {"key_file", "cert_file"},          {"ca_file", "cert_file"},  {"rate_burst", "rate_limit"},
        {"peer_port", "capture"},
    };
    for (size_t i = 0; i < COUNT_OF(rules); i++)
        if (get_key_line(validator->section, rules[i].key) != 0 &&
            get_key_line(validator->section, rules[i].required_key) == 0)
            return error_set(locate_error(validator, rules[i].key), 0, "%s needs %s", rules[i].key,
                             rules[i].required_key);
    return true;
}

static bool check_authentication(const struct config_validator *validator, const char *key,
                                 const struct endpoint *endpoint)
{
    const struct config_proxy *proxy = &validator->builder->config->proxy;
    if (endpoint->kind == ENDPOINT_NONE || endpoint_is_loopback(endpoint) ||
        proxy->secret_file != nullptr || proxy->cert_file != nullptr ||
        proxy->allow_unauthenticated)
        return true;
    return error_set(locate_error(validator, key), 0,
                     "%s %s is beyond loopback, so peers must authenticate: set secret_file (or "
                     "cert_file, key_file and ca_file) in [proxy], or opt out with "
                     "allow_unauthenticated = on",
                     key, endpoint_format(endpoint).text);
}

static bool check_has_certificate(const struct config_validator *validator, const char *key)
{
    if (get_key_line(validator->section, key) == 0 ||
        validator->builder->config->proxy.cert_file != nullptr)
        return true;
    return error_set(locate_error(validator, key), 0,
                     "%s needs cert_file in [proxy]: only a certificate proves an identity", key);
}

static bool check_proxy(const struct config_validator *validator)
{
    struct config *config = validator->builder->config;
    const struct config_proxy *proxy = &config->proxy;
    config->credentials_line =
        get_key_line(validator->section, proxy->cert_file != nullptr ? "cert_file" : "secret_file");
    if (endpoint_overlaps(&proxy->admin, &proxy->listen))
        return error_set(locate_error(validator, "admin"), 0,
                         "admin and listen have the same address");
    return check_dependencies(validator) &&
           check_authentication(validator, "listen", &proxy->listen);
}

static bool is_same_string(const char *a, const char *b, int (*compare)(const char *, const char *))
{
    return a == nullptr || b == nullptr ? a == b : compare(a, b) == 0;
}

static bool have_common_capture(const struct config_ranges *a, const struct config_ranges *b)
{
    for (size_t i = 0; i < a->count; i++)
        for (size_t j = 0; j < b->count; j++)
            if (a->items[i].prefix_bits == b->items[j].prefix_bits &&
                address_range_contains(&a->items[i], &b->items[j].base))
                return true;
    return a->count == 0 && b->count == 0;
}

static bool check_shared_listener(const struct config_validator *validator,
                                  const struct config_route *route,
                                  const struct config_route *other)
{
    if (!endpoint_overlaps(&route->listen, &other->listen))
        return true;
    if (!endpoint_equal(&route->listen, &other->listen))
        return error_set(locate_error(validator, "listen"), 0,
                         "route %s already listens on that port, as %s", other->name,
                         endpoint_format(&other->listen).text);
    if (route->protocol != other->protocol)
        return error_set(locate_error(validator, "listen"), 0,
                         "route %s already listens there, with another protocol", other->name);
    if (route->socket_mode != other->socket_mode)
        return error_set(locate_error(validator, "socket_mode"), 0,
                         "route %s already listens there, with another socket_mode", other->name);
    if (is_same_string(route->path_prefix, other->path_prefix, strcmp) &&
        is_same_string(route->authority, other->authority, strcasecmp) &&
        have_common_capture(&route->captures, &other->captures))
        return error_set(locate_error(validator, "listen"), 0,
                         "route %s already listens there; routes that share a listener must differ "
                         "in capture or, with protocol = http2, in path_prefix or authority",
                         other->name);
    return true;
}

static size_t count_match_keys(const struct config_route *route)
{
    return max(route->captures.count, 1);
}

static uint64_t hash_match_key(const struct config_route *route, size_t capture_index)
{
    uint64_t hash = hash_string(endpoint_hash(HASH_SEED, &route->listen), route->path_prefix);
    if (route->authority != nullptr)
        hash = hash_bytes_ignore_case(hash, route->authority, strlen(route->authority));
    if (route->captures.count == 0)
        return hash;
    const struct address_range *range = &route->captures.items[capture_index];
    return address_range_hash(hash, &range->base, range->prefix_bits);
}

/* Adds the route at `index` to the indexes. It is compared with the first route whose listener is
 * equal or overlaps, and with those that have a match key with the same hash. */
static bool check_route_conflicts(struct config_validator *validator, size_t index)
{
    const struct config_route *routes = validator->builder->config->routes;
    const struct config_route *route = &routes[index];
    size_t first = endpoint_map_add(&validator->listeners, &route->listen, index);
    if (first == index)
        first = endpoint_map_find_overlap(&validator->listeners, &route->listen);
    if (first != ENDPOINT_MAP_NONE && !check_shared_listener(validator, route, &routes[first]))
        return false;

    for (size_t i = 0; i < count_match_keys(route); i++) {
        uint64_t hash = hash_match_key(route, i);
        hash_for_each (node, &validator->keys_by_match, hash) {
            const struct config_route *other =
                container_of(node, struct route_match_key, node)->route;
            if (other == route)
                break;
            if (!check_shared_listener(validator, route, other))
                return false;
        }
        struct route_match_key *key = &validator->keys[validator->key_count++];
        key->route = route;
        hash_table_insert(&validator->keys_by_match, &key->node, hash);
    }
    return true;
}

static bool check_matches(const struct config_validator *validator,
                          const struct config_route *route)
{
    const char *key = route->path_prefix != nullptr ? "path_prefix" : "authority";
    if (get_key_line(validator->section, key) != 0 && route->protocol != MUX_PROTOCOL_HTTP2)
        return error_set(locate_error(validator, key), 0, "%s needs protocol = http2", key);
    if (route->path_prefix != nullptr && route->path_prefix[0] != '/')
        return error_set(locate_error(validator, key), 0, "path_prefix must start with /");
    if (route->captures.count > 0 && route->listen.kind != ENDPOINT_IP)
        return error_set(locate_error(validator, "capture"), 0,
                         "capture needs an IP address in listen");
    if (route->socket_mode != 0 && !endpoint_is_file(&route->listen))
        return error_set(locate_error(validator, "socket_mode"), 0,
                         "socket_mode needs unix:PATH in listen: only a file has permissions");
    return true;
}

static bool check_peer_port(const struct config_validator *validator,
                            const struct config_route *route)
{
    if (route->peers.count > 0)
        return error_set(locate_error(validator, "peer_port"), 0, "use either peer or peer_port");
    if (route->balance != BALANCER_ROUND_ROBIN || route->prefer_local)
        return error_set(
            locate_error(validator, route->prefer_local ? "prefer_local" : "balance"), 0,
            "with peer_port there is only one peer to choose: the original destination");
    for (size_t i = 0; i < route->captures.count; i++) {
        struct endpoint peer = endpoint_from_ip_address(&route->captures.items[i].base);
        peer.port = (uint16_t)route->peer_port;
        if (!check_authentication(validator, "peer_port", &peer))
            return false;
    }
    return true;
}

static bool check_peers(const struct config_validator *validator, const struct config_route *route)
{
    if (route->peer_port != 0)
        return check_peer_port(validator, route);
    if (route->peers.count == 0)
        return error_set(locate_error(validator, "peer"), 0, "[route %s] needs the key 'peer'",
                         route->name);
    for (size_t i = 0; i < route->peers.count; i++)
        if (!check_authentication(validator, "peer", &route->peers.items[i]))
            return false;
    return true;
}

static bool check_fallback(const struct config_validator *validator,
                           const struct config_route *route)
{
    if (route->fallback.direct && route->captures.count == 0)
        return error_set(locate_error(validator, "fallback"), 0,
                         "fallback = direct needs capture, or else the original destination is "
                         "this route's own address; name the server instead");
    if (endpoint_equal(&route->fallback.endpoint, &route->listen))
        return error_set(locate_error(validator, "fallback"), 0,
                         "fallback is the route's own address");
    /* A forwarding loop is detected at run time over TCP, but not over Unix sockets. */
    const struct config *config = validator->builder->config;
    for (size_t i = 0; route->fallback.endpoint.kind == ENDPOINT_UNIX && i < config->route_count;
         i++)
        if (endpoint_equal(&route->fallback.endpoint, &config->routes[i].listen))
            return error_set(locate_error(validator, "fallback"), 0,
                             "fallback is the address of route %s", config->routes[i].name);
    return true;
}

static bool check_captured_servers(const struct config_validator *validator,
                                   const struct config_route *route)
{
    if (!capture_rules_check_ports(route, validator->err)) {
        locate_error(validator, "capture");
        return false;
    }
    if (!capture_rules_check_fallback(route, validator->err)) {
        locate_error(validator, "fallback");
        return false;
    }
    return true;
}

static bool check_route(struct config_validator *validator)
{
    const struct config *config = validator->builder->config;
    const struct config_route *route = &config->routes[validator->section->index];
    if (endpoint_overlaps(&route->listen, &config->proxy.listen) ||
        endpoint_overlaps(&route->listen, &config->proxy.admin))
        return error_set(locate_error(validator, "listen"), 0, "[proxy] already listens on %s",
                         endpoint_format(&route->listen).text);
    return check_route_conflicts(validator, validator->section->index) &&
           check_peers(validator, route) && check_fallback(validator, route) &&
           check_matches(validator, route) && check_dependencies(validator) &&
           check_has_certificate(validator, "peer_identity") &&
           check_captured_servers(validator, route);
}

static bool check_service(const struct config_validator *validator)
{
    if (validator->builder->config->proxy.listen.kind == ENDPOINT_NONE)
        return error_set(locate_error(validator, ""), 0,
                         "a service needs listen in [proxy], the address that peers connect to");
    return check_dependencies(validator) && check_has_certificate(validator, "allow");
}

static bool check_section(struct config_validator *validator)
{
    switch (validator->section->kind) {
    case SECTION_PROXY:
        return check_proxy(validator);
    case SECTION_ROUTE:
        return check_route(validator);
    case SECTION_SERVICE:
        return check_service(validator);
    default:
        return true;
    }
}

static bool check_capture_overlaps(struct config_validator *validator)
{
    const struct config_builder *builder = validator->builder;
    const struct config_route *invalid = nullptr;
    if (capture_rules_check_overlaps(builder->config, &invalid, validator->err))
        return true;
    const struct config_section *sections = (const void *)builder->sections.data;
    for (size_t i = 0; i < builder->sections.len / sizeof *sections; i++) {
        validator->section = &sections[i];
        if (sections[i].kind == SECTION_ROUTE &&
            &builder->config->routes[sections[i].index] == invalid)
            locate_error(validator, "capture");
    }
    return false;
}

bool config_validate(struct config_builder *builder, struct error *err)
{
    const struct config *config = builder->config;
    size_t key_capacity = 1;
    for (size_t i = 0; i < config->route_count; i++)
        key_capacity += count_match_keys(&config->routes[i]);
    struct config_validator validator = {
        .builder = builder, .err = err, .keys = calloc(key_capacity, sizeof *validator.keys)};
    bool is_valid =
        validator.keys != nullptr && endpoint_map_init(&validator.listeners, config->route_count);
    if (!is_valid)
        error_set(err, ENOMEM, "cannot check the file");

    const struct config_section *sections = (const void *)builder->sections.data;
    for (size_t i = 0; is_valid && i < builder->sections.len / sizeof *sections; i++) {
        validator.section = &sections[i];
        is_valid = check_section(&validator);
    }
    is_valid = is_valid && check_capture_overlaps(&validator);
    endpoint_map_deinit(&validator.listeners);
    hash_table_clear(&validator.keys_by_match);
    free(validator.keys);
    return is_valid;
}
