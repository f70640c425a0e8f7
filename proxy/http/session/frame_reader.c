#include "http/session/frame_reader.h"

#include <nghttp2/nghttp2.h>
#include <stdatomic.h>

constexpr size_t PRIORITY_SIZE = 5;
constexpr size_t SETTING_SIZE = 6;

void h2_frame_reader_init(struct h2_frame_reader *reader, bool expects_preface,
                          size_t continuations_max)
{
    *reader =
        (struct h2_frame_reader){.state = expects_preface ? H2_READER_PREFACE : H2_READER_HEADER,
                                 .remaining_len = NGHTTP2_CLIENT_MAGIC_LEN,
                                 .continuations_max = continuations_max};
}

void h2_frame_reader_deinit(struct h2_frame_reader *reader)
{
    buffer_free(&reader->partial_payload);
    buffer_free(&reader->block);
}

void h2_frame_reader_release_block(struct h2_frame_reader *reader)
{
    if (reader->block.data != nullptr)
        buffer_free(&reader->block);
}

static enum h2_read_status report_violation(struct h2_read_result *result, uint32_t code,
                                            const char *text)
{
    result->error_code = code;
    result->error_text = text;
    return H2_READ_VIOLATION;
}

static enum h2_read_status report_failure(struct h2_read_result *result, const char *text)
{
    result->error_text = text;
    return H2_READ_FAILED;
}

/* Each of the functions for a state returns H2_READ_NEEDS_INPUT if it has no result. */
static enum h2_read_status read_preface(struct h2_frame_reader *reader, struct cursor *input)
{
    const char *expected = &NGHTTP2_CLIENT_MAGIC[NGHTTP2_CLIENT_MAGIC_LEN - reader->remaining_len];
    size_t len = min(reader->remaining_len, input->remaining);
    if (memcmp(input->next, expected, len) != 0)
        return H2_READ_NOT_HTTP2;
    (void)cursor_read_bytes(input, len);
    reader->remaining_len -= len;
    if (reader->remaining_len == 0)
        reader->state = H2_READER_HEADER;
    return H2_READ_NEEDS_INPUT;
}

static bool has_valid_stream_id(const struct h2_frame *frame)
{
    if (frame->type == NGHTTP2_WINDOW_UPDATE || frame->type > NGHTTP2_CONTINUATION)
        return true;
    bool is_for_connection = frame->type == NGHTTP2_SETTINGS || frame->type == NGHTTP2_PING ||
                             frame->type == NGHTTP2_GOAWAY;
    return is_for_connection == (frame->stream_id == 0);
}

static bool has_valid_length(const struct h2_frame *frame)
{
    size_t pad_length_size = h2_frame_has_flag(frame, NGHTTP2_FLAG_PADDED) ? 1 : 0;
    if (frame->len > H2_FRAME_PAYLOAD_MAX)
        return false;
    switch (frame->type) {
    case NGHTTP2_DATA:
        return frame->len >= pad_length_size;
    case NGHTTP2_HEADERS:
        return frame->len >=
               pad_length_size +
                   (h2_frame_has_flag(frame, NGHTTP2_FLAG_PRIORITY) ? PRIORITY_SIZE : 0);
    case NGHTTP2_PRIORITY:
        return frame->len == PRIORITY_SIZE;
    case NGHTTP2_RST_STREAM:
    case NGHTTP2_WINDOW_UPDATE:
        return frame->len == sizeof(uint32_t);
    case NGHTTP2_SETTINGS:
        return h2_frame_has_flag(frame, NGHTTP2_FLAG_ACK) ? frame->len == 0
                                                          : frame->len % SETTING_SIZE == 0;
    case NGHTTP2_PING:
        return frame->len == sizeof(uint64_t);
    case NGHTTP2_GOAWAY:
        return frame->len >= 2 * sizeof(uint32_t);
    default:
        return true;
    }
}

