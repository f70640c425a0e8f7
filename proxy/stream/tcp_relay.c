#include "stream/tcp_relay.h"

#include "base/clock.h"
#include "base/queue.h"
#include "stream/idle_timer.h"
#include "stream/stream_report.h"
#include "stream/throttle.h"

#include <errno.h>
#include <event2/event.h>
#include <event2/event_struct.h>
#include <stdlib.h>

constexpr int WRITE_IOV_MAX = 32;

/* Lingering: a reset is forwarded only after the data that preceded it, unless that data makes no
 * progress for this long. The reset comes from the application or from the stream. */
constexpr int LOCAL_RESET_TIMEOUT_MS = 1000;
constexpr int STREAM_RESET_TIMEOUT_MS = 2000;
constexpr int LINGER_POLL_MS = 10;
constexpr int UNBOUNDED_LINGER_POLL_MS = 500;

constexpr int CLOSED_CHECKS_MAX = 128;

/* The direction from the local connection to the stream. */
enum relay_read_state : uint8_t {
    READ_WAITING_FOR_DATA,
    READ_SCHEDULED,    /* waits for on_payload_request */
    READ_FLOW_BLOCKED, /* by the stream's window or the rate limit */
    READ_EOF
};

/* The direction from the stream to the local connection. */
enum relay_write_state : uint8_t {
    WRITE_OPEN,
    WRITE_SHUTDOWN_PENDING, /* FIN follows `output` */
    WRITE_SHUT_DOWN
};

/* Allocated only while lingering. */
struct relay_linger {
    struct event timer;
    uint64_t progress, progress_at_ms; /* the byte count last seen, and when it changed */
};

struct tcp_relay {
    struct mux_stream stream;
    struct stream_info info;
    struct local_conn *conn;       /* nullptr until attached */
    void (*on_cancel)(void *user); /* see tcp_relay_wait_for_conn(); or nullptr */
    void (*on_accept)(void *user); /* see tcp_relay_notify_accept(); or nullptr */
    void *user;
    struct queue output; /* not yet written to `conn` */
    struct throttle *throttles[2];
    struct relay_linger *linger;          /* or nullptr */
    struct stream_idle_timer *idle_timer; /* or nullptr */
    int local_error; /* saved, since the system call that reports it also clears it */
    enum relay_read_state read_state;
    enum relay_write_state write_state;
    bool stream_reset;
    bool output_lost; /* `conn` failed before all data for it was written */
};

static const struct mux_reset local_reset = {.reason = MUX_LOCAL_RESET};

static struct tcp_relay *tcp_relay_from_stream(struct mux_stream *stream)
{
    return container_of(stream, struct tcp_relay, stream);
}

/* Whether the stream has sent all of the local connection's data, and its EOF. */
static bool is_input_forwarded(const struct tcp_relay *relay)
{
    return relay->read_state == READ_EOF && !relay->stream.is_resending;
}

static void destroy_relay(struct tcp_relay *relay, const struct mux_reset *reset)
{
    stream_report_log_close(&relay->info);
    if (relay->on_cancel != nullptr)
        relay->on_cancel(relay->user);
    mux_stream_close(&relay->stream, reset);
    local_conn_abort(relay->conn);
    if (relay->linger != nullptr)
        event_del(&relay->linger->timer);
    free(relay->linger);
    stream_idle_timer_free(relay->idle_timer);
    queue_clear(&relay->output);
    throttle_free(relay->throttles[RATE_IN]);
    throttle_free(relay->throttles[RATE_OUT]);
    stream_info_deinit(&relay->info);
    free(relay);
}

void tcp_relay_abort(struct tcp_relay *relay, const struct mux_reset *reset)
{
    stream_info_record_failure(&relay->info, reset);
    destroy_relay(relay, reset);
}

static void abort_by_operator(struct stream_info *info, const struct mux_reset *reset)
{
    tcp_relay_abort(container_of(info, struct tcp_relay, info), reset);
}

