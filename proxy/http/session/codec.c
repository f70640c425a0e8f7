#include "http/session/codec.h"

#include "base/clock.h"
#include "http/session/grpc.h"

#include <nghttp2/nghttp2.h>

/* Far above the cancellation rate of legitimate clients; a flood still causes GOAWAY. */
constexpr uint64_t RESETS_BURST = 20000;
constexpr uint64_t RESETS_PER_MS = 5;

/* The limit on frames queued for a peer that does not read, and its increase for each call. */
constexpr int BACKLOG_FRAMES = 4000;
constexpr int BACKLOG_FRAMES_PER_CALL = 5;
constexpr size_t BACKLOG_ACKS = 1000;

/* Visiting this many streams takes about as long as starting one call. */
constexpr size_t STREAM_VISITS_PER_CALL = 128;

constexpr size_t RETAINED_LIST_BYTES_MAX = KIB(4);
constexpr uint32_t MAX_FRAME_SIZE_MAX = (1 << 24) - 1;
constexpr int TLS_HANDSHAKE = 0x16;

static const uint8_t goaway_ping[8] = {'g', 'o', 'a', 'w', 'a', 'y'};

static bool is_server(const struct h2_codec *codec)
{
    return codec->settings.role == H2_ROLE_SERVER;
}

static void notify_change(const struct h2_codec *codec)
{
    if (!is_server(codec))
        codec->settings.on_change(codec->settings.user);
}

static void record_goaway_reason(struct h2_codec *codec, const char *action, uint32_t code,
                                 struct cursor text)
{
    if (code == NGHTTP2_NO_ERROR || codec->goaway_reason.len > 0)
        return;
    int len = (int)min(text.remaining, 100);
    buffer_printf(&codec->goaway_reason, "the %s %s: %s%s%.*s",
                  is_server(codec) ? "client" : "backend", action, h2_error_get_name(code),
                  len > 0 ? ", " : "", len, len > 0 ? (const char *)text.next : "");
}

static void send_error_goaway(struct h2_codec *codec, uint32_t code, const char *text)
{
    codec->goaway = H2_GOAWAY_SENT;
    h2_frame_writer_put_goaway(&codec->writer, codec->last_request_id, code, text);
    record_goaway_reason(codec, "violated HTTP/2", code, cursor_from_bytes(text, strlen(text)));
    log_limited(&codec->settings.context->log_limit, "ending the HTTP/2 connection with %s: %s",
                address_format(codec->settings.peer_address).text,
                buffer_get_string(&codec->goaway_reason));
}

/* A connection error (RFC 9113, 5.4.1): no further frame is sent or processed. */
static void terminate_connection(struct h2_codec *codec, uint32_t code, const char *text)
{
    send_error_goaway(codec, code, text);
    codec->writer.is_closed = true;
}

static void put_ping(struct h2_codec *codec, uint8_t flags, const void *payload)
{
    struct h2_frame frame = {.len = sizeof(uint64_t), .type = NGHTTP2_PING, .flags = flags};
    h2_frame_writer_put_frame(&codec->writer, frame, payload);
}

/* Returns false if no further ack may be queued. */
static bool count_ack(struct h2_codec *codec)
{
    if (++codec->writer.ack_count > BACKLOG_ACKS)
        codec->failure_text = "the HTTP/2 peer floods the connection with PING or SETTINGS";
    return codec->failure_text == nullptr;
}

/* Nothing is pushed, so a stream with an even id is always idle. */
static bool is_idle_stream(const struct h2_codec *codec, int32_t id)
{
    return id % 2 == 0 ||
           id > (is_server(codec) ? codec->stream_ids.last_id : codec->streams.last_sent_id);
}

/* Header lists are not flow-controlled, and a few bytes of HPACK can expand to a large one. A
 * connection's first call also needs memory for the credit that the client has before SETTINGS.
 * Returns nullptr, or why the list must not be kept. */
static const struct mux_reset *check_header_limits(const struct h2_codec *codec,
                                                   const struct h2_header_list *headers,
                                                   bool is_request)
{
    const struct h2_memory *memory = codec->settings.context->memory;
    const struct h2_connection_window *window = &codec->streams.window;
    if (headers->size > codec->settings.context->header_limit_bytes)
        return &h2_headers_too_large;
    if (!is_server(codec))
        return nullptr; /* the session stops reading instead */
    size_t credit_bytes = h2_connection_window_get_reserved_bytes(window, 1) -
                          h2_connection_window_get_reserved_bytes(window, codec->streams.count);
    if (is_request && credit_bytes > 0 &&
        !h2_memory_has_space(memory, H2_MEMORY_CLIENT_CONNECTION, credit_bytes))
        return &h2_memory_exhausted;
    enum h2_memory_purpose purpose = is_request ? H2_MEMORY_REQUEST_HEADERS : H2_MEMORY_ESTABLISHED;
    return h2_memory_can_hold_headers(memory, purpose, headers->bytes.remaining)
               ? nullptr
               : &h2_memory_exhausted;
}

