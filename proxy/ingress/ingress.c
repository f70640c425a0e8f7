#include "ingress/ingress.h"

#include "ingress/captured_connect.h"
#include "ingress/h2_server.h"
#include "net/address.h"
#include "net/listener.h"
#include "net/socket.h"
#include "ring/ring_capture.h"
#include "ring/ring_conn.h"
#include "stream/tcp_relay.h"

#include <stdlib.h>
#include <unistd.h>

/* One listener, and the routes that share it. */
struct ingress_listener {
    struct list node;
    struct hash_node endpoint_node;
    struct ingress *ingress;
    struct endpoint endpoint;
    struct address address; /* AF_UNSPEC for a wildcard or a DNS name */
    struct listener *sockets;
    struct router *router;   /* nullptr until its first reload is committed */
    struct router *prepared; /* during a reload, or nullptr */
    bool has_captures;
};

struct ingress {
    struct worker_context *context;
    struct ring_conn_set *rings;
    struct ring_captures *captures;
    const struct route_upstreams *upstreams;
    struct h2_server *http2;
    struct account *unrouted;
    /* A reload moves each listener that it names from the first list to the second, then the third.
     */
    struct list listeners, prepared_listeners, committed_listeners;
    struct hash_table listeners_by_endpoint;
    /* Both active and prepared routes. Those with the same name share an account. */
    struct hash_table routes_by_name;
};

static struct ingress_listener *listener_from_node(struct list *node)
{
    return container_of(node, struct ingress_listener, node);
}

static struct address find_destination(const struct ingress_listener *listener, int fd,
                                       const struct address *source)
{
    struct address found = {};
    struct ring_captures *captures = listener->ingress->captures;
    if (listener->has_captures && captures != nullptr &&
        ring_captures_pop_destination(captures, source, &found))
        return found;
    if (listener->has_captures)
        found = socket_get_original_dst(fd, source);
    if (found.any.sa_family != AF_UNSPEC)
        return found;
    return listener->address.any.sa_family != AF_UNSPEC ? listener->address
                                                        : socket_get_local_address(fd);
}

/* Returns nullptr if `router` has no TCP route for `destination`. Accepts nullptr. */
static struct route *match_tcp_route(const struct router *router, const struct address *destination)
{
    struct cursor empty = cursor_from_bytes("", 0);
    struct route *route =
        router != nullptr ? router_match_route(router, destination, empty, empty) : nullptr;
    return route != nullptr && route->protocol == MUX_PROTOCOL_TCP ? route : nullptr;
}

/* Returns nullptr, and counts the refusal, if `route` is nullptr or does not admit the stream. */
static struct tcp_relay *create_relay(struct ingress *ingress, struct route *route,
                                      const struct address *source,
                                      const struct address *destination)
{
    if (route == nullptr) {
        struct error cause;
        error_set(&cause, 0, "no route captures %s", address_format(destination).text);
        account_record_reset(ingress->unrouted,
                             &(struct mux_reset){MUX_NO_ROUTE, .text = cause.text});
        return nullptr;
    }
    struct mux_reset refusal;
    struct tcp_relay *relay = tcp_relay_new(route->account, &refusal);
    if (relay != nullptr) {
        stream_info_set_client(tcp_relay_get_info(relay), address_to_ip_port(source));
        stream_info_set_address(tcp_relay_get_info(relay), destination);
    }
    return relay;
}

static void dispatch_relay(struct route *route, struct tcp_relay *relay,
                           const struct address *source, const struct address *destination)
{
    route_dispatch_stream(route, tcp_relay_get_stream(relay), tcp_relay_get_info(relay), source,
                          destination, nullptr);
}

static void serve_tcp(struct ingress_listener *listener, int fd, const struct address *source,
                      const struct address *destination)
{
    struct route *route = match_tcp_route(listener->router, destination);
    struct tcp_relay *relay = create_relay(listener->ingress, route, source, destination);
    if (relay == nullptr)
        close(fd);
    else if (tcp_relay_attach_conn(
                 relay, ring_conn_new(listener->ingress->rings, route->account, fd, source), true))
        dispatch_relay(route, relay, source, destination);
}

static void on_accept(void *user, int fd, const struct address *source)
{
    struct ingress_listener *listener = user;
    struct address destination = find_destination(listener, fd, source);
    const struct route *first = listener->router->table.routes[0];
    if (first->protocol == MUX_PROTOCOL_HTTP2)
        h2_server_add_client(listener->ingress->http2,
                             ring_conn_new(listener->ingress->rings, first->account, fd, source),
                             listener->router, source, &destination);
    else
        serve_tcp(listener, fd, source, &destination);
}

