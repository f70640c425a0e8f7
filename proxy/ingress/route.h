/* ingress/route.h: one route: what it matches, and the dispatch of its streams to peers. Call only
 * from its worker. */
#pragma once
#include "base/hash.h"
#include "config/config.h"
#include "peer/peer_set.h"
#include "stream/account.h"

constexpr int ROUTE_DISPATCHES_PER_TASK = 16;

/* As mux_stream_open(), but directly to `server`, which may refuse the stream like a backend. */
typedef bool route_fallback_fn(void *user, struct mux_stream *stream,
                               const struct mux_open_params *open, const struct endpoint *server,
                               uint32_t timeout_ms);

/* Where the routes of one worker can send a stream. Every pointer is borrowed. */
struct route_upstreams {
    struct peer_manager *peers;
    route_fallback_fn *open_fallback;
    void *user;
};

/* Cached for one retry round, so that only its first stream has to query the peers. */
enum route_link_state {
    ROUTE_MAY_HAVE_LINK,
    ROUTE_LACKS_LINK,
    ROUTE_LACKS_PEERS /* all peers are unreachable, and the route has a fallback */
};

/* route_new() copies what it needs from `config`. All workers share the other objects. */
struct route_settings {
    const struct config_route *config;
    struct rate_limit *rate;           /* or nullptr */
    struct sticky_state *sticky_state; /* nullptr unless balance = sticky */
    size_t max_original_dst_routes;
};

/* Its settings are immutable: a reload creates a new route, and waiting streams reference the old
 * one. It delegates to one route for each original destination that has its own peer: every
 * destination with peer_port, and otherwise each captured address that is in `peers`. */
struct route {
    struct account *account;    /* has the route's name */
    struct hash_node name_node; /* for the ingress */
    struct rate_limit *rate;    /* or nullptr; applied to `account` when the route is activated */
    const struct route_upstreams *upstreams;
    struct peer_set *peers;                        /* nullptr with peer_port */
    struct original_dst_cache *original_dst_cache; /* nullptr without captures */
    struct endpoint listen;
    enum balancer_policy balance;
    uint16_t peer_port;
    char *peer_identity;               /* for the per-destination routes, or nullptr */
    struct sticky_state *sticky_state; /* or nullptr */
    struct config_fallback fallback;
    bool has_single_server; /* it captures one address, and has one entry in `peer` */
    bool is_falling_back;   /* the state that was last logged */
    char service[MUX_NAME_SIZE];
    enum mux_protocol protocol;
    char *path_prefix, *authority; /* empty matches any */
    struct address_range *captures;
    size_t capture_count;
    uint32_t connect_timeout_ms;
    uint32_t idle_timeout_ms; /* applied to `account`, like `rate` */
    bool wait_for_backend;
    struct list attempts;

    /* Streams that wait for a link are retried in rounds, one batch per task. */
    struct list waiting;  /* for the next round */
    struct list retrying; /* not yet tried in this round */
    struct loop_task retry_task;
    struct event *retry_timer; /* starts the next round */
    uint32_t link_timeout_ms;  /* cached for this round; 0 until computed */
    enum route_link_state link_state;
    unsigned ref_count;
};

/* Returns a route with one reference, or nullptr when out of memory. References `account`, and
 * borrows `upstreams`. Inherits the sticky peer, ejections and original destinations of `previous`,
 * which may be nullptr. */
struct route *route_new(const struct route_upstreams *upstreams, struct account *account,
                        const struct route_settings *settings, const struct route *previous);
struct route *route_ref(struct route *route);
void route_unref(struct route *route);

/* Records which peer has a call, until the call's outcome is known. Only route.c writes it. It does
 * not reference `route`, or one long call would keep the links of a replaced route open. */
struct route_attempt {
    struct list node;
    struct route *route; /* nullptr while no peer has the call, and after the route is freed */
    uint64_t peer_id, sent_ms;
};

/* Call route_attempt_finish() after the call's stream has been closed. */
void route_attempt_init(struct route_attempt *attempt);
void route_attempt_finish(struct route_attempt *attempt, enum outcome outcome);

/* Opens the initialized `stream` on a link. Waits up to connect_timeout for one, retries on other
 * peers after a refusal, and uses the fallback while all peers are unreachable. On failure,
 * on_reset runs, possibly before this returns. Closing `stream` cancels the dispatch. Outlier
 * ejection uses the outcome of `attempt` or, if that is nullptr, whether the peer accepts `stream`.
 * `info` belongs to `stream`, and records whether it uses the fallback; it may be nullptr. */
void route_dispatch_stream(struct route *route, struct mux_stream *stream, struct stream_info *info,
                           const struct address *source, const struct address *destination,
                           struct route_attempt *attempt);
