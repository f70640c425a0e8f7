#include "stream/socket_conn.h"

#include "base/clock.h"
#include "net/socket.h"

#include <errno.h>
#include <event2/event.h>
#include <event2/event_struct.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <unistd.h>

/* A socket returns to POLL_MODE_LEVEL after this many reads to EAGAIN with no write blocked. */
constexpr int LEVEL_TRIGGER_AFTER_READS = 32;

/* Most half-closed connections close within this time, which saves re-registering them. */
constexpr int EOF_PAUSE_MS = 50;

/* A connection that closes within this time saves the system calls that enable keepalive. */
constexpr int KEEPALIVE_DELAY_MS = 250;

enum socket_poll_mode : uint8_t {
    POLL_MODE_NONE,
    /* The fast path: one recv() per event, since a short read means that the socket is drained. */
    POLL_MODE_LEVEL,
    /* While reading is paused or a write is blocked. It reports a reset without busy-looping. */
    POLL_MODE_EDGE,
    POLL_MODE_PAUSED, /* for EOF_PAUSE_MS after EOF */
    POLL_MODE_FAILED  /* the peer is dead, or libevent is out of memory: every call fails */
};

/* How a peer that disappears without FIN or RST is detected. */
enum liveness_state : uint8_t {
    LIVENESS_STATE_DISABLED,
    LIVENESS_STATE_DELAYED,   /* for KEEPALIVE_DELAY_MS after the start */
    LIVENESS_STATE_KEEPALIVE, /* TCP keepalive, which suffices until the next write */
    LIVENESS_STATE_WAIT_ACKS, /* the timer polls until all written data is acked */
    LIVENESS_STATE_WAIT_EOF,  /* a Unix socket: its peer cannot disappear without an EOF */
    LIVENESS_STATE_WAIT_CLOSE /* a Unix socket after EOF: the timer polls for a full close */
};

struct socket_conn {
    struct local_conn base;
    struct event event; /* also stores the descriptor */
    struct event liveness_timer;
    uint64_t bytes_read;
    enum socket_poll_mode poll_mode;
    enum liveness_state liveness_state;
    int error; /* with POLL_MODE_FAILED */
    struct liveness_settings liveness;
    bool eof_received;
    uint8_t unblocked_reads;
    uint8_t writes_until_nodelay; /* 0 once TCP_NODELAY is set */
    bool read_pending;            /* the owner has been notified of data that it has not read */
    bool write_blocked;           /* the owner waits for LOCAL_WRITABLE */
};

static void on_event(evutil_socket_t fd, short events, void *user);

static struct socket_conn *get_self(struct local_conn *conn)
{
    return container_of(conn, struct socket_conn, base);
}

static int get_fd(struct local_conn *conn)
{
    return get_self(conn)->event.ev_fd;
}

static void set_failed(struct socket_conn *self, int error)
{
    event_del(&self->event);
    self->poll_mode = POLL_MODE_FAILED;
    self->error = error;
    event_active(&self->event, EV_READ | EV_WRITE, 0);
}

static void set_poll_mode(struct socket_conn *self, enum socket_poll_mode mode)
{
    static const short flags[] = {
        [POLL_MODE_LEVEL] = EV_READ | EV_PERSIST,
        [POLL_MODE_EDGE] = EV_READ | EV_WRITE | EV_ET | EV_PERSIST,
        [POLL_MODE_PAUSED] = 0,
    };
    self->unblocked_reads = 0;
    if (mode == self->poll_mode || self->poll_mode == POLL_MODE_FAILED)
        return;
    if (self->poll_mode != POLL_MODE_NONE)
        event_del(&self->event);
    self->poll_mode = mode;

    struct timeval pause = timeval_from_ms(EOF_PAUSE_MS);
    event_assign(&self->event, self->event.ev_base, self->event.ev_fd, flags[mode], on_event, self);
    if (event_add(&self->event, mode == POLL_MODE_PAUSED ? &pause : nullptr) != 0)
        set_failed(self, ENOMEM);
}

static void schedule_liveness_check(struct socket_conn *self, enum liveness_state state,
                                    uint64_t timeout_ms)
{
    struct timeval timeout = timeval_from_ms(timeout_ms);
    self->liveness_state = state;
    if (evtimer_add(&self->liveness_timer, &timeout) != 0)
        set_failed(self, ENOMEM);
}