/* HTTP/2 clients that still reference `router` keep its routes while they drain. Accepts nullptr.
 */
static void retire_router(struct ingress *ingress, struct router *router)
{
    if (router == nullptr)
        return;
    for (size_t i = 0; i < router->table.count; i++)
        hash_table_remove(&ingress->routes_by_name, &router->table.routes[i]->name_node);
    if (router->ref_count > 1)
        h2_server_drain(ingress->http2, router);
    router_unref(router);
}

static void ingress_listener_free(struct ingress_listener *listener)
{
    list_remove(&listener->node);
    hash_table_remove(&listener->ingress->listeners_by_endpoint, &listener->endpoint_node);
    listener_free(listener->sockets);
    retire_router(listener->ingress, listener->router);
    retire_router(listener->ingress, listener->prepared);
    free(listener);
}

/* Returns AF_UNSPEC for a wildcard or a DNS name. */
static struct address get_specific_address(const struct endpoint *endpoint)
{
    struct address address;
    if (strcmp(endpoint->host, "0.0.0.0") == 0 || strcmp(endpoint->host, "::") == 0)
        return (struct address){};
    return endpoint_to_address(endpoint, &address) ? address : (struct address){};
}

static struct ingress_listener *
ingress_listener_new(struct ingress *ingress, const struct ingress_listener_settings *settings)
{
    struct ingress_listener *listener = calloc(1, sizeof *listener);
    if (listener == nullptr) {
        close(settings->fd);
        return nullptr;
    }
    listener->ingress = ingress;
    listener->endpoint = *settings->endpoint;
    listener->address = get_specific_address(&listener->endpoint);
    list_init(&listener->node);
    hash_table_insert(&ingress->listeners_by_endpoint, &listener->endpoint_node,
                      endpoint_hash(HASH_SEED, &listener->endpoint));
    listener->sockets = listener_new(ingress->context->loop->base, settings->fd, FD_CLASS_STREAM,
                                     on_accept, listener);
    if (listener->sockets == nullptr) {
        ingress_listener_free(listener);
        return nullptr;
    }
    listener_pause(listener->sockets);
    return listener;
}

static struct ingress_listener *ingress_listener_find(const struct ingress *ingress,
                                                      const struct endpoint *endpoint)
{
    hash_for_each (node, &ingress->listeners_by_endpoint, endpoint_hash(HASH_SEED, endpoint)) {
        struct ingress_listener *listener =
            container_of(node, struct ingress_listener, endpoint_node);
        if (endpoint_equal(&listener->endpoint, endpoint))
            return listener;
    }
    return nullptr;
}

void ingress_serve_held_connect(void *user, struct ring_held_connect *held)
{
    struct ingress *ingress = user;
    struct address source = held->source;
    struct address destination = held->destination;
    const struct ingress_listener *listener = ingress_listener_find(ingress, &held->listen);
    struct route *route = nullptr;
    if (listener != nullptr)
        route = match_tcp_route(listener->router, &destination);
    /* A reload changes the capture rules just before it commits the routes. */
    if (listener != nullptr && route == nullptr)
        route = match_tcp_route(listener->prepared, &destination);
    struct tcp_relay *relay = create_relay(ingress, route, &source, &destination);
    if (relay == nullptr)
        ring_held_connect_refuse(held, false);
    else if (captured_connect_start(held, relay, ingress->rings))
        dispatch_relay(route, relay, &source, &destination);
}

const struct route *ingress_find_route(const struct ingress *ingress, const char *name)
{
    hash_for_each (node, &ingress->routes_by_name, hash_string(HASH_SEED, name)) {
        const struct route *route = container_of(node, struct route, name_node);
        if (strcmp(route->account->name, name) == 0)
            return route;
    }
    return nullptr;
}

static struct route *create_route(struct ingress *ingress, const struct route_settings *settings)
{
    const struct route *previous = ingress_find_route(ingress, settings->config->name);
    struct account *account = previous != nullptr
                                  ? account_ref(previous->account)
                                  : account_new(ingress->context, "route", settings->config->name);
    if (account == nullptr)
        return nullptr;
    struct route *route = route_new(ingress->upstreams, account, settings, previous);
    account_unref(account);
    return route;
}

static bool prepare_listener(struct ingress *ingress,
                             const struct ingress_listener_settings *settings)
{
    struct ingress_listener *listener = settings->fd >= 0
                                            ? ingress_listener_new(ingress, settings)
                                            : ingress_listener_find(ingress, settings->endpoint);
    if (listener == nullptr)
        return false;
    list_remove(&listener->node);
    list_append(&ingress->prepared_listeners, &listener->node);
    listener->prepared = router_new(ingress->unrouted, settings->route_count);
    return listener->prepared != nullptr;
}

