/* health/health_probe.h: one TCP, HTTP or gRPC health probe of one backend address. Call only from
 * the thread of its loop. */
#pragma once
#include "config/config.h"
#include "http/session/context.h"
#include "stream/account.h"

struct health_probe_settings {
    enum config_check_kind kind;
    char *request_target; /* a path, or a gRPC service; never nullptr */
    bool proxy_protocol;
    uint32_t timeout_ms;
};

enum health_probe_result {
    HEALTH_PROBE_PASSED,
    HEALTH_PROBE_FAILED,
    HEALTH_PROBE_INCONCLUSIVE /* this process ran out of memory or descriptors */
};

/* Runs once, from a deferred task, and may free the probe. `failure_reason` is borrowed from the
 * probe, and is empty after a pass. */
typedef void health_probe_done_fn(void *user, enum health_probe_result result,
                                  const char *failure_reason);

/* Every pointer must stay valid until health_probe_free(). */
struct health_probe_params {
    struct h2_context *context;
    const struct health_probe_settings *settings;
    const struct endpoint *endpoint;
    const struct address *address;
    health_probe_done_fn *on_done;
    void *user;
};

struct health_probe;

/* Copies `params`. Returns nullptr when out of memory. */
struct health_probe *health_probe_start(const struct health_probe_params *params);

/* Aborts the connection, which can still be closing gracefully after on_done. Accepts nullptr. */
void health_probe_free(struct health_probe *probe);
