#include "http/session/backend_monitor.h"

#include "base/clock.h"
#include "http/session/codec.h"

#include <event2/event.h>

/* A connection with no input for this long after a request is probed. */
constexpr uint64_t PROBE_DELAY_MS = 500;

/* It may be short, because it ends no call: it only diverts new ones. */
constexpr uint64_t PROBE_TIMEOUT_MS = 1400;

static void start_timer(struct h2_backend_monitor *monitor, uint64_t timeout_ms)
{
    struct timeval timeout = timeval_from_ms(timeout_ms);
    monitor->is_timer_set = evtimer_add(monitor->timer, &timeout) == 0;
}

static void notify_change(const struct h2_backend_monitor *monitor)
{
    monitor->codec->settings.on_change(monitor->codec->settings.user);
}

static void send_probe(struct h2_backend_monitor *monitor)
{
    monitor->state = H2_BACKEND_PROBED;
    h2_codec_send_ping(monitor->codec);
    start_timer(monitor, PROBE_TIMEOUT_MS);
}

static void on_timer(evutil_socket_t, short, void *user)
{
    struct h2_backend_monitor *monitor = user;
    uint64_t idle_ms = clock_now_ms() - monitor->last_activity_ms;
    monitor->is_timer_set = false;
    if (monitor->state == H2_BACKEND_PROBED) {
        monitor->state = H2_BACKEND_SILENT;
        notify_change(monitor);
    } else if (monitor->state == H2_BACKEND_REQUEST_SENT && idle_ms < PROBE_DELAY_MS) {
        start_timer(monitor, PROBE_DELAY_MS - idle_ms);
    } else if (monitor->state == H2_BACKEND_REQUEST_SENT) {
        send_probe(monitor);
    }
}

bool h2_backend_monitor_init(struct h2_backend_monitor *monitor, struct h2_codec *codec)
{
    *monitor = (struct h2_backend_monitor){
        .codec = codec,
        .timer = evtimer_new(codec->settings.context->loop->base, on_timer, monitor)};
    return monitor->timer != nullptr;
}

void h2_backend_monitor_deinit(struct h2_backend_monitor *monitor)
{
    if (monitor->timer != nullptr)
        event_free(monitor->timer);
}

/* The timer is left running after a response, so that a busy connection seldom sets it. */
void h2_backend_monitor_on_request(struct h2_backend_monitor *monitor)
{
    if (monitor->state != H2_BACKEND_RESPONSIVE)
        return;
    monitor->state = H2_BACKEND_REQUEST_SENT;
    if (!monitor->is_timer_set)
        start_timer(monitor, PROBE_DELAY_MS);
}

void h2_backend_monitor_on_activity(struct h2_backend_monitor *monitor, uint64_t now_ms)
{
    enum h2_backend_state previous_state = monitor->state;
    monitor->state = H2_BACKEND_RESPONSIVE;
    monitor->last_activity_ms = now_ms;
    if (previous_state == H2_BACKEND_PROBED)
        monitor->is_timer_set = false; /* the next request replaces PROBE_TIMEOUT_MS */
    else if (previous_state == H2_BACKEND_SILENT)
        notify_change(monitor);
    if (!monitor->has_waiting_streams)
        return;
    monitor->has_waiting_streams = false;
    list_for_each (node, &monitor->codec->streams.attached) {
        struct h2_stream *stream = container_of(node, struct h2_stream, node);
        stream->events->on_backend_alive(stream);
    }
}

bool h2_backend_monitor_check_alive(struct h2_backend_monitor *monitor)
{
    if (clock_now_ms() - monitor->last_activity_ms < H2_RECENT_ACTIVITY_MS)
        return true;
    monitor->has_waiting_streams = true;
    if (monitor->state == H2_BACKEND_RESPONSIVE || monitor->state == H2_BACKEND_REQUEST_SENT)
        send_probe(monitor);
    return false;
}