static void handle_request(struct h2_codec *codec, int32_t id, const struct h2_header_list *headers,
                           bool end_stream)
{
    if (codec->goaway == H2_GOAWAY_SENT)
        return;
    if (codec->streams.count >= codec->request_limit) {
        h2_frame_writer_put_reset(&codec->writer, id, NGHTTP2_REFUSED_STREAM);
        return;
    }
    codec->last_request_id = id;
    struct h2_request request = {.id = id,
                                 .headers = headers,
                                 .failure = check_header_limits(codec, headers, true),
                                 .end_stream = end_stream};
    bool is_valid = h2_validator_check_request(&request.validator, headers, end_stream);
    if (!is_valid && request.failure == nullptr) {
        h2_frame_writer_put_reset(&codec->writer, id, NGHTTP2_PROTOCOL_ERROR);
        return;
    }
    /* The first gRPC call selects the workarounds for this client. */
    if (request.validator.grpc && !codec->is_grpc_client) {
        codec->is_grpc_client = true;
        codec->streams.may_truncate = h2_grpc_is_go_client(headers);
        codec->pings_only_for_keepalive = h2_grpc_is_node_client(headers);
    }
    codec->settings.on_request(codec->settings.user, &request);
}

static void handle_header_list(struct h2_codec *codec, const struct h2_frame *frame,
                               const struct h2_header_list *headers)
{
    int32_t id = frame->stream_id;
    bool end_stream = h2_frame_has_flag(frame, NGHTTP2_FLAG_END_STREAM);
    bool is_idle = is_idle_stream(codec, id);
    bool is_valid_id = !is_idle;
    if (is_server(codec) && id % 2 == 1)
        is_valid_id = h2_stream_ids_record_headers(&codec->stream_ids, id, end_stream);
    struct h2_stream *stream = is_idle ? nullptr : h2_streams_find(&codec->streams, id);
    if (stream != nullptr) /* on an open stream, misplaced HEADERS are only a stream error */
        h2_stream_on_headers(stream, headers, check_header_limits(codec, headers, false),
                             end_stream);
    else if (!is_valid_id)
        terminate_connection(codec, NGHTTP2_PROTOCOL_ERROR, "HEADERS has an invalid stream id");
    else if (is_idle)
        handle_request(codec, id, headers, end_stream);
}

static void handle_headers(struct h2_codec *codec, const struct h2_frame *frame,
                           struct cursor block)
{
    struct h2_header_list headers;
    if (hpack_decoder_decode(&codec->decoder, block, codec->settings.context->header_limit_bytes,
                             &headers))
        handle_header_list(codec, frame, &headers);
    else if (codec->decoder.output.failed)
        codec->failure_text = "out of memory";
    else
        terminate_connection(codec, NGHTTP2_COMPRESSION_ERROR, "the header block is malformed");
    h2_frame_reader_release_block(&codec->reader);
    if (codec->decoder.output.capacity > RETAINED_LIST_BYTES_MAX)
        buffer_free(&codec->decoder.output);
}

static void handle_data_start(struct h2_codec *codec, const struct h2_frame *frame,
                              size_t padding_len)
{
    if (is_idle_stream(codec, frame->stream_id))
        terminate_connection(codec, NGHTTP2_PROTOCOL_ERROR, "DATA is on an idle stream");
    else if (!h2_connection_window_receive(&codec->streams.window, frame->len))
        terminate_connection(codec, NGHTTP2_FLOW_CONTROL_ERROR,
                             "DATA exceeds the connection window");
    else if (padding_len > 0)
        h2_streams_on_padding(&codec->streams, frame->stream_id, padding_len);
}

/* A token bucket. Calls that are already open may complete after the GOAWAY. */
static void limit_reset_rate(struct h2_codec *codec)
{
    uint64_t now_ms = clock_now_ms();
    codec->reset_count -= min(codec->reset_count, (now_ms - codec->last_reset_ms) * RESETS_PER_MS);
    codec->last_reset_ms = now_ms;
    if (++codec->reset_count > RESETS_BURST && codec->goaway != H2_GOAWAY_SENT)
        send_error_goaway(codec, H2_INTERNAL_ERROR, "too many streams are reset");
}

