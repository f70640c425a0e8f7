#include "http/session/frame_writer.h"

#include <nghttp2/nghttp2.h>

constexpr size_t SETTING_SIZE = 6;
constexpr size_t GOAWAY_PREFIX_SIZE = 8;
constexpr size_t PUT_DATA_FRAMES_MAX = H2_PUT_DATA_MAX / H2_FRAME_PAYLOAD_MAX;

void h2_frame_writer_init(struct h2_frame_writer *writer, h2_write_fn *write_directly)
{
    writer->output = (struct buffer){};
    writer->write_directly = write_directly;
    writer->direct_len_min = SIZE_MAX;
    writer->frame_count = writer->ack_count = writer->settings_count = 0;
    writer->message_write_count = 0;
    writer->has_sent_data = writer->is_closed = false;
    hpack_encoder_init(&writer->encoder);
}

/* Returns space for the payload of the next frame, or nullptr. */
static uint8_t *reserve_payload(struct h2_frame_writer *writer, size_t capacity)
{
    if (writer->is_closed || !buffer_reserve(&writer->output, H2_FRAME_HEADER_SIZE + capacity))
        return nullptr;
    return writer->output.data + writer->output.len + H2_FRAME_HEADER_SIZE;
}

static void commit_frame(struct h2_frame_writer *writer, struct h2_frame frame)
{
    h2_frame_encode(frame, writer->output.data + writer->output.len);
    writer->output.len += H2_FRAME_HEADER_SIZE + frame.len;
    writer->frame_count += frame.type != NGHTTP2_DATA;
}

void h2_frame_writer_put_frame(struct h2_frame_writer *writer, struct h2_frame frame,
                               const void *payload)
{
    uint8_t *buffer = reserve_payload(writer, frame.len);
    if (buffer == nullptr)
        return;
    if (frame.len > 0)
        memcpy(buffer, payload, frame.len);
    commit_frame(writer, frame);
}

static void put_u32_frame(struct h2_frame_writer *writer, uint8_t type, int32_t id, uint32_t value)
{
    uint32_t payload = htobe32(value);
    h2_frame_writer_put_frame(
        writer, (struct h2_frame){.len = sizeof payload, .type = type, .stream_id = id}, &payload);
}

void h2_frame_writer_put_reset(struct h2_frame_writer *writer, int32_t id, uint32_t code)
{
    put_u32_frame(writer, NGHTTP2_RST_STREAM, id, code);
}

void h2_frame_writer_put_window_update(struct h2_frame_writer *writer, int32_t id,
                                       uint32_t increment)
{
    put_u32_frame(writer, NGHTTP2_WINDOW_UPDATE, id, increment);
}

void h2_frame_writer_put_settings(struct h2_frame_writer *writer, const struct h2_setting *settings,
                                  size_t count)
{
    size_t len = count * SETTING_SIZE;
    struct writer out = writer_from_buffer(reserve_payload(writer, len), len);
    if (out.start == nullptr)
        return;
    for (size_t i = 0; i < count; i++) {
        writer_put_u16(&out, settings[i].id);
        writer_put_u32(&out, settings[i].value);
    }
    commit_frame(writer, (struct h2_frame){.len = (uint32_t)len, .type = NGHTTP2_SETTINGS});
    writer->settings_count++;
}

void h2_frame_writer_put_goaway(struct h2_frame_writer *writer, int32_t last_id, uint32_t code,
                                const char *text)
{
    size_t len = GOAWAY_PREFIX_SIZE + strlen(text);
    struct writer out = writer_from_buffer(reserve_payload(writer, len), len);
    if (out.start == nullptr)
        return;
    writer_put_u32(&out, (uint32_t)last_id);
    writer_put_u32(&out, code);
    writer_put_bytes(&out, text, strlen(text));
    commit_frame(writer, (struct h2_frame){.len = (uint32_t)len, .type = NGHTTP2_GOAWAY});
}

