#include "link/path.h"

/* With jitter and one attempt's timeout, a transport that recovers is up again within 10 s. */
constexpr uint32_t RETRY_MIN_MS = 200;
constexpr uint32_t RETRY_MAX_MS = 4000;
constexpr unsigned FAILURES_MAX = 8;

/* The retry backoff resets once a path has been up for this long. */
constexpr uint32_t STABLE_MS = 10000;

constexpr uint32_t PROBATION_MIN_MS = 1000;

/* Checking for local resources is free, but each offer to the peer briefly costs a queue pair. */
constexpr uint32_t PEER_FULL_RETRY_MS = 60000;
constexpr unsigned BUSY_REJECTIONS_MAX = 6;

void path_destroy_deferred_transport(struct path *path)
{
    if (path->closed_transport != nullptr)
        path->closed_transport->ops->destroy(path->closed_transport);
    path->closed_transport = nullptr;
}

void path_install_transport(struct path *path, struct transport *transport, enum path_state state)
{
    *path = (struct path){
        .settings = path->settings,
        .properties = path->properties,
        .kind = path->kind,
        .state = state,
        .transport = transport,
        .closed_transport = path->closed_transport,
        .reason = path->reason,
        .attempt = path->attempt,
        .failures = path->failures,
        .history = path->history,
        .retry = path->retry,
        .probation_left_ms = path->history.probation_ms,
    };
}

void path_mark_up(struct path *path)
{
    path->state = PATH_UP;
    path->was_up = true;
    path->retry = (struct path_retry){};
    path->silent_ms = 0;
}

static uint64_t get_time_us(const struct path *path)
{
    return path->settings->get_time_us(path->settings->user);
}

void path_handle_status(struct path *path, const struct transport_status *status)
{
    struct transport *transport = path->transport;
    path->silent_ms = 0;
    if (status->ping != transport->status.pong) {
        transport->status.pong = status->ping;
        transport->status_pending = true;
    }
    if (path->ping_sent_us != 0 && status->pong == transport->status.ping) {
        path->rtt_us = max(get_time_us(path) - path->ping_sent_us, 1);
        if (path->min_rtt_us == 0 || path->rtt_us < path->min_rtt_us)
            path->min_rtt_us = path->rtt_us;
        path->ping_sent_us = 0;
    }
}

/* Probation lasts longer than this failure took to detect, so that a repeat occurs on probation. */
void path_record_failure(struct path *path)
{
    struct path_failure_history *history = &path->history;
    uint64_t next_ms = max(2 * max(history->probation_ms, path->silent_ms), PROBATION_MIN_MS);
    if (history->has_failed)
        history->probation_ms = (uint32_t)min(next_ms, path->settings->max_probation_ms);
    history->has_failed = true;
}

/* Only one ping is outstanding, so that its pong measures the round trip. */
void path_send_ping(struct path *path)
{
    if (path->ping_sent_us == 0) {
        path->transport->status.ping++;
        path->ping_sent_us = get_time_us(path);
    }
    path->transport->status_pending = true;
    path->since_ping_ms = 0;
}

size_t path_flush(struct path *path, struct mux *mux, bool is_active)
{
    struct transport *transport = path->transport; /* a failure below clears path->transport */
    uint64_t received = mux_get_state(mux)->received;
    uint64_t offset = 0;
    const uint8_t *data = nullptr;
    size_t sent = 0;
    transport->status.acked = received;
    transport->status_pending |= is_active && received - path->acked_sent >= MUX_ACK_BYTES;
    bool sends_ack = is_active && transport->status_pending;
    for (size_t len; is_active && (len = mux_peek_unsent(mux, &offset, &data)) > 0;) {
        size_t accepted = transport->ops->send(transport, offset, data, len);
        mux_mark_sent(mux, accepted);
        sent += accepted;
        if (accepted < len)
            break;
    }
    if (sends_ack || sent > 0)
        path->acked_sent = received;
    transport->ops->flush(transport);
    return sent;
}

