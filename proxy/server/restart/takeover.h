/* server/restart/takeover.h: the new process's side of a hot restart. Main thread only, before its
 * loop runs. A failure or crash before takeover_finish() leaves the old process serving. */
#pragma once
#include "server/restart/predecessors.h"

/* Initialize with `workers`, `predecessors` and an `ipc_fd` of -1. */
struct takeover {
    struct worker_pool *workers;
    struct predecessor_set *predecessors;
    int ipc_fd; /* -1 unless a proxy is handing over */
    pid_t pid;
    struct saved_state *state; /* nullptr unless the old process has sent any */
    struct error hint;         /* added to EADDRINUSE errors if no proxy hands over */
};

/* Call after worker_pool_start(). Finds the proxy that runs `path` and inherits its sockets. If
 * several do, it picks one that shares an address with `config`. Also succeeds if none does. */
[[nodiscard]] bool takeover_begin(struct takeover *takeover, const char *path,
                                  const struct config *config, struct error *err);

/* Call as the last step that can fail. Requests permission to start accepting. `timeout_us` limits
 * how long the old process may keep serving its streams; 0 is unlimited. */
[[nodiscard]] bool takeover_confirm(struct takeover *takeover, uint64_t timeout_us,
                                    struct error *err);

/* Call once the workers accept. Makes the old process stop accepting. */
void takeover_finish(struct takeover *takeover);

/* Idempotent. */
void takeover_close(struct takeover *takeover);
