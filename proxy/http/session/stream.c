#include "http/session/stream.h"

#include "base/random.h"
#include "http/session/frame_writer.h"

#include <nghttp2/nghttp2.h>

/* Bounds the output that a blocked connection holds once memory is exhausted. */
constexpr size_t EXHAUSTED_DATA_FRAME_MAX = KIB(2);

/* One batch serves or closes at most this many streams, so that other traffic is not delayed. */
constexpr size_t BATCH_STEPS = 512;

/* h2_stream_write_body() takes nothing once this much output is waiting. */
constexpr size_t WAITING_OUTPUT_MAX = KIB(64);

const char *h2_error_get_name(uint32_t code)
{
    return nghttp2_http2_strerror(code);
}

static void schedule_flush(struct h2_streams *streams)
{
    loop_defer_task(streams->settings->context->loop, streams->settings->flush_task);
}

static bool has_memory(const struct h2_streams *streams, enum h2_memory_purpose purpose)
{
    return h2_memory_has_space(streams->window.memory, purpose, 0);
}

/* The multiplier is odd, so different ids have different hashes. */
static uint64_t hash_id(const struct h2_streams *streams, int32_t id)
{
    return (uint64_t)id * streams->hash_multiplier;
}

struct h2_stream *h2_streams_find(const struct h2_streams *streams, int32_t id)
{
    struct hash_node *node = hash_table_find_first(&streams->by_id, hash_id(streams, id));
    return node != nullptr ? container_of(node, struct h2_stream, id_node) : nullptr;
}

static void attach_stream(struct h2_stream *stream, struct h2_streams *streams, int32_t id)
{
    stream->streams = streams;
    stream->id = id;
    stream->state = H2_STREAM_OPEN;
    stream->is_sending_body = stream->sent_end = stream->received_end = stream->is_closed = false;
    stream->send_window = streams->initial_send_window;
    stream->validator = (struct h2_validator){};
    stream->window = (struct h2_stream_window){};
    hash_table_insert(&streams->by_id, &stream->id_node, hash_id(streams, id));
    list_append(&streams->attached, &stream->node);
    streams->count++;
}

static void detach_stream(struct h2_stream *stream)
{
    hash_table_remove(&stream->streams->by_id, &stream->id_node);
    list_remove(&stream->node);
    list_remove(&stream->send_node);
    list_remove(&stream->reset_node);
    stream->streams->count--;
    stream->streams->truncated_count -= stream->truncated ? 1 : 0;
    stream->streams = nullptr;
}

/* Closing */

/* The owner is notified later, since it may be the caller. */
static void mark_closed(struct h2_stream *stream, uint32_t code)
{
    stream->is_closed = true;
    stream->is_sending_body = false;
    stream->reset_code = code;
    list_remove(&stream->reset_node);
    list_remove(&stream->send_node);
    list_append(&stream->streams->closed, &stream->send_node);
    schedule_flush(stream->streams);
}

static void notify_closed(struct h2_stream *stream, uint32_t code)
{
    struct h2_streams *streams = stream->streams;
    const struct h2_codec_settings *settings = streams->settings;
    if (code != H2_NO_ERROR && code != H2_REFUSED_STREAM && stream->state != H2_STREAM_CANCELLED)
        streams->cancel_count++;
    detach_stream(stream);
    stream->events->on_closed(stream, code, stream->state == H2_STREAM_RESET_BY_PEER);
    if (settings->role == H2_ROLE_CLIENT)
        settings->on_change(settings->user);
}

static void reset_stream(struct h2_stream *stream, uint32_t code)
{
    if (stream->is_closed)
        return;
    h2_frame_writer_put_reset(stream->streams->writer, stream->id, code);
    mark_closed(stream, code);
}

static void reject_stream(struct h2_stream *stream, uint32_t code)
{
    reset_stream(stream, code);
    stream->reset_code = NGHTTP2_PROTOCOL_ERROR;
}

/* Sending */

