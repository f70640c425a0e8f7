#include "mux/internal.h"

#include <assert.h>
#include <inttypes.h>

/* A batch ends after about this many bytes, so that the transport can start to send them. */
constexpr size_t BATCH_BYTES = KIB(192);

/* It also ends after this many streams, since each may make a system call and write nothing. */
constexpr size_t BATCH_STREAMS = 512;

const struct mux_reset mux_out_of_memory = {.reason = MUX_OVERLOADED, .text = "out of memory"};

const char *mux_reason_get_name(enum mux_reason reason)
{
    static const char *const names[MUX_REASON_COUNT] = {
        [MUX_LOCAL_RESET] = "local_reset",
        [MUX_REMOTE_RESET] = "remote_reset",
        [MUX_BACKEND_DOWN] = "backend_down",
        [MUX_UNKNOWN_SERVICE] = "unknown_service",
        [MUX_DENIED] = "denied",
        [MUX_DRAINING] = "draining",
        [MUX_OVERLOADED] = "overloaded",
        [MUX_NO_PEER] = "no_peer",
        [MUX_LINK_LOST] = "link_lost",
        [MUX_NO_ROUTE] = "no_route",
        [MUX_PROTOCOL_ERROR] = "protocol_error",
        [MUX_HEADERS_TOO_LARGE] = "headers_too_large",
        [MUX_IDLE] = "idle",
        [MUX_OPERATOR] = "operator",
    };
    return names[reason];
}

static uint64_t get_id(const struct mux_stream *stream)
{
    return stream->id_node.hash;
}

/* Returns the offset in the byte sequence after all frames so far, including the queued ones. */
static uint64_t get_end_offset(const struct mux *mux)
{
    return mux->state.written + mux->control_queue.len;
}

static bool is_open_unacked(const struct mux_stream *stream)
{
    return !stream->accepted && stream->open_end > stream->mux->state.acked;
}

static void put_frame(struct mux_stream *stream, struct frame frame, const void *payload)
{
    frame.stream_id = get_id(stream);
    mux_put_frame(stream->mux, frame, payload);
}

static void schedule_stream(struct mux_stream *stream)
{
    if (scheduler_entry_is_queued(&stream->scheduler_entry) || stream->sent_fin)
        return;
    scheduler_enqueue(&stream->mux->scheduler, &stream->scheduler_entry);
    wake_owner(stream->mux);
}

static void put_limit(struct mux_stream *stream, enum frame_type type, uint64_t limit)
{
    uint8_t payload[8];
    struct writer out = writer_from_buffer(payload, sizeof payload);
    writer_put_u64(&out, limit);
    put_frame(stream, (struct frame){.type = type, .len = sizeof payload}, payload);
}

static void set_grown(struct mux_stream *stream, bool is_grown)
{
    struct mux *mux = stream->mux;
    stream->is_grown = is_grown;
    list_remove(&stream->node);
    list_append(is_grown ? &mux->grown_streams : &mux->initial_streams, &stream->node);
}

static void grant_window(struct mux_stream *stream)
{
    mux_window_grant(&stream->window, stream->mux->settings.max_window);
    if (!stream->is_grown && stream->window.size > MUX_MIN_WINDOW)
        set_grown(stream, true);
    put_limit(stream, FRAME_WINDOW, stream->window.limit);
}

static inline void grant_window_if_needed(struct mux_stream *stream)
{
    if (!mux_stream_needs_grant(stream))
        return;
    if (stream->mux != nullptr)
        grant_window(stream);
    else if (stream->is_paired)
        stream_pair_grant_window(stream);
}

static void request_shrink(struct mux_stream *stream)
{
    uint64_t limit = 0;
    if (mux_window_request_shrink(&stream->window, &limit))
        put_limit(stream, FRAME_WINDOW_SHRINK, limit);
}

/* Without small windows each new stream takes MUX_INITIAL_WINDOW. When memory is short it returns
 * that at once, for the next one. */
static void start_granting(struct mux_stream *stream)
{
    mux_stream_mark_accepted(stream);
    if (stream->mux != nullptr && !mux_has_small_windows(stream->mux) &&
        mux_window_is_reserve_low(&stream->window))
        request_shrink(stream);
    grant_window_if_needed(stream);
}

/* Opening and closing */

void mux_stream_init(struct mux_stream *stream, const struct mux_stream_events *events)
{
    *stream = (struct mux_stream){.events = events, .send_limit = MUX_MIN_WINDOW};
    mux_window_init(&stream->window);
    list_init(&stream->scheduler_entry.node);
    list_init(&stream->node);
}

