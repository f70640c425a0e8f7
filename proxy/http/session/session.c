/* http/session/session.c: I/O between a local_conn and a codec, and the connection's shutdown. */
#include "http/session/session.h"

#include "base/clock.h"
#include "http/session/backend_monitor.h"
#include "http/session/codec.h"
#include "http/session/keepalive.h"

#include <errno.h>
#include <event2/event.h>
#include <stdlib.h>

constexpr size_t READ_SIZE = KIB(64);
constexpr int BURST_CALLS = 8;
/* One task starts or ends at most this many, so that other traffic is not delayed. */
constexpr int CALLS_PER_TASK = 64;
constexpr size_t WRITE_BATCH = KIB(128);
constexpr size_t SMALL_WRITE_BATCH = KIB(16);
/* The size of a read and of a write batch once memory is exhausted. */
constexpr size_t EXHAUSTED_IO_SIZE = KIB(2);
constexpr size_t RETAINED_BUFFER_MAX = KIB(32);

/* DATA of this length is written without a copy. On a socket, each such write is a system call. */
constexpr size_t DIRECT_RING_WRITE_MIN = KIB(8);
constexpr size_t DIRECT_SOCKET_WRITE_MIN = H2_PUT_DATA_MAX;

/* For a client to ack the first GOAWAY's PING, and for the peer to close after our FIN. */
constexpr int GOAWAY_TIMEOUT_MS = 1000;
constexpr int CLOSE_TIMEOUT_MS = 2000;

/* How often a backend connection that is not read checks the memory again. */
constexpr int MEMORY_POLL_MS = 50;

/* The ping timeout is http2_ping, clamped to this range. An otherwise busy gRPC client reads its
 * socket every 5 s, and gRPC's own keepalive timeout is 20 s. */
constexpr int PING_TIMEOUT_MIN_MS = 10000;
constexpr int PING_TIMEOUT_MAX_MS = 20000;

/* An estimate for the local_conn, the timers and the owner's state. */
constexpr size_t UNCOUNTED_BYTES = KIB(2);

enum h2_write_state {
    WRITE_OPEN,
    WRITE_BLOCKED,
    WRITE_SHUT_DOWN /* FIN has been sent; the session waits for the peer to close */
};

struct h2_session {
    struct h2_session_settings settings;
    struct local_conn *conn;
    struct h2_codec codec;
    struct h2_keepalive keepalive;             /* server role */
    struct h2_backend_monitor backend_monitor; /* client role */
    size_t charged_bytes;
    struct event *close_timer, *ping_timer, *memory_timer;
    uint64_t last_activity_ms; /* 0 while a ping is outstanding */
    struct loop_task flush_task, read_task, close_calls_task, expire_task;
    struct buffer undecoded; /* input left over for a background task */
    enum h2_write_state write_state;
    bool is_read_paused;          /* until the connection is writable */
    struct buffer blocked_output; /* precedes the codec's output */
    size_t output_offset, undelivered_bytes;
};

static void defer_task(struct h2_session *session, struct loop_task *task)
{
    loop_defer_task(session->settings.context->loop, task);
}

static size_t get_call_count(const struct h2_session *session)
{
    return session->codec.streams.count;
}

static bool has_memory(const struct h2_session *session, enum h2_memory_purpose purpose)
{
    return h2_memory_has_space(session->settings.context->memory, purpose, 0);
}

static void update_memory_usage(struct h2_session *session)
{
    size_t bytes = sizeof *session + UNCOUNTED_BYTES + h2_codec_get_memory_usage(&session->codec) +
                   session->blocked_output.capacity + session->undecoded.capacity;
    h2_memory_set_charge(session->settings.context->memory, &session->charged_bytes, bytes);
}

