#include "mux/frame.h"

#include <errno.h>
#include <stdatomic.h>

enum open_field : uint8_t {
    OPEN_SERVICE = 1,
    OPEN_PROTOCOL,
    OPEN_SOURCE,
    OPEN_DESTINATION,
    OPEN_GLOBAL_ID
};

static const struct {
    uint32_t min, max;
} payload_limits[FRAME_TYPE_COUNT] = {
    [FRAME_OPEN] = {0, FRAME_CONTROL_MAX},
    [FRAME_DATA] = {0, FRAME_PAYLOAD_MAX},
    [FRAME_HEADERS] = {0, FRAME_PAYLOAD_MAX},
    [FRAME_WINDOW] = {8, 8},
    [FRAME_RESET] = {5, 5 + MUX_RESET_TEXT_SIZE - 1},
    [FRAME_PADDING] = {0, FRAME_PAYLOAD_MAX},
    [FRAME_WINDOW_SHRINK] = {8, 8},
    [FRAME_WINDOW_SHRINK_ACK] = {8, 8},
    [FRAME_HEALTH] = {1, MUX_NAME_SIZE - 1},
    [FRAME_PROBE] = {1, 1},
};

static bool is_known_type(uint8_t type)
{
    return (type >= FRAME_OPEN && type <= FRAME_HEALTH) || type == FRAME_PROBE;
}

static bool validate_header(const struct frame *frame, struct error *err)
{
    if (!is_known_type(frame->type))
        return error_set(err, 0, "unknown frame type %u", frame->type);
    uint32_t min_len = payload_limits[frame->type].min;
    uint32_t max_len = payload_limits[frame->type].max;
    if (frame->len < min_len || frame->len > max_len)
        return error_set(err, 0, "frame of type %u has length %u, expected %u to %u", frame->type,
                         frame->len, min_len, max_len);
    return true;
}

/* Returns false if `in` ends before the header is complete. */
static bool read_header(struct frame_parser *parser, struct cursor *in)
{
    if (parser->header_len == 0 && in->remaining >= FRAME_HEADER_SIZE) {
        /* The peer can modify `in`. The fence stops the compiler from eliding the copy, so the
         * bytes that are validated are the bytes that are used. */
        memcpy(parser->header, cursor_read_bytes(in, FRAME_HEADER_SIZE), FRAME_HEADER_SIZE);
        atomic_signal_fence(memory_order_seq_cst);
        return true;
    }
    size_t len = min(in->remaining, FRAME_HEADER_SIZE - parser->header_len);
    memcpy(parser->header + parser->header_len, cursor_read_bytes(in, len), len);
    parser->header_len = (parser->header_len + len) % FRAME_HEADER_SIZE;
    return parser->header_len == 0;
}

static bool is_streamed_frame(const struct frame *frame)
{
    return frame->type == FRAME_DATA || frame->type == FRAME_HEADERS ||
           frame->type == FRAME_PADDING;
}

static enum frame_parser_result reassemble_frame(struct frame_parser *parser,
                                                 struct frame_chunk *chunk, struct error *err)
{
    struct buffer *partial = &parser->partial_payload;
    if (!chunk->is_last) {
        buffer_append(partial, chunk->data, chunk->len);
        if (!partial->failed)
            return FRAME_PARSER_NEEDS_MORE;
        error_set(err, ENOMEM, "cannot buffer %zu bytes of a partial frame", chunk->len);
        return FRAME_PARSER_FAILED;
    }
    memcpy(chunk->storage + partial->len, chunk->data, chunk->len);
    if (partial->len > 0) {
        memcpy(chunk->storage, partial->data, partial->len);
        buffer_free(partial);
    }
    chunk->data = chunk->storage;
    chunk->len = parser->frame.len;
    return FRAME_PARSER_CHUNK;
}

