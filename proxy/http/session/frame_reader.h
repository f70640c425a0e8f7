/* http/session/frame_reader.h: splits one connection's input into frames, and performs the checks
 * of RFC 9113 that need no stream state. It removes padding and priorities, joins CONTINUATION
 * frames, and skips unknown frames. Private to http/session/.
 *
 * The input may be memory that the peer can still modify. So every byte is copied before it is
 * parsed, and only the payload of DATA is returned without a copy. */
#pragma once
#include "base/buffer.h"
#include "http/session/frame.h"

enum h2_reader_state {
    H2_READER_PREFACE,
    H2_READER_HEADER,
    H2_READER_PAYLOAD, /* of any frame but DATA */
    H2_READER_PAD_LENGTH,
    H2_READER_DATA,
    H2_READER_SKIP
};

/* Only frame_reader.c writes its members. */
struct h2_frame_reader {
    enum h2_reader_state state;
    struct h2_frame frame;
    size_t remaining_len, skip_len; /* of the preface or DATA; of what follows it */
    uint8_t header[H2_FRAME_HEADER_SIZE];
    size_t header_len;
    bool has_settings;
    struct buffer partial_payload;
    struct h2_frame block_frame; /* the HEADERS frame of `block`; its stream_id is 0 if none */
    struct buffer block;
    size_t continuation_count, continuations_max;
};

enum h2_read_status {
    H2_READ_NEEDS_INPUT,
    H2_READ_FRAME,      /* for HEADERS, the payload is the complete header block */
    H2_READ_DATA_START, /* has no payload; one or more H2_READ_DATA follow */
    H2_READ_DATA,       /* a part of the payload; only the last part has END_STREAM */
    H2_READ_VIOLATION,  /* a connection error */
    H2_READ_NOT_HTTP2,
    H2_READ_FAILED /* a flood or an allocation failure: close without GOAWAY */
};

/* Must stay valid, with the input, while `payload` is in use. */
struct h2_read_result {
    struct h2_frame frame;
    struct cursor payload;
    size_t padding_len;     /* H2_READ_DATA_START: includes the Pad Length field */
    uint32_t error_code;    /* H2_READ_VIOLATION */
    const char *error_text; /* H2_READ_VIOLATION and H2_READ_FAILED; static */
    uint8_t payload_copy[H2_FRAME_PAYLOAD_MAX];
};

void h2_frame_reader_init(struct h2_frame_reader *reader, bool expects_preface,
                          size_t continuations_max);
void h2_frame_reader_deinit(struct h2_frame_reader *reader);

/* Consumes `input` up to the next result. After an error, do not call it again. */
enum h2_read_status h2_frame_reader_read(struct h2_frame_reader *reader, struct cursor *input,
                                         struct h2_read_result *result);

/* Call when the payload of a HEADERS result is no longer in use. */
void h2_frame_reader_release_block(struct h2_frame_reader *reader);

static inline size_t h2_frame_reader_get_memory_usage(const struct h2_frame_reader *reader)
{
    return reader->partial_payload.capacity + reader->block.capacity;
}