/* All new routes are created before any old one is freed, so that shared links stay up. */
bool ingress_prepare_route(struct ingress *ingress,
                           const struct ingress_listener_settings *settings, size_t route_index)
{
    bool has_listener = route_index > 0 || prepare_listener(ingress, settings);
    struct route *route =
        has_listener ? create_route(ingress, &settings->routes[route_index]) : nullptr;
    if (route == nullptr)
        return false;
    hash_table_insert(&ingress->routes_by_name, &route->name_node,
                      hash_string(HASH_SEED, route->account->name));
    return router_add_route(listener_from_node(ingress->prepared_listeners.prev)->prepared, route);
}

bool ingress_prepare_socket(struct ingress *ingress, int fd)
{
    return listener_add_socket(listener_from_node(ingress->prepared_listeners.prev)->sockets, fd);
}

static void activate_listener(struct ingress_listener *listener)
{
    struct router *router = listener->prepared;
    struct router *previous = listener->router;
    listener->prepared = nullptr;
    listener->has_captures = false;
    for (size_t i = 0; i < router->table.count; i++) {
        const struct route *route = router->table.routes[i];
        account_set_rate(route->account, route->rate);
        route->account->idle_timeout_ms = route->idle_timeout_ms;
        listener->has_captures |= route->capture_count > 0;
    }
    if (previous != nullptr && router->table.routes[0]->protocol == MUX_PROTOCOL_HTTP2) {
        router_swap_routes(previous, router);
        retire_router(listener->ingress, router);
        return;
    }
    listener->router = router;
    retire_router(listener->ingress, previous);
    if (previous == nullptr)
        listener_resume(listener->sockets);
}

/* Moves the next prepared listener to committed_listeners and returns it; nullptr if none is left.
 */
static struct ingress_listener *pop_prepared_listener(struct ingress *ingress)
{
    struct list *node = list_pop(&ingress->prepared_listeners);
    if (node == nullptr)
        return nullptr;
    list_append(&ingress->committed_listeners, node);
    return listener_from_node(node);
}

bool ingress_commit_step(struct ingress *ingress)
{
    struct ingress_listener *listener = pop_prepared_listener(ingress);
    if (listener != nullptr) {
        activate_listener(listener);
        return true;
    }
    struct list *removed = list_pop(&ingress->listeners);
    if (removed != nullptr) {
        listener_deliver_pending(listener_from_node(removed)->sockets);
        ingress_listener_free(listener_from_node(removed));
        return true;
    }
    list_splice(&ingress->listeners, &ingress->committed_listeners);
    return false;
}

bool ingress_rollback_step(struct ingress *ingress)
{
    struct ingress_listener *listener = pop_prepared_listener(ingress);
    if (listener == nullptr) {
        list_splice(&ingress->listeners, &ingress->committed_listeners);
        return false;
    }
    retire_router(ingress, listener->prepared);
    listener->prepared = nullptr;
    if (listener->router == nullptr)
        ingress_listener_free(listener);
    return true;
}

struct ingress *ingress_new(struct worker_context *context, struct h2_context *http2,
                            struct ring_conn_set *rings, struct ring_captures *captures,
                            const struct route_upstreams *upstreams)
{
    struct ingress *ingress = malloc(sizeof *ingress);
    if (ingress == nullptr)
        return nullptr;
    *ingress = (struct ingress){.context = context,
                                .rings = rings,
                                .captures = captures,
                                .upstreams = upstreams,
                                .http2 = h2_server_new(context, http2),
                                .unrouted = account_new(context, "ingress", "")};
    list_init(&ingress->listeners);
    list_init(&ingress->prepared_listeners);
    list_init(&ingress->committed_listeners);
    if (ingress->http2 != nullptr && ingress->unrouted != nullptr)
        return ingress;
    ingress_free(ingress);
    return nullptr;
}

void ingress_free(struct ingress *ingress)
{
    if (ingress == nullptr)
        return;
    list_for_each_safe (node, &ingress->listeners)
        ingress_listener_free(listener_from_node(node));
    h2_server_free(ingress->http2);
    account_unref(ingress->unrouted);
    free(ingress);
}

void ingress_drain_clients(struct ingress *ingress)
{
    h2_server_drain(ingress->http2, nullptr);
}

const struct account_stats *ingress_get_stats(const struct ingress *ingress, const char *name)
{
    if (name == nullptr)
        return &ingress->unrouted->stats;
    const struct route *route = ingress_find_route(ingress, name);
    return route != nullptr ? &route->account->stats : nullptr;
}
