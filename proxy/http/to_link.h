/* http/to_link.h: the direction of a call from the HTTP/2 connection to the link. It queues what
 * the mux does not take at once. Private to http/. */
#pragma once
#include "base/queue.h"
#include "http/session/stream.h"
#include "stream/throttle.h"

enum h2_to_link_state {
    H2_TO_LINK_OPEN,
    H2_TO_LINK_ENDING, /* END_STREAM has been received, but not forwarded yet */
    H2_TO_LINK_ENDED
};

/* Embedded by the call, which sets the members up to `info` and zeroes the others. */
struct h2_to_link {
    struct h2_stream *source;
    struct mux_stream *sink;
    struct stream_info *info;
    struct throttle *throttle;
    enum h2_to_link_state state;
    unsigned block_count;
    struct h2_header_block *initial_headers, *trailers;
    size_t block_offset, queued_header_bytes, forwarded_header_bytes;
    struct queue data;
    struct cursor new_data; /* follows `data`; borrowed during h2_to_link_handle_data() */
};

/* Frees everything that is queued. Idempotent. */
void h2_to_link_clear(struct h2_to_link *self);

/* Both return nullptr, or the reset that the call must fail with. */
[[nodiscard]] const struct mux_reset *
h2_to_link_handle_header_list(struct h2_to_link *self, struct cursor headers, bool end_stream);
[[nodiscard]] const struct mux_reset *
h2_to_link_handle_data(struct h2_to_link *self, const uint8_t *data, size_t len, bool end_stream);

/* Writes the payload of one frame to `request`. */
void h2_to_link_fill_payload(struct h2_to_link *self, struct mux_payload_request *request);

/* Returns true if everything received, including END_STREAM, has been forwarded. */
bool h2_to_link_is_empty(const struct h2_to_link *self);

/* Includes the copy that the mux keeps until the peer accepts the stream. */
size_t h2_to_link_get_header_bytes(const struct h2_to_link *self);

/* Returns the memory of the queued data, or of what the HTTP/2 peer may send if that is more. */
size_t h2_to_link_get_data_bytes(const struct h2_to_link *self);