/* Returns nullptr, or the text of a PROTOCOL_ERROR. */
static const char *check_frame_order(const struct h2_frame_reader *reader)
{
    const struct h2_frame *frame = &reader->frame;
    if (!reader->has_settings &&
        (frame->type != NGHTTP2_SETTINGS || h2_frame_has_flag(frame, NGHTTP2_FLAG_ACK)))
        return "the first frame is not SETTINGS";
    if (!has_valid_stream_id(frame))
        return "the stream id is invalid for the frame type";
    if (reader->block_frame.stream_id !=
        (frame->type == NGHTTP2_CONTINUATION ? frame->stream_id : 0))
        return "CONTINUATION is missing or unexpected";
    return frame->type == NGHTTP2_PUSH_PROMISE ? "PUSH_PROMISE is disabled" : nullptr;
}

static enum h2_read_status start_data(struct h2_frame_reader *reader, size_t padding_len,
                                      struct h2_read_result *result)
{
    if (padding_len > reader->frame.len)
        return report_violation(result, NGHTTP2_PROTOCOL_ERROR, "the padding exceeds the frame");
    reader->state = H2_READER_DATA;
    reader->remaining_len = reader->frame.len - padding_len;
    reader->skip_len = padding_len > 0 ? padding_len - 1 : 0;
    result->frame = reader->frame;
    result->padding_len = padding_len;
    return H2_READ_DATA_START;
}

static enum h2_read_status read_header(struct h2_frame_reader *reader, struct cursor *input,
                                       struct h2_read_result *result)
{
    if (reader->header_len == 0 && input->remaining >= H2_FRAME_HEADER_SIZE) {
        memcpy(reader->header, input->next, H2_FRAME_HEADER_SIZE);
        (void)cursor_read_bytes(input, H2_FRAME_HEADER_SIZE);
    } else {
        size_t len = min(H2_FRAME_HEADER_SIZE - reader->header_len, input->remaining);
        cursor_copy_bytes(input, reader->header + reader->header_len, len);
        reader->header_len = (reader->header_len + len) % H2_FRAME_HEADER_SIZE;
        if (reader->header_len > 0)
            return H2_READ_NEEDS_INPUT;
    }

    /* The fence stops the compiler from eliding the copy, so validated bytes cannot change. */
    atomic_signal_fence(memory_order_seq_cst);
    const struct h2_frame *frame = &reader->frame;
    reader->frame = h2_frame_decode(reader->header);
    const char *violation = check_frame_order(reader);
    if (violation != nullptr)
        return report_violation(result, NGHTTP2_PROTOCOL_ERROR, violation);
    if (!has_valid_length(frame))
        return report_violation(result, NGHTTP2_FRAME_SIZE_ERROR,
                                "the length is invalid for the frame type");
    reader->has_settings = true;
    if (frame->type == NGHTTP2_DATA && !h2_frame_has_flag(frame, NGHTTP2_FLAG_PADDED))
        return start_data(reader, 0, result);
    reader->skip_len = frame->len;
    if (frame->type == NGHTTP2_DATA)
        reader->state = H2_READER_PAD_LENGTH;
    else if (frame->type == NGHTTP2_PRIORITY || frame->type > NGHTTP2_CONTINUATION)
        reader->state = H2_READER_SKIP;
    else
        reader->state = H2_READER_PAYLOAD;
    return H2_READ_NEEDS_INPUT;
}

static enum h2_read_status read_data(struct h2_frame_reader *reader, struct cursor *input,
                                     struct h2_read_result *result)
{
    size_t len = min(reader->remaining_len, input->remaining);
    result->frame = reader->frame;
    result->payload = cursor_from_bytes(cursor_read_bytes(input, len), len);
    reader->remaining_len -= len;
    if (reader->remaining_len > 0)
        result->frame.flags = 0;
    else
        reader->state = reader->skip_len > 0 ? H2_READER_SKIP : H2_READER_HEADER;
    return H2_READ_DATA;
}

static enum h2_read_status append_to_block(struct h2_frame_reader *reader,
                                           struct h2_read_result *result)
{
    if (reader->continuation_count++ > reader->continuations_max)
        return report_failure(result, "a header block has too many CONTINUATION frames");
    buffer_append(&reader->block, result->payload.next, result->payload.remaining);
    if (reader->block.failed)
        return report_failure(result, "out of memory");
    if (!h2_frame_has_flag(&reader->frame, NGHTTP2_FLAG_END_HEADERS))
        return H2_READ_NEEDS_INPUT;
    result->frame = reader->block_frame;
    result->payload = cursor_from_bytes(reader->block.data, reader->block.len);
    reader->block_frame.stream_id = 0;
    return H2_READ_FRAME;
}