/* The block is encoded behind the space for all frame headers, so each part only moves forward. */
void h2_frame_writer_put_headers(struct h2_frame_writer *writer, int32_t id, struct cursor headers,
                                 bool end_stream)
{
    size_t block_max = hpack_encoder_get_block_max(headers.remaining);
    size_t block_offset = block_max / H2_FRAME_PAYLOAD_MAX * H2_FRAME_HEADER_SIZE;
    uint8_t *payload = reserve_payload(writer, block_offset + block_max);
    if (payload == nullptr)
        return;
    writer->message_write_count++;
    uint8_t *block = payload + block_offset;
    size_t remaining = hpack_encoder_encode(&writer->encoder, headers, block);
    struct h2_frame frame = {.type = NGHTTP2_HEADERS,
                             .flags = end_stream ? NGHTTP2_FLAG_END_STREAM : 0,
                             .stream_id = id};
    do {
        frame.len = (uint32_t)min(remaining, H2_FRAME_PAYLOAD_MAX);
        remaining -= frame.len;
        frame.flags |= remaining == 0 ? NGHTTP2_FLAG_END_HEADERS : 0;
        if (payload != block)
            memmove(payload, block, frame.len);
        commit_frame(writer, frame);
        block += frame.len;
        payload += frame.len + (remaining > 0 ? H2_FRAME_HEADER_SIZE : 0);
        frame = (struct h2_frame){.type = NGHTTP2_CONTINUATION, .stream_id = id};
    } while (remaining > 0);
}

static struct h2_frame make_data_frame(int32_t id, size_t len, bool end_stream)
{
    return (struct h2_frame){.len = (uint32_t)len,
                             .type = NGHTTP2_DATA,
                             .flags = end_stream ? NGHTTP2_FLAG_END_STREAM : 0,
                             .stream_id = id};
}

uint8_t *h2_frame_writer_reserve_data(struct h2_frame_writer *writer, size_t capacity)
{
    return reserve_payload(writer, capacity);
}

void h2_frame_writer_commit_data(struct h2_frame_writer *writer, int32_t id, size_t len,
                                 bool end_stream)
{
    commit_frame(writer, make_data_frame(id, len, end_stream));
    writer->has_sent_data = true;
    writer->message_write_count++;
}

/* iov[0] is the output so far. Afterwards the output has all bytes that were not written. */
static void write_vectors(struct h2_frame_writer *writer, const struct iovec *iov, size_t count)
{
    struct buffer *output = &writer->output;
    size_t first_index = output->len > 0 ? 0 : 1;
    size_t written = writer->write_directly(writer, iov + first_index, count - first_index);
    size_t step = min(written, output->len);
    output->len -= step;
    if (output->len > 0)
        memmove(output->data, output->data + step, output->len);
    for (size_t i = 1; i < count; i++) {
        written -= step;
        step = min(written, iov[i].iov_len);
        buffer_append(output, (const uint8_t *)iov[i].iov_base + step, iov[i].iov_len - step);
    }
    if (output->len > 0)
        writer->direct_len_min = SIZE_MAX;
}

static void put_data_directly(struct h2_frame_writer *writer, int32_t id, const uint8_t *data,
                              size_t len, bool end_stream)
{
    uint8_t headers[PUT_DATA_FRAMES_MAX][H2_FRAME_HEADER_SIZE];
    struct iovec iov[1 + 2 * PUT_DATA_FRAMES_MAX] = {{writer->output.data, writer->output.len}};
    size_t count = 1;
    for (size_t offset = 0; offset < len; offset += H2_FRAME_PAYLOAD_MAX) {
        uint8_t *header = headers[offset / H2_FRAME_PAYLOAD_MAX];
        size_t step = min(len - offset, H2_FRAME_PAYLOAD_MAX);
        h2_frame_encode(make_data_frame(id, step, end_stream && offset + step == len), header);
        iov[count++] = (struct iovec){header, H2_FRAME_HEADER_SIZE};
        iov[count++] = (struct iovec){(uint8_t *)data + offset, step};
    }
    write_vectors(writer, iov, count);
}

void h2_frame_writer_put_data(struct h2_frame_writer *writer, int32_t id, const uint8_t *data,
                              size_t len, bool end_stream)
{
    writer->has_sent_data = true;
    writer->message_write_count++;
    if (len >= writer->direct_len_min && !writer->is_closed && !writer->output.failed) {
        put_data_directly(writer, id, data, len, end_stream);
        return;
    }
    for (; len > H2_FRAME_PAYLOAD_MAX; len -= H2_FRAME_PAYLOAD_MAX, data += H2_FRAME_PAYLOAD_MAX)
        h2_frame_writer_put_frame(writer, make_data_frame(id, H2_FRAME_PAYLOAD_MAX, false), data);
    h2_frame_writer_put_frame(writer, make_data_frame(id, len, end_stream), data);
}
