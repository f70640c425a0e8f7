/* http/session/stream.h: the HTTP/2 streams of one session. Private to http/. Only
 * h2_streams_send_frames() and the events from the codec run an owner's callback. A stream has no
 * state once it is detached, so further frames for it are ignored. */
#pragma once
#include "base/error.h"
#include "http/session/codec_settings.h"
#include "http/session/window.h"

struct h2_stream;

/* The error codes of RFC 9113, section 7, that calls use. A peer may send any other. */
enum h2_error_code : uint32_t {
    H2_NO_ERROR = 0,
    H2_INTERNAL_ERROR = 2,
    H2_REFUSED_STREAM = 7,
    H2_CANCEL = 8
};

/* Returns a static string, for any `code`. */
const char *h2_error_get_name(uint32_t code);

/* If `len` is 0 and `end_stream` is false, the stream is paused until h2_stream_resume(). */
struct h2_body_chunk {
    size_t len;
    bool end_stream;
    const struct h2_header_block *trailers; /* with `end_stream`; borrowed, or nullptr */
};

/* The progress of the probe that tests the backend of a client's stream. */
enum h2_probe_status {
    H2_PROBE_NONE,
    H2_PROBE_IN_TRANSIT, /* on a link that is slow, or may be about to fail over */
    H2_PROBE_UNANSWERED  /* the backend is silent so far, or the link has no path */
};

/* `headers` and `data` are valid only during the callback, and the peer may modify `data`. Only
 * on_closed and on_lost may free or detach a stream. */
struct h2_stream_events {
    /* Every list but a request's first. `failure` is nullptr, or why the list is incomplete. */
    void (*on_headers)(struct h2_stream *stream, const struct h2_header_list *headers,
                       const struct mux_reset *failure, bool end_stream);
    /* The peer's window is replenished only by h2_stream_consume(). */
    void (*on_data)(struct h2_stream *stream, const uint8_t *data, size_t len, bool end_stream);
    /* `capacity` is 0 only if has_pending_body returns false. Must not call h2_stream functions. */
    struct h2_body_chunk (*read_body)(struct h2_stream *stream, uint8_t *buffer, size_t capacity);
    bool (*has_pending_body)(struct h2_stream *stream);
    /* After either of these the stream is detached: it may be freed, or attached again. */
    void (*on_closed)(struct h2_stream *stream, uint32_t code, bool reset_by_peer);
    void (*on_lost)(struct h2_stream *stream, const struct error *err); /* `err` may be nullptr */

    /* Server role, for keepalive.h. send_probe returns false if the backend cannot be tested; it
     * sends nothing if the stream needs no backend. None of these may detach a stream. */
    bool (*send_probe)(struct h2_stream *stream);
    enum h2_probe_status (*get_probe_status)(struct h2_stream *stream);
    void (*on_probe_timeout)(struct h2_stream *stream);
    /* Client role, for backend_monitor.h. */
    void (*on_backend_alive)(struct h2_stream *stream);
};

enum h2_stream_state {
    H2_STREAM_OPEN,
    H2_STREAM_DISCARDING_REQUEST, /* RST_STREAM follows the end of the response */
    H2_STREAM_CANCELLED,
    H2_STREAM_RESET_BY_PEER
};

/* Embedded by its owner. Only stream.c writes the members of this struct and of h2_streams. */
struct h2_stream {
    const struct h2_stream_events *events;
    struct h2_streams *streams; /* nullptr while detached */
    struct hash_node id_node;
    struct list node, reset_node;
    struct list send_node; /* in `sendable`, `blocked` or `closed`, or in none */
    int64_t send_window;
    uint64_t probe_deadline_ms; /* belongs to keepalive.c; 0 for none */
    int32_t id;
    uint32_t reset_code; /* of the pending reset, or for on_closed */
    enum h2_stream_state state;
    bool is_sending_body, sent_end, received_end;
    bool is_closed; /* no frame is sent or received any more, and on_closed is due */
    bool truncated; /* see h2_stream_truncate_response() */
    struct h2_validator validator;
    struct h2_stream_window window;
};

struct h2_streams {
    struct h2_frame_writer *writer;
    const struct h2_codec_settings *settings;
    struct h2_connection_window window;
    struct hash_table by_id;
    uint64_t hash_multiplier; /* random, since clients choose their ids */
    struct list attached;
    struct list sendable, blocked; /* the second waits for the connection's send window */
    struct list closed;
    struct list reset_pending; /* streams whose RST_STREAM waits for their sendable data */
    size_t count, cancel_count, truncated_count;
    int64_t send_window;
    uint32_t initial_send_window;
    int32_t last_sent_id; /* client role */

    /* Set by the codec. */
    uint32_t peer_header_limit;
    bool has_received_goaway;
    bool may_truncate; /* the client is grpc-go */
};

