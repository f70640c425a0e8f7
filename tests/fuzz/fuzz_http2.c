/* Fuzzes the HTTP/2 frame layer against an nghttp2 session, in both roles. Both get the same
 * frames, and must deliver the same messages and fail on the same frame. After a frame that the two
 * treat differently by design, the script only tests that the codec survives. */
#include "fuzz.h"
#include "http/session/codec.h"
#include "script.h"

#include <nghttp2/nghttp2.h>

constexpr size_t STREAMS_MAX = 32;
constexpr unsigned REFERENCE_CONTINUATIONS_MAX = 8;

enum event_type {
    EVENT_HEADERS = 256, /* smaller values are bytes of DATA */
    EVENT_END,
    EVENT_RESET
};

/* What one implementation has delivered. */
struct transcript {
    uint64_t hash;
    bool has_failed;
};

static struct {
    struct cursor script;
    struct h2_codec codec;
    struct h2_stream streams[STREAMS_MAX];
    bool has_headers[STREAMS_MAX];
    nghttp2_session *reference;
    struct buffer reference_headers;
    struct transcript actual, expected;
    bool is_server, is_comparable;
    int32_t last_id, block_id;
    struct cursor block;         /* the rest of an unfinished header block */
    unsigned continuation_count; /* of the current header block */
} state;

static void record_event(struct transcript *transcript, int32_t id, uint64_t event)
{
    transcript->hash = hash_number(hash_number(transcript->hash, (uint64_t)id), event);
}

static void record_data(struct transcript *transcript, int32_t id, const uint8_t *data, size_t len,
                        bool end_stream)
{
    for (size_t i = 0; i < len; i++)
        record_event(transcript, id, data[i]);
    if (end_stream)
        record_event(transcript, id, EVENT_END);
}

static void on_headers(struct h2_stream *stream, const struct h2_header_list *headers,
                       const struct mux_reset *, bool end_stream)
{
    state.has_headers[stream - state.streams] = true;
    record_event(&state.actual, stream->id, EVENT_HEADERS);
    record_data(&state.actual, stream->id, headers->bytes.next, headers->bytes.remaining,
                end_stream);
}

static void on_data(struct h2_stream *stream, const uint8_t *data, size_t len, bool end_stream)
{
    record_data(&state.actual, stream->id, data, len, end_stream);
    h2_stream_consume(stream, len);
}

static struct h2_body_chunk read_body(struct h2_stream *, uint8_t *buffer, size_t capacity)
{
    memset(buffer, 0, capacity);
    return (struct h2_body_chunk){.len = capacity, .end_stream = true};
}

static bool has_pending_body(struct h2_stream *)
{
    return true;
}

static void on_closed(struct h2_stream *stream, uint32_t code, bool reset_by_peer)
{
    if (reset_by_peer)
        record_event(&state.actual, stream->id, EVENT_RESET + (uint64_t)code);
    else if (code != H2_NO_ERROR)
        state.is_comparable = false; /* nghttp2's validation of messages is off */
}

static void on_lost(struct h2_stream *, const struct error *)
{
}

static void on_request(void *, const struct h2_request *request)
{
    size_t index = (size_t)request->id / 2;
    if (index >= STREAMS_MAX) {
        state.is_comparable = false;
        h2_streams_send_response(&state.codec.streams, request, &(struct buffer){});
        return;
    }
    h2_stream_accept(&state.streams[index], &state.codec.streams, request);
    on_headers(&state.streams[index], request->headers, nullptr, request->end_stream);
}

static void on_change(void *)
{
}

static int on_reference_header(nghttp2_session *, const nghttp2_frame *, const uint8_t *name,
                               size_t name_len, const uint8_t *value, size_t value_len, uint8_t,
                               void *)
{
    h2_headers_append(&state.reference_headers,
                      &(struct h2_header){name, value, name_len, value_len, false});
    return 0;
}