static void record_sent_end(struct h2_stream *stream)
{
    stream->sent_end = true;
    stream->is_sending_body = false;
    list_remove(&stream->send_node);
    if (stream->received_end)
        mark_closed(stream, H2_NO_ERROR);
    else if (stream->state == H2_STREAM_DISCARDING_REQUEST)
        reset_stream(stream, H2_NO_ERROR);
}

static void put_headers(struct h2_stream *stream, struct cursor headers, bool end_stream)
{
    h2_frame_writer_put_headers(stream->streams->writer, stream->id, headers, end_stream);
    schedule_flush(stream->streams);
    if (end_stream)
        record_sent_end(stream);
}

/* A backend may close the whole connection for a list above its MAX_HEADER_LIST_SIZE. */
static void put_trailers(struct h2_stream *stream, struct cursor trailers)
{
    const struct h2_streams *streams = stream->streams;
    if (streams->settings->role == H2_ROLE_CLIENT &&
        h2_headers_get_size(trailers) > streams->peer_header_limit)
        reset_stream(stream, H2_INTERNAL_ERROR);
    else
        put_headers(stream, trailers, true);
}

static size_t get_send_credit(const struct h2_stream *stream)
{
    return (size_t)max(min(stream->send_window, stream->streams->send_window), 0);
}

static void consume_send_credit(struct h2_stream *stream, size_t len)
{
    stream->send_window -= (int64_t)len;
    stream->streams->send_window -= (int64_t)len;
}

static void enqueue_stream(struct h2_stream *stream)
{
    if (stream->is_sending_body && list_is_empty(&stream->send_node))
        list_append(&stream->streams->sendable, &stream->send_node);
}

/* Sends one DATA frame, or the end of the message. `stream` is in no queue. */
static void send_body_chunk(struct h2_stream *stream, size_t frame_max)
{
    struct h2_streams *streams = stream->streams;
    size_t capacity = min(get_send_credit(stream), frame_max);
    if (capacity == 0 && stream->events->has_pending_body(stream)) {
        if (stream->send_window > 0)
            list_append(&streams->blocked, &stream->send_node);
        return;
    }
    uint8_t *buffer = h2_frame_writer_reserve_data(streams->writer, capacity);
    if (buffer == nullptr)
        return;
    struct h2_body_chunk chunk = stream->events->read_body(stream, buffer, capacity);
    bool ends_with_data = chunk.end_stream && chunk.trailers == nullptr;
    if (chunk.len > 0 || ends_with_data)
        h2_frame_writer_commit_data(streams->writer, stream->id, chunk.len, ends_with_data);
    consume_send_credit(stream, chunk.len);
    if (ends_with_data)
        record_sent_end(stream);
    else if (chunk.end_stream)
        put_trailers(stream, h2_header_block_get_cursor(chunk.trailers));
    else if (chunk.len > 0 && stream->events->has_pending_body(stream))
        enqueue_stream(stream);
}

/* Other streams may never become idle, so a reset waits only for its own stream's data. */
static void send_pending_resets(struct h2_streams *streams, bool is_idle)
{
    list_for_each_safe (node, &streams->reset_pending) {
        struct h2_stream *stream = container_of(node, struct h2_stream, reset_node);
        if (is_idle || stream->send_window <= 0 || !stream->events->has_pending_body(stream))
            reset_stream(stream, stream->reset_code);
    }
}

static struct list *get_next_queue(struct h2_streams *streams)
{
    if (streams->send_window > 0 && !list_is_empty(&streams->blocked))
        return &streams->blocked;
    return list_is_empty(&streams->sendable) ? nullptr : &streams->sendable;
}

static void adapt_windows(struct h2_streams *streams)
{
    if (!h2_connection_window_update(&streams->window))
        return;
    list_for_each (node, &streams->attached) {
        struct h2_stream *stream = container_of(node, struct h2_stream, node);
        if (!stream->is_closed)
            h2_stream_window_replenish(&stream->window, &streams->window, stream->id, 0);
    }
}