/* Borrows both pointers. */
void h2_streams_init(struct h2_streams *streams, struct h2_frame_writer *writer,
                     const struct h2_codec_settings *settings);

/* Returns nullptr if `id` has no stream attached. */
struct h2_stream *h2_streams_find(const struct h2_streams *streams, int32_t id);

/* For a `request` with no stream attached: sends a headers-only response, or REFUSED_STREAM if
 * headers->failed is set. */
void h2_streams_send_response(struct h2_streams *streams, const struct h2_request *request,
                              const struct buffer *headers);

/* Client role. */
bool h2_streams_can_send_request(const struct h2_streams *streams);

/* Adapts the receive windows, sends queued bodies until the output has `batch_bytes`, and notifies
 * the owners of closed streams. Returns true if there is more to do. */
bool h2_streams_send_frames(struct h2_streams *streams, size_t batch_bytes);

/* Events from the codec. Each accepts an `id` that has no stream attached. Those with a result
 * return false for a FLOW_CONTROL_ERROR of the connection. */
void h2_stream_on_headers(struct h2_stream *stream, const struct h2_header_list *headers,
                          const struct mux_reset *failure, bool end_stream);
void h2_streams_on_data(struct h2_streams *streams, int32_t id, struct cursor data,
                        bool end_stream);
void h2_streams_on_padding(struct h2_streams *streams, int32_t id, size_t len);
void h2_streams_on_reset(struct h2_streams *streams, int32_t id, uint32_t code);
[[nodiscard]] bool h2_streams_on_window_update(struct h2_streams *streams, int32_t id,
                                               uint32_t increment);
[[nodiscard]] bool h2_streams_on_initial_window(struct h2_streams *streams, uint32_t size);
void h2_streams_on_goaway(struct h2_streams *streams, int32_t last_id);
/* Detaches and notifies at most `max_count` streams. */
void h2_streams_on_lost(struct h2_streams *streams, const struct error *err, size_t max_count);

void h2_stream_init(struct h2_stream *stream, const struct h2_stream_events *events);

/* Server role: attaches `stream` to a received request. */
void h2_stream_accept(struct h2_stream *stream, struct h2_streams *streams,
                      const struct h2_request *request);

/* Client role: sends `headers`, and attaches `stream`. Returns false if the connection accepts no
 * more requests. This and the functions below require well-formed header lists. */
[[nodiscard]] bool h2_stream_send_request(struct h2_stream *stream, struct h2_streams *streams,
                                          struct cursor headers, bool end_stream);

enum h2_response_kind {
    H2_RESPONSE_INFORMATIONAL,
    H2_RESPONSE_WITH_BODY,
    H2_RESPONSE_HEADERS_ONLY
};

/* This and the next four functions do nothing if `stream` is detached; the others require it to be
 * attached. */
void h2_stream_send_response(struct h2_stream *stream, enum h2_response_kind kind,
                             struct cursor headers);

/* For an owner with no pending body: sends as much of `data` as is possible now, and returns that
 * length. `end_stream` has taken effect if stream->sent_end is set afterwards. */
size_t h2_stream_write_body(struct h2_stream *stream, const uint8_t *data, size_t len,
                            bool end_stream);

/* For an owner with no pending body. Returns false if it did nothing. */
bool h2_stream_write_trailers(struct h2_stream *stream, struct cursor trailers);

/* Call when read_body has data or the end of the body, also after sending the headers. */
void h2_stream_resume(struct h2_stream *stream);

/* Call when `len` bytes from on_data have left memory. May resize stream->window. */
void h2_stream_consume(struct h2_stream *stream, size_t len);

/* Returns true if the owner has pending body, and both of the peer's windows allow some of it. */
bool h2_stream_has_sendable_body(struct h2_stream *stream);

/* Resets the stream immediately. */
void h2_stream_cancel(struct h2_stream *stream, uint32_t code);

/* Resets the stream after sending as much of its body as the window allows. */
void h2_stream_reset_after_body(struct h2_stream *stream, uint32_t code);

/* Server role: if the request has not ended, resets with NO_ERROR after the response is sent. */
void h2_stream_discard_request(struct h2_stream *stream);

/* Server role: leaves the response unfinished, and makes the session close the connection once its
 * other calls have ended. Returns false and does nothing unless `may_truncate` is set. */
bool h2_stream_truncate_response(struct h2_stream *stream);

/* Detaches `stream` with no callback, and sends no more of its body. An unfinished response ends
 * with `trailers`, or with RST_STREAM if they are empty. */
void h2_stream_end_and_detach(struct h2_stream *stream, struct cursor trailers);

/* Detaches `stream` with no callback, and resets it immediately. */
void h2_stream_cancel_and_detach(struct h2_stream *stream, uint32_t code);