static int on_reference_data(nghttp2_session *, uint8_t, int32_t id, const uint8_t *data,
                             size_t len, void *)
{
    record_data(&state.expected, id, data, len, false);
    return 0;
}

static int on_reference_frame(nghttp2_session *session, const nghttp2_frame *frame, void *)
{
    int32_t id = frame->hd.stream_id;
    uint8_t type = frame->hd.type;
    if (type == NGHTTP2_HEADERS)
        record_event(&state.expected, id, EVENT_HEADERS);
    if (type == NGHTTP2_HEADERS || type == NGHTTP2_DATA)
        record_data(&state.expected, id, state.reference_headers.data, state.reference_headers.len,
                    (frame->hd.flags & NGHTTP2_FLAG_END_STREAM) != 0);
    if (type == NGHTTP2_RST_STREAM && nghttp2_session_get_stream_remote_close(session, id) >= 0)
        record_event(&state.expected, id, EVENT_RESET + (uint64_t)frame->rst_stream.error_code);
    state.reference_headers.len = 0;
    return 0;
}

static int on_reference_frame_sent(nghttp2_session *, const nghttp2_frame *frame, void *)
{
    state.expected.has_failed |= frame->hd.type == NGHTTP2_GOAWAY;
    return 0;
}

static void start_reference(void)
{
    nghttp2_session_callbacks *callbacks = nullptr;
    nghttp2_option *options = nullptr;
    fuzz_require(nghttp2_session_callbacks_new(&callbacks) == 0 &&
                 nghttp2_option_new(&options) == 0);
    nghttp2_session_callbacks_set_on_header_callback(callbacks, on_reference_header);
    nghttp2_session_callbacks_set_on_data_chunk_recv_callback(callbacks, on_reference_data);
    nghttp2_session_callbacks_set_on_frame_recv_callback(callbacks, on_reference_frame);
    nghttp2_session_callbacks_set_on_frame_send_callback(callbacks, on_reference_frame_sent);
    nghttp2_option_set_no_http_messaging(options, 1);
    nghttp2_option_set_no_closed_streams(options, 1);
    /* Like RFC 9113, the codec limits a SETTINGS frame only by its size. */
    nghttp2_option_set_max_settings(options, H2_FRAME_PAYLOAD_MAX);
    int status = state.is_server
                     ? nghttp2_session_server_new2(&state.reference, callbacks, nullptr, options)
                     : nghttp2_session_client_new2(&state.reference, callbacks, nullptr, options);
    fuzz_require(status == 0);
    nghttp2_submit_settings(state.reference, NGHTTP2_FLAG_NONE, nullptr, 0);
    nghttp2_option_del(options);
    nghttp2_session_callbacks_del(callbacks);
}

static void flush_both(void)
{
    const uint8_t *output = nullptr;
    while (nghttp2_session_mem_send(state.reference, &output) > 0)
        continue;
    while (h2_codec_encode(&state.codec, KIB(16)) == H2_ENCODE_MORE)
        state.codec.writer.output.len = 0;
    state.codec.writer.output.len = 0;
    state.actual.has_failed |= state.codec.writer.is_closed;
}

/* The codec gets the bytes in two parts. */
static void feed_both(const void *bytes, size_t len)
{
    struct error err;
    size_t first_len = script_read_choice(&state.script, 64);
    struct cursor parts[2] = {cursor_from_bytes(bytes, min(first_len, len))};
    parts[1] = cursor_from_bytes(parts[0].next + parts[0].remaining, len - parts[0].remaining);
    for (size_t i = 0; i < COUNT_OF(parts) && !state.actual.has_failed; i++)
        state.actual.has_failed =
            h2_codec_decode(&state.codec, &parts[i], SIZE_MAX, &err) != H2_DECODE_OK;
    if (state.is_comparable)
        state.expected.has_failed |= nghttp2_session_mem_recv(state.reference, bytes, len) < 0;
    flush_both();
}

static bool is_idle(int32_t id)
{
    return id % 2 == 0 || id > state.last_id;
}

