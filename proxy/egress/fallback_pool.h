/* egress/fallback_pool.h: connects the streams of one worker's routes directly to a server while no
 * peer is reachable. Each server gets a private service, and a stream_pair joins the route's stream
 * to it, so relaying and HTTP/2 pooling work as they do at a peer. Call only from that worker. */
#pragma once
#include "net/resolver.h"
#include "stream/account.h"

struct fallback_pool;
struct h2_context;

/* Borrows all arguments. `context` must differ from that of the routes, which have already counted
 * and logged each stream. Returns nullptr when out of memory. */
struct fallback_pool *fallback_pool_new(struct worker_context *context, struct h2_context *http2,
                                        struct resolver *resolver, size_t max_window,
                                        struct budget *window_reserve,
                                        struct budget *window_budget);

/* Resets all streams; lingering TCP relays may remain in the context. Accepts nullptr. */
void fallback_pool_free(struct fallback_pool *pool);

/* As mux_stream_open(), but to `server`. The stream is refused if `server` cannot be reached within
 * `timeout_ms`. Returns false when out of memory. */
[[nodiscard]] bool fallback_pool_open_stream(struct fallback_pool *pool, struct mux_stream *stream,
                                             const struct mux_open_params *open,
                                             const struct endpoint *server, uint32_t timeout_ms);
