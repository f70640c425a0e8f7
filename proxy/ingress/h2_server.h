/* ingress/h2_server.h: the HTTP/2 sessions of one worker's clients. Each call becomes a stream. */
#pragma once
#include "ingress/router.h"
#include "stream/local_conn.h"

struct h2_context;
struct h2_server;

/* Borrows its arguments. Returns nullptr when out of memory. */
struct h2_server *h2_server_new(struct worker_context *context, struct h2_context *http2);

/* Resets the connections that remain. */
void h2_server_free(struct h2_server *server);

/* Takes ownership of `conn`; nullptr is treated as out of memory. References `router` until the
 * connection closes. */
void h2_server_add_client(struct h2_server *server, struct local_conn *conn, struct router *router,
                          const struct address *source, const struct address *destination);

/* Sends the two-step GOAWAY on the connections of `router`, or on all connections if it is nullptr.
 * Calls in flight complete. The work is done in batches, starting at the end of this iteration. */
void h2_server_drain(struct h2_server *server, const struct router *router);