static bool has_received_headers(int32_t id)
{
    size_t index = (size_t)id / 2;
    return index < STREAMS_MAX && state.has_headers[index];
}

/* nghttp2 fails the connection for a frame after END_STREAM or DATA before HEADERS, ignores some
 * invalid frames on closed streams, validates the stream id of GOAWAY, and limits the number of
 * CONTINUATION frames but not their size. */
static bool is_known_difference(const struct h2_frame *frame)
{
    int remote_close = nghttp2_session_get_stream_remote_close(state.reference, frame->stream_id);
    bool is_message = frame->type == NGHTTP2_HEADERS || frame->type == NGHTTP2_DATA;
    if (frame->type == NGHTTP2_CONTINUATION &&
        (state.continuation_count > REFERENCE_CONTINUATIONS_MAX ||
         frame->len > H2_FRAME_PAYLOAD_MAX))
        return true;
    if (frame->type == NGHTTP2_PUSH_PROMISE)
        return !state.is_server; /* only the codec has disabled push */
    if (frame->type == NGHTTP2_GOAWAY)
        return frame->stream_id == 0 && frame->len >= 8;
    if (is_idle(frame->stream_id))
        return false;
    if (frame->type == NGHTTP2_DATA && !has_received_headers(frame->stream_id))
        return true;
    return is_message ? remote_close != 0
                      : frame->type == NGHTTP2_WINDOW_UPDATE && remote_close < 0;
}

static void put_block_fragment(struct h2_frame *frame, struct writer *payload)
{
    size_t len = script_read_choice(&state.script, 16);
    len = min(len, state.block.remaining);
    writer_put_bytes(payload, cursor_read_bytes(&state.block, len), len);
    frame->flags |= state.block.remaining == 0 ? NGHTTP2_FLAG_END_HEADERS : 0;
    state.block_id = state.block.remaining == 0 ? 0 : frame->stream_id;
}

static void start_block(int32_t id)
{
    if (has_received_headers(id))
        state.block = cursor_from_bytes("\x40\1a\1b", 5);
    else if (state.is_server)
        state.block = cursor_from_bytes("\x82\x86\x84\1\1a", 6);
    else
        state.block = cursor_from_bytes("\x88", 1);
}

static void put_message_payload(struct h2_frame *frame, struct writer *payload)
{
    static const uint8_t zeros[UINT8_MAX];
    frame->flags = cursor_read_u8(&state.script) & (uint8_t)~NGHTTP2_FLAG_END_HEADERS;
    uint8_t pad_length = 0;
    if (h2_frame_has_flag(frame, NGHTTP2_FLAG_PADDED)) {
        pad_length = cursor_read_u8(&state.script);
        writer_put_u8(payload, pad_length);
    }
    if (frame->type == NGHTTP2_HEADERS) {
        writer_put_bytes(payload, zeros, h2_frame_has_flag(frame, NGHTTP2_FLAG_PRIORITY) ? 5 : 0);
        start_block(frame->stream_id);
        put_block_fragment(frame, payload);
    } else {
        for (unsigned count = script_read_choice(&state.script, 64); count > 0; count--)
            writer_put_u8(payload, (uint8_t)count);
    }
    writer_put_bytes(payload, zeros, pad_length);
}

static void put_setting(struct h2_frame *frame, struct writer *payload)
{
    static const uint32_t values[] = {0, 1, 2, KIB(16) - 1, KIB(16), MIB(16), UINT32_MAX};
    uint16_t id = (uint16_t)script_read_choice(&state.script, 8);
    uint32_t value = values[script_read_choice(&state.script, COUNT_OF(values))];
    frame->flags = id == 0 ? NGHTTP2_FLAG_ACK : 0;
    if (id == 0)
        return;
    writer_put_u16(payload, id);
    /* The owner of a codec enforces MAX_CONCURRENT_STREAMS, while nghttp2 queues the requests. */
    writer_put_u32(payload, id == NGHTTP2_SETTINGS_MAX_CONCURRENT_STREAMS ? UINT32_MAX : value);
}

