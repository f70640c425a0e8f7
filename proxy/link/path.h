/* link/path.h: one kind of transport on one link, across all attempts to connect it: its liveness,
 * round-trip time, retry backoff and probation. */
#pragma once
#include "base/string_util.h"
#include "link/settings.h"
#include "mux/mux.h"

enum path_state {
    PATH_DOWN,
    PATH_AWAITING_OFFER, /* the local offer, from a driver with has_async_params */
    PATH_AWAITING_ANSWER,
    PATH_VALIDATING,
    PATH_UP
};

/* Which side lacked the resources for the last attempt. */
enum path_shortage {
    PATH_SHORTAGE_NONE,
    PATH_SHORTAGE_LOCAL,
    PATH_SHORTAGE_REMOTE
};

/* The backoff after a shortage. A busy link retries early, since it may preempt an idle one. */
struct path_retry {
    enum path_shortage shortage;
    uint32_t busy_retry_in_ms;
    unsigned busy_rejections;
    uint64_t min_load_bytes; /* since the load last doubled */
};

/* The path's failures while it was active. */
struct path_failure_history {
    bool has_failed;
    uint32_t probation_ms; /* applies to each new attempt */
};

struct path {
    const struct link_settings *settings;
    const struct transport_properties *properties;
    enum transport_kind kind;
    enum path_state state;
    struct transport *transport; /* nullptr in PATH_DOWN */
    struct transport
        *closed_transport;      /* destroyed later: it may have failed in its own callback */
    struct owned_string reason; /* why the path last went down, or is never tried */
    uint32_t attempt;
    uint32_t silent_ms, up_ms, since_ping_ms, retry_in_ms;
    unsigned failures; /* consecutive; the exponent of the retry backoff */
    struct path_failure_history history;
    struct path_retry retry;
    uint32_t probation_left_ms; /* while above 0, the path is used only if no other is up */
    bool was_up;                /* the last transport reached PATH_UP */
    uint64_t acked_sent;        /* the last acknowledgement sent while the path was active */
    uint64_t ping_sent_us;      /* 0 if no ping is outstanding */
    uint64_t rtt_us, min_rtt_us;
};

static inline bool path_is_connecting(const struct path *path)
{
    return path->state != PATH_DOWN && path->state != PATH_UP;
}

static inline bool path_is_stable(const struct path *path)
{
    return path->state == PATH_UP && path->probation_left_ms == 0;
}

/* See transport_properties.primary. */
static inline bool path_is_substitute(const struct path *path)
{
    return path->properties->primary != path->kind;
}

/* Must not be called from a transport's callback. */
void path_destroy_deferred_transport(struct path *path);

/* Takes ownership of `transport`. */
void path_install_transport(struct path *path, struct transport *transport, enum path_state state);

void path_mark_up(struct path *path);

/* Defers the destruction of the transport, and starts the retry backoff. */
void path_mark_down(struct path *path, const struct error *reason);

/* Replaces the backoff of a path that is down for lack of resources. */
void path_schedule_shortage_retry(struct path *path, enum path_shortage shortage, bool is_busy);

/* Whether `path` is down and its backoff has expired. */
bool path_should_retry(const struct path *path, bool is_busy);

/* Records a failure of the active path. Each one after the first lengthens the probation. */
void path_record_failure(struct path *path);

/* Handles the `status` of a received message. */
void path_handle_status(struct path *path, const struct transport_status *status);

/* The ping is sent by the next path_flush(). */
void path_send_ping(struct path *path);

/* After a dormant period: pings a path that is up, or expires the backoff of one that is down. */
void path_send_keepalive(struct path *path);

/* Sends any pending status and, if `is_active`, the unsent bytes of `mux`. Returns the number of
 * payload bytes sent. The transport may fail during the call. */
size_t path_flush(struct path *path, struct mux *mux, bool is_active);

/* Advances the backoff, uptime and probation by `ms`, but not the heartbeat or its timeout. */
void path_advance_time(struct path *path, uint32_t ms);

/* Advances all timers by one tick. Returns false if failover_timeout has expired; the caller must
 * then call path_mark_down(). */
[[nodiscard]] bool path_tick(struct path *path, uint64_t load_bytes, struct error *err);
