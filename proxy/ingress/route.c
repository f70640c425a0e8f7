#include "ingress/route.h"

#include "base/block_cache.h"
#include "base/clock.h"
#include "base/string_util.h"
#include "config/capture_rules.h"
#include "ingress/original_dst_cache.h"
#include "net/socket.h"

#include <event2/event.h>
#include <stdlib.h>

constexpr int RETRY_INTERVAL_MS = 50;
constexpr int REQUEUES_PER_TASK = 512;

/* With wait_for_backend, the delay before a retry is a quarter of the time waited so far. */
constexpr int BACKOFF_MIN_MS = 50;
constexpr int BACKOFF_MAX_MS = 1000;

/* A stream from its arrival until a peer has accepted it. */
struct route_dispatch {
    struct mux_retry retry;
    struct list node;
    struct route *route;
    struct mux_stream *stream;
    struct stream_info *info; /* or nullptr */
    uint64_t started_us;
    struct balancer_attempts tried_peers;
    struct mux_open_params open;
    struct route_attempt *attempt; /* the caller's, or else &own_attempt */
    struct route_attempt own_attempt;
    bool has_fallen_back;
    struct event *backoff_timer; /* nullptr until it has waited for a backend */
};

static void schedule_retry_round(struct route *route)
{
    struct timeval delay = timeval_from_ms(RETRY_INTERVAL_MS);
    if (evtimer_pending(route->retry_timer, nullptr))
        return;
    evtimer_add(route->retry_timer, &delay);
    peer_set_wait_for_link(route->peers);
}

static bool has_fallback(const struct route *route)
{
    return route->fallback.direct || route->fallback.endpoint.kind != ENDPOINT_NONE;
}

void route_attempt_init(struct route_attempt *attempt)
{
    list_init(&attempt->node);
    attempt->route = nullptr;
}

static void begin_attempt(struct route_dispatch *dispatch)
{
    struct route_attempt *attempt = dispatch->attempt;
    list_append(&dispatch->route->attempts, &attempt->node);
    attempt->route = dispatch->route;
    attempt->peer_id = dispatch->tried_peers.ids[dispatch->tried_peers.count - 1];
    attempt->sent_ms = clock_now_ms();
}

void route_attempt_finish(struct route_attempt *attempt, enum outcome outcome)
{
    const struct route *route = attempt->route;
    if (route == nullptr)
        return;
    list_remove(&attempt->node);
    attempt->route = nullptr;
    struct peer_ejection_report report;
    if (peer_set_record_outcome(route->peers, attempt->peer_id, outcome, attempt->sent_ms, &report))
        account_record_ejection_sample(route->account, &report.address, report.name, &report.sample,
                                       report.decision);
}

static bool try_peers(struct route_dispatch *dispatch)
{
    struct route *route = dispatch->route;
    struct mux *mux = nullptr;
    size_t tried_count = dispatch->tried_peers.count;
    if (route->link_state != ROUTE_MAY_HAVE_LINK)
        return false;
    while ((mux = peer_set_pick_mux(route->peers, &dispatch->tried_peers)) != nullptr) {
        if (!mux_stream_open(dispatch->stream, mux, &dispatch->open))
            continue;
        begin_attempt(dispatch);
        if (route->is_falling_back)
            log_info("route %s: a peer is reachable again, and takes the new streams",
                     route->account->name);
        route->is_falling_back = false;
        return true;
    }
    if (dispatch->tried_peers.count == 0) {
        bool should_fall_back = has_fallback(route) && peer_set_is_unreachable(route->peers);
        route->link_state = should_fall_back ? ROUTE_LACKS_PEERS : ROUTE_LACKS_LINK;
        schedule_retry_round(route);
    }
    dispatch->tried_peers.count = tried_count; /* a link that was only busy may be tried again */
    return false;
}

static struct address address_from_ip_port(const struct ip_port *ip_port)
{
    return address_from_ip(ip_port->ip, ip_port->ip_len, ip_port->port);
}

