#include "stream/idle_timer.h"

#include "base/clock.h"

#include <event2/event.h>
#include <stdlib.h>

/* Polling the byte counters keeps timer updates off the data path. */
constexpr int POLLS_PER_TIMEOUT = 4;

constexpr int HTTP2_CANCEL = 8;

struct stream_idle_timer {
    const struct stream_info *info;
    void (*on_idle)(void *user);
    void *user;
    struct event *poll_event;
    struct loop_task expire_task; /* a background task, since many streams may expire together */
    uint64_t last_total_bytes;
    unsigned idle_poll_count;
};

/* A peer that does not know MUX_IDLE forwards only `code`. */
const struct mux_reset stream_idle_reset = {
    .reason = MUX_IDLE, .code = HTTP2_CANCEL, .text = "no data was transferred for idle_timeout"};

static uint64_t get_total_bytes(const struct stream_idle_timer *timer)
{
    return timer->info->bytes_in + timer->info->bytes_out;
}

static void expire_if_still_idle(struct loop_task *task)
{
    struct stream_idle_timer *timer = container_of(task, struct stream_idle_timer, expire_task);
    if (get_total_bytes(timer) != timer->last_total_bytes)
        return;
    event_del(timer->poll_event);
    timer->on_idle(timer->user);
}

static void on_poll_timer(evutil_socket_t, short, void *user)
{
    struct stream_idle_timer *timer = user;
    timer->idle_poll_count =
        get_total_bytes(timer) == timer->last_total_bytes ? timer->idle_poll_count + 1 : 0;
    timer->last_total_bytes = get_total_bytes(timer);
    if (timer->idle_poll_count >= POLLS_PER_TIMEOUT)
        loop_queue_background_task(timer->info->account->context->loop, &timer->expire_task);
    else
        loop_cancel_task(&timer->expire_task);
}

bool stream_idle_timer_start(const struct stream_info *info, void (*on_idle)(void *user),
                             void *user, struct stream_idle_timer **out)
{
    const struct account *account = info->account;
    *out = nullptr;
    if (account->idle_timeout_ms == 0)
        return true;
    struct stream_idle_timer *timer = malloc(sizeof *timer);
    if (timer == nullptr)
        return false;
    *timer = (struct stream_idle_timer){.info = info, .on_idle = on_idle, .user = user};
    loop_task_init(&timer->expire_task, expire_if_still_idle);
    timer->poll_event =
        event_new(account->context->loop->base, -1, EV_PERSIST, on_poll_timer, timer);
    struct timeval interval =
        timeval_from_us((uint64_t)account->idle_timeout_ms * 1000 / POLLS_PER_TIMEOUT);
    if (timer->poll_event == nullptr || event_add(timer->poll_event, &interval) != 0) {
        stream_idle_timer_free(timer);
        return false;
    }
    *out = timer;
    return true;
}

void stream_idle_timer_free(struct stream_idle_timer *timer)
{
    if (timer == nullptr)
        return;
    if (timer->poll_event != nullptr)
        event_free(timer->poll_event);
    loop_cancel_task(&timer->expire_task);
    free(timer);
}
