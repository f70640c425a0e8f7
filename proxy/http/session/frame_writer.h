/* http/session/frame_writer.h: serializes the frames of one connection, in the order of the calls.
 * Allocation failure is sticky in output.failed, and the connection must then close. Private to
 * http/. */
#pragma once
#include "http/session/frame.h"
#include "http/session/hpack_encoder.h"

#include <sys/uio.h>

struct h2_frame_writer;

/* Writes to the connection, and returns how many bytes it took, which may be 0. */
typedef size_t h2_write_fn(struct h2_frame_writer *writer, const struct iovec *iov, size_t count);

struct h2_setting {
    uint16_t id;
    uint32_t value;
};

/* Must not be moved. The owner sends and empties `output`, and frees it at the end. */
struct h2_frame_writer {
    struct buffer output;
    h2_write_fn *write_directly;
    /* Set by the owner: DATA of this length or more bypasses `output`. SIZE_MAX for none. */
    size_t direct_len_min;
    size_t frame_count, ack_count; /* exclude DATA; the owner zeroes them for each batch */
    uint64_t settings_count;       /* in total, excluding acks */
    uint64_t message_write_count;  /* grows with each write of HEADERS or DATA */
    bool has_sent_data;            /* the owner clears it */
    bool is_closed;                /* set by the owner; further frames are dropped */
    struct hpack_encoder encoder;
};

void h2_frame_writer_init(struct h2_frame_writer *writer, h2_write_fn *write_directly);

/* `payload` has frame.len bytes. */
void h2_frame_writer_put_frame(struct h2_frame_writer *writer, struct h2_frame frame,
                               const void *payload);

void h2_frame_writer_put_reset(struct h2_frame_writer *writer, int32_t id, uint32_t code);
void h2_frame_writer_put_window_update(struct h2_frame_writer *writer, int32_t id,
                                       uint32_t increment);
void h2_frame_writer_put_settings(struct h2_frame_writer *writer, const struct h2_setting *settings,
                                  size_t count);
void h2_frame_writer_put_goaway(struct h2_frame_writer *writer, int32_t last_id, uint32_t code,
                                const char *text);

/* Writes HEADERS and any CONTINUATION frames for the well-formed list `headers`. */
void h2_frame_writer_put_headers(struct h2_frame_writer *writer, int32_t id, struct cursor headers,
                                 bool end_stream);

/* Returns space for the payload of a DATA frame, or nullptr. h2_frame_writer_commit_data() then
 * appends the frame; no other frame may be written in between. */
uint8_t *h2_frame_writer_reserve_data(struct h2_frame_writer *writer, size_t capacity);
void h2_frame_writer_commit_data(struct h2_frame_writer *writer, int32_t id, size_t len,
                                 bool end_stream);

/* The maximum `len` of h2_frame_writer_put_data(). */
constexpr size_t H2_PUT_DATA_MAX = 4 * H2_FRAME_PAYLOAD_MAX;

/* Writes one or more DATA frames. Only what the connection does not take directly is copied. */
void h2_frame_writer_put_data(struct h2_frame_writer *writer, int32_t id, const uint8_t *data,
                              size_t len, bool end_stream);