static void record_fallback(struct route_dispatch *dispatch, const struct endpoint *server)
{
    struct route *route = dispatch->route;
    route->account->stats.fallbacks += !dispatch->has_fallen_back;
    dispatch->has_fallen_back = true;
    if (dispatch->info != nullptr)
        stream_info_set_uses_fallback(dispatch->info, true);
    if (route->is_falling_back)
        return;
    route->is_falling_back = true;
    struct error cause;
    peer_set_format_failure(route->peers, &cause);
    log_limited(&route->account->fallback_log_limit,
                "route %s: falls back to %s, unencrypted, until a peer is reachable: %s",
                route->account->name, endpoint_format(server).text, cause.text);
}

/* Also returns true if it has failed the stream, which frees `dispatch`. */
static bool try_fallback(struct route_dispatch *dispatch)
{
    static const struct mux_reset routing_loop = {
        .reason = MUX_NO_PEER,
        .text = "the fallback leads back to this proxy; name the server itself, and give "
                "`sidelane capture` the proxy's --uid"};
    const struct route *route = dispatch->route;
    if (route->link_state != ROUTE_LACKS_PEERS || dispatch->tried_peers.count > 0)
        return false;
    struct address source = address_from_ip_port(&dispatch->open.source);
    struct address destination = address_from_ip_port(&dispatch->open.destination);
    if (self_connect_matches(&source, &destination)) {
        mux_stream_fail(dispatch->stream, &routing_loop);
        return true;
    }
    struct endpoint server =
        route->fallback.direct ? endpoint_from_ip_address(&destination) : route->fallback.endpoint;
    if (!route->upstreams->open_fallback(route->upstreams->user, dispatch->stream, &dispatch->open,
                                         &server, route->connect_timeout_ms))
        return false;
    record_fallback(dispatch, &server);
    return true;
}

/* A fixed fallback may be the server of another address, unless the route has only one. Without
 * one on the port of `destination`, nothing says that the operator accepts plaintext to it. */
static struct config_fallback get_original_dst_fallback(const struct route *route,
                                                        const struct address *destination)
{
    if (route->peer_port != 0 || route->has_single_server || route->fallback.direct)
        return route->fallback;
    return (struct config_fallback){.direct = route->fallback.endpoint.port ==
                                              address_get_port(destination)};
}

/* Returns nullptr when out of memory. */
static struct route *add_original_dst_route(struct route *route, const struct address *destination,
                                            const struct config_endpoints *peers,
                                            const char *identity)
{
    /* The sticky peer of `route` may be on another host. */
    enum balancer_policy balance =
        route->balance == BALANCER_STICKY ? BALANCER_FIRST : route->balance;
    struct config_route config = {.service = route->service,
                                  .peers = *peers,
                                  .balance = balance,
                                  .peer_identity = (char *)identity,
                                  .fallback = get_original_dst_fallback(route, destination),
                                  .protocol = route->protocol,
                                  .connect_timeout_us = route->connect_timeout_ms * UINT64_C(1000),
                                  .wait_for_backend = route->wait_for_backend};
    struct route_settings settings = {.config = &config};
    struct route *dst_route = route_new(route->upstreams, route->account, &settings, nullptr);
    if (dst_route == nullptr)
        return nullptr;
    if (original_dst_cache_add(route->original_dst_cache, destination, dst_route))
        return dst_route;
    route_unref(dst_route);
    return nullptr;
}

/* True if `capture` lists servers one by one, so that its other addresses may be servers too. */
static bool captures_peer_address(const struct route *route)
{
    struct peer_host host;
    for (size_t i = 0; i < route->capture_count; i++) {
        const struct address_range *range = &route->captures[i];
        if (!capture_has_multiple_addresses(range) &&
            !capture_is_listener_address(&route->listen, &range->base) &&
            peer_set_find_host(route->peers, &range->base, &host) == PEER_HOST_FOUND)
            return true;
    }
    return false;
}

