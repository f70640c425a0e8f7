/* ingress/ingress.h: the routes of one worker, and their listeners. Call only from that worker. */
#pragma once
#include "ingress/route.h"

#include <sys/types.h>

struct h2_context;
struct ingress;
struct ring_captures;
struct ring_conn_set;
struct ring_held_connect;

/* One local address, and the routes that share it. */
struct ingress_listener_settings {
    const struct endpoint *endpoint;
    mode_t mode; /* for a Unix socket's file, or 0 */
    int fd;      /* a listening socket, or -1 to keep the existing listener of `endpoint` */
    const int *extra_fds; /* for ingress_prepare_socket() */
    size_t extra_fd_count;
    const struct route_settings *routes;
    size_t route_count;
};

/* Borrows all arguments until the last stream has closed; `rings` and `captures` may be nullptr.
 * Returns nullptr when out of memory. */
struct ingress *ingress_new(struct worker_context *context, struct h2_context *http2,
                            struct ring_conn_set *rings, struct ring_captures *captures,
                            const struct route_upstreams *upstreams);

/* Resets the remaining HTTP/2 connections. Do not call during a reload. Accepts nullptr. */
void ingress_free(struct ingress *ingress);

/* The first phase of a reload: call for each listener with each `route_index` in order. The event
 * loop may run between calls, and the previous routes remain active. The call with index 0 owns
 * settings->fd. Returns false when out of memory, and the reload must then be rolled back. */
[[nodiscard]] bool ingress_prepare_route(struct ingress *ingress,
                                         const struct ingress_listener_settings *settings,
                                         size_t route_index);

/* Adds the listening socket `fd`, which it owns, to the new listener that was prepared last. */
[[nodiscard]] bool ingress_prepare_socket(struct ingress *ingress, int fd);

/* The second phase: call one of these until it returns false. Each call handles one listener. A
 * commit replaces all routes with the prepared ones; open streams continue, and a route that keeps
 * its name keeps its counters. A rollback changes nothing. */
bool ingress_commit_step(struct ingress *ingress);
bool ingress_rollback_step(struct ingress *ingress);

/* A ring_held_connect_fn whose `user` is the ingress. */
void ingress_serve_held_connect(void *user, struct ring_held_connect *held);

/* Sends GOAWAY to all HTTP/2 clients, which may finish their calls. */
void ingress_drain_clients(struct ingress *ingress);

/* Returns the active or prepared route `name`, or nullptr. */
const struct route *ingress_find_route(const struct ingress *ingress, const char *name);

/* Returns the counters of the route `name`, or nullptr if there is none. If `name` is nullptr,
 * returns the counters of the streams that matched no route. */
const struct account_stats *ingress_get_stats(const struct ingress *ingress, const char *name);