void path_mark_down(struct path *path, const struct error *reason)
{
    if (path->transport != nullptr) {
        path_destroy_deferred_transport(path);
        path->closed_transport = path->transport;
    }
    path->transport = nullptr;
    path->state = PATH_DOWN;
    owned_string_set(&path->reason, reason->text);
    path->failures = path->up_ms >= STABLE_MS ? 0 : min(path->failures + 1, FAILURES_MAX);
    path->up_ms = 0;
    uint32_t wait_ms = min(RETRY_MIN_MS << path->failures, RETRY_MAX_MS);
    path->retry_in_ms = path->settings->add_jitter(path->settings->user, wait_ms);
}

void path_schedule_shortage_retry(struct path *path, enum path_shortage shortage, bool is_busy)
{
    struct path_retry *retry = &path->retry;
    bool is_local = shortage == PATH_SHORTAGE_LOCAL;
    retry->shortage = shortage;
    retry->busy_retry_in_ms = is_busy ? RETRY_MIN_MS << (is_local ? 0 : retry->busy_rejections) : 0;
    if (!is_busy)
        retry->busy_rejections = 0;
    else if (!is_local && retry->busy_rejections < BUSY_REJECTIONS_MAX)
        retry->busy_rejections++;
    path->failures = 0;
    path->retry_in_ms = path->settings->add_jitter(path->settings->user,
                                                   is_local ? RETRY_MAX_MS : PEER_FULL_RETRY_MS);
}

bool path_should_retry(const struct path *path, bool is_busy)
{
    bool retries_early = is_busy && path->retry.shortage != PATH_SHORTAGE_NONE &&
                         path->retry.busy_retry_in_ms == 0 && path->failures == 0;
    return path->state == PATH_DOWN && (path->retry_in_ms == 0 || retries_early);
}

/* The peer's rejections at a lower load do not predict its response once the load has doubled. */
static void track_load(struct path_retry *retry, uint64_t load_bytes)
{
    if (load_bytes / 2 > retry->min_load_bytes)
        *retry = (struct path_retry){.shortage = retry->shortage, .min_load_bytes = load_bytes};
    retry->min_load_bytes = min(retry->min_load_bytes, load_bytes);
}

void path_advance_time(struct path *path, uint32_t ms)
{
    if (path->state == PATH_DOWN) {
        path->retry_in_ms -= min(path->retry_in_ms, ms);
        path->retry.busy_retry_in_ms -= min(path->retry.busy_retry_in_ms, ms);
    } else if (path->state == PATH_UP) {
        path->up_ms = min(path->up_ms + ms, STABLE_MS);
        path->probation_left_ms -= min(path->probation_left_ms, ms);
    }
}

/* Shared memory fails only with the peer's process, which the control connection's ping detects. */
void path_send_keepalive(struct path *path)
{
    if (path->state == PATH_UP && path->properties->shares_memory)
        path->silent_ms = path->since_ping_ms = 0;
    else if (path->state == PATH_UP)
        path_send_ping(path);
    else if (path->state == PATH_DOWN && path->retry.shortage == PATH_SHORTAGE_NONE)
        path->retry_in_ms = 0;
}

bool path_tick(struct path *path, uint64_t load_bytes, struct error *err)
{
    const struct link_settings *settings = path->settings;
    uint32_t tick_ms = link_get_tick_ms(settings);
    path_advance_time(path, tick_ms);
    if (path->state == PATH_DOWN) {
        track_load(&path->retry, load_bytes);
        return true;
    }
    path->silent_ms += tick_ms;
    if (path->silent_ms > settings->failover_ms)
        return error_set(err, 0, "%s for %u ms (failover_timeout)",
                         path->state == PATH_UP ? "silent" : "not validated",
                         settings->failover_ms);
    if (path->state == PATH_UP) {
        path->transport->load_bytes = load_bytes;
        if (path->transport->ops->tick != nullptr)
            path->transport->ops->tick(path->transport);
        path->since_ping_ms += tick_ms;
        if (path->since_ping_ms >= link_get_heartbeat_ms(settings))
            path_send_ping(path);
    }
    return true;
}