static enum h2_read_status start_block(struct h2_frame_reader *reader,
                                       struct h2_read_result *result)
{
    const struct h2_frame *frame = &reader->frame;
    struct cursor *payload = &result->payload;
    size_t pad_length = h2_frame_has_flag(frame, NGHTTP2_FLAG_PADDED) ? cursor_read_u8(payload) : 0;
    if (h2_frame_has_flag(frame, NGHTTP2_FLAG_PRIORITY))
        (void)cursor_read_bytes(payload, PRIORITY_SIZE);
    if (pad_length > payload->remaining)
        return report_violation(result, NGHTTP2_PROTOCOL_ERROR, "the padding exceeds the frame");
    payload->remaining -= pad_length;
    if (h2_frame_has_flag(frame, NGHTTP2_FLAG_END_HEADERS))
        return H2_READ_FRAME;
    reader->block_frame = *frame;
    reader->continuation_count = 0;
    return append_to_block(reader, result);
}

static enum h2_read_status read_payload(struct h2_frame_reader *reader, struct cursor *input,
                                        struct h2_read_result *result)
{
    struct buffer *partial = &reader->partial_payload;
    size_t len = min(reader->frame.len - partial->len, input->remaining);
    const uint8_t *bytes = cursor_read_bytes(input, len);
    if (partial->len + len < reader->frame.len) {
        buffer_append(partial, bytes, len);
        return partial->failed ? report_failure(result, "out of memory") : H2_READ_NEEDS_INPUT;
    }
    if (len > 0)
        memcpy(result->payload_copy + partial->len, bytes, len);
    if (partial->len > 0) {
        memcpy(result->payload_copy, partial->data, partial->len);
        buffer_free(partial);
    }
    atomic_signal_fence(memory_order_seq_cst); /* as in read_header() */
    reader->state = H2_READER_HEADER;
    result->frame = reader->frame;
    result->payload = cursor_from_bytes(result->payload_copy, reader->frame.len);
    if (reader->frame.type == NGHTTP2_HEADERS)
        return start_block(reader, result);
    return reader->frame.type == NGHTTP2_CONTINUATION ? append_to_block(reader, result)
                                                      : H2_READ_FRAME;
}

static void skip_bytes(struct h2_frame_reader *reader, struct cursor *input)
{
    size_t len = min(reader->skip_len, input->remaining);
    (void)cursor_read_bytes(input, len);
    reader->skip_len -= len;
    if (reader->skip_len == 0)
        reader->state = H2_READER_HEADER;
}

/* An empty payload is complete with no further input. */
static bool can_advance(const struct h2_frame_reader *reader, const struct cursor *input)
{
    return input->remaining > 0 || (reader->state == H2_READER_PAYLOAD && reader->frame.len == 0) ||
           (reader->state == H2_READER_DATA && reader->remaining_len == 0);
}

enum h2_read_status h2_frame_reader_read(struct h2_frame_reader *reader, struct cursor *input,
                                         struct h2_read_result *result)
{
    enum h2_read_status status = H2_READ_NEEDS_INPUT;
    while (status == H2_READ_NEEDS_INPUT && can_advance(reader, input)) {
        switch (reader->state) {
        case H2_READER_PREFACE:
            status = read_preface(reader, input);
            break;
        case H2_READER_HEADER:
            status = read_header(reader, input, result);
            break;
        case H2_READER_PAYLOAD:
            status = read_payload(reader, input, result);
            break;
        case H2_READER_PAD_LENGTH:
            status = start_data(
                reader, 1 + (size_t)*(const volatile uint8_t *)cursor_read_bytes(input, 1), result);
            break;
        case H2_READER_DATA:
            status = read_data(reader, input, result);
            break;
        case H2_READER_SKIP:
            skip_bytes(reader, input);
            break;
        }
    }
    return status;
}