/* gRPC's C core may cancel a call whose HEADERS it never sent, which RFC 9113 forbids. */
static void handle_reset(struct h2_codec *codec, int32_t id, uint32_t code)
{
    if (!is_idle_stream(codec, id)) {
        h2_streams_on_reset(&codec->streams, id, code);
        if (is_server(codec))
            limit_reset_rate(codec);
    } else if (!codec->is_grpc_client) {
        terminate_connection(codec, NGHTTP2_PROTOCOL_ERROR, "RST_STREAM is on an idle stream");
    }
}

/* Returns the error code for an invalid `value`, or NO_ERROR. */
static uint32_t apply_setting(struct h2_codec *codec, uint16_t id, uint32_t value,
                              uint32_t *window_size)
{
    switch (id) {
    case NGHTTP2_SETTINGS_HEADER_TABLE_SIZE:
        hpack_encoder_limit_table(&codec->writer.encoder, value);
        return NGHTTP2_NO_ERROR;
    case NGHTTP2_SETTINGS_ENABLE_PUSH:
        return value > (is_server(codec) ? 1U : 0U) ? NGHTTP2_PROTOCOL_ERROR : NGHTTP2_NO_ERROR;
    case NGHTTP2_SETTINGS_MAX_CONCURRENT_STREAMS:
        codec->peer_stream_limit = value;
        return NGHTTP2_NO_ERROR;
    case NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE:
        *window_size = value;
        return value > INT32_MAX ? NGHTTP2_FLOW_CONTROL_ERROR : NGHTTP2_NO_ERROR;
    case NGHTTP2_SETTINGS_MAX_FRAME_SIZE:
        return value < H2_FRAME_PAYLOAD_MAX || value > MAX_FRAME_SIZE_MAX ? NGHTTP2_PROTOCOL_ERROR
                                                                          : NGHTTP2_NO_ERROR;
    case NGHTTP2_SETTINGS_MAX_HEADER_LIST_SIZE:
        codec->streams.peer_header_limit = value;
        return NGHTTP2_NO_ERROR;
    default:
        return NGHTTP2_NO_ERROR;
    }
}

static void handle_settings(struct h2_codec *codec, struct cursor payload)
{
    uint32_t window_size = codec->streams.initial_send_window;
    uint32_t code = NGHTTP2_NO_ERROR;
    while (payload.remaining > 0 && code == NGHTTP2_NO_ERROR) {
        uint16_t id = cursor_read_u16(&payload);
        code = apply_setting(codec, id, cursor_read_u32(&payload), &window_size);
    }
    if (code == NGHTTP2_NO_ERROR && !h2_streams_on_initial_window(&codec->streams, window_size))
        code = NGHTTP2_FLOW_CONTROL_ERROR;
    if (code != NGHTTP2_NO_ERROR) {
        terminate_connection(codec, code, "SETTINGS has an invalid value");
        return;
    }
    if (count_ack(codec))
        h2_frame_writer_put_frame(
            &codec->writer, (struct h2_frame){.type = NGHTTP2_SETTINGS, .flags = NGHTTP2_FLAG_ACK},
            nullptr);
    notify_change(codec);
}

static void handle_settings_ack(struct h2_codec *codec)
{
    if (codec->settings_ack_count == codec->writer.settings_count) {
        terminate_connection(codec, NGHTTP2_PROTOCOL_ERROR, "a SETTINGS ack is unexpected");
        return;
    }
    h2_connection_window_on_settings_ack(&codec->streams.window, ++codec->settings_ack_count);
    notify_change(codec);
}

static void handle_ping(struct h2_codec *codec, bool is_ack, const uint8_t *bytes)
{
    uint64_t payload = 0;
    memcpy(&payload, bytes, sizeof payload);
    if (!is_ack && is_server(codec))
        codec->settings.on_ping(codec, payload);
    else if (!is_ack)
        h2_codec_ack_ping(codec, payload);
    else if (codec->goaway == H2_GOAWAY_ANNOUNCED &&
             memcmp(&payload, goaway_ping, sizeof goaway_ping) == 0)
        h2_codec_finish_goaway(codec);
}