void mux_stream_set_peer(struct mux_stream *stream, struct peer_info *peer)
{
    struct peer_info *previous = stream->peer;
    stream->peer = peer_info_ref(peer);
    peer_info_unref(previous);
}

/* Gives `stream` the id of the last OPEN frame. */
static void attach_stream(struct mux_stream *stream, struct mux *mux)
{
    stream->mux = mux;
    mux_stream_set_peer(stream, mux->settings.peer);
    hash_table_insert(&mux->streams_by_id, &stream->id_node, mux->last_id);
    set_grown(stream, stream->window.size > MUX_MIN_WINDOW);
    mux->state.stream_count++;
    if (stream->has_output)
        schedule_stream(stream);
}

void mux_stream_attach(struct mux_stream *stream, struct mux *mux)
{
    assert(!mux->settings.is_initiator);
    if (mux->last_global_id != 0)
        stream->global_id = mux->last_global_id;
    mux->state.last_admitted_id = mux->last_id;
    stream->window = mux_window_move(&mux->opening_window);
    stream->send_limit = stream->window.limit;
    attach_stream(stream, mux);
}

void mux_stream_attach_incoming(struct mux_stream *stream, struct mux *mux,
                                const struct mux_open_params *open)
{
    if (open->pair != nullptr)
        stream_pair_attach_responder(open->pair, stream);
    else
        mux_stream_attach(stream, mux);
}

static void detach_stream(struct mux_stream *stream)
{
    struct mux *mux = stream->mux;
    assert(mux != nullptr);
    if (!is_open_unacked(stream))
        mux->last_close_end = get_end_offset(mux);
    hash_table_remove(&mux->streams_by_id, &stream->id_node);
    list_remove(&stream->scheduler_entry.node);
    list_remove(&stream->node);
    stream->mux = nullptr;
    stream->probe_state = MUX_PROBE_NONE;
    if (--mux->state.stream_count == 0 && !mux->is_closing)
        wake_owner(mux);
}

bool mux_stream_open(struct mux_stream *stream, struct mux *mux, const struct mux_open_params *open)
{
    const struct mux_settings *settings = &mux->settings;
    struct mux_window *window = &stream->window;
    assert(settings->is_initiator && !mux_stream_is_attached(stream));
    if (mux->state.draining || mux->is_closing ||
        mux->control_queue.len > MUX_CONTROL_QUEUE_MAX / 2)
        return false;

    mux_window_set_budgets(window, settings->window_reserve, settings->window_budget,
                           open->protocol == MUX_PROTOCOL_TCP);
    bool is_raised = mux_window_raise(window, !mux_has_small_windows(mux));
    if (!is_raised && !mux_has_small_windows(mux))
        return false;
    bool is_small = mux_has_small_windows(mux) &&
                    (!is_raised || mux->needs_small_windows || stream->needs_small_window);
    mux_stream_rewind(stream, is_small ? MUX_MIN_WINDOW : MUX_INITIAL_WINDOW);

    uint8_t payload[FRAME_CONTROL_MAX];
    struct writer out = writer_from_buffer(payload, sizeof payload);
    frame_encode_open(&out, open, stream->global_id);
    struct frame frame = {
        .type = FRAME_OPEN, .flags = is_small ? FRAME_SMALL_WINDOW : 0, .len = (uint32_t)out.len};
    mux->last_id++;
    attach_stream(stream, mux);
    put_frame(stream, frame, payload);
    mux->last_open_end = stream->open_end = get_end_offset(mux);
    /* Only the peer is short of memory, so its response need not wait for window. */
    if (is_small && is_raised && !stream->is_resending)
        grant_window(stream);
    return true;
}

void mux_stream_accept(struct mux_stream *stream)
{
    if (stream->accepted || !mux_stream_is_attached(stream))
        return;
    if (stream->is_paired)
        stream_pair_accept(stream->pair);
    else
        put_frame(stream, (struct frame){.type = FRAME_ACCEPT}, nullptr);
    start_granting(stream);
}

void mux_reset_streams(struct mux *mux, size_t count, const char *cause)
{
    mux->write_error = "the link has ended";
    queue_clear(&mux->control_queue);
    mux->is_closing = true;
    /* No iterator is kept, because on_reset may close other streams. */
    for (size_t i = 0; i < count && mux->state.stream_count > 0; i++) {
        const struct list *streams =
            list_is_empty(&mux->grown_streams) ? &mux->initial_streams : &mux->grown_streams;
        struct mux_stream *stream = container_of(streams->next, struct mux_stream, node);
        detach_stream(stream);
        if (!stream->accepted && get_id(stream) > mux->peer_last_id)
            mux_stream_deliver_reset(
                stream,
                &(struct mux_reset){.reason = MUX_DRAINING, .refused = true, .text = cause});
        else if (!mux_stream_has_ended(stream))
            mux_stream_fail(stream, &(struct mux_reset){.reason = MUX_LINK_LOST, .text = cause});
    }
}