static void destroy_session(struct h2_session *session)
{
    if (session->close_timer != nullptr)
        event_free(session->close_timer);
    if (session->ping_timer != nullptr)
        event_free(session->ping_timer);
    if (session->memory_timer != nullptr)
        event_free(session->memory_timer);
    h2_keepalive_deinit(&session->keepalive);
    h2_backend_monitor_deinit(&session->backend_monitor);
    h2_memory_set_charge(session->settings.context->memory, &session->charged_bytes, 0);
    loop_cancel_task(&session->flush_task);
    loop_cancel_task(&session->expire_task);
    loop_cancel_task(&session->read_task);
    loop_cancel_task(&session->close_calls_task);
    buffer_free(&session->undecoded);
    h2_codec_deinit(&session->codec);
    buffer_free(&session->blocked_output);
    local_conn_abort(session->conn);
    free(session);
}

static void close_session(struct h2_session *session, enum h2_close_reason close_reason,
                          const struct error *err)
{
    struct h2_session_settings settings = session->settings;
    struct error goaway_error;
    error_set(&goaway_error, 0, "%s", buffer_get_string(&session->codec.goaway_reason));
    h2_streams_on_lost(&session->codec.streams, goaway_error.text[0] != '\0' ? &goaway_error : err,
                       SIZE_MAX);
    destroy_session(session);
    settings.events->on_closed(settings.user, close_reason, err);
}

/* Ends the next batch of calls of a client that has disconnected. */
static void close_call_batch(struct loop_task *task)
{
    struct h2_session *session = container_of(task, struct h2_session, close_calls_task);
    struct error err;
    error_set(&err, 0, "the client's connection was lost");
    h2_streams_on_lost(&session->codec.streams, &err, CALLS_PER_TASK);
    if (get_call_count(session) > 0)
        loop_queue_background_task(session->settings.context->loop, task);
    else
        close_session(session, H2_CLOSE_LOST, &err);
}

static void fail_session(struct h2_session *session, int code, const char *text)
{
    if (session->settings.role == H2_ROLE_SERVER && get_call_count(session) > CALLS_PER_TASK) {
        local_conn_abort(session->conn);
        session->conn = nullptr;
        session->write_state = WRITE_SHUT_DOWN;
        evtimer_del(session->close_timer);
        loop_cancel_task(&session->expire_task);
        evtimer_del(session->ping_timer);
        loop_cancel_task(&session->read_task);
        loop_queue_background_task(session->settings.context->loop, &session->close_calls_task);
        return;
    }
    struct error err;
    error_set(&err, code, "%s", text);
    close_session(session, H2_CLOSE_LOST, &err);
}

static void start_timer(struct event *timer, uint64_t timeout_ms)
{
    struct timeval timeout = timeval_from_ms(timeout_ms);
    evtimer_add(timer, &timeout);
}

/* close() would make the kernel reset on a late WINDOW_UPDATE, and discard our last bytes. */
static void shutdown_write(struct h2_session *session)
{
    session->write_state = WRITE_SHUT_DOWN;
    local_conn_shutdown_write(session->conn, true);
    loop_cancel_task(&session->expire_task);
    start_timer(session->close_timer, CLOSE_TIMEOUT_MS);
}

/* Returns false if the write blocked. */
static bool write_output(struct h2_session *session, const struct buffer *output)
{
    while (session->output_offset < output->len) {
        struct iovec remaining = {output->data + session->output_offset,
                                  output->len - session->output_offset};
        struct io_result io = local_conn_write(session->conn, &remaining, 1);
        if (io.status == IO_ERROR) {
            /* The read path handles the failure, after the input that is still buffered. */
            defer_task(session, &session->read_task);
            break;
        }
        session->output_offset += io.len;
        if (io.status == IO_WOULD_BLOCK && session->output_offset < output->len) {
            session->write_state = WRITE_BLOCKED;
            return false;
        }
    }
    session->output_offset = 0;
    return true;
}

/* The next flush handles a write that blocks or fails. */
static size_t write_directly(struct h2_frame_writer *writer, const struct iovec *iov, size_t count)
{
    struct h2_session *session = container_of(writer, struct h2_session, codec.writer);
    if (session->write_state != WRITE_OPEN || session->blocked_output.len > 0)
        return 0;
    return local_conn_write(session->conn, iov, count).len;
}

