#include "egress/dial.h"

#include "base/clock.h"
#include "egress/proxy_header.h"
#include "net/socket.h"

#include <errno.h>
#include <event2/event.h>
#include <event2/event_struct.h>
#include <linux/tcp.h>
#include <stdlib.h>
#include <unistd.h>

/* A full Unix socket backlog gives no readiness event, so connect() is retried. The interval grows
 * with the dial's age, so that many waiting dials do not occupy the worker. */
constexpr int POLL_MIN_MS = 5;
constexpr int POLL_MAX_MS = 250;
constexpr int POLL_AGE_DIVISOR = 4;

/* From netinet/tcp.h, which clashes with the kernel's header and lacks tcpi_bytes_acked. */
constexpr int TCP_ESTABLISHED = 1;
constexpr int TCP_SYN_SENT = 2;

struct dial {
    struct event_base *base;
    dial_done_fn *on_done;
    void *user;
    struct dial **handle;
    struct event event;
    bool is_event_pending;
    int fd;
    struct address address;
    struct caller caller;
    uint64_t started_ms, deadline_ms;
    uint8_t header[PROXY_HEADER_MAX];
    size_t header_len;
};

bool dial_is_local_error(int error_code)
{
    return error_code == EMFILE || error_code == ENFILE || error_code == ENOMEM ||
           error_code == ENOBUFS;
}

void dial_cancel(struct dial *dial)
{
    if (dial == nullptr)
        return;
    if (dial->is_event_pending)
        event_del(&dial->event);
    if (dial->fd >= 0)
        close(dial->fd);
    *dial->handle = nullptr;
    free(dial);
}

static void finish_dial(struct dial *dial, int error_code)
{
    dial_done_fn *on_done = dial->on_done;
    void *user = dial->user;
    int fd = -1;
    if (error_code == 0) {
        fd = dial->fd;
        dial->fd = -1;
        socket_set_reset_on_close(fd, true);
    }
    dial_cancel(dial);
    on_done(user, fd, error_code);
}

/* Returns 0 once connected, EAGAIN while connecting, or another errno value. A backend that has
 * accepted and already closed or reset counts as connected. Its error stays pending for the stream,
 * since the backend may have sent data first. */
static int complete_connect(const struct dial *dial)
{
    struct tcp_info info = {};
    socklen_t len = sizeof info;
    bool is_tcp = getsockopt(dial->fd, IPPROTO_TCP, TCP_INFO, &info, &len) == 0;
    if (is_tcp && info.tcpi_state == TCP_SYN_SENT)
        return EAGAIN;
    if (is_tcp && info.tcpi_bytes_acked == 0) { /* the SYN was never acked */
        int error_code = socket_get_error(dial->fd);
        if (error_code != 0)
            return error_code;
    }
    /* A self-connected socket has received two segments: its own SYN, and the SYN-ACK. */
    bool plain_handshake = info.tcpi_state == TCP_ESTABLISHED && info.tcpi_segs_in == 1;
    if (!plain_handshake && socket_is_self_connected(dial->fd, &dial->address))
        return ECONNREFUSED;
    if (dial->header_len == 0)
        return 0;
    socket_set_nodelay(dial->fd);
    return send(dial->fd, dial->header, dial->header_len, MSG_NOSIGNAL) < 0 ? errno : 0;
}

static uint64_t get_wait_timeout_ms(const struct dial *dial, uint64_t now_ms)
{
    uint64_t remaining_ms = dial->deadline_ms - now_ms;
    if (dial->fd >= 0)
        return remaining_ms;
    uint64_t interval_ms = max((now_ms - dial->started_ms) / POLL_AGE_DIVISOR, POLL_MIN_MS);
    return min(interval_ms, min(remaining_ms, POLL_MAX_MS));
}

static void on_event(evutil_socket_t fd, short events, void *user);

static void advance_dial(struct dial *dial, uint64_t now_ms)
{
    if (dial->fd < 0)
        dial->fd = source_address_connect(&dial->address, &dial->caller);
    int error_code = dial->fd < 0 ? errno : complete_connect(dial);
    if (error_code != EAGAIN || now_ms >= dial->deadline_ms) {
        finish_dial(dial, error_code == EAGAIN ? ETIMEDOUT : error_code);
        return;
    }
    struct timeval timeout = timeval_from_ms(get_wait_timeout_ms(dial, now_ms));
    event_assign(&dial->event, dial->base, dial->fd, dial->fd >= 0 ? EV_WRITE : 0, on_event, dial);
    dial->is_event_pending = event_add(&dial->event, &timeout) == 0;
    if (!dial->is_event_pending)
        finish_dial(dial, ENOMEM);
}

static void on_event(evutil_socket_t fd, short events, void *user)
{
    struct dial *dial = user;
    dial->is_event_pending = false;
    if (fd >= 0 && events == EV_TIMEOUT)
        finish_dial(dial, ETIMEDOUT);
    else
        advance_dial(dial, clock_now_ms());
}

void dial_start(struct event_base *base, const struct dial_params *params, dial_done_fn *on_done,
                void *user, struct dial **handle)
{
    struct dial *dial = *handle = malloc(sizeof *dial);
    if (dial == nullptr) {
        on_done(user, -1, ENOMEM);
        return;
    }
    uint64_t now_ms = clock_now_ms();
    *dial = (struct dial){
        .base = base,
        .on_done = on_done,
        .user = user,
        .handle = handle,
        .fd = -1,
        .address = *params->address,
        .caller = params->caller,
        .started_ms = now_ms,
        .deadline_ms = now_ms + params->timeout_ms,
        .header_len = min(params->header.remaining, PROXY_HEADER_MAX),
    };
    if (dial->header_len > 0)
        memcpy(dial->header, params->header.next, dial->header_len);
    advance_dial(dial, now_ms);
}