static void wait_for_acks(struct socket_conn *self)
{
    schedule_liveness_check(self, LIVENESS_STATE_WAIT_ACKS,
                            (uint64_t)self->liveness.interval_s * 1000 / LIVENESS_PROBE_COUNT_MIN);
}

/* Waits for several intervals, so that an owner that closes late is not reset. */
static void wait_for_close(struct socket_conn *self)
{
    schedule_liveness_check(
        self, LIVENESS_STATE_WAIT_CLOSE,
        liveness_get_timeout_ms(self->liveness.interval_s, LIVENESS_PROBE_COUNT_MIN));
}

static void check_unacked_writes(struct socket_conn *self)
{
    enum liveness liveness = liveness_check_writes(self->event.ev_fd, self->liveness);
    if (liveness == LIVENESS_DEAD)
        set_failed(self, ETIMEDOUT);
    else if (liveness == LIVENESS_PENDING)
        wait_for_acks(self);
    else
        self->liveness_state = LIVENESS_STATE_KEEPALIVE;
}

static void enable_keepalive(struct socket_conn *self)
{
    if (liveness_enable_keepalive(self->event.ev_fd, self->liveness))
        check_unacked_writes(self);
    else if (self->eof_received)
        wait_for_close(self);
    else
        self->liveness_state = LIVENESS_STATE_WAIT_EOF;
}

static void on_liveness_timer(evutil_socket_t, short, void *user)
{
    struct socket_conn *self = user;
    if (self->liveness_state == LIVENESS_STATE_DELAYED)
        enable_keepalive(self);
    else if (self->liveness_state == LIVENESS_STATE_WAIT_ACKS)
        check_unacked_writes(self);
    else if (liveness_is_peer_closed(self->event.ev_fd))
        set_failed(self, EPIPE);
    else
        wait_for_close(self);
}

static void on_event(evutil_socket_t, short events, void *user)
{
    struct socket_conn *self = user;
    if (self->poll_mode == POLL_MODE_PAUSED) {
        set_poll_mode(self, POLL_MODE_EDGE);
        return;
    }
    if (self->poll_mode == POLL_MODE_LEVEL && self->read_pending)
        set_poll_mode(self, POLL_MODE_EDGE);
    bool readable = (events & EV_READ) != 0;
    bool writable = (events & EV_WRITE) != 0;
    self->read_pending |= readable;
    self->write_blocked &= !writable;
    self->base.on_ready(self->base.user,
                        (readable ? LOCAL_READABLE : 0U) | (writable ? LOCAL_WRITABLE : 0U));
}

static bool socket_conn_start(struct local_conn *conn)
{
    struct socket_conn *self = get_self(conn);
    set_poll_mode(self, POLL_MODE_LEVEL);
    if (self->liveness.interval_s > 0)
        schedule_liveness_check(self, LIVENESS_STATE_DELAYED, KEEPALIVE_DELAY_MS);
    return self->poll_mode != POLL_MODE_FAILED;
}

static struct io_result get_error_result(const struct socket_conn *self)
{
    return (struct io_result){.status = IO_ERROR, .error = self->error};
}

static struct io_result handle_eof(struct socket_conn *self)
{
    self->eof_received = true;
    if (self->poll_mode == POLL_MODE_LEVEL)
        set_poll_mode(self, POLL_MODE_PAUSED);
    if (self->liveness_state == LIVENESS_STATE_WAIT_EOF)
        wait_for_close(self);
    return (struct io_result){.status = IO_EOF};
}

static struct io_result socket_conn_read(struct local_conn *conn, uint8_t *buffer, size_t len)
{
    struct socket_conn *self = get_self(conn);
    if (self->poll_mode == POLL_MODE_FAILED)
        return get_error_result(self);
    ssize_t received = recv(get_fd(conn), buffer, len, 0);
    if (received > 0) {
        self->bytes_read += (size_t)received;
        self->read_pending = (size_t)received == len || self->poll_mode != POLL_MODE_LEVEL;
        return (struct io_result){.len = (size_t)received,
                                  .status = self->read_pending ? IO_PROGRESS : IO_WOULD_BLOCK};
    }
    if (received == 0)
        return handle_eof(self);
    if (!socket_would_block())
        return (struct io_result){.status = IO_ERROR, .error = errno};