static bool is_done(const struct h2_session *session)
{
    size_t truncated_count = session->codec.streams.truncated_count;
    if (truncated_count > 0 && truncated_count == get_call_count(session) &&
        session->codec.goaway == H2_GOAWAY_SENT)
        return true;
    return h2_codec_is_done(&session->codec);
}

static size_t get_write_batch_size(const struct h2_session *session)
{
    if (has_memory(session, H2_MEMORY_BULK))
        return WRITE_BATCH;
    return has_memory(session, H2_MEMORY_ESTABLISHED) ? SMALL_WRITE_BATCH : EXHAUSTED_IO_SIZE;
}

/* Returns false when out of memory. */
static bool send_batch(struct h2_session *session)
{
    struct h2_frame_writer *writer = &session->codec.writer;
    struct buffer *output = &writer->output;
    if (session->blocked_output.len > 0) {
        if (!write_output(session, &session->blocked_output))
            return true;
        buffer_free(&session->blocked_output);
    }
    enum h2_encode_status status = h2_codec_encode(&session->codec, get_write_batch_size(session));
    if (status == H2_ENCODE_FAILED)
        return false;
    if (session->settings.role == H2_ROLE_SERVER && writer->has_sent_data)
        h2_keepalive_on_backend_alive(&session->keepalive);
    writer->has_sent_data = false;
    if (!write_output(session, output)) {
        session->blocked_output = *output;
        *output = (struct buffer){.failed = output->failed};
        return true;
    }

    output->len = 0;
    writer->direct_len_min = local_conn_get_info(session->conn).uses_rings
                                 ? DIRECT_RING_WRITE_MIN
                                 : DIRECT_SOCKET_WRITE_MIN;
    if (status == H2_ENCODE_MORE)
        defer_task(session, &session->flush_task);
    else if (is_done(session))
        shutdown_write(session);
    else if (output->failed)
        return false;
    else if (!has_memory(session, H2_MEMORY_CACHES) ||
             (get_call_count(session) == 0 && output->capacity > RETAINED_BUFFER_MAX))
        buffer_free(output);
    return true;
}

static void flush_output(struct loop_task *task)
{
    struct h2_session *session = container_of(task, struct h2_session, flush_task);
    if (session->codec.streams.truncated_count > 0)
        h2_session_drain(session);
    bool sent = session->write_state == WRITE_OPEN ? send_batch(session) : true;
    if (sent)
        update_memory_usage(session);
    else
        fail_session(session, ENOMEM, "cannot write HTTP/2");
}

static void record_activity(struct h2_session *session)
{
    session->last_activity_ms = clock_now_ms();
    if (session->settings.role == H2_ROLE_CLIENT)
        h2_backend_monitor_on_activity(&session->backend_monitor, session->last_activity_ms);
}

/* An unfinished header block cannot be held back or refused by itself. A connection with no call
 * loses nothing, so it is refused as early as a large request is. */
static bool is_flooding_headers(const struct h2_session *session)
{
    return session->settings.role == H2_ROLE_SERVER &&
           h2_codec_has_large_partial_headers(&session->codec) &&
           !has_memory(session, get_call_count(session) == 0 ? H2_MEMORY_REQUEST_HEADERS
                                                             : H2_MEMORY_ESTABLISHED);
}

