#include "http/session/keepalive.h"

#include "base/clock.h"
#include "http/session/codec.h"

#include <event2/event.h>

/* How often the probes of a pending PING are checked. */
constexpr uint64_t CHECK_INTERVAL_MS = H2_RECENT_ACTIVITY_MS;

/* The client's own timeout is unknown. This is gRPC's default. */
constexpr uint64_t PROBE_TIMEOUT_MS = 20000;

static struct h2_stream *stream_from_node(struct list *node)
{
    return container_of(node, struct h2_stream, node);
}

static void start_timer(struct h2_keepalive *keepalive, uint64_t timeout_ms)
{
    struct timeval timeout = timeval_from_ms(timeout_ms);
    evtimer_add(keepalive->timer, &timeout);
}

static void ack_oldest_pings(struct h2_keepalive *keepalive, size_t count)
{
    uint64_t *pings = keepalive->pending_pings;
    for (size_t i = 0; i < count; i++)
        h2_codec_ack_ping(keepalive->codec, pings[i]);
    keepalive->pending_count -= count;
    memmove(pings, pings + count, keepalive->pending_count * sizeof *pings);
}

static void record_alive(struct h2_keepalive *keepalive, uint64_t now_ms)
{
    keepalive->last_alive_ms = now_ms;
    if (keepalive->pending_count > 0)
        ack_oldest_pings(keepalive, keepalive->pending_count);
}

/* Returns false if there is no outstanding probe, or if some call may be healthy although its
 * backend cannot answer. A call with no backend connection has its own timeout, and is ignored. */
static bool should_withhold_ack(struct h2_keepalive *keepalive)
{
    bool has_silent_backend = false;
    list_for_each (node, &keepalive->codec->streams.attached) {
        struct h2_stream *stream = stream_from_node(node);
        enum h2_probe_status status = stream->events->get_probe_status(stream);
        if (status == H2_PROBE_IN_TRANSIT)
            return false;
        has_silent_backend |= status == H2_PROBE_UNANSWERED;
    }
    return has_silent_backend;
}

/* Probes each call that has no outstanding probe, and acks if there is nothing to wait for. With
 * `sets_deadlines`, a call fails unless its probe is answered within PROBE_TIMEOUT_MS. */
static void send_probes(struct h2_keepalive *keepalive, uint64_t now_ms, bool sets_deadlines)
{
    bool has_probe = false;
    bool has_unsupported = false;
    list_for_each (node, &keepalive->codec->streams.attached) {
        struct h2_stream *stream = stream_from_node(node);
        if (stream->events->get_probe_status(stream) == H2_PROBE_NONE) {
            stream->probe_deadline_ms = 0;
            has_unsupported |= !stream->events->send_probe(stream);
        }
        has_probe |= stream->events->get_probe_status(stream) != H2_PROBE_NONE;
        if (sets_deadlines && stream->probe_deadline_ms == 0)
            stream->probe_deadline_ms = now_ms + PROBE_TIMEOUT_MS;
    }
    keepalive->last_probe_ms = now_ms;
    if (has_probe)
        start_timer(keepalive, CHECK_INTERVAL_MS);
    if (!has_probe || has_unsupported)
        record_alive(keepalive, now_ms);
}

/* While an ack is withheld, the client's timeout applies instead of the proxy's. */
static void postpone_deadlines(struct h2_keepalive *keepalive, uint64_t now_ms)
{
    list_for_each (node, &keepalive->codec->streams.attached)
        if (stream_from_node(node)->probe_deadline_ms != 0)
            stream_from_node(node)->probe_deadline_ms = now_ms + PROBE_TIMEOUT_MS;
}

static void enforce_deadlines(struct h2_keepalive *keepalive, uint64_t now_ms)
{
    uint64_t next_ms = UINT64_MAX;
    list_for_each_safe (node, &keepalive->codec->streams.attached) {
        struct h2_stream *stream = stream_from_node(node);
        if (stream->probe_deadline_ms == 0 ||
            stream->events->get_probe_status(stream) == H2_PROBE_NONE)
            continue;
        if (stream->probe_deadline_ms <= now_ms)
            stream->events->on_probe_timeout(stream);
        else
            next_ms = min(next_ms, stream->probe_deadline_ms);
    }
    if (next_ms != UINT64_MAX)
        start_timer(keepalive, next_ms - now_ms);
}

static void on_timer(evutil_socket_t, short, void *user)
{
    struct h2_keepalive *keepalive = user;
    uint64_t now_ms = clock_now_ms();
    if (keepalive->pending_count > 0 && should_withhold_ack(keepalive)) {
        postpone_deadlines(keepalive, now_ms);
        send_probes(keepalive, now_ms, false); /* for calls that have begun since */
        return;
    }
    if (keepalive->pending_count > 0)
        record_alive(keepalive, now_ms);
    enforce_deadlines(keepalive, now_ms);
}

bool h2_keepalive_init(struct h2_keepalive *keepalive, struct h2_codec *codec)
{
    *keepalive = (struct h2_keepalive){
        .codec = codec,
        .last_write_count = UINT64_MAX,
        .timer = evtimer_new(codec->settings.context->loop->base, on_timer, keepalive)};
    return keepalive->timer != nullptr;
}

void h2_keepalive_deinit(struct h2_keepalive *keepalive)
{
    if (keepalive->timer != nullptr)
        event_free(keepalive->timer);
}

/* A client without keepalive also sends PING, and must lose no call by it: on a new connection,
 * with RST_STREAM, and after HEADERS or DATA to estimate the bandwidth-delay product. It may read
 * those frames arbitrarily late, so their age proves nothing. */
static bool is_keepalive_ping(const struct h2_keepalive *keepalive, uint64_t now_ms)
{
    const struct h2_codec *codec = keepalive->codec;
    bool follows_reset =
        codec->reset_count > 0 && now_ms - codec->last_reset_ms < H2_RECENT_ACTIVITY_MS;
    return codec->pings_only_for_keepalive ||
           (keepalive->last_write_count == codec->writer.message_write_count && !follows_reset);
}

void h2_keepalive_on_ping(struct h2_keepalive *keepalive, uint64_t payload)
{
    uint64_t now_ms = clock_now_ms();
    bool is_keepalive = is_keepalive_ping(keepalive, now_ms);
    keepalive->last_write_count = keepalive->codec->writer.message_write_count;

    if (keepalive->pending_count == H2_PENDING_PINGS_MAX)
        ack_oldest_pings(keepalive, 1);
    keepalive->pending_pings[keepalive->pending_count++] = payload;
    if (keepalive->codec->streams.count == 0 ||
        now_ms - keepalive->last_alive_ms < H2_RECENT_ACTIVITY_MS)
        ack_oldest_pings(keepalive, keepalive->pending_count);

    /* This visits every call, so its rate is limited. */
    bool is_first_pending = keepalive->pending_count == 1;
    if (is_first_pending || (is_keepalive && keepalive->codec->streams.count > 0 &&
                             now_ms - keepalive->last_probe_ms >= CHECK_INTERVAL_MS))
        send_probes(keepalive, now_ms, is_keepalive);
}

void h2_keepalive_on_backend_alive(struct h2_keepalive *keepalive)
{
    record_alive(keepalive, clock_now_ms());
}
