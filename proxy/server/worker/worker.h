/* server/worker/worker.h: one thread with its own event loop, links, routes and services. The
 * functions are for the main thread and do not wait for the worker, unless stated otherwise. */
#pragma once
#include "event/loop_thread.h"
#include "health/health_checker.h"
#include "peer/handshake/handshake.h"
#include "peer/peer_manager.h"
#include "server/worker/process_state.h"
#include "server/worker/worker_config.h"

struct worker {
    struct process_state *process;
    unsigned index;
    struct loop_thread *thread;
    struct message drain_peers_message, drain_clients_message;
    _Atomic size_t queued_handshake_count;
    struct log_limit refusal_log_limit; /* main thread only */

    /* Used only on `thread`. */
    struct worker_context context;
    struct h2_context http2;
    struct ring_conn_set *rings;
    struct peer_manager *peer_manager;
    struct ingress *ingress;
    struct egress *egress;
    struct route_upstreams upstreams;
    struct fallback_pool *fallbacks;
    /* For the server side of fallback streams, which their routes already count and log. */
    struct worker_context fallback_context;
    struct budget fallback_streams;
};

/* Borrows `process`. Blocks until the thread is ready. Returns nullptr on failure. */
struct worker *worker_start(struct process_state *process, unsigned index, struct error *err);

/* Resets open streams, joins the thread and frees `worker`. */
void worker_stop(struct worker *worker);

/* Moves the connection out of `handshake` and posts it to peer_manager_accept_link(). If too many
 * are queued, or memory is exhausted, it refuses the peer, which dials again. The caller frees
 * `handshake`. */
void worker_accept_peer(struct worker *worker, struct handshake *handshake);

/* Makes peers stop opening streams to this worker. */
void worker_drain_peers(struct worker *worker);

/* Sends GOAWAY to the HTTP/2 clients. */
void worker_drain_clients(struct worker *worker);

/* For the health thread, which it blocks. Updates the service, then notifies the peers. */
void worker_apply_health_update(struct worker *worker, const struct health_update *update);

/* Worker's thread only. Applies the reloadable keys of [proxy]. */
void worker_set_options(struct worker *worker, const struct worker_config *config);

/* Worker's thread only. Resets the streams whose local connection has closed. */
void worker_abort_closed_streams(struct worker *worker);

/* Worker's thread only. Returns true if no stream is open and peers have acked all data.
 * Otherwise it requests the missing acks. */
bool worker_check_finished(struct worker *worker);