/* Moves the streams whose OPEN frame is unacknowledged from `from` to `to`, until `*count` is 0. */
static void collect_unacked_streams(struct list *to, struct list *from, size_t *count)
{
    list_for_each_safe (node, from) {
        if (*count == 0 || !is_open_unacked(container_of(node, struct mux_stream, node)))
            continue;
        list_remove(node);
        list_append(to, node);
        --*count;
    }
}

void mux_reset_unacked_streams(struct mux *mux, size_t count, const char *cause)
{
    const struct mux_reset reset = {.reason = MUX_LINK_LOST, .text = cause};
    struct list streams;
    list_init(&streams);
    collect_unacked_streams(&streams, &mux->initial_streams, &count);
    collect_unacked_streams(&streams, &mux->grown_streams, &count);
    if (count > 0)
        mux->last_open_end = 0;
    for (struct list *node; (node = list_pop(&streams)) != nullptr;) {
        struct mux_stream *stream = container_of(node, struct mux_stream, node);
        mux_put_reset(mux, get_id(stream), &reset);
        detach_stream(stream);
        mux_stream_fail(stream, &reset);
    }
}

/* Sending */

void mux_stream_schedule(struct mux_stream *stream)
{
    stream->has_output = true;
    if (stream->mux != nullptr)
        schedule_stream(stream);
    else if (stream->is_paired)
        stream_pair_schedule(stream->pair);
}

static inline void commit_request(struct mux *mux, struct mux_stream *stream, uint8_t *bytes)
{
    struct frame frame = mux_stream_record_sent(stream, &mux->request);
    frame.stream_id = get_id(stream);
    if (stream->sent_fin)
        list_remove(&stream->scheduler_entry.node);

    mux_commit_bytes(mux, bytes, FRAME_HEADER_SIZE + frame.len);
    frame_encode(&frame, bytes);
    if (stream->accepted)
        return;
    if (mux->settings.is_initiator)
        mux_stream_save_frame(stream, frame, bytes + FRAME_HEADER_SIZE);
    else
        start_granting(stream);
}

static enum scheduler_outcome get_outcome(const struct mux_payload_request *request)
{
    if (!request->has_more)
        return SCHEDULER_FINISHED;
    return request->len == request->capacity ? SCHEDULER_BUFFER_FULL : SCHEDULER_HAS_MORE;
}

static void finish_request(struct mux *mux)
{
    struct mux_stream *stream = mux->requesting_stream;
    const struct mux_payload_request *request = &mux->request;
    uint8_t *reserved = mux->reserved;
    mux->requesting_stream = nullptr;
    mux->reserved = nullptr;
    bool wrote = mux_request_has_payload(request);
    scheduler_charge_entry(&mux->scheduler, &mux->replay, &stream->scheduler_entry,
                           wrote ? FRAME_HEADER_SIZE + request->len : 0, get_outcome(request));
    if (wrote)
        commit_request(mux, stream, reserved);

    if (!request->has_more)
        return;
    stream->has_output = true;
    if (wrote || request->data_capacity > 0)
        schedule_stream(stream);
    else
        mux->state.window_stalls++;
}

/* Returns false if no stream is queued, or the replay log has too little space for the next. */
static inline bool serve_next_stream(struct mux *mux)
{
    struct scheduler_pick pick = scheduler_pick_next(&mux->scheduler, &mux->replay);
    if (pick.entry == nullptr)
        return false;
    uint8_t *buffer = nullptr;
    size_t frame_len =
        replay_log_reserve(&mux->replay, FRAME_HEADER_SIZE + pick.payload_max, &buffer);
    if (frame_len < pick.frame_min)
        return false;
    size_t capacity = frame_len - FRAME_HEADER_SIZE;

    struct mux_stream *stream = container_of(pick.entry, struct mux_stream, scheduler_entry);
    list_remove(&stream->scheduler_entry.node);
    stream->has_output = false;
    mux->requesting_stream = stream;
    mux->reserved = buffer;
    mux->request = (struct mux_payload_request){
        .buffer = buffer + FRAME_HEADER_SIZE,
        .capacity = capacity,
        .data_capacity = (size_t)min(capacity, stream->send_limit - stream->sent),
    };
    if (stream->is_resending) {
        mux_stream_fill_from_copy(stream, &mux->request);
        finish_request(mux);
        mux_stream_finish_resend_if_done(stream);
        return true;
    }
    stream->events->on_payload_request(stream, &mux->request);
    if (mux->requesting_stream != nullptr) /* otherwise the callback closed the stream */
        finish_request(mux);
    return true;
}

