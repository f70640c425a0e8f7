/* server/worker/worker_reload.h: changes the configuration of all workers in a two-phase commit.
 * Main thread only. These functions block until the workers are done, because a hot restart must
 * not see the listening sockets in an intermediate state. */
#pragma once
#include "server/worker/worker_pool.h"

/* Runs between the two phases, as the last step that can fail. */
struct commit_hook {
    bool (*before_commit)(void *user, struct error *err);
    void *user;
};

/* Takes ownership of `config` and activates it. On failure, such as an address in use, nothing
 * changes. `hook` may be nullptr. */
[[nodiscard]] bool worker_pool_apply_config(struct worker_pool *pool, struct config *config,
                                            const struct commit_hook *hook, struct error *err);

/* Call once a successor accepts on the listening sockets. Closes the routes' listeners, drains
 * their HTTP/2 clients and redirects peers to the successor. Later reloads apply only services. */
void worker_pool_enter_replaced_state(struct worker_pool *pool);
