#include "admin/drain_waiters.h"

#include "admin/query_string.h"
#include "admin/reply.h"
#include "base/clock.h"
#include "net/fd_limit.h"
#include "net/socket.h"

#include <event2/bufferevent.h>
#include <event2/event.h>
#include <event2/http.h>
#include <stdlib.h>
#include <string.h>

constexpr int HTTP_GATEWAY_TIMEOUT = 504;
constexpr uint64_t TIMEOUT_DEFAULT_S = 30;
constexpr int PARAMETER_MAX_S = 6 * 3600;
constexpr size_t WAITERS_MAX = 64;

/* Waiters may use half of the descriptors that FD_CLASS_ADMIN reserves, so that /healthz has some.
 */
constexpr size_t FD_LIMIT_DIVISOR = 64;

struct drain_query {
    uint64_t delay_s, timeout_s;
};

struct drain_waiter {
    struct list node;
    struct drain_waiters *set;
    struct evhttp_request *request;
    struct ip_port source; /* its port is 0 */
    struct drain_query query;
    struct event *event; /* the client's socket is readable, or the current phase's timer expires */
};

static bool parse_parameter(const char *key, const char *value, void *user, struct error *err)
{
    struct drain_query *query = user;
    bool is_delay = strcmp(key, "delay") == 0;
    if (!is_delay && strcmp(key, "timeout") != 0)
        return error_set(err, 0, "unknown parameter '%s'; expected delay or timeout", key);
    uint64_t *seconds = is_delay ? &query->delay_s : &query->timeout_s;
    if (!query_string_parse_seconds(key, value, seconds, err))
        return false;
    return *seconds <= PARAMETER_MAX_S ||
           error_set(err, 0, "%s must be at most %d seconds, not '%s'", key, PARAMETER_MAX_S,
                     value);
}

static struct drain_waiter *waiter_from_node(struct list *node)
{
    return container_of(node, struct drain_waiter, node);
}

/* Frees `waiter`. */
static void finish_waiter(struct drain_waiter *waiter, int code, const char *text)
{
    list_remove(&waiter->node);
    waiter->set->count--;
    event_free(waiter->event);
    reply_send_text(waiter->request, code, text);
    free(waiter);
}

static void on_waiter_event(evutil_socket_t, short events, void *user)
{
    struct drain_waiter *waiter = user;
    if ((events & EV_READ) != 0)
        finish_waiter(waiter, HTTP_BADREQUEST, "EOF or more input has followed the request\n");
    else if (waiter->set->phase == DRAIN_ACKNOWLEDGED)
        finish_waiter(waiter, HTTP_OK, "drained\n");
    else
        finish_waiter(waiter, HTTP_GATEWAY_TIMEOUT, "no drain has begun within the timeout\n");
}

/* DRAIN_STARTED needs no timer, because the server bounds its duration. May free `waiter`. */
static void arm_waiter(struct drain_waiter *waiter)
{
    enum drain_phase phase = waiter->set->phase;
    struct timeval timeout = timeval_from_ms(
        1000 * (phase == DRAIN_ACKNOWLEDGED ? waiter->query.delay_s : waiter->query.timeout_s));
    event_del(waiter->event); /* also cancels an expiry whose callback has not run yet */
    if (event_add(waiter->event, phase == DRAIN_STARTED ? nullptr : &timeout) != 0)
        finish_waiter(waiter, HTTP_INTERNAL, "cannot poll the connection\n");
}

static size_t count_waiters_from(const struct drain_waiters *set, const struct ip_port *source)
{
    size_t count = 0;
    list_for_each (node, &set->waiters)
        count += ip_port_equal(&waiter_from_node(node)->source, source);
    return count;
}

/* Evicts from the source with the most waiters, so that one client cannot evict another's only
 * request. Of those it evicts the oldest, so that abandoned requests cannot exclude a new one. */
static void evict_waiter(const struct drain_waiters *set)
{
    struct drain_waiter *selected = waiter_from_node(set->waiters.next);
    size_t max_count = 0;
    list_for_each (node, &set->waiters) {
        size_t count = count_waiters_from(set, &waiter_from_node(node)->source);
        if (count > max_count) {
            max_count = count;
            selected = waiter_from_node(node);
        }
    }
    finish_waiter(selected, HTTP_SERVUNAVAIL, "too many requests are waiting for the drain\n");
}

void drain_waiters_init(struct drain_waiters *set, struct event_base *base)
{
    *set = (struct drain_waiters){.base = base};
    list_init(&set->waiters);
}

void drain_waiters_deinit(struct drain_waiters *set)
{
    list_for_each_safe (node, &set->waiters)
        finish_waiter(waiter_from_node(node), HTTP_SERVUNAVAIL, "the proxy is exiting\n");
}

void drain_waiters_add(struct drain_waiters *set, struct evhttp_request *request)
{
    struct drain_query query = {.timeout_s = TIMEOUT_DEFAULT_S};
    struct error err;
    if (!query_string_parse(evhttp_uri_get_query(evhttp_request_get_evhttp_uri(request)),
                            parse_parameter, &query, &err)) {
        reply_send_error(request, HTTP_BADREQUEST, &err);
        return;
    }
    struct drain_waiter *waiter = malloc(sizeof *waiter);
    struct event *event = waiter != nullptr ? event_new(set->base, reply_get_fd(request), EV_READ,
                                                        on_waiter_event, waiter)
                                            : nullptr;
    if (event == nullptr) {
        reply_send_out_of_memory(request);
        free(waiter);
        return;
    }
    /* While evhttp does not read, its read timeout does not run. */
    bufferevent_disable(evhttp_connection_get_bufferevent(evhttp_request_get_connection(request)),
                        EV_READ);
    *waiter = (struct drain_waiter){.set = set, .request = request, .query = query, .event = event};
    struct address source = socket_get_remote_address(reply_get_fd(request));
    waiter->source = address_to_ip_port(&source);
    waiter->source.port = 0;
    list_append(&set->waiters, &waiter->node);
    set->count++;
    arm_waiter(waiter);
    if (set->count > 1 && set->count > min(WAITERS_MAX, fd_limit_get() / FD_LIMIT_DIVISOR))
        evict_waiter(set);
}

void drain_waiters_set_phase(struct drain_waiters *set, enum drain_phase phase)
{
    set->phase = phase;
    list_for_each_safe (node, &set->waiters)
        arm_waiter(waiter_from_node(node));
}
