/* http/call.c: the lifecycle of a call. to_link.c and from_link.c transfer its data. */
#include "http/call.h"

#include "base/block_cache.h"
#include "base/clock.h"
#include "http/from_link.h"
#include "http/session/backend_monitor.h"
#include "http/session/grpc.h"
#include "http/session/keepalive.h"
#include "http/session/memory.h"
#include "http/to_link.h"
#include "mux/mux.h"
#include "stream/idle_timer.h"
#include "stream/stream_report.h"

#include <assert.h>
#include <event2/event.h>
#include <stdlib.h>

/* A failed call sends its status after this long without window for its remaining data. */
constexpr int CLOSING_TIMEOUT_MS = 2000;

/* The same for the reset behind an incomplete response, and the link's window. A client that reads
 * reopens that window in one round trip. */
constexpr int FLUSHING_TIMEOUT_MS = 250;

/* Which of its two streams a call has. It is freed when it has neither. */
enum h2_call_state {
    CALL_UNASSIGNED, /* only the mux stream; the call waits for a session */
    CALL_ACTIVE,     /* both */
    CALL_FLUSHING,   /* only the mux stream, which closes after forwarding the remaining data */
    CALL_CLOSING /* only the HTTP/2 stream, which has been ended or reset but is not closed yet */
};

struct h2_call {
    struct mux_stream stream;
    struct h2_stream http2;
    struct stream_info info;
    const struct h2_call_events *events;
    enum h2_role role;
    enum h2_call_state state;
    struct h2_to_link to_link;
    struct h2_from_link from_link;
    size_t charged_bytes;                 /* beyond the fixed reservation; see session/memory.h */
    struct stream_idle_timer *idle_timer; /* or nullptr */
    struct h2_call_metadata metadata;
    struct peer_info *last_peer; /* for reports after the mux stream has closed; or nullptr */
    struct loop_task fail_task;
    struct mux_reset cause;       /* for `fail_task`, CALL_FLUSHING and CALL_CLOSING */
    char *cause_text;             /* the owned copy of cause.text */
    struct event *progress_timer; /* see start_progress_timer() */
    uint64_t last_byte_count;
    uint64_t link_offset; /* CALL_FLUSHING: what the mux had written when that timer started */
    max_align_t user_data[];
};

static struct h2_call *call_from_mux_stream(struct mux_stream *stream)
{
    return container_of(stream, struct h2_call, stream);
}

static struct h2_call *call_from_h2_stream(struct h2_stream *http2)
{
    return container_of(http2, struct h2_call, http2);
}

static void update_memory_usage(struct h2_call *call)
{
    size_t bytes = h2_to_link_get_header_bytes(&call->to_link) +
                   h2_to_link_get_data_bytes(&call->to_link) +
                   h2_from_link_get_memory_usage(&call->from_link);
    h2_memory_set_charge(call->from_link.context->memory, &call->charged_bytes,
                         bytes - min(bytes, H2_WINDOW_MIN + H2_CALL_HEADER_BYTES));
}

static void save_cause(struct h2_call *call, const struct mux_reset *cause)
{
    if (cause == &call->cause)
        return;
    free(call->cause_text);
    call->cause_text = cause->text != nullptr ? strdup(cause->text) : nullptr;
    call->cause = *cause;
    call->cause.text = call->cause_text;
}

static void close_link_stream(struct h2_call *call, const struct mux_reset *reset)
{
    if (call->stream.peer != nullptr)
        call->last_peer = peer_info_ref(call->stream.peer);
    mux_stream_close(&call->stream, reset);
}

static void destroy_call(struct h2_call *call)
{
    stream_report_log_close(&call->info);
    block_cache_free(call->metadata.method);
    peer_info_unref(call->last_peer);
    h2_memory_set_charge(call->from_link.context->memory, &call->charged_bytes, 0);
    loop_cancel_task(&call->fail_task);
    stream_idle_timer_free(call->idle_timer);
    free(call->cause_text);
    h2_to_link_clear(&call->to_link);
    h2_from_link_deinit(&call->from_link);
    mux_window_release(&call->stream.window);
    if (call->progress_timer != nullptr)
        event_free(call->progress_timer);
    if (call->events->on_done != nullptr)
        call->events->on_done(call);
    stream_info_deinit(&call->info);
    block_cache_free(call);
}

