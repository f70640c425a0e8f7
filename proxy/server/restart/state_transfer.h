/* server/restart/state_transfer.h: collects a struct saved_state from the threads of the old
 * process, and applies it to those of the new one. Main thread only. */
#pragma once
#include "server/restart/saved_state.h"
#include "server/worker/worker_pool.h"

/* `state` is valid only during the call. */
typedef void state_collected_fn(void *user, const struct saved_state *state);

struct state_collection;

/* Visits the workers without blocking, and then calls `on_done` and frees the result. Returns
 * nullptr when out of memory. */
struct state_collection *state_collection_start(struct worker_pool *pool,
                                                state_collected_fn *on_done, void *user);

/* Call only before `on_done`, which then never runs. Accepts nullptr. */
void state_collection_cancel(struct state_collection *collection);

/* The three steps that apply `state`, which must stay valid until the last. They block. */

/* Before the first configuration is prepared: its names resolve at once to the saved addresses. */
void state_restore_hosts(const struct saved_state *state);

/* Between its preparation and its commit, after which the routes accept. */
void state_restore_routes(struct saved_state *state, struct worker_pool *pool);

/* After its commit, and before the main loop accepts the peers that open streams to services. */
void state_restore_services(const struct saved_state *state, struct worker_pool *pool);