    self->read_pending = false;
    if (self->poll_mode == POLL_MODE_EDGE && !self->write_blocked &&
        ++self->unblocked_reads == LEVEL_TRIGGER_AFTER_READS)
        set_poll_mode(self, POLL_MODE_LEVEL);
    return (struct io_result){.status = IO_WOULD_BLOCK};
}

static struct io_result socket_conn_write(struct local_conn *conn, const struct iovec *iov,
                                          size_t count)
{
    struct socket_conn *self = get_self(conn);
    if (self->poll_mode == POLL_MODE_FAILED)
        return get_error_result(self);
    if (self->liveness_state == LIVENESS_STATE_KEEPALIVE)
        wait_for_acks(self);
    if (self->writes_until_nodelay == 1)
        socket_set_nodelay(get_fd(conn));
    if (self->writes_until_nodelay > 0)
        self->writes_until_nodelay--;
    struct msghdr message = {.msg_iov = (struct iovec *)iov, .msg_iovlen = count};
    /* send() is cheaper: the kernel need not copy in a msghdr and an iovec. */
    ssize_t sent = count == 1 ? send(get_fd(conn), iov->iov_base, iov->iov_len, MSG_NOSIGNAL)
                              : sendmsg(get_fd(conn), &message, MSG_NOSIGNAL);
    if (sent >= 0)
        return (struct io_result){.len = (size_t)sent, .status = IO_PROGRESS};
    if (!socket_would_block())
        return (struct io_result){.status = IO_ERROR, .error = errno};
    self->write_blocked = true;
    set_poll_mode(self, POLL_MODE_EDGE);
    return (struct io_result){.status = IO_WOULD_BLOCK};
}

static size_t socket_conn_get_unread_bytes(struct local_conn *conn)
{
    int bytes = 0;
    return ioctl(get_fd(conn), FIONREAD, &bytes) == 0 ? (size_t)bytes : 0;
}

static size_t socket_conn_get_undelivered_bytes(struct local_conn *conn)
{
    return get_self(conn)->poll_mode == POLL_MODE_FAILED ? 0
                                                         : socket_get_unacked_bytes(get_fd(conn));
}

static int socket_conn_pop_error(struct local_conn *conn)
{
    return get_self(conn)->poll_mode == POLL_MODE_FAILED ? get_self(conn)->error
                                                         : socket_get_error(get_fd(conn));
}

static bool socket_conn_is_peer_closed(struct local_conn *conn)
{
    return liveness_is_peer_closed(get_fd(conn));
}

static void socket_conn_shutdown_write(struct local_conn *conn, bool is_final)
{
    if (is_final)
        socket_set_reset_on_close(get_fd(conn), false);
    shutdown(get_fd(conn), SHUT_WR);
    if (get_self(conn)->liveness_state == LIVENESS_STATE_KEEPALIVE)
        wait_for_acks(get_self(conn));
}

static void socket_conn_close(struct local_conn *conn, bool graceful)
{
    struct socket_conn *self = get_self(conn);
    if (graceful)
        socket_set_reset_on_close(get_fd(conn), false);
    event_del(&self->event);
    event_del(&self->liveness_timer);
    close(get_fd(conn));
    free(self);
}

struct local_conn *socket_conn_new(struct loop *loop, int fd, struct liveness_settings liveness)
{
    static const struct local_conn_ops ops = {
        .start = socket_conn_start,
        .read = socket_conn_read,
        .write = socket_conn_write,
        .get_unread_bytes = socket_conn_get_unread_bytes,
        .get_undelivered_bytes = socket_conn_get_undelivered_bytes,
        .pop_error = socket_conn_pop_error,
        .is_peer_closed = socket_conn_is_peer_closed,
        .shutdown_write = socket_conn_shutdown_write,
        .close = socket_conn_close,
    };
    struct socket_conn *self = malloc(sizeof *self);
    if (self == nullptr) {
        close(fd);
        return nullptr;
    }
    *self = (struct socket_conn){.base.ops = &ops, .liveness = liveness};
    event_assign(&self->event, loop->base, fd, 0, on_event, self);
    evtimer_assign(&self->liveness_timer, loop->base, on_liveness_timer, self);
    return &self->base;
}

void socket_conn_defer_nodelay(struct local_conn *conn)
{
    get_self(conn)->writes_until_nodelay = 2;
}

uint64_t socket_conn_get_bytes_read(struct local_conn *conn)
{
    return get_self(conn)->bytes_read;
}
