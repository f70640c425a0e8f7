/* server/restart/handover.h: the old process's side of a hot restart. It passes its sockets to the
 * new process and serves until that accepts; afterwards it handles the resumes and queries that
 * successors forward to it. Main thread only. */
#pragma once
#include "server/restart/predecessors.h"

struct handover;

/* Every pointer is borrowed. */
struct handover_params {
    struct event_base *base;
    const char *path;
    struct worker_pool *workers;
    const struct predecessor_set *predecessors;
    /* Process `pid` now accepts, so this one must stop. `timeout_us` is its replace_timeout, or 0.
     */
    void (*on_replaced)(void *user, pid_t pid, uint64_t timeout_us);
    void *user;
};

/* Listens for a process that takes over params->path. Returns nullptr on failure. */
struct handover *handover_new(const struct handover_params *params, struct error *err);

/* Call after worker_pool_finish_tasks() and before worker_pool_stop(). Accepts nullptr. */
void handover_free(struct handover *handover);

/* True while a new process has the sockets but can still fail; do not reload then. Accepts nullptr.
 */
bool handover_is_in_progress(const struct handover *handover);