static void put_payload(struct h2_frame *frame, struct writer *payload)
{
    switch (frame->type) {
    case NGHTTP2_DATA:
    case NGHTTP2_HEADERS:
        put_message_payload(frame, payload);
        break;
    case NGHTTP2_CONTINUATION:
        put_block_fragment(frame, payload);
        break;
    case NGHTTP2_SETTINGS:
        put_setting(frame, payload);
        break;
    case NGHTTP2_PRIORITY:
        writer_put_uint(payload, 0, 5);
        break;
    case NGHTTP2_PING:
    case NGHTTP2_GOAWAY:
        writer_put_u64(payload, (uint64_t)cursor_read_u8(&state.script) << 32);
        break;
    default:
        writer_put_u32(payload, cursor_read_u8(&state.script));
        break;
    }
}

static int32_t choose_stream_id(uint8_t type)
{
    if (script_should_inject_fault(&state.script))
        return (int32_t)script_read_choice(&state.script, 2 * STREAMS_MAX + 4);
    if (type == NGHTTP2_CONTINUATION)
        return state.block_id;
    if (type == NGHTTP2_SETTINGS || type == NGHTTP2_PING || type == NGHTTP2_GOAWAY)
        return 0;
    int32_t next_id = state.last_id + (state.is_server && type == NGHTTP2_HEADERS ? 2 : 0);
    return max(next_id - 2 * (int32_t)script_read_choice(&state.script, 3), 0);
}

static void feed_frame(void)
{
    uint8_t bytes[H2_FRAME_HEADER_SIZE + H2_FRAME_PAYLOAD_MAX + 1] = {};
    struct writer payload = writer_from_buffer(bytes + H2_FRAME_HEADER_SIZE, H2_FRAME_PAYLOAD_MAX);
    struct h2_frame frame = {.type = NGHTTP2_CONTINUATION};
    if (state.block_id == 0 || script_should_inject_fault(&state.script))
        frame.type = (uint8_t)(script_read_choice(&state.script, 16) % 12);
    frame.stream_id = choose_stream_id(frame.type);
    put_payload(&frame, &payload);
    frame.len = (uint32_t)payload.len;
    if (script_should_inject_fault(&state.script)) {
        frame.len = (uint32_t)min(script_read_size(&state.script, 14), H2_FRAME_PAYLOAD_MAX + 1);
        /* Such a frame is still valid, but its message may not be. */
        state.is_comparable &=
            frame.len > H2_FRAME_PAYLOAD_MAX ||
            (frame.type != NGHTTP2_HEADERS && frame.type != NGHTTP2_CONTINUATION);
    }
    state.continuation_count =
        frame.type == NGHTTP2_CONTINUATION ? state.continuation_count + 1 : 0;
    state.is_comparable &= !is_known_difference(&frame);
    if (state.is_server && frame.type == NGHTTP2_HEADERS && is_idle(frame.stream_id) &&
        frame.stream_id % 2 == 1)
        state.last_id = frame.stream_id;
    h2_frame_encode(frame, bytes);
    feed_both(bytes, H2_FRAME_HEADER_SIZE + frame.len);
}

