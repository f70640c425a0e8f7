/* evhttp restarts its timeout at each byte and does not limit pipelined input. So this file gives
 * a client REQUEST_TIMEOUT_MS for its first byte, as long again for the whole request, and
 * INPUT_MAX buffered bytes. */
#include "admin/admin_limits.h"

#include "base/clock.h"
#include "net/fd_limit.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <event2/http.h>
#include <event2/listener.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

constexpr int REQUEST_TIMEOUT_MS = 5000;
constexpr size_t HEADERS_MAX = KIB(8);
constexpr size_t BODY_MAX = KIB(1);
constexpr size_t INPUT_MAX = KIB(64);
constexpr int ACCEPT_BACKOFF_MS = 100;

static struct {
    /* Indexed by descriptor. evhttp reports no close, so a reused descriptor overwrites its entry.
     */
    uint64_t *deadlines_ms;
    size_t deadline_count;
    struct event *backoff_timer;
} limits;

static bool set_deadline(size_t fd, uint64_t deadline_ms)
{
    if (fd >= limits.deadline_count) {
        size_t count = 2 * (fd + 1);
        uint64_t *grown = reallocarray(limits.deadlines_ms, count, sizeof *grown);
        if (grown == nullptr)
            return false;
        limits.deadlines_ms = grown;
        limits.deadline_count = count;
    }
    limits.deadlines_ms[fd] = deadline_ms;
    return true;
}

/* evhttp then reads EOF and frees the connection. */
static void abort_connection(struct bufferevent *client)
{
    shutdown(bufferevent_getfd(client), SHUT_RDWR);
}

static void on_more_input(struct evbuffer *input, const struct evbuffer_cb_info *info, void *client)
{
    if (info->n_added == 0)
        return;
    uint64_t now_ms = clock_now_ms();
    uint64_t deadline_ms = limits.deadlines_ms[bufferevent_getfd(client)];
    if (now_ms >= deadline_ms || evbuffer_get_length(input) > INPUT_MAX) {
        abort_connection(client);
        return;
    }
    struct timeval read_timeout = timeval_from_ms(deadline_ms - now_ms);
    struct timeval write_timeout = timeval_from_ms(REQUEST_TIMEOUT_MS);
    bufferevent_set_timeouts(client, &read_timeout, &write_timeout);
}

static void on_first_input(struct evbuffer *input, const struct evbuffer_cb_info *, void *client)
{
    evbuffer_remove_cb(input, on_first_input, client);
    if (!set_deadline((size_t)bufferevent_getfd(client), clock_now_ms() + REQUEST_TIMEOUT_MS)) {
        abort_connection(client);
        return;
    }
    if (evbuffer_add_cb(input, on_more_input, client) == nullptr)
        abort_connection(client);
}

static bool has_free_descriptor(struct evconnlistener *listener)
{
    int fd = fd_limit_dup(evconnlistener_get_fd(listener), FD_CLASS_ADMIN);
    if (fd >= 0)
        close(fd);
    return fd >= 0;
}

static void pause_accepting(struct evconnlistener *listener)
{
    struct timeval backoff = timeval_from_ms(ACCEPT_BACKOFF_MS);
    evconnlistener_disable(listener);
    evtimer_add(limits.backoff_timer, &backoff);
}

static void on_backoff_timer(evutil_socket_t, short, void *listener)
{
    if (has_free_descriptor(listener))
        evconnlistener_enable(listener);
    else
        pause_accepting(listener);
}

/* Without a backoff, the listener would spin while the process is out of descriptors. */
static void on_accept_error(struct evconnlistener *listener, void *)
{
    pause_accepting(listener);
}

/* evhttp sets the descriptor later. Since libevent 2.2, it needs BEV_OPT_CLOSE_ON_FREE. */
static struct bufferevent *create_client(struct event_base *base, void *listener)
{
    if (!has_free_descriptor(listener))
        pause_accepting(listener);
    struct bufferevent *client = bufferevent_socket_new(base, -1, BEV_OPT_CLOSE_ON_FREE);
    if (client != nullptr)
        evbuffer_add_cb(bufferevent_get_input(client), on_first_input, client);
    return client;
}

bool admin_limits_init(struct evhttp *http, struct evhttp_bound_socket *bound_socket)
{
    struct evconnlistener *listener = evhttp_bound_socket_get_listener(bound_socket);
    struct timeval timeout = timeval_from_ms(REQUEST_TIMEOUT_MS);
    evconnlistener_set_error_cb(listener, on_accept_error);
    evhttp_set_timeout_tv(http, &timeout);
    evhttp_set_max_headers_size(http, HEADERS_MAX);
    evhttp_set_max_body_size(http, BODY_MAX);
    evhttp_set_bevcb(http, create_client, listener);
    limits.backoff_timer =
        evtimer_new(evconnlistener_get_base(listener), on_backoff_timer, listener);
    return limits.backoff_timer != nullptr;
}

void admin_limits_cancel_backoff(void)
{
    evtimer_del(limits.backoff_timer);
}

void admin_limits_deinit(void)
{
    if (limits.backoff_timer != nullptr)
        event_free(limits.backoff_timer);
    free(limits.deadlines_ms);
    limits.backoff_timer = nullptr;
    limits.deadlines_ms = nullptr;
    limits.deadline_count = 0;
}
