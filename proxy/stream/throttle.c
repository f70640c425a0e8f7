#include "stream/throttle.h"

#include "base/clock.h"

#include <event2/event.h>
#include <event2/event_struct.h>
#include <stdlib.h>

struct throttle {
    struct rate_limit *rate_limit;
    enum rate_direction direction;
    size_t reserved_bytes; /* usable once the timer has fired */
    struct event timer;
    void (*on_resume)(void *user);
    void *user;
};

static void on_timer(evutil_socket_t, short, void *user)
{
    struct throttle *throttle = user;
    throttle->on_resume(throttle->user);
}

static struct throttle *throttle_new(struct account *account, enum rate_direction direction,
                                     void (*on_resume)(void *user), void *user)
{
    struct throttle *throttle = malloc(sizeof *throttle);
    if (throttle == nullptr)
        return nullptr;
    *throttle = (struct throttle){.direction = direction, .on_resume = on_resume, .user = user};
    evtimer_assign(&throttle->timer, account->context->loop->base, on_timer, throttle);
    throttle->rate_limit = rate_limit_ref(account->rate_limit);
    return throttle;
}

size_t throttle_reserve(struct throttle **slot, struct account *account,
                        enum rate_direction direction, size_t requested,
                        void (*on_resume)(void *user), void *user)
{
    if (*slot != nullptr && (*slot)->rate_limit != account->rate_limit) {
        throttle_free(*slot);
        *slot = nullptr;
    }
    if (account->rate_limit == nullptr || requested == 0)
        return requested;
    if (*slot == nullptr)
        *slot = throttle_new(account, direction, on_resume, user);
    if (*slot == nullptr)
        return requested; /* out of memory: exceed the limit rather than stall */

    struct throttle *throttle = *slot;
    if (throttle->reserved_bytes == 0) {
        throttle->reserved_bytes = min(requested, rate_limit_get_quantum(throttle->rate_limit));
        uint64_t wait_ns = rate_limit_reserve(throttle->rate_limit, direction,
                                              throttle->reserved_bytes, clock_now_ns());
        struct timeval timeout = timeval_from_us(wait_ns / 1000);
        if (wait_ns > 0)
            evtimer_add(&throttle->timer, &timeout);
    }
    return throttle_is_blocked(throttle) ? 0 : min(requested, throttle->reserved_bytes);
}

bool throttle_is_blocked(const struct throttle *throttle)
{
    return throttle != nullptr && evtimer_pending(&throttle->timer, nullptr);
}

void throttle_consume(struct throttle *throttle, size_t len)
{
    if (throttle != nullptr)
        throttle->reserved_bytes -= min(len, throttle->reserved_bytes);
}

void throttle_free(struct throttle *throttle)
{
    if (throttle == nullptr)
        return;
    rate_limit_release(throttle->rate_limit, throttle->direction, throttle->reserved_bytes);
    rate_limit_unref(throttle->rate_limit);
    event_del(&throttle->timer);
    free(throttle);
}