/* For a call whose HTTP/2 stream is gone. */
static void close_and_destroy(struct h2_call *call, const struct mux_reset *reset)
{
    close_link_stream(call, reset);
    destroy_call(call);
}

static bool has_complete_response(const struct h2_call *call)
{
    return call->role == H2_ROLE_SERVER ? h2_from_link_has_ended(&call->from_link)
                                        : call->to_link.state != H2_TO_LINK_OPEN;
}

/* Ends a call in CALL_CLOSING without waiting for the HTTP/2 peer to read. */
static void abort_closing_call(struct h2_call *call)
{
    struct buffer headers = {};
    if (call->role == H2_ROLE_SERVER)
        call->events->on_failure(call, &call->cause, true, &headers);
    h2_stream_end_and_detach(&call->http2,
                             cursor_from_bytes(headers.data, headers.failed ? 0 : headers.len));
    buffer_free(&headers);
    destroy_call(call);
}

static uint64_t get_forwarded_bytes(const struct h2_call *call)
{
    return call->state == CALL_FLUSHING ? call->info.bytes_in : call->info.bytes_out;
}

/* Returns true if the remaining data waits for a connection, a link or a rate limit. Data that
 * waits for the client's window instead could not have left the backend on a direct connection, and
 * would not delay the end of the call there. */
static bool is_delivering(struct h2_call *call)
{
    const struct mux *mux = call->stream.mux;
    if (call->state == CALL_CLOSING)
        return h2_stream_has_sendable_body(&call->http2);
    return mux_stream_get_block_reason(&call->stream) != MUX_BLOCK_WINDOW ||
           (mux != nullptr && mux_get_state(mux)->acked < call->link_offset);
}

static void arm_progress_timer(struct h2_call *call)
{
    struct timeval timeout =
        timeval_from_ms(call->state == CALL_FLUSHING ? FLUSHING_TIMEOUT_MS : CLOSING_TIMEOUT_MS);
    evtimer_add(call->progress_timer, &timeout);
}

static void start_progress_timer(struct h2_call *call);

static void on_progress_timer(evutil_socket_t, short, void *user)
{
    struct h2_call *call = user;
    if (get_forwarded_bytes(call) != call->last_byte_count)
        start_progress_timer(call);
    else if (is_delivering(call))
        arm_progress_timer(call);
    else if (call->state == CALL_CLOSING)
        abort_closing_call(call);
    else
        close_and_destroy(call, &call->cause);
}

/* Ends a failed call in CALL_CLOSING or CALL_FLUSHING once flow control stalls its data. */
static void start_progress_timer(struct h2_call *call)
{
    call->last_byte_count = get_forwarded_bytes(call);
    call->link_offset = call->stream.mux != nullptr ? mux_get_state(call->stream.mux)->written : 0;
    if (call->progress_timer == nullptr)
        call->progress_timer =
            evtimer_new(call->info.account->context->loop->base, on_progress_timer, call);
    if (call->progress_timer != nullptr)
        arm_progress_timer(call);
}

/* Ends the response with the headers that on_failure writes for `reset`, or with RST_STREAM. */
static void send_error_response(struct h2_call *call, const struct mux_reset *reset)
{
    struct buffer headers = {};
    call->events->on_failure(call, reset, call->from_link.state != H2_FROM_LINK_WAIT_HEADERS,
                             &headers);
    struct cursor error_headers = cursor_from_bytes(headers.data, headers.failed ? 0 : headers.len);
    bool truncated = h2_grpc_parser_is_mid_message(&call->from_link.grpc_parser) &&
                     h2_stream_truncate_response(&call->http2);
    const struct mux_reset *failure = reset;
    if (truncated) {
        struct h2_header_list list;
        h2_header_list_parse(&list, error_headers);
        h2_call_metadata_record_response(&call->metadata, call->info.account, &list, true);
    } else if (error_headers.remaining > 0) {
        failure = h2_from_link_handle_header_list(&call->from_link, error_headers, true);
    }
    buffer_free(&headers);
    if (truncated)
        return;
    if (failure == nullptr)
        h2_stream_discard_request(&call->http2);
    else
        h2_stream_reset_after_body(&call->http2, H2_INTERNAL_ERROR);
}

