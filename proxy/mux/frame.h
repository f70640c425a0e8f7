/* mux/frame.h: encodes and parses the frames of a link's byte sequence (docs/protocol.md). */
#pragma once
#include "base/cursor.h"
#include "base/error.h"
#include "mux/stream.h"

constexpr size_t FRAME_HEADER_SIZE = 14;

/* Maximum payload of a control frame, which is any frame but DATA, HEADERS and PADDING. */
constexpr size_t FRAME_CONTROL_MAX = 1024;
constexpr size_t FRAME_PAYLOAD_MAX = MIB(1);

enum frame_type : uint8_t {
    FRAME_OPEN = 1,
    FRAME_ACCEPT,
    FRAME_DATA,
    FRAME_HEADERS,
    FRAME_WINDOW,
    FRAME_RESET,
    FRAME_DRAIN,
    FRAME_DRAINED,
    FRAME_PADDING,
    FRAME_WINDOW_SHRINK,
    FRAME_WINDOW_SHRINK_ACK,
    FRAME_HEALTH,
    FRAME_PROBE = 16,
    FRAME_TYPE_COUNT
};

enum frame_flag : uint8_t {
    FRAME_FIN = 1,           /* DATA, HEADERS */
    FRAME_FLOW_BLOCKED = 2,  /* DATA: the sender has used its whole window */
    FRAME_BLOCK_END = 4,     /* HEADERS */
    FRAME_REFUSED = 8,       /* RESET */
    FRAME_UNHEALTHY = 16,    /* HEALTH */
    FRAME_SMALL_WINDOW = 32, /* OPEN: both windows are MUX_MIN_WINDOW; RESET: a retry needs that */
};

struct frame {
    enum frame_type type;
    uint8_t flags;
    uint32_t len;
    uint64_t stream_id;
};

/* The state of a partly received frame. Zero-initialize it. */
struct frame_parser {
    struct frame frame;
    size_t payload_left; /* 0 between frames */
    size_t header_len;
    uint8_t header[FRAME_HEADER_SIZE];
    struct buffer partial_payload; /* of a control frame that spans several inputs */
};

/* A whole control frame, copied to `storage`; or the available part of any other frame, which stays
 * in the input, where the peer may be able to modify it. Valid until the parser's next call. */
struct frame_chunk {
    const struct frame *frame;
    const uint8_t *data;
    size_t len;
    bool is_last;
    uint8_t storage[FRAME_CONTROL_MAX];
};

enum frame_parser_result {
    FRAME_PARSER_CHUNK,
    FRAME_PARSER_NEEDS_MORE, /* all input is consumed */
    FRAME_PARSER_FAILED      /* only frame_parser_deinit() may follow */
};

static inline void frame_encode(const struct frame *frame, uint8_t out[FRAME_HEADER_SIZE])
{
    struct writer writer = writer_from_buffer(out, FRAME_HEADER_SIZE);
    writer_put_u8(&writer, frame->type);
    writer_put_u8(&writer, frame->flags);
    writer_put_u32(&writer, frame->len);
    writer_put_u64(&writer, frame->stream_id);
}

/* Validates nothing: a peer's frames must go through frame_parser_next(). */
static inline struct frame frame_decode(const uint8_t in[FRAME_HEADER_SIZE])
{
    struct cursor cursor = cursor_from_bytes(in, FRAME_HEADER_SIZE);
    struct frame frame;
    frame.type = cursor_read_u8(&cursor);
    frame.flags = cursor_read_u8(&cursor);
    frame.len = cursor_read_u32(&cursor);
    frame.stream_id = cursor_read_u64(&cursor);
    return frame;
}

/* Parses the next chunk from `in`, which must not be empty and may end at any byte. Fails on an
 * unknown type, on a length that is invalid for the type, or when out of memory. */
enum frame_parser_result frame_parser_next(struct frame_parser *parser, struct cursor *in,
                                           struct frame_chunk *out, struct error *err);
void frame_parser_deinit(struct frame_parser *parser);

/* Encodes `global_id`, not open->global_id. */
void frame_encode_open(struct writer *out, const struct mux_open_params *open, uint64_t global_id);

/* Returns false if `in` is malformed. An unknown protocol decodes as MUX_PROTOCOL_COUNT. */
[[nodiscard]] bool frame_decode_open(struct cursor in, struct mux_open_params *out);

void frame_encode_reset(struct writer *out, const struct mux_reset *reset);

/* Returns false if `in` is malformed. MUX_LOCAL_RESET and unknown reasons decode as
 * MUX_REMOTE_RESET. out->text points into `text`. */
[[nodiscard]] bool frame_decode_reset(struct cursor in, uint8_t flags, struct mux_reset *out,
                                      char text[MUX_RESET_TEXT_SIZE]);