/* With `is_peeked`, `input` is still to be consumed from the connection. */
static void handle_input(struct h2_session *session, struct cursor input, bool is_peeked)
{
    size_t input_len = input.remaining;
    struct error err;
    size_t calls_before = get_call_count(session);
    if (session->write_state == WRITE_BLOCKED && h2_codec_has_backlog(&session->codec)) {
        fail_session(session, 0, "the HTTP/2 peer floods the connection without reading");
        return;
    }
    record_activity(session);
    enum h2_decode_status status = h2_codec_decode(&session->codec, &input, CALLS_PER_TASK, &err);
    if (status != H2_DECODE_OK) {
        close_session(session, status == H2_DECODE_NOT_HTTP2 ? H2_CLOSE_NOT_HTTP2 : H2_CLOSE_LOST,
                      &err);
        return;
    }
    buffer_append(&session->undecoded, input.next, input.remaining);
    if (session->undecoded.failed) {
        fail_session(session, ENOMEM, "cannot read HTTP/2");
        return;
    }
    if (is_peeked && local_conn_consume(session->conn, input_len) == IO_PROGRESS)
        defer_task(session, &session->read_task);
    if (input.remaining > 0) {
        loop_cancel_task(&session->read_task);
        loop_queue_background_task(session->settings.context->loop, &session->read_task);
    }
    update_memory_usage(session);
    if (is_flooding_headers(session)) {
        log_limited(
            &session->settings.context->log_limit,
            "ending the HTTP/2 connection with %s, which has an unfinished header block: %s",
            address_format(session->settings.peer_address).text, h2_memory_exhausted.text);
        fail_session(session, 0, h2_memory_exhausted.text);
        return;
    }
    defer_task(session, &session->flush_task);

    /* Flush now, since a burst of calls is already a batch. Deferring it would merge all clients'
     * bursts into one, and only one process on the path would be busy at a time. */
    if (get_call_count(session) >= calls_before + BURST_CALLS)
        loop_run_deferred_tasks(session->settings.context->loop);
}

static void on_eof(struct h2_session *session, struct io_result io)
{
    if (io.status == IO_EOF && get_call_count(session) == 0) {
        local_conn_close(session->conn);
        session->conn = nullptr;
    }
    fail_session(session, io.error,
                 session->settings.role == H2_ROLE_SERVER ? "the client's connection ended"
                                                          : "the connection to the backend ended");
}

static struct io_result read_undecoded(struct h2_session *session, uint8_t input[READ_SIZE])
{
    size_t len = session->undecoded.len;
    memcpy(input, session->undecoded.data, len);
    buffer_free(&session->undecoded);
    return (struct io_result){.len = len, .status = IO_PROGRESS};
}

static void read_input_copy(struct h2_session *session, size_t read_size)
{
    uint8_t input[READ_SIZE];
    struct io_result io = session->undecoded.len > 0
                              ? read_undecoded(session, input)
                              : local_conn_read(session->conn, input, read_size);
    if (io.status == IO_EOF || io.status == IO_ERROR) {
        on_eof(session, io);
        return;
    }
    if (io.status == IO_PROGRESS)
        defer_task(session, &session->read_task);
    if (io.len > 0 && session->write_state != WRITE_SHUT_DOWN)
        handle_input(session, cursor_from_bytes(input, io.len), false);
}

/* Flow control does not apply to a response's header lists, so they wait in the connection. A large
 * unfinished block is completed, since only that releases its memory. */
static bool must_wait_for_memory(const struct h2_session *session)
{
    return session->settings.role == H2_ROLE_CLIENT && session->write_state != WRITE_SHUT_DOWN &&
           !has_memory(session, H2_MEMORY_RESPONSE_HEADERS) &&
           !h2_codec_has_large_partial_headers(&session->codec);
}

/* Reads once per task, so that one connection cannot monopolize an iteration. */
static void read_input(struct h2_session *session)
{
    bool is_exhausted = !has_memory(session, H2_MEMORY_ESTABLISHED);
    /* More input would only queue more responses for a client that does not read. */
    session->is_read_paused = is_exhausted && session->write_state == WRITE_BLOCKED &&
                              session->settings.role == H2_ROLE_SERVER;
    if (session->is_read_paused)
        return;
    if (is_exhausted && must_wait_for_memory(session)) {
        start_timer(session->memory_timer, MEMORY_POLL_MS);
        return;
    }
    size_t read_size = is_exhausted ? EXHAUSTED_IO_SIZE : READ_SIZE;
    struct iovec peeked = {};
    if (session->undecoded.len == 0 && session->write_state != WRITE_SHUT_DOWN)
        peeked = local_conn_peek(session->conn);
    if (peeked.iov_len > 0)
        handle_input(session, cursor_from_bytes(peeked.iov_base, min(peeked.iov_len, read_size)),
                     true);
    else
        read_input_copy(session, read_size);
}