bool h2_streams_send_frames(struct h2_streams *streams, size_t batch_bytes)
{
    adapt_windows(streams);
    size_t frame_max = has_memory(streams, H2_MEMORY_ESTABLISHED) ? H2_FRAME_PAYLOAD_MAX
                                                                  : EXHAUSTED_DATA_FRAME_MAX;
    struct list *queue = get_next_queue(streams);
    for (size_t step = 0;
         queue != nullptr && step < BATCH_STEPS && streams->writer->output.len < batch_bytes;
         step++) {
        struct h2_stream *stream = container_of(queue->next, struct h2_stream, send_node);
        list_remove(&stream->send_node);
        send_body_chunk(stream, frame_max);
        queue = get_next_queue(streams);
    }
    send_pending_resets(streams, queue == nullptr);
    for (size_t step = 0; step < BATCH_STEPS && !list_is_empty(&streams->closed); step++) {
        struct h2_stream *stream = container_of(streams->closed.next, struct h2_stream, send_node);
        notify_closed(stream, stream->reset_code);
    }
    return get_next_queue(streams) != nullptr || !list_is_empty(&streams->closed);
}

void h2_streams_init(struct h2_streams *streams, struct h2_frame_writer *writer,
                     const struct h2_codec_settings *settings)
{
    *streams = (struct h2_streams){.writer = writer,
                                   .settings = settings,
                                   .send_window = H2_DEFAULT_WINDOW,
                                   .initial_send_window = H2_DEFAULT_WINDOW,
                                   .peer_header_limit = UINT32_MAX,
                                   .last_sent_id = -1};
    random_fill_bytes(&streams->hash_multiplier, sizeof streams->hash_multiplier);
    streams->hash_multiplier |= 1;
    h2_connection_window_init(&streams->window, writer, settings->context->memory);
    struct list *lists[] = {&streams->attached, &streams->sendable, &streams->blocked,
                            &streams->closed, &streams->reset_pending};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_init(lists[i]);
}

void h2_streams_send_response(struct h2_streams *streams, const struct h2_request *request,
                              const struct buffer *headers)
{
    if (!headers->failed)
        h2_frame_writer_put_headers(streams->writer, request->id,
                                    cursor_from_bytes(headers->data, headers->len), true);
    if (headers->failed || !request->end_stream)
        h2_frame_writer_put_reset(streams->writer, request->id,
                                  headers->failed ? H2_REFUSED_STREAM : H2_NO_ERROR);
    schedule_flush(streams);
}

bool h2_streams_can_send_request(const struct h2_streams *streams)
{
    return !streams->has_received_goaway && !streams->writer->is_closed &&
           streams->last_sent_id < INT32_MAX;
}

/* Receiving */

/* Returns false if the frame must be ignored. */
static bool begin_receiving(struct h2_stream *stream, bool end_stream)
{
    if (stream->is_closed)
        return false;
    if (stream->received_end) {
        reject_stream(stream, NGHTTP2_STREAM_CLOSED);
        return false;
    }
    stream->received_end = end_stream;
    return true;
}

static void finish_receiving(struct h2_stream *stream)
{
    if (stream->received_end && stream->sent_end && !stream->is_closed)
        notify_closed(stream, H2_NO_ERROR);
}

void h2_stream_on_headers(struct h2_stream *stream, const struct h2_header_list *headers,
                          const struct mux_reset *failure, bool end_stream)
{
    if (!begin_receiving(stream, end_stream))
        return;
    if (failure != nullptr ||
        h2_validator_check_header_list(&stream->validator, headers, end_stream))
        stream->events->on_headers(stream, headers, failure, end_stream);
    else
        reject_stream(stream, NGHTTP2_PROTOCOL_ERROR);
    finish_receiving(stream);
}

void h2_streams_on_data(struct h2_streams *streams, int32_t id, struct cursor data, bool end_stream)
{
    struct h2_stream *stream = h2_streams_find(streams, id);
    if (stream == nullptr || (data.remaining == 0 && !end_stream) ||
        !begin_receiving(stream, end_stream))
        return;
    if (!h2_stream_window_receive(&stream->window, &streams->window, data.remaining))
        reject_stream(stream, NGHTTP2_FLOW_CONTROL_ERROR);
    else if (h2_validator_check_data(&stream->validator, data.remaining, end_stream))
        stream->events->on_data(stream, data.next, data.remaining, end_stream);
    else
        reject_stream(stream, NGHTTP2_PROTOCOL_ERROR);
    finish_receiving(stream);
}

