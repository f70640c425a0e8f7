/* http/from_link.h: the direction of a call from the link to the HTTP/2 connection: the response in
 * the server role, the request in the client role. Private to http/. */
#pragma once
#include "base/queue.h"
#include "http/call_metadata.h"
#include "http/session/context.h"
#include "http/session/grpc.h"
#include "http/session/stream.h"
#include "stream/throttle.h"

/* How much of the message has come from the link. */
enum h2_from_link_state {
    H2_FROM_LINK_WAIT_HEADERS,
    H2_FROM_LINK_IN_BODY,
    H2_FROM_LINK_ENDED,
    H2_FROM_LINK_ENDED_WITHOUT_BODY
};

/* Embedded by the call, which sets the members up to `role` and zeroes the others. */
struct h2_from_link {
    const struct h2_context *context;
    struct mux_stream *source;
    struct h2_stream *sink;
    struct stream_info *info;
    struct h2_call_metadata *metadata;
    enum h2_role role;
    struct throttle *throttle;
    enum h2_from_link_state state;
    unsigned block_count;
    struct buffer partial_headers;
    struct queue data;
    struct h2_grpc_parser grpc_parser; /* server role: has seen every byte added to `data` */
    struct h2_header_block *trailers;

    /* Client role: the headers and the body sent so far, kept for a retry after REFUSED_STREAM. */
    struct h2_header_block *request;
    struct h2_request_info request_info;
    struct buffer retry_buffer;
    size_t retry_offset;
};

void h2_from_link_deinit(struct h2_from_link *self);

/* These three return nullptr, or the reset that the call must fail with. */
[[nodiscard]] const struct mux_reset *
h2_from_link_handle_header_fragment(struct h2_from_link *self, const uint8_t *data, size_t len,
                                    bool end_headers, bool end_stream);
[[nodiscard]] const struct mux_reset *
h2_from_link_handle_header_list(struct h2_from_link *self, struct cursor headers, bool end_stream);
[[nodiscard]] const struct mux_reset *h2_from_link_handle_data(struct h2_from_link *self,
                                                               const uint8_t *data, size_t len,
                                                               bool end_stream);

struct h2_body_chunk h2_from_link_read_body(struct h2_from_link *self, uint8_t *buffer,
                                            size_t capacity);

/* Returns true if h2_from_link_read_body() has bytes, unless the rate limit blocks them. */
bool h2_from_link_has_pending_body(const struct h2_from_link *self);

/* Discards the queued data, and returns its window to the peer. */
void h2_from_link_drop_data(struct h2_from_link *self);

/* Client role: sends the saved `request` from its start. Returns false if `streams` accepts none.
 */
[[nodiscard]] bool h2_from_link_send_request(struct h2_from_link *self, struct h2_streams *streams);

/* Client role: call when the request will not be retried. */
void h2_from_link_drop_retry_copy(struct h2_from_link *self);

/* Excludes `data`, which the mux stream's window has reserved. */
size_t h2_from_link_get_memory_usage(const struct h2_from_link *self);

static inline bool h2_from_link_has_ended(const struct h2_from_link *self)
{
    return self->state == H2_FROM_LINK_ENDED || self->state == H2_FROM_LINK_ENDED_WITHOUT_BODY;
}
