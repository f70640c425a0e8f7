/* egress/egress.h: the services of one worker. Call only from that worker. */
#pragma once
#include "crypto/identity.h"
#include "egress/backend_set.h"
#include "net/source_address.h"
#include "stream/account.h"

/* The text of a refusal for a service that exists and allows the peer, but only if the protocol is
 * unknown. Service queries rely on it, so it is part of the wire protocol. */
constexpr char EGRESS_UNKNOWN_PROTOCOL[] = "this release does not know the route's protocol";

struct egress;
struct h2_context;
struct ring_conn_set;

/* egress_prepare_service() copies what it needs from `config`. All workers share the limits. */
struct service_settings {
    const struct config_service *config;
    struct rate_limit *rate;    /* or nullptr */
    struct stream_limit *limit; /* or nullptr */
};

/* Borrows all arguments; `rings` may be nullptr. Returns nullptr when out of memory. */
struct egress *egress_new(struct worker_context *context, struct h2_context *http2,
                          struct ring_conn_set *rings, struct resolver *resolver);

/* Call after the worker's links have closed. Accepts nullptr. */
void egress_free(struct egress *egress);

/* The first phase of a reload: call for each service, while the previous ones remain active.
 * Returns false when out of memory, and the reload must then be rolled back. */
[[nodiscard]] bool egress_prepare_service(struct egress *egress,
                                          const struct service_settings *settings);

/* The second phase: call one of these until it returns false. Each call handles one service. A
 * commit replaces all services with the prepared ones; open streams continue, and a service that
 * keeps its name keeps its counters. A rollback changes nothing. */
bool egress_rollback_step(struct egress *egress);
bool egress_commit_step(struct egress *egress);

/* Returns the backends of the active service `name`, or nullptr. Their health survives reloads. */
struct backend_set *egress_find_backends(const struct egress *egress, const char *name);

/* Call from the on_open of `mux` or of a stream pair. Attaches a stream, or returns false and fills
 * `refusal`, whose text is valid until the next call. `identity` is the peer's verified names. */
[[nodiscard]] bool egress_open_stream(struct egress *egress, struct mux *mux, const char *identity,
                                      const struct caller *caller,
                                      const struct mux_open_params *open,
                                      struct mux_reset *refusal);

/* Returns the counters of the service `name`, or nullptr if there is none. If `name` is nullptr,
 * returns the counters of the streams that asked for an unknown service. */
const struct account_stats *egress_get_stats(const struct egress *egress, const char *name);