static void handle_goaway(struct h2_codec *codec, struct cursor payload)
{
    int32_t last_id = (int32_t)(cursor_read_u32(&payload) & INT32_MAX);
    uint32_t code = cursor_read_u32(&payload);
    record_goaway_reason(codec, "sent GOAWAY", code, payload);
    codec->streams.has_received_goaway = true;
    notify_change(codec);
    if (!is_server(codec))
        h2_streams_on_goaway(&codec->streams, last_id);
}

static void handle_window_update(struct h2_codec *codec, int32_t id, uint32_t increment)
{
    if (increment == 0 || (id != 0 && is_idle_stream(codec, id)))
        terminate_connection(codec, NGHTTP2_PROTOCOL_ERROR,
                             "WINDOW_UPDATE has no increment, or is on an idle stream");
    else if (!h2_streams_on_window_update(&codec->streams, id, increment))
        terminate_connection(codec, NGHTTP2_FLOW_CONTROL_ERROR,
                             "WINDOW_UPDATE overflows the connection window");
}

static void handle_frame(struct h2_codec *codec, const struct h2_frame *frame,
                         struct cursor payload)
{
    bool is_ack = h2_frame_has_flag(frame, NGHTTP2_FLAG_ACK);
    switch (frame->type) {
    case NGHTTP2_HEADERS:
        handle_headers(codec, frame, payload);
        break;
    case NGHTTP2_RST_STREAM:
        handle_reset(codec, frame->stream_id, cursor_read_u32(&payload));
        break;
    case NGHTTP2_SETTINGS:
        if (is_ack)
            handle_settings_ack(codec);
        else
            handle_settings(codec, payload);
        break;
    case NGHTTP2_PING:
        handle_ping(codec, is_ack, payload.next);
        break;
    case NGHTTP2_GOAWAY:
        handle_goaway(codec, payload);
        break;
    default:
        handle_window_update(codec, frame->stream_id, cursor_read_u32(&payload) & INT32_MAX);
        break;
    }
}

/* Returns the share of the call budget that `frame` uses. SETTINGS may visit every stream. */
static size_t get_frame_cost(const struct h2_codec *codec, const struct h2_frame *frame)
{
    if (frame->type == NGHTTP2_SETTINGS)
        return codec->streams.count / STREAM_VISITS_PER_CALL;
    return frame->type == NGHTTP2_HEADERS || frame->type == NGHTTP2_RST_STREAM ? 1 : 0;
}

enum h2_decode_status h2_codec_decode(struct h2_codec *codec, struct cursor *input,
                                      size_t call_budget, struct error *err)
{
    struct h2_read_result result;
    const struct h2_frame *frame = &result.frame;
    while (call_budget > 0 && codec->failure_text == nullptr && !codec->writer.is_closed) {
        switch (h2_frame_reader_read(&codec->reader, input, &result)) {
        case H2_READ_NEEDS_INPUT:
            call_budget = 0;
            break;
        case H2_READ_FRAME:
            call_budget -= min(call_budget, get_frame_cost(codec, frame));
            handle_frame(codec, frame, result.payload);
            break;
        case H2_READ_DATA_START:
            handle_data_start(codec, frame, result.padding_len);
            break;
        case H2_READ_DATA:
            h2_streams_on_data(&codec->streams, frame->stream_id, result.payload,
                               h2_frame_has_flag(frame, NGHTTP2_FLAG_END_STREAM));
            break;
        case H2_READ_VIOLATION:
            terminate_connection(codec, result.error_code, result.error_text);
            break;
        case H2_READ_NOT_HTTP2:
            error_set(err, 0, "%s",
                      input->next[0] == TLS_HANDSHAKE ? "TLS" : "HTTP/1.1 or another protocol");
            return H2_DECODE_NOT_HTTP2;
        case H2_READ_FAILED:
            codec->failure_text = result.error_text;
            break;
        }
    }
    if (codec->writer.is_closed)
        (void)cursor_read_bytes(input, input->remaining);
    if (codec->failure_text == nullptr)
        return H2_DECODE_OK;
    error_set(err, 0, "%s", codec->failure_text);
    return H2_DECODE_FAILED;
}

