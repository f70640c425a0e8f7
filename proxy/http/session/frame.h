/* http/session/frame.h: the header of an HTTP/2 frame. The values of types, flags, settings and
 * error codes come from nghttp2's header. Private to http/. */
#pragma once
#include "base/cursor.h"

constexpr size_t H2_FRAME_HEADER_SIZE = 9;

/* The default of SETTINGS_MAX_FRAME_SIZE. No larger frame is accepted or sent. */
constexpr size_t H2_FRAME_PAYLOAD_MAX = KIB(16);

/* The initial size of every window, until SETTINGS or WINDOW_UPDATE changes it. */
constexpr uint32_t H2_DEFAULT_WINDOW = 65535;

struct h2_frame {
    uint32_t len;
    uint8_t type, flags;
    int32_t stream_id;
};

static inline bool h2_frame_has_flag(const struct h2_frame *frame, uint8_t flag)
{
    return (frame->flags & flag) != 0;
}

static inline struct h2_frame h2_frame_decode(const uint8_t bytes[H2_FRAME_HEADER_SIZE])
{
    struct cursor in = cursor_from_bytes(bytes, H2_FRAME_HEADER_SIZE);
    uint32_t len_and_type = cursor_read_u32(&in);
    struct h2_frame frame = {.len = len_and_type >> 8, .type = (uint8_t)len_and_type};
    frame.flags = cursor_read_u8(&in);
    frame.stream_id = (int32_t)(cursor_read_u32(&in) & INT32_MAX);
    return frame;
}

static inline void h2_frame_encode(struct h2_frame frame, uint8_t bytes[H2_FRAME_HEADER_SIZE])
{
    struct writer out = writer_from_buffer(bytes, H2_FRAME_HEADER_SIZE);
    writer_put_u32(&out, frame.len << 8 | frame.type);
    writer_put_u8(&out, frame.flags);
    writer_put_u32(&out, (uint32_t)frame.stream_id);
}