void h2_streams_on_padding(struct h2_streams *streams, int32_t id, size_t len)
{
    struct h2_stream *stream = h2_streams_find(streams, id);
    if (stream != nullptr && !stream->is_closed &&
        !h2_stream_window_replenish(&stream->window, &streams->window, id, len))
        reject_stream(stream, NGHTTP2_FLOW_CONTROL_ERROR);
}

void h2_streams_on_reset(struct h2_streams *streams, int32_t id, uint32_t code)
{
    struct h2_stream *stream = h2_streams_find(streams, id);
    if (stream == nullptr)
        return;
    if (!stream->is_closed)
        stream->state = H2_STREAM_RESET_BY_PEER;
    notify_closed(stream, stream->is_closed ? stream->reset_code : code);
}

/* Returns false if the window overflows. */
static bool add_send_credit(struct h2_stream *stream, int64_t increment)
{
    if (stream->send_window <= 0 && increment > 0)
        enqueue_stream(stream);
    stream->send_window += increment;
    return stream->send_window <= INT32_MAX;
}

bool h2_streams_on_window_update(struct h2_streams *streams, int32_t id, uint32_t increment)
{
    if (id == 0) {
        streams->send_window += increment;
        return streams->send_window <= INT32_MAX;
    }
    struct h2_stream *stream = h2_streams_find(streams, id);
    if (stream != nullptr && !stream->is_closed && !add_send_credit(stream, increment))
        reject_stream(stream, NGHTTP2_FLOW_CONTROL_ERROR);
    return true;
}

bool h2_streams_on_initial_window(struct h2_streams *streams, uint32_t size)
{
    int64_t increment = (int64_t)size - streams->initial_send_window;
    streams->initial_send_window = size;
    if (increment == 0)
        return true;
    list_for_each (node, &streams->attached)
        if (!add_send_credit(container_of(node, struct h2_stream, node), increment))
            return false;
    return true;
}

void h2_streams_on_goaway(struct h2_streams *streams, int32_t last_id)
{
    list_for_each_safe (node, &streams->attached) {
        struct h2_stream *stream = container_of(node, struct h2_stream, node);
        if (stream->id > last_id)
            notify_closed(stream, stream->is_closed ? stream->reset_code : H2_REFUSED_STREAM);
    }
}

void h2_streams_on_lost(struct h2_streams *streams, const struct error *err, size_t max_count)
{
    streams->writer->is_closed = true;
    for (size_t notified = 0; notified < max_count && !list_is_empty(&streams->attached);
         notified++) {
        struct h2_stream *stream = container_of(streams->attached.next, struct h2_stream, node);
        detach_stream(stream);
        stream->events->on_lost(stream, err);
    }
}

/* The owner's operations */

void h2_stream_init(struct h2_stream *stream, const struct h2_stream_events *events)
{
    *stream = (struct h2_stream){.events = events};
    list_init(&stream->node);
    list_init(&stream->send_node);
    list_init(&stream->reset_node);
}

void h2_stream_accept(struct h2_stream *stream, struct h2_streams *streams,
                      const struct h2_request *request)
{
    attach_stream(stream, streams, request->id);
    stream->validator = request->validator;
    stream->received_end = request->end_stream;
}

bool h2_stream_send_request(struct h2_stream *stream, struct h2_streams *streams,
                            struct cursor headers, bool end_stream)
{
    if (!h2_streams_can_send_request(streams))
        return false;
    streams->last_sent_id += 2;
    attach_stream(stream, streams, streams->last_sent_id);
    stream->is_sending_body = true;
    put_headers(stream, headers, end_stream);
    return true;
}

void h2_stream_send_response(struct h2_stream *stream, enum h2_response_kind kind,
                             struct cursor headers)
{
    if (stream->streams == nullptr || stream->is_closed)
        return;
    stream->is_sending_body = kind == H2_RESPONSE_WITH_BODY;
    put_headers(stream, headers, kind == H2_RESPONSE_HEADERS_ONLY);
}