/* Moves `dispatch` to the route of its destination, if that is one of the peers. Returns false if
 * the stream must wait: for the addresses of a name, or for memory. */
static bool try_bind_to_dialled_peer(struct route_dispatch *dispatch)
{
    struct route *route = dispatch->route;
    struct address destination = address_from_ip_port(&dispatch->open.destination);
    struct route *dst_route = original_dst_cache_find(route->original_dst_cache, &destination);
    if (dst_route == nullptr) {
        if (capture_is_listener_address(&route->listen, &destination))
            return true;
        struct peer_host host;
        enum peer_host_match match = peer_set_find_host(route->peers, &destination, &host);
        if (match == PEER_HOST_UNKNOWN)
            return !captures_peer_address(route);
        if (match != PEER_HOST_FOUND)
            return match == PEER_HOST_ABSENT;
        struct config_endpoints peers = {host.endpoints, host.count, host.weights};
        dst_route = add_original_dst_route(route, &destination, &peers, host.identity);
    }
    if (dst_route == nullptr)
        return false;
    dispatch->route = route_ref(dst_route);
    route_unref(route);
    return true;
}

/* Returns false if the stream must wait. Otherwise `dispatch` may have been freed. */
static bool try_assign_stream(struct route_dispatch *dispatch)
{
    if (dispatch->route->capture_count > 0 && !try_bind_to_dialled_peer(dispatch))
        return false;
    return try_peers(dispatch) || try_fallback(dispatch);
}

static void wait_for_link(struct route_dispatch *dispatch)
{
    list_append(&dispatch->route->waiting, &dispatch->node);
    schedule_retry_round(dispatch->route);
}

static void fail_with_no_peer(struct route_dispatch *dispatch, struct error *cause)
{
    if (cause->text[0] == '\0') {
        peer_set_format_failure(dispatch->route->peers, cause);
        error_set(cause, 0, "no peer within %u ms: %s", dispatch->route->link_timeout_ms,
                  cause->text);
    }
    mux_stream_fail(dispatch->stream, &(struct mux_reset){MUX_NO_PEER, .text = cause->text});
}

static void queue_retry_task(struct route *route)
{
    if (!list_is_empty(&route->retrying))
        loop_queue_background_task(route->account->context->loop, &route->retry_task);
}

static void retry_waiting_streams(struct loop_task *task)
{
    struct route *route = route_ref(container_of(task, struct route, retry_task));
    uint64_t now_us = clock_now_us();
    struct error cause = {};
    if (route->link_timeout_ms == 0)
        route->link_timeout_ms =
            peer_set_get_link_timeout_ms(route->peers, route->connect_timeout_ms);

    for (size_t finished_count = 0, requeued_count = 0;
         finished_count < ROUTE_DISPATCHES_PER_TASK && requeued_count < REQUEUES_PER_TASK;) {
        struct list *node = list_pop(&route->retrying);
        if (node == nullptr)
            break;
        struct route_dispatch *dispatch = container_of(node, struct route_dispatch, node);
        if (try_assign_stream(dispatch)) {
            finished_count++;
        } else if ((now_us - dispatch->started_us) / 1000 >= route->link_timeout_ms) {
            fail_with_no_peer(dispatch, &cause);
            finished_count++;
        } else {
            wait_for_link(dispatch);
            requeued_count++;
        }
    }
    queue_retry_task(route);
    route_unref(route);
}

/* Restarts any round in progress, and keeps the streams in arrival order. */
static void begin_retry_round(void *user)
{
    struct route *route = user;
    evtimer_del(route->retry_timer);
    route->link_state = ROUTE_MAY_HAVE_LINK;
    route->link_timeout_ms = 0;
    list_splice(&route->waiting, &route->retrying);
    list_splice(&route->retrying, &route->waiting);
    queue_retry_task(route);
}

static void on_retry_timer(evutil_socket_t, short, void *user)
{
    begin_retry_round(user);
}