static void notify_http2_peer(struct h2_call *call, const struct mux_reset *reset)
{
    bool relayed = reset->reason == MUX_REMOTE_RESET;
    if (call->role == H2_ROLE_CLIENT)
        h2_stream_cancel(&call->http2, relayed ? reset->code : H2_CANCEL);
    else if (has_complete_response(call))
        h2_stream_discard_request(&call->http2);
    else if (relayed)
        h2_stream_reset_after_body(&call->http2, reset->code);
    else
        send_error_response(call, reset);
}

/* A client might not read the response until it has sent the whole request. So request data that is
 * no longer forwarded must still replenish its window. */
static void discard_request_data(struct h2_call *call, size_t len)
{
    if (call->role == H2_ROLE_SERVER && len > 0)
        h2_stream_consume(&call->http2, len);
}

static void begin_closing(struct h2_call *call, const struct mux_reset *reset)
{
    discard_request_data(call, call->to_link.data.len);
    h2_to_link_clear(&call->to_link);
    save_cause(call, reset);
    notify_http2_peer(call, reset);
    /* The queued data outlives the mux stream, so its charge stays until destroy_call(). */
    mux_window_trim(&call->stream.window, true);
    struct mux_window window = mux_window_move(&call->stream.window);
    close_link_stream(call, reset);
    call->stream.window = window;
    call->state = CALL_CLOSING;
    update_memory_usage(call);
}

void h2_call_fail(struct h2_call *call, const struct mux_reset *reset)
{
    if (call->state == CALL_CLOSING)
        return;
    bool failed = call->role == H2_ROLE_CLIENT || !has_complete_response(call);
    if (failed)
        stream_info_record_failure(&call->info, reset);
    if (call->state != CALL_ACTIVE) {
        close_and_destroy(call, reset);
        return;
    }
    begin_closing(call, reset);
    if (failed)
        start_progress_timer(call);
}

static void abort_by_operator(struct stream_info *info, const struct mux_reset *reset)
{
    struct h2_call *call = container_of(info, struct h2_call, info);
    stream_info_record_failure(info, reset);
    if (call->http2.streams != nullptr)
        h2_stream_cancel_and_detach(&call->http2, H2_CANCEL);
    close_and_destroy(call, reset);
}

static void get_io_state(const struct stream_info *info, struct stream_io_state *state)
{
    const struct h2_call *call = container_of(info, struct h2_call, info);
    state->stream = &call->stream;
    state->peer = call->stream.peer != nullptr ? call->stream.peer : call->last_peer;
    if (call->http2.streams != nullptr)
        state->conn = h2_session_get_conn(h2_session_from_streams(call->http2.streams));
    state->unconnected = call->state == CALL_UNASSIGNED;
    state->throttled = throttle_is_blocked(call->to_link.throttle) ||
                       throttle_is_blocked(call->from_link.throttle);
    state->local_blocked = call->from_link.data.len > 0;
    state->remote_blocked = call->state == CALL_FLUSHING;
    state->local_eof = call->to_link.state != H2_TO_LINK_OPEN;
    state->remote_eof = h2_from_link_has_ended(&call->from_link);
    state->protocol = call->metadata.grpc ? "grpc" : "http2";
    state->method = call->metadata.method;
    state->trace_id = call->metadata.trace_id;
    state->status = call->metadata.status;
}

static void on_link_payload_request(struct mux_stream *stream, struct mux_payload_request *request)
{
    struct h2_call *call = call_from_mux_stream(stream);
    h2_to_link_fill_payload(&call->to_link, request);
    update_memory_usage(call);
    if (call->state != CALL_FLUSHING)
        return;
    if (h2_to_link_is_empty(&call->to_link))
        close_and_destroy(call, &call->cause);
    else if (request->len == 0 && call->to_link.state == H2_TO_LINK_OPEN)
        start_progress_timer(call); /* a complete message is sent in full */
}

static void on_link_headers(struct mux_stream *stream, const uint8_t *data, size_t len,
                            bool end_headers, bool end_stream)
{
    struct h2_call *call = call_from_mux_stream(stream);
    bool is_request =
        call->role == H2_ROLE_CLIENT && call->from_link.state == H2_FROM_LINK_WAIT_HEADERS;
    const struct mux_reset *failure =
        h2_from_link_handle_header_fragment(&call->from_link, data, len, end_headers, end_stream);
    update_memory_usage(call);
    if (failure != nullptr)
        h2_call_fail(call, failure);
    else if (is_request && end_headers)
        call->events->on_unassigned(call);
}

