#include "server/worker/worker_config.h"

#include <stdlib.h>

static bool create_rate_limit(const struct config_rate *rate, struct rate_limit **out)
{
    if (rate->bytes_per_second == 0)
        return true;
    *out = rate_limit_new(rate->bytes_per_second, rate->burst_bytes);
    return *out != nullptr;
}

static bool add_route(struct worker_config *self, const struct config *config,
                      const struct config_route *route)
{
    struct route_settings *settings = &self->routes[self->route_count++];
    *settings = (struct route_settings){.config = route,
                                        .max_original_dst_routes = config->proxy.max_links};
    if (route->balance == BALANCER_STICKY) {
        /* All routes use one seed, so that routes with the same peers choose the same peer. */
        settings->sticky_state = sticky_state_new(&config->routes[0].listen);
        if (settings->sticky_state == nullptr)
            return false;
    }
    return create_rate_limit(&route->rate, &settings->rate);
}

/* next[i] is the index of the next route that shares the listener of route i, or 0. */
static bool add_listener(struct worker_config *self, const struct config *config, size_t first,
                         const size_t *next)
{
    struct ingress_listener_settings *listener = &self->listeners[self->listener_count++];
    *listener =
        (struct ingress_listener_settings){.endpoint = &config->routes[first].listen,
                                           .mode = (mode_t)config->routes[first].socket_mode,
                                           .fd = -1,
                                           .routes = &self->routes[self->route_count]};
    size_t i = first;
    do {
        listener->route_count++;
        if (!add_route(self, config, &config->routes[i]))
            return false;
        i = next[i];
    } while (i != 0);
    return true;
}

static bool add_listeners(struct worker_config *self, const struct config *config)
{
    size_t count = config->route_count;
    if (!endpoint_map_init(&self->route_by_endpoint, count))
        return false;
    size_t *next = calloc(2 * count + 1, sizeof *next);
    if (next == nullptr)
        return false;
    size_t *last = next + count; /* indexed by the first route of each listener */
    for (size_t i = 0; i < count; i++) {
        size_t first = endpoint_map_add(&self->route_by_endpoint, &config->routes[i].listen, i);
        if (first != i)
            next[last[first]] = i;
        last[first] = i;
    }
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++)
        if (endpoint_map_find(&self->route_by_endpoint, &config->routes[i].listen) == i)
            ok = add_listener(self, config, i, next);
    free(next);
    return ok;
}

static bool add_service(struct worker_config *self, const struct config_service *service)
{
    struct service_settings *settings = &self->services[self->service_count++];
    *settings = (struct service_settings){.config = service};
    self->has_health_checks |= service->health_check.kind != CONFIG_CHECK_NONE;
    if (service->max_streams > 0) {
        settings->limit = stream_limit_new(service->max_streams);
        if (settings->limit == nullptr)
            return false;
    }
    return create_rate_limit(&service->rate, &settings->rate);
}

static void add_control_socket(struct worker_config *self, enum ring_control_kind kind,
                               uint16_t port)
{
    if (port != 0)
        self->control_sockets[self->control_socket_count++] =
            (struct ring_control_key){.kind = kind, .port = port};
}

static bool add_ring_settings(struct worker_config *self, const struct config *config)
{
    size_t range_count = 0;
    size_t backend_count = 0;
    for (size_t i = 0; i < config->service_count; i++)
        backend_count += config->services[i].backends.count;
    for (size_t i = 0; i < config->route_count; i++)
        range_count += config->routes[i].captures.count;
    self->captures = calloc(range_count + 1, sizeof *self->captures);
    self->control_sockets = calloc(config->route_count + backend_count + 2 * range_count + 1,
                                   sizeof *self->control_sockets);
    if (self->captures == nullptr || self->control_sockets == nullptr)
        return false;

    for (size_t i = 0; i < config->service_count; i++)
        for (size_t k = 0; k < config->services[i].backends.count; k++)
            add_control_socket(self, RING_CONTROL_SERVICE,
                               config->services[i].backends.items[k].port);
    for (size_t i = 0; i < config->route_count; i++) {
        const struct config_route *route = &config->routes[i];
        add_control_socket(self, RING_CONTROL_ROUTE, route->listen.port);
        for (size_t k = 0; k < route->captures.count; k++) {
            const struct address_range *range = &route->captures.items[k];
            self->captures[self->capture_count++] =
                (struct ring_capture_rule){.range = *range,
                                           .listen = route->listen,
                                           .allows_direct = route->fallback.direct,
                                           .holds_connect = route->protocol == MUX_PROTOCOL_TCP};
            add_control_socket(self, RING_CONTROL_CAPTURE, address_get_port(&range->base));
            /* A socket that nftables redirected still reports the port that it dialled. */
            add_control_socket(self, RING_CONTROL_ROUTE, address_get_port(&range->base));
        }
    }
    return true;
}

static struct liveness_settings get_liveness_settings(uint64_t tcp_keepalive_us)
{
    if (tcp_keepalive_us == CONFIG_AUTO)
        return LIVENESS_DEFAULT_SETTINGS;
    return (struct liveness_settings){.interval_s =
                                          (uint16_t)((tcp_keepalive_us + 999'999) / 1'000'000),
                                      .probe_count = LIVENESS_PROBE_COUNT_MIN};
}

bool worker_config_init(struct worker_config *self, const struct config *config)
{
    *self = (struct worker_config){
        .listeners = calloc(config->route_count + 1, sizeof *self->listeners),
        .routes = calloc(config->route_count + 1, sizeof *self->routes),
        .services = calloc(config->service_count + 1, sizeof *self->services),
        .log_streams = config->proxy.log_streams,
        .rings = config->proxy.rings,
        .liveness = get_liveness_settings(config->proxy.tcp_keepalive_us),
    };
    bool ok = self->listeners != nullptr && self->routes != nullptr && self->services != nullptr &&
              add_listeners(self, config);
    for (size_t i = 0; ok && i < config->service_count; i++)
        ok = add_service(self, &config->services[i]);
    return ok && add_ring_settings(self, config);
}

void worker_config_deinit(struct worker_config *self)
{
    for (size_t i = 0; i < self->route_count; i++) {
        rate_limit_unref(self->routes[i].rate);
        sticky_state_unref(self->routes[i].sticky_state);
    }
    for (size_t i = 0; i < self->service_count; i++) {
        rate_limit_unref(self->services[i].rate);
        stream_limit_unref(self->services[i].limit);
    }
    endpoint_map_deinit(&self->route_by_endpoint);
    free(self->control_sockets);
    free(self->captures);
    free(self->listeners);
    free(self->routes);
    free(self->services);
}