static void on_backoff_expired(evutil_socket_t, short, void *user)
{
    struct route_dispatch *dispatch = user;
    dispatch->tried_peers.count = 0;
    if (!try_assign_stream(dispatch))
        wait_for_link(dispatch);
}

/* Schedules a retry. Returns false if wait_for_backend does not apply, or the time is over. */
static bool wait_for_backend(struct route_dispatch *dispatch, const struct mux_reset *reset)
{
    const struct route *route = dispatch->route;
    uint64_t waited_ms = (clock_now_us() - dispatch->started_us) / 1000;
    if (!route->wait_for_backend || reset->reason != MUX_BACKEND_DOWN ||
        waited_ms >= route->connect_timeout_ms)
        return false;
    if (dispatch->backoff_timer == nullptr)
        dispatch->backoff_timer =
            evtimer_new(route->account->context->loop->base, on_backoff_expired, dispatch);
    if (dispatch->backoff_timer == nullptr)
        return false;
    uint64_t backoff_ms = min(max(waited_ms / 4, BACKOFF_MIN_MS), BACKOFF_MAX_MS);
    struct timeval backoff =
        timeval_from_ms(min(backoff_ms, route->connect_timeout_ms - waited_ms));
    return evtimer_add(dispatch->backoff_timer, &backoff) == 0;
}

static void wait_or_fail(struct route_dispatch *dispatch, const struct mux_reset *reset)
{
    if (wait_for_backend(dispatch, reset))
        dispatch->route->account->stats.retries++;
    else
        mux_stream_fail(dispatch->stream, reset);
}

/* Two refusals do not count as a fault of the peer, or as an attempt: MUX_DRAINING, since its
 * successor may be about to accept, and that of a window, since the next will be small. */
static void on_refused(struct mux_retry *retry, const struct mux_reset *reset)
{
    struct route_dispatch *dispatch = container_of(retry, struct route_dispatch, retry);
    struct route *route = dispatch->route;
    if (dispatch->tried_peers.count == 0) { /* refused by the fallback */
        if (dispatch->info != nullptr)
            stream_info_set_uses_fallback(dispatch->info, false);
        wait_or_fail(dispatch, reset);
        return;
    }
    bool is_transient = reset->reason == MUX_DRAINING || reset->needs_small_window;
    if (is_transient)
        dispatch->tried_peers.count--;
    uint64_t waited_ms = clock_now_ms() - dispatch->attempt->sent_ms;
    route_attempt_finish(dispatch->attempt,
                         is_transient ? OUTCOME_NONE : outcome_from_refusal(waited_ms));

    bool is_assigned = try_peers(dispatch);
    if (!is_assigned && !is_transient) {
        wait_or_fail(dispatch, reset);
        return;
    }
    route->account->stats.retries++;
    if (!is_assigned)
        wait_for_link(dispatch);
}

static void on_done(struct mux_retry *retry, bool accepted)
{
    struct route_dispatch *dispatch = container_of(retry, struct route_dispatch, retry);
    if (accepted)
        account_record_open_latency(dispatch->route->account,
                                    clock_now_us() - dispatch->started_us);
    route_attempt_finish(&dispatch->own_attempt, accepted ? OUTCOME_SUCCESS : OUTCOME_NONE);
    list_remove(&dispatch->node);
    if (dispatch->backoff_timer != nullptr)
        event_free(dispatch->backoff_timer);
    route_unref(dispatch->route);
    block_cache_free(dispatch);
}

static enum original_dst_usage get_original_dst_usage(const void *dst_route)
{
    const struct route *route = dst_route;
    if (route->ref_count > 1 || peer_set_has_streams(route->peers))
        return ORIGINAL_DST_BUSY;
    return peer_set_has_link(route->peers) ? ORIGINAL_DST_IDLE_WITH_LINK : ORIGINAL_DST_IDLE;
}