static void get_io_state(const struct stream_info *info, struct stream_io_state *state)
{
    const struct tcp_relay *relay = container_of(info, struct tcp_relay, info);
    state->stream = &relay->stream;
    state->peer = relay->stream.peer;
    state->conn = relay->conn;
    state->unconnected = relay->conn == nullptr;
    state->throttled = throttle_is_blocked(relay->throttles[RATE_IN]) ||
                       throttle_is_blocked(relay->throttles[RATE_OUT]);
    state->local_blocked = relay->output.len > 0;
    state->remote_blocked = relay->local_error != 0;
    state->local_eof = relay->read_state == READ_EOF;
    state->remote_eof = relay->write_state != WRITE_OPEN;
}

static const struct stream_info_ops tcp_relay_info_ops = {.get_io_state = get_io_state,
                                                          .abort = abort_by_operator};

/* Returns nullptr if `node` belongs to an HTTP/2 call. */
static struct tcp_relay *tcp_relay_from_node(struct list *node)
{
    struct stream_info *info = container_of(node, struct stream_info, node);
    return info->ops == &tcp_relay_info_ops ? container_of(info, struct tcp_relay, info) : nullptr;
}

void tcp_relay_abort_all(struct worker_context *context, const struct mux_reset *reset)
{
    stream_registry_rewind(&context->registry, STREAM_ITERATOR_SHUTDOWN);
    for (struct list *node; (node = stream_registry_get_next(&context->registry,
                                                             STREAM_ITERATOR_SHUTDOWN)) != nullptr;)
        if (tcp_relay_from_node(node) != nullptr)
            tcp_relay_abort(tcp_relay_from_node(node), reset);
}

void tcp_relay_abort_closed(struct worker_context *context)
{
    struct stream_registry *registry = &context->registry;
    if (stream_registry_is_at_end(registry, STREAM_ITERATOR_SHUTDOWN))
        stream_registry_rewind(registry, STREAM_ITERATOR_SHUTDOWN);
    for (unsigned i = 0;
         i < CLOSED_CHECKS_MAX && !stream_registry_is_at_end(registry, STREAM_ITERATOR_SHUTDOWN);
         i++) {
        struct tcp_relay *relay =
            tcp_relay_from_node(stream_registry_get_next(registry, STREAM_ITERATOR_SHUTDOWN));
        /* Until a peer accepts the stream, aborting it would lose the data kept for a retry. */
        if (relay != nullptr && is_input_forwarded(relay) && relay->stream.retry == nullptr &&
            local_conn_is_peer_closed(relay->conn))
            tcp_relay_abort(relay, &local_reset);
    }
}

static void abort_with_errno(struct tcp_relay *relay, int error)
{
    tcp_relay_abort(relay, error == ENOMEM ? &mux_out_of_memory : &local_reset);
}

static void schedule_read(struct tcp_relay *relay)
{
    relay->read_state = READ_SCHEDULED;
    mux_stream_schedule(&relay->stream);
}

/* A sender that closed gracefully considers its data delivered, so the data waits for its reader
 * with no timeout. The exception is a reader that writes: it may be blocked on us, and a direct
 * connection would have reset it. */
static bool lingers_without_timeout(struct tcp_relay *relay)
{
    if (!relay->stream_reset)
        return relay->local_error == EPIPE && !relay->output_lost;
    return relay->write_state != WRITE_OPEN &&
           (relay->conn == nullptr || local_conn_get_unread_bytes(relay->conn) == 0);
}

static size_t get_undelivered_bytes(struct tcp_relay *relay)
{
    return relay->output.len +
           (relay->conn != nullptr ? local_conn_get_undelivered_bytes(relay->conn) : 0);
}

/* This and every bool function below return false if they have freed `relay`. */
static bool schedule_linger_poll(struct tcp_relay *relay, uint64_t timeout_ms)
{
    struct timeval timeout = timeval_from_ms(timeout_ms);
    if (relay->linger != nullptr && evtimer_add(&relay->linger->timer, &timeout) == 0)
        return true;
    tcp_relay_abort(relay, &mux_out_of_memory);
    return false;
}