static bool can_send_now(const struct mux *mux, const struct mux_stream *stream)
{
    return scheduler_has_only_entry(&mux->scheduler, &stream->scheduler_entry) &&
           mux->reserved == nullptr && mux->control_queue.len == 0 && mux->write_error == nullptr &&
           !stream->is_resending &&
           mux->state.written - mux->send_offset < min(BATCH_BYTES, mux->scheduler.burst_bytes);
}

void mux_stream_send_now(struct mux_stream *stream)
{
    mux_stream_schedule(stream);
    while (stream->mux != nullptr && can_send_now(stream->mux, stream))
        if (!serve_next_stream(stream->mux))
            return;
}

bool mux_write_stream_frames(struct mux *mux, size_t max_bytes)
{
    const struct replay_log *replay = &mux->replay;
    uint64_t batch_end = replay->head + min(BATCH_BYTES, max_bytes);
    for (size_t served = 0; mux_flush_control_queue(mux); served++) {
        if (replay->head >= batch_end || served == BATCH_STREAMS)
            return true;
        if (!serve_next_stream(mux))
            break;
    }
    mux->state.replay_stalls += !scheduler_is_idle(&mux->scheduler) || mux->control_queue.len > 0;
    return false;
}

enum mux_block_reason mux_stream_get_block_reason(const struct mux_stream *stream)
{
    if (!mux_stream_is_attached(stream))
        return stream->retry != nullptr ? MUX_BLOCK_NO_LINK : MUX_BLOCK_DETACHED;
    if (stream->sent == stream->send_limit && !stream->sent_fin)
        return MUX_BLOCK_WINDOW;
    return scheduler_entry_is_queued(&stream->scheduler_entry) ? MUX_BLOCK_SCHEDULER
                                                               : MUX_BLOCK_NONE;
}

void mux_stream_close(struct mux_stream *stream, const struct mux_reset *reset)
{
    struct mux *mux = stream->mux;
    struct mux_reset outgoing = reset != nullptr ? *reset : (struct mux_reset){};
    if (mux != nullptr) {
        if (mux->requesting_stream == stream)
            finish_request(mux);
        if (!mux_stream_has_ended(stream)) {
            outgoing.refused &= !mux->settings.is_initiator && !stream->accepted;
            mux_put_reset(mux, get_id(stream), &outgoing);
        }
        detach_stream(stream);
    } else if (stream->is_paired) {
        stream_pair_close_stream(stream, &outgoing);
    }
    mux_window_release(&stream->window);
    mux_stream_set_peer(stream, nullptr);
    mux_stream_finish_opening(stream, false);
}

/* Receiving */

void mux_stream_mark_consumed(struct mux_stream *stream, size_t len)
{
    mux_window_consume(&stream->window, len);
    grant_window_if_needed(stream);
}

/* A stream that is not accepted keeps its window: that backs the retry copy, and a frame from the
 * responder would imply ACCEPT. */
static void shrink_window_if_idle(struct mux_stream *stream)
{
    if (!stream->accepted || !mux_window_check_idle(&stream->window))
        return;
    mux_window_trim(&stream->window, stream->received_fin);
    request_shrink(stream);
}

void mux_shrink_idle_windows(struct mux *mux)
{
    mux->needs_small_windows = false;
    list_for_each_safe (node, &mux->grown_streams) {
        struct mux_stream *stream = container_of(node, struct mux_stream, node);
        if (stream->window.size > MUX_MIN_WINDOW)
            shrink_window_if_idle(stream);
        else
            set_grown(stream, false);
    }
}

static bool report_violation(const struct mux_stream *stream, const char *violation,
                             struct error *err)
{
    return error_set(err, 0, "stream %" PRIu64 ": %s", get_id(stream), violation);
}

static bool handle_data(struct mux_stream *stream, const struct frame_chunk *chunk,
                        struct error *err)
{
    uint8_t flags = chunk->frame->flags;
    if (stream->received_fin)
        return report_violation(stream, "DATA after FIN", err);
    if (!mux_window_receive(&stream->window, chunk->len, (flags & FRAME_FLOW_BLOCKED) != 0))
        return report_violation(stream, "DATA exceeds the window", err);
    stream->received_fin = (flags & FRAME_FIN) != 0 && chunk->is_last;
    stream->events->on_data(stream, chunk->data, chunk->len, stream->received_fin);
    return true;
}

