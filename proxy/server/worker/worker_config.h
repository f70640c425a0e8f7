/* server/worker/worker_config.h: what the workers need besides a parsed configuration: its routes
 * grouped by listener, and the limits that all workers share. */
#pragma once
#include "egress/egress.h"
#include "ingress/ingress.h"
#include "net/endpoint_map.h"
#include "net/liveness.h"
#include "ring/ring_control_listeners.h"

struct worker_config {
    struct ingress_listener_settings *listeners; /* every fd starts as -1 */
    struct route_settings *routes;               /* ordered by listener */
    struct service_settings *services;
    size_t listener_count, route_count, service_count;
    struct endpoint_map route_by_endpoint; /* index in config->routes of a listener's first route */
    struct ring_control_key *control_sockets;
    struct ring_capture_rule *captures;
    size_t control_socket_count, capture_count;
    struct liveness_settings liveness; /* of local connections */
    bool log_streams, rings, has_health_checks;
};

/* Borrows `config`. Returns false when out of memory. Call worker_config_deinit() even then. */
[[nodiscard]] bool worker_config_init(struct worker_config *self, const struct config *config);
void worker_config_deinit(struct worker_config *self);