/* Sends a request or a response that has no body. */
static void send_message(void)
{
    static const uint8_t list[] = {0, 0, 0, 0, 1, 0, 0, 0, 1, 'a', 'b'};
    const nghttp2_nv field = {
        .name = (uint8_t *)"a", .value = (uint8_t *)"b", .namelen = 1, .valuelen = 1};
    struct cursor headers = cursor_from_bytes(list, sizeof list);
    size_t index = state.is_server ? script_read_choice(&state.script, STREAMS_MAX)
                                   : (size_t)(state.last_id + 2) / 2;
    if (index == STREAMS_MAX || state.block_id != 0)
        return;
    /* A body is sent only by the codec, as far as the fuzzed windows allow. */
    bool has_body = !state.is_comparable && script_read_choice(&state.script, 2) == 0;
    struct h2_stream *stream = &state.streams[index];
    if (!state.is_server &&
        h2_stream_send_request(stream, &state.codec.streams, headers, !has_body)) {
        state.last_id = stream->id;
        nghttp2_submit_request(state.reference, nullptr, &field, 1, nullptr, nullptr);
    } else if (state.is_server && stream->streams != nullptr && !stream->sent_end) {
        h2_stream_send_response(stream, has_body ? H2_RESPONSE_WITH_BODY : H2_RESPONSE_HEADERS_ONLY,
                                headers);
        nghttp2_submit_response(state.reference, stream->id, &field, 1, nullptr);
    }
    h2_stream_resume(stream);
    flush_both();
}

static void run_script(void)
{
    static const uint8_t settings[H2_FRAME_HEADER_SIZE] = {0, 0, 0, NGHTTP2_SETTINGS};
    flush_both();
    if (state.is_server)
        feed_both(NGHTTP2_CLIENT_MAGIC, NGHTTP2_CLIENT_MAGIC_LEN);
    if (!script_should_inject_fault(&state.script))
        feed_both(settings, sizeof settings);
    while (script_has_input(&state.script) && !state.actual.has_failed) {
        unsigned action = script_read_choice(&state.script, 64);
        if (action == 0) {
            size_t len = cursor_read_u8(&state.script);
            len = min(len, state.script.remaining);
            state.is_comparable = false;
            feed_both(state.script.next, len);
        } else if (action < 12) {
            send_message();
        } else {
            feed_frame();
        }
        /* nghttp2 checks a block as it arrives, and the codec at its end. */
        if (!state.is_comparable || (state.block_id != 0 && !state.actual.has_failed))
            continue;
        fuzz_require(state.actual.has_failed == state.expected.has_failed);
        fuzz_require(state.actual.has_failed || state.actual.hash == state.expected.hash);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const struct address peer_address;
    static const struct h2_stream_events events = {.on_headers = on_headers,
                                                   .on_data = on_data,
                                                   .read_body = read_body,
                                                   .has_pending_body = has_pending_body,
                                                   .on_closed = on_closed,
                                                   .on_lost = on_lost};
    log_configure(LOG_LEVEL_ERROR, LOG_FORMAT_TEXT);
    memset(&state, 0, sizeof state);
    state.script = cursor_from_bytes(data, size);
    state.is_server = script_read_choice(&state.script, 2) == 0;
    state.is_comparable = true;
    state.last_id = -1;
    for (size_t i = 0; i < STREAMS_MAX; i++)
        h2_stream_init(&state.streams[i], &events);

    struct loop loop;
    struct loop_task flush_task;
    struct budget budget = {.limit = MIB(64)};
    loop_init(&loop, nullptr, 0);
    loop_task_init(&flush_task, nullptr);
    struct h2_context context = {.loop = &loop,
                                 .memory = h2_memory_new(&budget, H2_MEMORY_RESERVE_BYTES),
                                 .stream_budget = &budget,
                                 .header_limit_bytes = KIB(64)};
    struct h2_codec_settings settings = {.role = state.is_server ? H2_ROLE_SERVER : H2_ROLE_CLIENT,
                                         .context = &context,
                                         .peer_address = &peer_address,
                                         .flush_task = &flush_task,
                                         .on_request = on_request,
                                         .on_change = on_change,
                                         .on_ping = h2_codec_ack_ping};
    fuzz_require(h2_codec_init(&state.codec, &settings));
    start_reference();
    run_script();

    h2_streams_on_lost(&state.codec.streams, nullptr, SIZE_MAX);
    h2_codec_deinit(&state.codec);
    h2_memory_free(context.memory);
    nghttp2_session_del(state.reference);
    buffer_free(&state.reference_headers);
    return 0;
}