static void on_link_data(struct mux_stream *stream, const uint8_t *data, size_t len,
                         bool end_stream)
{
    struct h2_call *call = call_from_mux_stream(stream);
    const struct mux_reset *failure =
        h2_from_link_handle_data(&call->from_link, data, len, end_stream);
    if (call->state == CALL_FLUSHING)
        h2_from_link_drop_data(&call->from_link);
    update_memory_usage(call);
    if (failure != nullptr)
        h2_call_fail(call, failure);
}

static void fail_with_saved_cause(struct loop_task *task)
{
    struct h2_call *call = container_of(task, struct h2_call, fail_task);
    h2_call_fail(call, &call->cause);
}

/* A lost link resets all its calls at once, so this is deferred to keep the worker responsive. */
static void on_link_reset(struct mux_stream *stream, const struct mux_reset *reset)
{
    struct h2_call *call = call_from_mux_stream(stream);
    if (reset->reason == MUX_OPERATOR) {
        abort_by_operator(&call->info, reset);
        return;
    }
    if (call->state != CALL_ACTIVE) {
        h2_call_fail(call, reset);
        return;
    }
    save_cause(call, reset);
    loop_run_or_queue_task(call->info.account->context->loop, &call->fail_task);
}

static void on_link_probe(struct mux_stream *stream, enum mux_probe_message message)
{
    struct h2_call *call = call_from_mux_stream(stream);
    if (call->state != CALL_ACTIVE) {
        if (message == MUX_PROBE_REQUEST)
            mux_stream_answer_probe(stream, MUX_PROBE_NO_BACKEND);
        return;
    }
    struct h2_session *session = h2_session_from_streams(call->http2.streams);
    if (message == MUX_PROBE_REQUEST) {
        bool is_alive = h2_backend_monitor_check_alive(h2_session_get_backend_monitor(session));
        mux_stream_answer_probe(stream, is_alive ? MUX_PROBE_ALIVE : MUX_PROBE_DEFERRED);
    } else if (message == MUX_PROBE_ALIVE) {
        h2_keepalive_on_backend_alive(h2_session_get_keepalive(session));
    }
}

static void on_backend_alive(struct h2_stream *http2)
{
    mux_stream_answer_probe(&call_from_h2_stream(http2)->stream, MUX_PROBE_ALIVE);
}

static bool is_waiting_for_backend(const struct h2_call *call)
{
    return mux_stream_is_attached(&call->stream) && !has_complete_response(call);
}

static bool send_probe(struct h2_stream *http2)
{
    struct h2_call *call = call_from_h2_stream(http2);
    return !is_waiting_for_backend(call) || mux_stream_send_probe(&call->stream);
}

static enum h2_probe_status get_probe_status(struct h2_stream *http2)
{
    const struct h2_call *call = call_from_h2_stream(http2);
    const struct mux_stream *stream = &call->stream;
    if (stream->probe_state == MUX_PROBE_NONE || !is_waiting_for_backend(call))
        return H2_PROBE_NONE;
    bool is_disconnected = stream->peer != nullptr && stream->peer->is_disconnected;
    return stream->probe_state == MUX_PROBE_AWAITING_PEER && !is_disconnected ? H2_PROBE_IN_TRANSIT
                                                                              : H2_PROBE_UNANSWERED;
}

static void on_probe_timeout(struct h2_stream *http2)
{
    static const struct mux_reset silent_backend = {
        .reason = MUX_BACKEND_DOWN, .text = "the backend does not answer the client's keepalive"};
    static const struct mux_reset silent_peer = {
        .reason = MUX_LINK_LOST, .text = "the peer does not answer the client's keepalive"};
    struct mux_stream *stream = &call_from_h2_stream(http2)->stream;
    on_link_reset(stream,
                  stream->probe_state == MUX_PROBE_AWAITING_PEER ? &silent_peer : &silent_backend);
}

static void on_http2_headers(struct h2_stream *http2, const struct h2_header_list *headers,
                             const struct mux_reset *failure, bool end_stream)
{
    struct h2_call *call = call_from_h2_stream(http2);
    if (call->state == CALL_CLOSING)
        return;
    if (failure == nullptr)
        failure = h2_to_link_handle_header_list(&call->to_link, headers->bytes, end_stream);
    if (failure != nullptr) {
        h2_call_fail(call, failure);
        return;
    }
    if (call->role == H2_ROLE_CLIENT) {
        h2_from_link_drop_retry_copy(&call->from_link);
        h2_call_metadata_record_response(&call->metadata, call->info.account, headers, end_stream);
    }
    update_memory_usage(call);
}

