/* egress/h2_pool.h: selects a backend of one service for each HTTP/2 call, and fails over to
 * another if the connection fails. Call only from its worker. */
#pragma once
#include "egress/backend_set.h"
#include "stream/account.h"

struct caller;
struct h2_context;
struct h2_pool;
struct ring_conn_set;

/* References `backends` and `account`, and borrows the next two. The pool stays on the list `pools`
 * until it is freed. Returns nullptr when out of memory. */
struct h2_pool *h2_pool_new(struct backend_set *backends, struct account *account,
                            struct h2_context *http2, struct ring_conn_set *rings,
                            struct list *pools);

/* For use in the mux's on_open: attaches a new call, or returns false and fills `rejection`, which
 * has been counted. */
[[nodiscard]] bool h2_pool_open_call(struct h2_pool *pool, struct mux *mux,
                                     const struct caller *caller,
                                     const struct mux_open_params *open,
                                     struct mux_reset *rejection);

/* Releases `pool`, which frees itself when its last call has ended. */
void h2_pool_retire(struct h2_pool *pool);

/* Frees every pool on the list, retired or not, and resets its calls. */
void h2_pool_free_all(struct list *pools);