/* Aborts `relay` once the data before the reset is delivered, or has timed out. */
static bool poll_linger(struct tcp_relay *relay)
{
    struct relay_linger *linger = relay->linger;
    uint64_t progress = relay->stream_reset ? get_undelivered_bytes(relay) : relay->stream.sent;
    bool delivered = relay->stream_reset && progress == 0;
    bool is_unbounded = !delivered && lingers_without_timeout(relay);
    uint64_t now_ms = clock_now_ms();
    if (is_unbounded || progress != linger->progress) {
        linger->progress = progress;
        linger->progress_at_ms = now_ms;
    }
    uint64_t timeout_ms = relay->stream_reset ? STREAM_RESET_TIMEOUT_MS : LOCAL_RESET_TIMEOUT_MS;
    if (!delivered && now_ms - linger->progress_at_ms < timeout_ms)
        return schedule_linger_poll(relay,
                                    is_unbounded ? UNBOUNDED_LINGER_POLL_MS : LINGER_POLL_MS);
    tcp_relay_abort(relay, &local_reset);
    return false;
}

static void on_linger_timer(evutil_socket_t, short, void *user)
{
    poll_linger(user);
}

static bool start_lingering(struct tcp_relay *relay)
{
    if (relay->linger == nullptr) {
        relay->linger = calloc(1, sizeof *relay->linger);
        if (relay->linger != nullptr)
            evtimer_assign(&relay->linger->timer, relay->info.account->context->loop->base,
                           on_linger_timer, relay);
    }
    if (relay->linger != nullptr)
        relay->linger->progress_at_ms = clock_now_ms();
    return schedule_linger_poll(relay, LINGER_POLL_MS);
}

/* Data that the application sent before the failure is still forwarded: it is often an error
 * message. */
static bool on_local_failure(struct tcp_relay *relay, int error)
{
    relay->local_error = error;
    relay->output_lost |= relay->output.len > 0;
    queue_clear(&relay->output);
    if (is_input_forwarded(relay) || relay->stream_reset ||
        !mux_stream_is_attached(&relay->stream)) {
        abort_with_errno(relay, error);
        return false;
    }
    if (relay->read_state != READ_EOF)
        schedule_read(relay);
    return start_lingering(relay);
}

static bool close_if_done(struct tcp_relay *relay)
{
    if (relay->write_state == WRITE_OPEN || relay->output.len > 0)
        return true;
    if (is_input_forwarded(relay) && !relay->stream_reset) {
        local_conn_close(relay->conn);
        relay->conn = nullptr;
        destroy_relay(relay, nullptr);
        return false;
    }
    if (relay->write_state == WRITE_SHUTDOWN_PENDING)
        local_conn_shutdown_write(relay->conn, false);
    relay->write_state = WRITE_SHUT_DOWN;
    return true;
}

/* The window reopens only by `freed_bytes`, so that it bounds the memory of `output`. */
static void record_write(struct tcp_relay *relay, size_t len, size_t freed_bytes)
{
    throttle_consume(relay->throttles[RATE_OUT], len);
    stream_info_add_bytes_out(&relay->info, len);
    mux_stream_mark_consumed(&relay->stream, freed_bytes);
}

static bool write_output(struct tcp_relay *relay);

static void resume_writing(void *user)
{
    write_output(user);
}

static bool write_output(struct tcp_relay *relay)
{
    while (relay->output.len > 0) {
        struct iovec iov[WRITE_IOV_MAX];
        size_t allowed = throttle_reserve(&relay->throttles[RATE_OUT], relay->info.account,
                                          RATE_OUT, relay->output.len, resume_writing, relay);
        if (allowed == 0)
            return true;
        size_t count = queue_peek(&relay->output, iov, WRITE_IOV_MAX, allowed);
        struct io_result io = local_conn_write(relay->conn, iov, count);
        if (io.status == IO_ERROR)
            return on_local_failure(relay, io.error);
        record_write(relay, io.len, queue_drop(&relay->output, io.len));
        if (io.status == IO_WOULD_BLOCK && relay->output.len > 0)
            return true;
    }
    return close_if_done(relay);
}