enum frame_parser_result frame_parser_next(struct frame_parser *parser, struct cursor *in,
                                           struct frame_chunk *out, struct error *err)
{
    const struct frame *frame = &parser->frame;
    if (parser->payload_left == 0) {
        if (!read_header(parser, in))
            return FRAME_PARSER_NEEDS_MORE;
        parser->frame = frame_decode(parser->header);
        if (!validate_header(frame, err))
            return FRAME_PARSER_FAILED;
        parser->payload_left = frame->len;
        if (in->remaining == 0 && frame->len > 0)
            return FRAME_PARSER_NEEDS_MORE;
    }

    size_t len = min(in->remaining, parser->payload_left);
    parser->payload_left -= len;
    out->frame = frame;
    out->data = cursor_read_bytes(in, len);
    out->len = len;
    out->is_last = parser->payload_left == 0;
    return is_streamed_frame(frame) ? FRAME_PARSER_CHUNK : reassemble_frame(parser, out, err);
}

void frame_parser_deinit(struct frame_parser *parser)
{
    buffer_free(&parser->partial_payload);
}

static void encode_address(struct writer *out, uint8_t tag, const struct ip_port *address)
{
    if (address->ip_len == 0)
        return;
    uint8_t buffer[sizeof address->port + sizeof address->ip];
    struct writer value = writer_from_buffer(buffer, sizeof buffer);
    writer_put_u16(&value, address->port);
    writer_put_bytes(&value, address->ip, address->ip_len);
    writer_put_field(out, tag, buffer, value.len);
}

static struct ip_port decode_address(struct cursor *in)
{
    uint16_t port = cursor_read_u16(in);
    return ip_port_from_bytes(in->next, in->remaining, port);
}

void frame_encode_open(struct writer *out, const struct mux_open_params *open, uint64_t global_id)
{
    writer_put_string_field(out, OPEN_SERVICE, open->service);
    if (open->protocol != MUX_PROTOCOL_TCP)
        writer_put_uint_field(out, OPEN_PROTOCOL, open->protocol, 1);
    encode_address(out, OPEN_SOURCE, &open->source);
    encode_address(out, OPEN_DESTINATION, &open->destination);
    writer_put_uint_field(out, OPEN_GLOBAL_ID, global_id, sizeof global_id);
}

bool frame_decode_open(struct cursor in, struct mux_open_params *out)
{
    memset(out, 0, sizeof *out);
    uint8_t tag = 0;
    struct cursor value;
    while (cursor_read_field(&in, &tag, &value)) {
        if (tag == OPEN_SERVICE)
            cursor_read_string(&value, out->service, sizeof out->service);
        else if (tag == OPEN_PROTOCOL)
            out->protocol = (enum mux_protocol)min(cursor_read_u8(&value), MUX_PROTOCOL_COUNT);
        else if (tag == OPEN_SOURCE)
            out->source = decode_address(&value);
        else if (tag == OPEN_DESTINATION)
            out->destination = decode_address(&value);
        else if (tag == OPEN_GLOBAL_ID)
            out->global_id = cursor_read_u64(&value);
        if (value.failed)
            return false;
    }
    return !in.failed;
}

void frame_encode_reset(struct writer *out, const struct mux_reset *reset)
{
    writer_put_u8(out, reset->reason);
    writer_put_u32(out, reset->code);
    if (reset->text != nullptr)
        writer_put_bytes(out, reset->text, strnlen(reset->text, MUX_RESET_TEXT_SIZE - 1));
}

bool frame_decode_reset(struct cursor in, uint8_t flags, struct mux_reset *out,
                        char text[MUX_RESET_TEXT_SIZE])
{
    uint8_t reason = cursor_read_u8(&in);
    bool is_application_reset = reason == MUX_LOCAL_RESET || reason >= MUX_REASON_COUNT;
    out->reason = is_application_reset ? MUX_REMOTE_RESET : (enum mux_reason)reason;
    out->code = cursor_read_u32(&in);
    out->refused = (flags & FRAME_REFUSED) != 0;
    out->needs_small_window = (flags & FRAME_SMALL_WINDOW) != 0;
    cursor_read_string(&in, text, MUX_RESET_TEXT_SIZE);
    out->text = text[0] != '\0' ? text : nullptr;
    return !in.failed;
}