static void on_read_task(struct loop_task *task)
{
    read_input(container_of(task, struct h2_session, read_task));
}

static void on_memory_timer(evutil_socket_t, short, void *user)
{
    struct h2_session *session = user;
    loop_cancel_task(&session->read_task);
    read_input(session);
}

static void on_ready(void *user, unsigned readiness)
{
    struct h2_session *session = user;
    if ((readiness & LOCAL_WRITABLE) != 0 && session->write_state == WRITE_BLOCKED) {
        session->write_state = WRITE_OPEN;
        if (session->is_read_paused)
            defer_task(session, &session->read_task);
        record_activity(session);
        defer_task(session, &session->flush_task);
    }
    if ((readiness & LOCAL_READABLE) != 0 && session->undecoded.len == 0) {
        loop_cancel_task(&session->read_task);
        read_input(session);
    }
}

static void handle_close_timeout(struct loop_task *task)
{
    struct h2_session *session = container_of(task, struct h2_session, expire_task);
    if (session->write_state != WRITE_SHUT_DOWN) {
        h2_codec_finish_goaway(&session->codec);
        defer_task(session, &session->flush_task);
        return;
    }
    size_t previous_bytes = session->undelivered_bytes;
    session->undelivered_bytes = local_conn_get_undelivered_bytes(session->conn);
    /* A paused client still gets its last responses, unless it has violated HTTP/2. */
    bool waits_for_client =
        session->settings.role == H2_ROLE_SERVER && !session->codec.writer.is_closed;
    if (session->undelivered_bytes > 0 &&
        (waits_for_client || session->undelivered_bytes != previous_bytes))
        start_timer(session->close_timer, CLOSE_TIMEOUT_MS);
    else
        h2_session_close(session);
}

/* Uses a task, since sessions that were drained together also time out together. */
static void on_close_timer(evutil_socket_t, short, void *user)
{
    struct h2_session *session = user;
    loop_run_or_queue_task(session->settings.context->loop, &session->expire_task);
}

static void on_ping_timer(evutil_socket_t, short, void *user)
{
    struct h2_session *session = user;
    uint64_t interval_ms = session->settings.context->ping_interval_ms;
    uint64_t idle_ms = clock_now_ms() - session->last_activity_ms;
    if (session->last_activity_ms == 0) {
        fail_session(session, 0,
                     session->settings.role == H2_ROLE_SERVER
                         ? "the client does not ack a ping (http2_ping)"
                         : "the backend does not ack a ping (http2_ping)");
    } else if (idle_ms < interval_ms) {
        start_timer(session->ping_timer, interval_ms - idle_ms);
    } else if (get_call_count(session) == 0 && session->write_state != WRITE_BLOCKED) {
        start_timer(session->ping_timer, interval_ms);
    } else {
        session->last_activity_ms = 0;
        h2_codec_send_ping(&session->codec);
        start_timer(session->ping_timer,
                    min(max(interval_ms, PING_TIMEOUT_MIN_MS), PING_TIMEOUT_MAX_MS));
    }
}

static void on_client_ping(struct h2_codec *codec, uint64_t payload)
{
    h2_keepalive_on_ping(&container_of(codec, struct h2_session, codec)->keepalive, payload);
}

static bool start_session(struct h2_session *session)
{
    const struct h2_session_settings *settings = &session->settings;
    session->close_timer = evtimer_new(settings->context->loop->base, on_close_timer, session);
    session->ping_timer = evtimer_new(settings->context->loop->base, on_ping_timer, session);
    session->memory_timer = evtimer_new(settings->context->loop->base, on_memory_timer, session);
    if (session->conn == nullptr || session->close_timer == nullptr ||
        session->ping_timer == nullptr || session->memory_timer == nullptr)
        return false;
    if (settings->context->ping_interval_ms > 0)
        start_timer(session->ping_timer, settings->context->ping_interval_ms);
    struct h2_codec_settings codec = {
        .role = settings->role,
        .context = settings->context,
        .peer_address = settings->peer_address,
        .flush_task = &session->flush_task,
        .on_request = settings->events->on_request,
        .on_change = settings->events->on_change,
        .on_ping = on_client_ping,
        .write_directly = write_directly,
        .user = settings->user,
    };
    if (!h2_codec_init(&session->codec, &codec))
        return false;
    bool is_initialized = settings->role == H2_ROLE_SERVER
                              ? h2_keepalive_init(&session->keepalive, &session->codec)
                              : h2_backend_monitor_init(&session->backend_monitor, &session->codec);
    return is_initialized && local_conn_start(session->conn, on_ready, session);
}