static void on_reset(struct mux_stream *stream, const struct mux_reset *reset)
{
    struct tcp_relay *relay = tcp_relay_from_stream(stream);
    if (reset->reason == MUX_OPERATOR) { /* an operator's abort does not linger */
        tcp_relay_abort(relay, reset);
        return;
    }
    stream_info_record_failure(&relay->info, reset);
    relay->stream_reset = true;
    if (relay->conn == nullptr && relay->on_cancel == nullptr)
        return;
    if (start_lingering(relay))
        poll_linger(relay);
}

/* Queues data that `conn` did not accept, in pieces that are freed separately, so that a slow
 * reader reopens the window gradually. Also returns false if `relay` was reset but not yet freed.
 */
static bool buffer_output(struct tcp_relay *relay, const uint8_t *data, size_t len)
{
    size_t piece_bytes = max(relay->stream.window.size / 4, MUX_MIN_WINDOW);
    for (size_t offset = 0; offset < len; offset += piece_bytes) {
        if (queue_push(&relay->output, data + offset, min(piece_bytes, len - offset)))
            continue;
        mux_stream_close(&relay->stream, &mux_out_of_memory);
        on_reset(&relay->stream, &mux_out_of_memory);
        return false;
    }
    return true;
}

static void on_data(struct mux_stream *stream, const uint8_t *data, size_t len, bool fin)
{
    struct tcp_relay *relay = tcp_relay_from_stream(stream);
    if (relay->local_error != 0 || relay->stream_reset) {
        relay->output_lost |= len > 0;
        return;
    }
    bool can_write_directly = relay->conn != nullptr && relay->output.len == 0;
    if (can_write_directly && len > 0 && relay->info.account->rate_limit == nullptr) {
        struct io_result io = local_conn_write(relay->conn, &(struct iovec){(void *)data, len}, 1);
        if (io.status == IO_ERROR) {
            relay->output_lost = true;
            on_local_failure(relay, io.error);
            return;
        }
        record_write(relay, io.len, io.len);
        data += io.len;
        len -= io.len;
    }
    if (len > 0 && !buffer_output(relay, data, len))
        return;
    if (fin)
        relay->write_state = WRITE_SHUTDOWN_PENDING;
    if (can_write_directly && (len > 0 || fin))
        write_output(relay);
}

static void resume_reading(void *user)
{
    struct tcp_relay *relay = user;
    if (relay->read_state != READ_EOF)
        schedule_read(relay);
}

static size_t get_read_limit(struct tcp_relay *relay, size_t window)
{
    struct account *account = relay->info.account;
    if (account->rate_limit == nullptr)
        return window;
    size_t unread = local_conn_get_unread_bytes(relay->conn);
    if (unread == 0) /* detect EOF without a reservation; rarely, this reads one new byte */
        return min(window, 1);
    return throttle_reserve(&relay->throttles[RATE_IN], account, RATE_IN, min(window, unread),
                            resume_reading, relay);
}

/* EPIPE means that the application closed gracefully before rejecting our data, so send FIN. */
static void on_local_eof(struct tcp_relay *relay, struct mux_payload_request *request, int error)
{
    error = relay->local_error != 0 ? relay->local_error : error;
    request->fin = error == 0 || error == EPIPE;
    relay->read_state = READ_EOF;
    if (error != 0)
        abort_with_errno(relay, error);
    else
        close_if_done(relay);
}

static void on_payload_request(struct mux_stream *stream, struct mux_payload_request *request)
{
    struct tcp_relay *relay = tcp_relay_from_stream(stream);
    size_t allowed = get_read_limit(relay, request->data_capacity);
    if (allowed == 0) {
        relay->read_state = READ_FLOW_BLOCKED;
        request->has_more = request->data_capacity == 0;
        return;
    }

    struct io_result io = local_conn_read(relay->conn, request->buffer, allowed);
    if (io.status == IO_EOF || io.status == IO_ERROR) {
        on_local_eof(relay, request, io.error);
        return;
    }
    request->len = io.len;
    request->has_more = io.status == IO_PROGRESS;
    relay->read_state = request->has_more ? READ_SCHEDULED : READ_WAITING_FOR_DATA;
    throttle_consume(relay->throttles[RATE_IN], io.len);
    stream_info_add_bytes_in(&relay->info, io.len);
}