bool h2_codec_init(struct h2_codec *codec, const struct h2_codec_settings *settings)
{
    const struct h2_context *context = settings->context;
    *codec = (struct h2_codec){.settings = *settings, .peer_stream_limit = UINT32_MAX};
    h2_frame_reader_init(&codec->reader, is_server(codec),
                         8 + context->header_limit_bytes / KIB(1));
    h2_frame_writer_init(&codec->writer, settings->write_directly);
    hpack_decoder_init(&codec->decoder);
    h2_streams_init(&codec->streams, &codec->writer, &codec->settings);

    if (is_server(codec))
        codec->request_limit = (uint32_t)context->stream_budget->limit;
    else
        buffer_append(&codec->writer.output, NGHTTP2_CLIENT_MAGIC, NGHTTP2_CLIENT_MAGIC_LEN);
    const struct h2_setting initial_settings[] = {
        {NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE, codec->streams.window.initial_size},
        {NGHTTP2_SETTINGS_MAX_HEADER_LIST_SIZE, (uint32_t)context->header_limit_bytes},
        is_server(codec)
            ? (struct h2_setting){NGHTTP2_SETTINGS_MAX_CONCURRENT_STREAMS, codec->request_limit}
            : (struct h2_setting){NGHTTP2_SETTINGS_ENABLE_PUSH, 0},
    };
    h2_frame_writer_put_settings(&codec->writer, initial_settings, COUNT_OF(initial_settings));
    h2_connection_window_open(&codec->streams.window);
    return !codec->writer.output.failed;
}

void h2_codec_deinit(struct h2_codec *codec)
{
    h2_frame_reader_deinit(&codec->reader);
    buffer_free(&codec->decoder.output);
    buffer_free(&codec->writer.output);
    buffer_free(&codec->goaway_reason);
}

enum h2_encode_status h2_codec_encode(struct h2_codec *codec, size_t batch_bytes)
{
    if (!h2_memory_has_space(codec->settings.context->memory, H2_MEMORY_CACHES, 0))
        buffer_free(&codec->decoder.output);
    bool has_more =
        !codec->writer.is_closed && h2_streams_send_frames(&codec->streams, batch_bytes);
    codec->writer.frame_count = codec->writer.ack_count = 0;
    if (codec->writer.output.failed)
        return H2_ENCODE_FAILED;
    return has_more ? H2_ENCODE_MORE : H2_ENCODE_DONE;
}

bool h2_codec_is_done(const struct h2_codec *codec)
{
    bool has_goaway = codec->goaway == H2_GOAWAY_SENT || codec->streams.has_received_goaway;
    return codec->writer.is_closed || (has_goaway && codec->streams.count == 0);
}

bool h2_codec_has_backlog(const struct h2_codec *codec)
{
    return codec->writer.frame_count >
           BACKLOG_FRAMES + BACKLOG_FRAMES_PER_CALL * codec->streams.count;
}

bool h2_codec_has_large_partial_headers(const struct h2_codec *codec)
{
    return sizeof *codec + h2_frame_reader_get_memory_usage(&codec->reader) > H2_CONNECTION_BYTES;
}

size_t h2_codec_get_memory_usage(const struct h2_codec *codec)
{
    return h2_frame_reader_get_memory_usage(&codec->reader) + codec->decoder.output.capacity +
           codec->writer.output.capacity +
           h2_connection_window_get_reserved_bytes(&codec->streams.window, codec->streams.count);
}

/* gRPC servers close a connection that sends PING too often, by default more than once in five
 * minutes. An empty SETTINGS frame must also be acked, and is not counted. */
void h2_codec_send_ping(struct h2_codec *codec)
{
    if (is_server(codec))
        put_ping(codec, NGHTTP2_FLAG_NONE, &(uint64_t){});
    else
        h2_frame_writer_put_settings(&codec->writer, nullptr, 0);
    loop_defer_task(codec->settings.context->loop, codec->settings.flush_task);
}

void h2_codec_ack_ping(struct h2_codec *codec, uint64_t payload)
{
    if (count_ack(codec))
        put_ping(codec, NGHTTP2_FLAG_ACK, &payload);
    loop_defer_task(codec->settings.context->loop, codec->settings.flush_task);
}

/* The ack of a PING sent after the first GOAWAY proves that no request is still in flight. */
void h2_codec_announce_goaway(struct h2_codec *codec)
{
    codec->goaway = H2_GOAWAY_ANNOUNCED;
    h2_frame_writer_put_goaway(&codec->writer, INT32_MAX, NGHTTP2_NO_ERROR, "");
    put_ping(codec, NGHTTP2_FLAG_NONE, goaway_ping);
}

void h2_codec_finish_goaway(struct h2_codec *codec)
{
    if (codec->goaway == H2_GOAWAY_SENT)
        return;
    codec->goaway = H2_GOAWAY_SENT;
    h2_frame_writer_put_goaway(&codec->writer, codec->last_request_id, NGHTTP2_NO_ERROR, "");
}