bool h2_session_can_admit(const struct h2_context *context, enum h2_role role)
{
    if (role == H2_ROLE_CLIENT)
        return h2_memory_has_space(context->memory, H2_MEMORY_BACKEND_CONNECTION,
                                   H2_CONNECTION_BYTES);
    return h2_memory_has_space(context->memory, H2_MEMORY_CLIENT_CONNECTION,
                               H2_CONNECTION_BYTES + H2_PREFACE_CREDIT);
}

struct h2_session *h2_session_new(const struct h2_session_settings *settings,
                                  struct local_conn *conn)
{
    struct h2_session *session = malloc(sizeof *session);
    if (session == nullptr) {
        local_conn_abort(conn);
        return nullptr;
    }
    *session = (struct h2_session){
        .settings = *settings, .conn = conn, .last_activity_ms = clock_now_ms()};
    loop_task_init(&session->flush_task, flush_output);
    loop_task_init(&session->expire_task, handle_close_timeout);
    loop_task_init(&session->read_task, on_read_task);
    loop_task_init(&session->close_calls_task, close_call_batch);
    if (!start_session(session)) {
        destroy_session(session);
        return nullptr;
    }
    update_memory_usage(session);
    defer_task(session, &session->flush_task);
    return session;
}

void h2_session_send_response(struct h2_session *session, const struct h2_request *request,
                              const struct buffer *headers)
{
    h2_streams_send_response(&session->codec.streams, request, headers);
}

static bool is_closing(const struct h2_session *session)
{
    return session->codec.goaway != H2_GOAWAY_NONE || session->write_state == WRITE_SHUT_DOWN;
}

static enum h2_session_phase get_phase(const struct h2_session *session)
{
    if (is_closing(session))
        return H2_SESSION_CLOSING;
    return h2_streams_can_send_request(&session->codec.streams) ? H2_SESSION_OPEN
                                                                : H2_SESSION_EXHAUSTED;
}

struct h2_session_load h2_session_get_load(const struct h2_session *session)
{
    return (struct h2_session_load){.phase = get_phase(session),
                                    .call_count = get_call_count(session),
                                    .call_limit = session->codec.peer_stream_limit,
                                    .cancel_count = session->codec.streams.cancel_count,
                                    .is_silent =
                                        session->backend_monitor.state == H2_BACKEND_SILENT};
}

void h2_session_drain(struct h2_session *session)
{
    if (is_closing(session))
        return;
    if (session->settings.role == H2_ROLE_SERVER) {
        h2_codec_announce_goaway(&session->codec);
        start_timer(session->close_timer, GOAWAY_TIMEOUT_MS);
    } else {
        h2_codec_finish_goaway(&session->codec);
    }
    defer_task(session, &session->flush_task);
}

void h2_session_close(struct h2_session *session)
{
    close_session(session, H2_CLOSE_NORMAL, nullptr);
}

struct h2_streams *h2_session_get_streams(struct h2_session *session)
{
    return &session->codec.streams;
}

struct h2_keepalive *h2_session_get_keepalive(struct h2_session *session)
{
    return &session->keepalive;
}

struct h2_backend_monitor *h2_session_get_backend_monitor(struct h2_session *session)
{
    return &session->backend_monitor;
}

struct h2_session *h2_session_from_streams(struct h2_streams *streams)
{
    return container_of(streams, struct h2_session, codec.streams);
}

const struct h2_session_settings *h2_session_get_settings(const struct h2_session *session)
{
    return &session->settings;
}

const struct local_conn *h2_session_get_conn(const struct h2_session *session)
{
    return session->conn;
}