static bool handle_headers(struct mux_stream *stream, const struct frame_chunk *chunk,
                           struct error *err)
{
    uint8_t flags = chunk->is_last ? chunk->frame->flags : 0;
    bool fin = (flags & FRAME_FIN) != 0;
    bool block_end = (flags & FRAME_BLOCK_END) != 0;
    if (stream->received_fin)
        return report_violation(stream, "HEADERS after FIN", err);
    if (stream->events->on_headers == nullptr)
        return report_violation(stream, "HEADERS on a TCP stream", err);
    if (fin && !block_end)
        return report_violation(stream, "FIN inside a header block", err);
    stream->received_fin = fin;
    stream->events->on_headers(stream, chunk->data, chunk->len, block_end, fin);
    return true;
}

static bool handle_window(struct mux_stream *stream, struct cursor payload, struct error *err)
{
    uint64_t limit = cursor_read_u64(&payload);
    if (limit < stream->send_limit)
        return error_set(err, 0,
                         "stream %" PRIu64 ": WINDOW lowers the limit from %" PRIu64 " to %" PRIu64,
                         get_id(stream), stream->send_limit, limit);
    stream->send_limit = limit;
    if (stream->has_output)
        schedule_stream(stream);
    return true;
}

/* Declined during a resend: a copy that fits the window has no charge of its own, and so must not
 * come to wait for the reader. */
static void handle_window_shrink(struct mux_stream *stream, struct cursor payload)
{
    if (!stream->is_resending)
        stream->send_limit = max(stream->sent, min(stream->send_limit, cursor_read_u64(&payload)));
    put_limit(stream, FRAME_WINDOW_SHRINK_ACK, stream->send_limit);
}

static bool handle_window_shrink_ack(struct mux_stream *stream, struct cursor payload,
                                     struct error *err)
{
    if (!mux_window_handle_shrink_ack(&stream->window, cursor_read_u64(&payload)))
        return report_violation(
            stream, "WINDOW_SHRINK_ACK is unrequested, or below the bytes received", err);
    grant_window_if_needed(stream);
    return true;
}

static bool handle_reset(struct mux_stream *stream, uint8_t flags, struct cursor payload,
                         struct error *err)
{
    struct mux_reset reset;
    char text[MUX_RESET_TEXT_SIZE];
    if (!frame_decode_reset(payload, flags, &reset, text))
        return report_violation(stream, "malformed RESET", err);
    reset.refused &= stream->mux->settings.is_initiator && !stream->accepted;
    /* At most once for each stream, since the route does not count that retry as an attempt. */
    reset.needs_small_window &= reset.refused && !stream->needs_small_window;
    stream->needs_small_window |= reset.needs_small_window;
    stream->mux->needs_small_windows |= reset.needs_small_window;

    detach_stream(stream);
    mux_stream_deliver_reset(stream, &reset);
    return true;
}

bool mux_handle_stream_frame(struct mux *mux, const struct frame_chunk *chunk, struct error *err)
{
    const struct frame *frame = chunk->frame;
    struct hash_node *node = hash_table_find_first(&mux->streams_by_id, frame->stream_id);
    if (node == nullptr) {
        if (frame->stream_id == 0 || frame->stream_id > mux->last_id)
            return error_set(err, 0, "stream %" PRIu64 " was never opened", frame->stream_id);
        return true; /* the stream is closed: the peer's frames can cross our RESET in flight */
    }

    struct mux_stream *stream = container_of(node, struct mux_stream, id_node);
    struct cursor payload = cursor_from_bytes(chunk->data, chunk->len);
    if (frame->type == FRAME_PROBE)
        return mux_handle_probe(stream, cursor_read_u8(&payload), err);
    if (!stream->accepted && mux->settings.is_initiator && frame->type != FRAME_RESET)
        start_granting(stream);
    switch (frame->type) {
    case FRAME_DATA:
        return handle_data(stream, chunk, err);
    case FRAME_HEADERS:
        return handle_headers(stream, chunk, err);
    case FRAME_WINDOW:
        return handle_window(stream, payload, err);
    case FRAME_WINDOW_SHRINK:
        handle_window_shrink(stream, payload);
        return true;
    case FRAME_WINDOW_SHRINK_ACK:
        return handle_window_shrink_ack(stream, payload, err);
    case FRAME_RESET:
        return handle_reset(stream, frame->flags, payload, err);
    default:
        return true;
    }
}