static void on_http2_data(struct h2_stream *http2, const uint8_t *data, size_t len, bool end_stream)
{
    struct h2_call *call = call_from_h2_stream(http2);
    if (call->state == CALL_CLOSING) {
        discard_request_data(call, len);
        return;
    }
    const struct mux_reset *failure = h2_to_link_handle_data(&call->to_link, data, len, end_stream);
    update_memory_usage(call);
    if (failure != nullptr)
        h2_call_fail(call, failure);
}

static struct h2_body_chunk read_body(struct h2_stream *http2, uint8_t *buffer, size_t capacity)
{
    struct h2_call *call = call_from_h2_stream(http2);
    struct h2_body_chunk chunk = h2_from_link_read_body(&call->from_link, buffer, capacity);
    if (chunk.len > 0)
        update_memory_usage(call);
    return chunk;
}

static bool has_pending_body(struct h2_stream *http2)
{
    return h2_from_link_has_pending_body(&call_from_h2_stream(http2)->from_link);
}

/* The HTTP/2 stream is gone. Data already received from a backend is still forwarded, and so is the
 * remainder of a request whose response is complete. */
static void on_http2_end(struct h2_call *call, const struct mux_reset *cause)
{
    if (call->state == CALL_CLOSING) {
        destroy_call(call);
        return;
    }
    bool complete = has_complete_response(call);
    if (call->role == H2_ROLE_SERVER)
        complete = complete && call->to_link.state != H2_TO_LINK_OPEN && cause->code == H2_NO_ERROR;
    if (!complete)
        stream_info_record_failure(&call->info, cause);
    if (call->to_link.state == H2_TO_LINK_ENDED || !mux_stream_is_attached(&call->stream) ||
        (call->role == H2_ROLE_SERVER && !complete)) {
        close_and_destroy(call, cause);
        return;
    }
    call->state = CALL_FLUSHING;
    if (call->role == H2_ROLE_CLIENT)
        mux_stream_answer_probe(&call->stream, MUX_PROBE_NO_BACKEND);
    save_cause(call, cause);
    h2_from_link_drop_data(&call->from_link); /* see discard_request_data() */
    mux_stream_schedule(&call->stream);
}

static void on_http2_closed(struct h2_stream *http2, uint32_t code, bool reset_by_peer)
{
    struct h2_call *call = call_from_h2_stream(http2);
    bool refused = code == H2_REFUSED_STREAM;
    if (refused && call->state == CALL_ACTIVE && call->from_link.request != nullptr) {
        call->state = CALL_UNASSIGNED;
        call->events->on_unassigned(call);
    } else if (refused || reset_by_peer || code == H2_NO_ERROR) {
        on_http2_end(call, &(struct mux_reset){.reason = MUX_LOCAL_RESET, .code = code});
    } else {
        on_http2_end(call, &(struct mux_reset){.reason = MUX_PROTOCOL_ERROR,
                                               .code = code,
                                               .text = h2_error_get_name(code)});
    }
}

static void on_http2_lost(struct h2_stream *http2, const struct error *err)
{
    struct h2_call *call = call_from_h2_stream(http2);
    if (call->role == H2_ROLE_SERVER)
        on_http2_end(call, &(struct mux_reset){.reason = MUX_LOCAL_RESET, .code = H2_CANCEL});
    else
        on_http2_end(
            call, &(struct mux_reset){.reason = MUX_BACKEND_DOWN,
                                      .text = err != nullptr ? err->text : "the backend closed"});
}

static void on_idle(void *user)
{
    h2_call_fail(user, &stream_idle_reset);
}