static void on_resent(struct mux_stream *stream)
{
    struct tcp_relay *relay = tcp_relay_from_stream(stream);
    if (relay->read_state != READ_EOF)
        return;
    if (relay->local_error != 0)
        abort_with_errno(relay, relay->local_error);
    else
        close_if_done(relay);
}

static void on_accepted(struct mux_stream *stream)
{
    const struct tcp_relay *relay = tcp_relay_from_stream(stream);
    if (relay->on_accept != nullptr)
        relay->on_accept(relay->user);
}

/* For when no read is scheduled that would detect a reset. */
static void check_for_reset(struct tcp_relay *relay)
{
    int error = relay->local_error == 0 ? local_conn_pop_error(relay->conn) : 0;
    if (error != 0)
        on_local_failure(relay, error);
}

static void on_ready(void *user, unsigned readiness)
{
    struct tcp_relay *relay = user;
    if ((readiness & LOCAL_WRITABLE) != 0 && relay->output.len > 0 && !write_output(relay))
        return;
    if (relay->linger != nullptr && !poll_linger(relay))
        return;
    if ((readiness & LOCAL_READABLE) == 0 || relay->stream_reset)
        return;
    if (relay->read_state == READ_WAITING_FOR_DATA)
        schedule_read(relay);
    else if (relay->read_state != READ_SCHEDULED || relay->stream.is_resending ||
             !mux_stream_is_attached(&relay->stream))
        check_for_reset(relay);
}

static void on_idle(void *user)
{
    tcp_relay_abort(user, &stream_idle_reset);
}

struct tcp_relay *tcp_relay_new(struct account *account, struct mux_reset *rejection)
{
    static const struct mux_stream_events events = {.on_payload_request = on_payload_request,
                                                    .on_data = on_data,
                                                    .on_reset = on_reset,
                                                    .on_resent = on_resent,
                                                    .on_accepted = on_accepted};
    struct tcp_relay *relay = calloc(1, sizeof *relay);
    if (relay == nullptr) {
        *rejection = mux_out_of_memory;
        account_record_reset(account, rejection);
        return nullptr;
    }
    if (!stream_info_init(&relay->info, account, &tcp_relay_info_ops, rejection)) {
        free(relay);
        return nullptr;
    }
    mux_stream_init(&relay->stream, &events);
    relay->stream.global_id = stream_registry_generate_id(&account->context->registry);
    if (stream_idle_timer_start(&relay->info, on_idle, relay, &relay->idle_timer))
        return relay;
    *rejection = mux_out_of_memory;
    tcp_relay_abort(relay, rejection);
    return nullptr;
}

void tcp_relay_wait_for_conn(struct tcp_relay *relay, void (*on_cancel)(void *user), void *user)
{
    relay->on_cancel = on_cancel;
    relay->user = user;
}

void tcp_relay_notify_accept(struct tcp_relay *relay, void (*on_accept)(void *user))
{
    relay->on_accept = on_accept;
}

struct mux_stream *tcp_relay_get_stream(struct tcp_relay *relay)
{
    return &relay->stream;
}

struct stream_info *tcp_relay_get_info(struct tcp_relay *relay)
{
    return &relay->info;
}

bool tcp_relay_attach_conn(struct tcp_relay *relay, struct local_conn *conn, bool readable)
{
    relay->conn = conn;
    relay->on_cancel = nullptr;
    if (conn == nullptr || !local_conn_start(conn, on_ready, relay)) {
        tcp_relay_abort(relay, &mux_out_of_memory);
        return false;
    }
    relay->info.source_port = local_conn_get_info(conn).source_port;
    if (!relay->stream_reset) {
        if (readable)
            schedule_read(relay);
        return write_output(relay);
    }
    if (!start_lingering(relay) || !write_output(relay))
        return false;
    return poll_linger(relay);
}