static void on_original_dst_evicted(void *dst_route)
{
    route_unref(dst_route);
}

/* Returns nullptr when out of memory. */
static struct route *add_peer_port_route(struct route *route, const struct address *destination)
{
    struct endpoint peer = endpoint_from_ip_address(destination);
    peer.port = route->peer_port;
    struct config_endpoints peers = {.items = &peer, .count = 1};
    return add_original_dst_route(route, destination, &peers, route->peer_identity);
}

/* At max_links, evicts an idle route's link so that `destination` can have one. */
static struct route *get_peer_port_route(struct route *route, const struct address *destination)
{
    struct route *dst_route = original_dst_cache_find(route->original_dst_cache, destination);
    if (dst_route == nullptr)
        dst_route = add_peer_port_route(route, destination);
    if (dst_route != nullptr && !peer_manager_can_add_link(route->upstreams->peers) &&
        get_original_dst_usage(dst_route) == ORIGINAL_DST_IDLE &&
        !peer_set_is_unreachable(dst_route->peers))
        original_dst_cache_evict_idle_link(route->original_dst_cache);
    return dst_route;
}

void route_dispatch_stream(struct route *route, struct mux_stream *stream, struct stream_info *info,
                           const struct address *source, const struct address *destination,
                           struct route_attempt *attempt)
{
    if (route->peer_port != 0)
        route = get_peer_port_route(route, destination);
    struct route_dispatch *dispatch =
        route != nullptr ? block_cache_malloc(sizeof *dispatch) : nullptr;
    if (dispatch == nullptr) {
        mux_stream_fail(stream, &mux_out_of_memory);
        return;
    }
    dispatch->retry = (struct mux_retry){.on_refused = on_refused, .on_done = on_done};
    dispatch->route = route_ref(route);
    dispatch->stream = stream;
    dispatch->info = info;
    dispatch->started_us = clock_now_us();
    dispatch->tried_peers.count = 0;
    route_attempt_init(&dispatch->own_attempt);
    dispatch->attempt = attempt != nullptr ? attempt : &dispatch->own_attempt;
    dispatch->has_fallen_back = false;
    dispatch->backoff_timer = nullptr;
    dispatch->open.protocol = route->protocol;
    dispatch->open.source = address_to_ip_port(source);
    dispatch->open.destination = address_to_ip_port(destination);
    string_copy(dispatch->open.service, sizeof dispatch->open.service, route->service);
    list_init(&dispatch->node);
    stream->retry = &dispatch->retry;
    if (!try_assign_stream(dispatch))
        wait_for_link(dispatch);
}

static bool copy_match_rules(struct route *route, const struct config_route *config)
{
    route->path_prefix = strdup(config->path_prefix != nullptr ? config->path_prefix : "");
    route->authority = strdup(config->authority != nullptr ? config->authority : "");
    route->captures = calloc(config->captures.count + 1, sizeof *route->captures);
    if (route->path_prefix == nullptr || route->authority == nullptr || route->captures == nullptr)
        return false;
    for (; route->capture_count < config->captures.count; route->capture_count++)
        route->captures[route->capture_count] = config->captures.items[route->capture_count];
    return true;
}

static bool create_peer_set(struct route *route, const struct route_settings *settings,
                            const struct route *previous)
{
    const struct config_route *config = settings->config;
    route->peers = peer_set_new(route->upstreams->peers, config->peers.items, config->peers.count,
                                config->peer_identity, begin_retry_round, route);
    if (route->peers == nullptr)
        return false;
    struct peer_balance_config balance = {.policy = config->balance,
                                          .weights = config->peers.weights,
                                          .prefer_local = config->prefer_local,
                                          .service = route->service,
                                          .sticky_state = settings->sticky_state};
    if (balance.sticky_state != nullptr && previous != nullptr && previous->sticky_state != nullptr)
        balance.sticky_state = previous->sticky_state;
    route->sticky_state = sticky_state_ref(balance.sticky_state);
    peer_set_configure_balancer(route->peers, &balance);
    if (previous != nullptr && previous->peers != nullptr &&
        strcmp(previous->service, route->service) == 0)
        peer_set_inherit_ejections(route->peers, previous->peers);
    return true;
}