struct h2_call *h2_call_new(struct h2_context *context, enum h2_role role, struct account *account,
                            const struct h2_call_events *events, size_t user_data_size,
                            struct mux_reset *rejection)
{
    static const struct mux_stream_events link_events = {
        .on_payload_request = on_link_payload_request,
        .on_data = on_link_data,
        .on_headers = on_link_headers,
        .on_reset = on_link_reset,
        .on_probe = on_link_probe,
    };
    static const struct h2_stream_events http2_events = {
        .on_headers = on_http2_headers,
        .on_data = on_http2_data,
        .read_body = read_body,
        .has_pending_body = has_pending_body,
        .on_closed = on_http2_closed,
        .on_lost = on_http2_lost,
        .send_probe = send_probe,
        .get_probe_status = get_probe_status,
        .on_probe_timeout = on_probe_timeout,
        .on_backend_alive = on_backend_alive,
    };
    static const struct stream_info_ops info_ops = {.get_io_state = get_io_state,
                                                    .abort = abort_by_operator};
    struct h2_call *call = block_cache_malloc(sizeof *call + user_data_size);
    if (call == nullptr) {
        *rejection = mux_out_of_memory;
        account_record_reset(account, rejection);
        return nullptr;
    }
    if (!stream_info_init(&call->info, account, &info_ops, rejection)) {
        block_cache_free(call);
        return nullptr;
    }
    if (!stream_idle_timer_start(&call->info, on_idle, call, &call->idle_timer)) {
        *rejection = mux_out_of_memory;
        stream_info_record_failure(&call->info, rejection);
        stream_info_deinit(&call->info);
        block_cache_free(call);
        return nullptr;
    }
    call->events = events;
    call->role = role;
    call->state = CALL_UNASSIGNED;
    call->progress_timer = nullptr;
    call->metadata = (struct h2_call_metadata){.status = -1};
    call->last_peer = nullptr;
    loop_task_init(&call->fail_task, fail_with_saved_cause);
    call->cause_text = nullptr;
    call->charged_bytes = 0;
    mux_stream_init(&call->stream, &link_events);
    call->stream.global_id = stream_registry_generate_id(&account->context->registry);
    h2_stream_init(&call->http2, &http2_events);
    call->to_link =
        (struct h2_to_link){.source = &call->http2, .sink = &call->stream, .info = &call->info};
    call->from_link = (struct h2_from_link){.context = context,
                                            .role = role,
                                            .source = &call->stream,
                                            .sink = &call->http2,
                                            .info = &call->info,
                                            .metadata = &call->metadata};
    return call;
}

void *h2_call_get_user_data(struct h2_call *call)
{
    return call->user_data;
}

struct mux_stream *h2_call_get_stream(struct h2_call *call)
{
    return &call->stream;
}

struct stream_info *h2_call_get_info(struct h2_call *call)
{
    return &call->info;
}

enum outcome h2_call_get_outcome(const struct h2_call *call)
{
    return h2_call_metadata_get_outcome(&call->metadata, &call->info);
}

bool h2_call_accept_request(struct h2_call *call, struct h2_session *session,
                            const struct h2_request *request)
{
    const struct h2_session_settings *settings = h2_session_get_settings(session);
    stream_info_set_client(&call->info, address_to_ip_port(settings->peer_address));
    if (settings->original_dst != nullptr)
        stream_info_set_address(&call->info, settings->original_dst);
    h2_call_metadata_record_request(&call->metadata, request->headers, request->validator.grpc);
    h2_stream_accept(&call->http2, h2_session_get_streams(session), request);
    call->state = CALL_ACTIVE;
    const struct mux_reset *failure = request->failure;
    if (failure == nullptr)
        failure = h2_to_link_handle_header_list(&call->to_link, request->headers->bytes,
                                                request->end_stream);
    update_memory_usage(call);
    if (failure != nullptr)
        h2_call_fail(call, failure);
    return failure == nullptr;
}

void h2_call_set_client(struct h2_call *call, const struct ip_port *client)
{
    stream_info_set_client(&call->info, *client);
}

struct h2_request_info h2_call_get_request_info(const struct h2_call *call)
{
    return call->from_link.request_info;
}

bool h2_call_send_request(struct h2_call *call, struct h2_session *session)
{
    assert(call->state == CALL_UNASSIGNED);
    if (!h2_from_link_send_request(&call->from_link, h2_session_get_streams(session)))
        return false;
    call->state = CALL_ACTIVE;
    h2_backend_monitor_on_request(h2_session_get_backend_monitor(session));
    stream_info_set_address(&call->info, h2_session_get_settings(session)->peer_address);
    call->info.source_port = local_conn_get_info(h2_session_get_conn(session)).source_port;
    return true;
}