/* Streams that wait in a queue go first. */
static bool can_write_now(const struct h2_stream *stream)
{
    const struct h2_streams *streams = stream->streams;
    return streams != nullptr && stream->is_sending_body && list_is_empty(&streams->sendable) &&
           list_is_empty(&streams->blocked) && streams->writer->output.len < WAITING_OUTPUT_MAX &&
           has_memory(streams, H2_MEMORY_BULK);
}

size_t h2_stream_write_body(struct h2_stream *stream, const uint8_t *data, size_t len,
                            bool end_stream)
{
    size_t offset = 0;
    while (can_write_now(stream)) {
        size_t step = min(min(len - offset, get_send_credit(stream)), H2_PUT_DATA_MAX);
        bool is_last = end_stream && offset + step == len;
        if (step == 0 && !is_last)
            break;
        h2_frame_writer_put_data(stream->streams->writer, stream->id, data + offset, step, is_last);
        consume_send_credit(stream, step);
        schedule_flush(stream->streams);
        offset += step;
        if (is_last)
            record_sent_end(stream);
    }
    return offset;
}

bool h2_stream_write_trailers(struct h2_stream *stream, struct cursor trailers)
{
    if (stream->streams == nullptr || !stream->is_sending_body)
        return false;
    put_trailers(stream, trailers);
    return true;
}

void h2_stream_resume(struct h2_stream *stream)
{
    if (stream->streams == nullptr)
        return;
    enqueue_stream(stream);
    schedule_flush(stream->streams);
}

void h2_stream_consume(struct h2_stream *stream, size_t len)
{
    if (stream->streams == nullptr || stream->is_closed || stream->received_end)
        return;
    h2_stream_window_consume(&stream->window, &stream->streams->window, stream->id, len);
    schedule_flush(stream->streams);
}

bool h2_stream_has_sendable_body(struct h2_stream *stream)
{
    return stream->is_sending_body && get_send_credit(stream) > 0 &&
           stream->events->has_pending_body(stream);
}

void h2_stream_cancel(struct h2_stream *stream, uint32_t code)
{
    stream->state = H2_STREAM_CANCELLED;
    stream->streams->cancel_count++;
    reset_stream(stream, code);
}

void h2_stream_reset_after_body(struct h2_stream *stream, uint32_t code)
{
    if (stream->is_closed)
        return;
    stream->reset_code = code;
    if (list_is_empty(&stream->reset_node))
        list_append(&stream->streams->reset_pending, &stream->reset_node);
    schedule_flush(stream->streams);
}

void h2_stream_discard_request(struct h2_stream *stream)
{
    if (stream->state == H2_STREAM_OPEN)
        stream->state = H2_STREAM_DISCARDING_REQUEST;
    if (stream->sent_end)
        reset_stream(stream, H2_NO_ERROR);
}

bool h2_stream_truncate_response(struct h2_stream *stream)
{
    if (!stream->streams->may_truncate)
        return false;
    stream->truncated = true;
    stream->streams->truncated_count++;
    schedule_flush(stream->streams);
    return true;
}

static void release_stream(struct h2_stream *stream)
{
    const struct h2_codec_settings *settings = stream->streams->settings;
    schedule_flush(stream->streams);
    detach_stream(stream);
    if (settings->role == H2_ROLE_CLIENT)
        settings->on_change(settings->user);
}

void h2_stream_end_and_detach(struct h2_stream *stream, struct cursor trailers)
{
    if (!list_is_empty(&stream->reset_node))
        reset_stream(stream, stream->reset_code);
    else if (stream->is_sending_body && trailers.remaining > 0)
        put_trailers(stream, trailers);
    reset_stream(stream, stream->sent_end ? H2_NO_ERROR : H2_INTERNAL_ERROR);
    release_stream(stream);
}

void h2_stream_cancel_and_detach(struct h2_stream *stream, uint32_t code)
{
    if (stream->state != H2_STREAM_CANCELLED)
        h2_stream_cancel(stream, code);
    release_stream(stream);
}
