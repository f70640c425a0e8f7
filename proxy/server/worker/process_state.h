/* server/worker/process_state.h: the settings and budgets that all workers share. They come from
 * the first configuration, and a reload does not change them. */
#pragma once
#include "config/config.h"
#include "peer/handshake/settings.h"
#include "ring/ring_control_listeners.h"

/* Must not move after process_state_init(). */
struct process_state {
    struct peer_settings peer;
    struct budget streams, links, windows, pinned;
    struct budget window_reserve; /* for windows up to MUX_INITIAL_WINDOW; see mux/window.h */
    struct qp_quota qp_quota;     /* divides `pinned` among RC queue pairs */
    struct handshake_limiter handshake_limiter;
    _Atomic uint64_t handshake_failures;
    char *shm_directory;
    struct ring_budgets ring_budgets;
    struct ring_captures *captures;
    struct loop_idle_policy idle_policy;
    size_t header_limit_bytes;
    uint32_t http2_ping_ms;
    unsigned worker_count;
};

/* Sets *out to new credentials, or to nullptr if `proxy` has none. On failure, err->code is nonzero
 * if a file was unreadable. */
[[nodiscard]] bool process_state_load_credentials(const struct config_proxy *proxy,
                                                  struct credentials **out, struct error *err);

/* Copies from `config` and loads its credentials. On failure, `err` starts with `path`:LINE. Call
 * process_state_deinit() even on failure. */
[[nodiscard]] bool process_state_init(struct process_state *process, const struct config *config,
                                      const char *path, struct error *err);
void process_state_deinit(struct process_state *process);
