#include "net/listener.h"

#include "base/clock.h"
#include "base/log.h"
#include "net/socket.h"

#include <errno.h>
#include <event2/event.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

constexpr int ACCEPTS_PER_ITERATION = 64;
constexpr int ACCEPT_BACKOFF_MS = 100;

struct listener {
    int fd;
    enum fd_class fd_class;
    struct event *readable, *backoff_timer;
    listener_accept_fn *on_accept;
    void *user;
    /* An accepted connection whose number is too high for `fd_class`, or -1. It is delivered once
     * it can be duplicated to a lower one. */
    int pending_fd;
    struct address pending_source;
    bool paused;
    struct listener *next; /* from listener_add_socket(), or nullptr */
};

/* No listener accepts while one of its class has a pending connection, which limits those to one
 * per thread. */
static atomic_uint pending_counts[FD_CLASS_COUNT];

static void start_backoff(struct listener *listener)
{
    struct timeval delay = timeval_from_ms(ACCEPT_BACKOFF_MS);
    event_del(listener->readable);
    event_add(listener->backoff_timer, &delay);
}

static void warn_and_back_off(struct listener *listener, int code)
{
    static thread_local struct log_limit log_limit;
    struct error err;
    error_set(&err, code, "cannot accept a connection");
    if (code == EMFILE)
        error_add_hint(&err, "raise the limit on open files (ulimit -n), or lower max_streams");
    log_limited(&log_limit, "%s", err.text);
    start_backoff(listener);
}

static int pop_pending_connection(struct listener *listener)
{
    int client_fd = listener->pending_fd;
    listener->pending_fd = -1;
    pending_counts[listener->fd_class]--;
    return client_fd;
}

static void resume_accepting(struct listener *listener)
{
    if (!listener->paused && event_add(listener->readable, nullptr) != 0)
        start_backoff(listener);
}

static void on_backoff_expired(evutil_socket_t, short, void *user)
{
    struct listener *listener = user;
    if (listener->pending_fd < 0) {
        resume_accepting(listener);
        return;
    }
    /* Back off even on success, so that other listeners can deliver their connections first. */
    start_backoff(listener);
    int client_fd = fd_limit_dup(listener->pending_fd, listener->fd_class);
    if (client_fd < 0)
        return;
    close(pop_pending_connection(listener));
    listener->on_accept(listener->user, client_fd, &listener->pending_source);
}

/* Returns false if the caller should stop accepting in this iteration. */
static bool accept_connection(struct listener *listener)
{
    if (pending_counts[listener->fd_class] > 0) {
        start_backoff(listener);
        return false;
    }
    struct address source = {};
    socklen_t len = sizeof source;
    int client_fd = accept4(listener->fd, &source.any, &len, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (client_fd < 0) {
        if (errno == ECONNABORTED)
            return true;
        if (!socket_would_block())
            warn_and_back_off(listener, errno);
        return false;
    }
    if (source.any.sa_family == AF_UNIX)
        socket_set_oob_inline(client_fd);
    address_unmap(&source);
    if (!fd_limit_allows(client_fd, listener->fd_class)) {
        listener->pending_fd = client_fd;
        listener->pending_source = source;
        pending_counts[listener->fd_class]++;
        warn_and_back_off(listener, EMFILE);
        return false;
    }
    listener->on_accept(listener->user, client_fd, &source);
    return true;
}

static void on_readable(evutil_socket_t, short, void *user)
{
    struct listener *listener = user;
    for (int i = 0; i < ACCEPTS_PER_ITERATION && !listener->paused; i++)
        if (!accept_connection(listener))
            return;
}

struct listener *listener_new(struct event_base *base, int fd, enum fd_class fd_class,
                              listener_accept_fn *on_accept, void *user)
{
    struct listener *listener = malloc(sizeof *listener);
    if (listener == nullptr) {
        close(fd);
        return nullptr;
    }
    *listener = (struct listener){
        .fd = fd, .fd_class = fd_class, .on_accept = on_accept, .user = user, .pending_fd = -1};
    listener->readable = event_new(base, fd, EV_READ | EV_PERSIST, on_readable, listener);
    listener->backoff_timer = evtimer_new(base, on_backoff_expired, listener);
    if (listener->readable != nullptr && listener->backoff_timer != nullptr &&
        event_add(listener->readable, nullptr) == 0)
        return listener;
    listener_free(listener);
    return nullptr;
}

bool listener_add_socket(struct listener *listener, int fd)
{
    struct listener *added = listener_new(event_get_base(listener->readable), fd,
                                          listener->fd_class, listener->on_accept, listener->user);
    if (added == nullptr)
        return false;
    if (listener->paused)
        listener_pause(added);
    added->next = listener->next;
    listener->next = added;
    return true;
}

int listener_get_fd(const struct listener *listener)
{
    return listener->fd;
}

void listener_deliver_pending(struct listener *listener)
{
    for (; listener != nullptr; listener = listener->next)
        if (listener->pending_fd >= 0)
            listener->on_accept(listener->user, pop_pending_connection(listener),
                                &listener->pending_source);
}

void listener_free(struct listener *listener)
{
    while (listener != nullptr) {
        struct listener *next = listener->next;
        if (listener->readable != nullptr)
            event_free(listener->readable);
        if (listener->backoff_timer != nullptr)
            event_free(listener->backoff_timer);
        if (listener->pending_fd >= 0)
            close(pop_pending_connection(listener));
        close(listener->fd);
        free(listener);
        listener = next;
    }
}

void listener_pause(struct listener *listener)
{
    for (; listener != nullptr; listener = listener->next) {
        listener->paused = true;
        event_del(listener->readable);
    }
}

void listener_resume(struct listener *listener)
{
    for (; listener != nullptr; listener = listener->next) {
        listener->paused = false;
        resume_accepting(listener);
    }
}