/* When out of memory, the next stream to `destination` creates the route instead. */
static void inherit_original_dst_route(void *route, const struct address *destination)
{
    (void)add_peer_port_route(route, destination);
}

static bool create_original_dst_cache(struct route *route, const struct route_settings *settings,
                                      const struct route *previous)
{
    static const struct original_dst_cache_events events = {.get_usage = get_original_dst_usage,
                                                            .on_evict = on_original_dst_evicted};
    const char *identity = settings->config->peer_identity;
    route->peer_identity = identity != nullptr ? strdup(identity) : nullptr;
    if (!string_equal(route->peer_identity, identity))
        return false;
    route->original_dst_cache = original_dst_cache_new(
        route->account->context->loop->base, &events,
        config_us_to_ms(settings->config->peer_idle_timeout_us), settings->max_original_dst_routes);
    if (route->original_dst_cache == nullptr)
        return false;
    if (route->peer_port != 0 && previous != nullptr && previous->peer_port == route->peer_port)
        original_dst_cache_for_each(previous->original_dst_cache, inherit_original_dst_route,
                                    route);
    return true;
}

struct route *route_new(const struct route_upstreams *upstreams, struct account *account,
                        const struct route_settings *settings, const struct route *previous)
{
    const struct config_route *config = settings->config;
    struct route *route = malloc(sizeof *route);
    if (route == nullptr)
        return nullptr;
    *route = (struct route){
        .account = account_ref(account),
        .rate = rate_limit_ref(settings->rate),
        .upstreams = upstreams,
        .peer_port = (uint16_t)config->peer_port,
        .listen = config->listen,
        .balance = config->balance,
        .fallback = config->fallback,
        .has_single_server = config->peers.count == 1 && config->captures.count == 1 &&
                             !capture_has_multiple_addresses(config->captures.items),
        .protocol = (enum mux_protocol)config->protocol,
        .connect_timeout_ms = config_us_to_ms(config->connect_timeout_us),
        .idle_timeout_ms = config_us_to_ms(config->idle_timeout_us),
        .wait_for_backend = config->wait_for_backend,
        .ref_count = 1,
    };
    list_init(&route->attempts);
    list_init(&route->waiting);
    list_init(&route->retrying);
    loop_task_init(&route->retry_task, retry_waiting_streams);
    string_copy(route->service, sizeof route->service, config->service);
    route->retry_timer = evtimer_new(account->context->loop->base, on_retry_timer, route);
    if (has_fallback(route))
        self_connect_enable_tracking();
    bool has_upstream = route->peer_port != 0 || create_peer_set(route, settings, previous);
    if (has_upstream && config->captures.count > 0)
        has_upstream = create_original_dst_cache(route, settings, previous);
    bool copied = copy_match_rules(route, config);
    if (route->retry_timer != nullptr && has_upstream && copied)
        return route;
    route_unref(route);
    return nullptr;
}

struct route *route_ref(struct route *route)
{
    route->ref_count++;
    return route;
}

void route_unref(struct route *route)
{
    if (--route->ref_count > 0)
        return;
    if (route->retry_timer != nullptr)
        event_free(route->retry_timer);
    loop_cancel_task(&route->retry_task);
    for (struct list *node; (node = list_pop(&route->attempts)) != nullptr;)
        container_of(node, struct route_attempt, node)->route = nullptr;
    original_dst_cache_free(route->original_dst_cache);
    peer_set_free(route->peers);
    sticky_state_unref(route->sticky_state);
    free(route->peer_identity);
    rate_limit_unref(route->rate);
    account_unref(route->account);
    free(route->path_prefix);
    free(route->authority);
    free(route->captures);
    free(route);
}
