/* mux/stream.h: one ordered, flow-controlled stream within a mux. Call only from its worker.
 *
 * The owner embeds struct mux_stream, and may free it after mux_stream_close(), which is allowed
 * inside any of the stream's callbacks. Only mux_stream_fail() and mux_stream_send_now() run such a
 * callback synchronously. */
#pragma once
#include "base/buffer.h"
#include "base/hash.h"
#include "base/ip_port.h"
#include "mux/peer_info.h"
#include "mux/probe.h"
#include "mux/scheduler.h"
#include "mux/window.h"

constexpr size_t MUX_NAME_SIZE = 256;
constexpr size_t MUX_RESET_TEXT_SIZE = 256;

/* The values are part of the wire protocol. */
enum mux_protocol : uint8_t {
    MUX_PROTOCOL_TCP,
    MUX_PROTOCOL_HTTP2,
    MUX_PROTOCOL_COUNT
};

/* Why a stream was reset. The values are part of the wire protocol. */
enum mux_reason : uint8_t {
    MUX_LOCAL_RESET,  /* the local application reset or cancelled the stream */
    MUX_REMOTE_RESET, /* how the peer's MUX_LOCAL_RESET is reported on this side */
    MUX_BACKEND_DOWN,
    MUX_UNKNOWN_SERVICE,
    MUX_DENIED,
    MUX_DRAINING,
    MUX_OVERLOADED, /* a limit was reached, or memory or descriptors ran out */
    MUX_NO_PEER,
    MUX_LINK_LOST,
    MUX_NO_ROUTE,
    MUX_PROTOCOL_ERROR, /* the application violated HTTP/2 */
    MUX_HEADERS_TOO_LARGE,
    MUX_IDLE,
    MUX_OPERATOR, /* reset through the admin port */
    MUX_REASON_COUNT
};

struct stream_pair;

/* The payload of an OPEN frame. */
struct mux_open_params {
    char service[MUX_NAME_SIZE];
    enum mux_protocol protocol;
    struct ip_port source, destination; /* of the client's connection; may be unset */
    uint64_t global_id;       /* set on receipt only; the sender uses mux_stream.global_id */
    struct stream_pair *pair; /* set on receipt if the stream arrives with no mux */
};

struct mux_reset {
    enum mux_reason reason;
    uint32_t code; /* an HTTP/2 error code, for MUX_LOCAL_RESET and MUX_REMOTE_RESET */
    bool refused;  /* no backend processed the stream, so it may be retried; only before accept */
    bool needs_small_window; /* refused only for the size of its window; the retry will be small */
    const char *text;        /* a description, or nullptr; borrowed */
};

extern const struct mux_reset mux_out_of_memory;

/* Space in the replay log for the payload of one frame, valid during one on_payload_request call.
 */
struct mux_payload_request {
    uint8_t *buffer;
    size_t capacity;      /* the limit for header bytes; never 0 */
    size_t data_capacity; /* the limit for data: `capacity` or the send window; may be 0 */

    /* Set by the owner; initially zero. */
    size_t len;
    bool is_headers; /* the bytes belong to a header block, which is not flow-controlled */
    bool block_end;  /* the bytes complete the header block */
    bool fin;        /* nothing follows in this direction; with is_headers, requires block_end */
    bool has_more;   /* call again; if data_capacity was 0, only once the window opens */
};

struct mux;
struct mux_retry_copy;
struct mux_stream;

/* `data` is borrowed for the call, and the peer may be able to modify it: copy before validating.
 */
struct mux_stream_events {
    void (*on_payload_request)(struct mux_stream *stream, struct mux_payload_request *request);
    /* The owner must accept all `len` bytes, and calls mux_stream_mark_consumed() as it forwards
     * them, so the window bounds what it buffers. `len` may be 0 with `fin`. */
    void (*on_data)(struct mux_stream *stream, const uint8_t *data, size_t len, bool fin);
    /* A part of a header block; the owner bounds their size and count. nullptr forbids HEADERS. */
    void (*on_headers)(struct mux_stream *stream, const uint8_t *data, size_t len, bool block_end,
                       bool fin);
    /* Runs after all data that the peer sent. The stream is detached; the owner still closes it.
     * mux_free() resets every stream that has not both sent and received FIN. */
    void (*on_reset)(struct mux_stream *stream, const struct mux_reset *reset);
    /* See probe.h. nullptr forbids probes. */
    void (*on_probe)(struct mux_stream *stream, enum mux_probe_message message);
    /* mux_stream.is_resending has become false. May be nullptr. */
    void (*on_resent)(struct mux_stream *stream);
    /* A stream with a `retry` has been accepted. It must not close the stream. May be nullptr. */
    void (*on_accepted)(struct mux_stream *stream);
};

/* Keeps a copy of an outgoing stream's frames until the peer accepts it, so that a refused stream
 * can be retried on another link, transparently to its owner. */
struct mux_retry {
    /* The stream is detached. Call mux_stream_open() or mux_stream_fail(), now or later. */
    void (*on_refused)(struct mux_retry *retry, const struct mux_reset *reset);
    /* Runs exactly once, when the stream is accepted, reset or closed. */
    void (*on_done)(struct mux_retry *retry, bool accepted);
    bool is_copy_lost; /* to an allocation failure; private to the mux; initially false */
};

/* The owner may set `global_id` and `retry` before opening, and may read the first five members. */
struct mux_stream {
    struct mux *mux;        /* nullptr while detached or paired */
    struct peer_info *peer; /* of the last mux, until the stream is closed; may be nullptr */
    uint64_t global_id;     /* the id in reports and logs; the responder adopts the initiator's */
    struct mux_retry *retry;
    /* After a refusal, payload from the owner, perhaps with FIN, is still unsent. Closing the
     * stream now would lose it. */
    bool is_resending;
    enum mux_probe_state probe_state; /* the owner may read it */
    bool has_output, accepted, sent_fin, received_fin, is_grown, is_paired, needs_small_window;
    struct mux_retry_copy *retry_copy; /* or nullptr */
    const struct mux_stream_events *events;
    union {
        struct hash_node id_node; /* on a mux; its hash is the stream id */
        struct stream_pair *pair; /* if is_paired; see stream_pair.h */
    };
    struct list node; /* in the mux's grown_streams if is_grown, else in initial_streams */
    struct scheduler_entry scheduler_entry;
    struct mux_window window; /* outlives the mux, like the data that the owner still buffers */
    uint64_t sent, send_limit;
    uint64_t open_end; /* initiator: the offset after its OPEN frame in the mux's byte sequence */
};

/* Why a stream cannot send now. */
enum mux_block_reason {
    MUX_BLOCK_NONE,
    MUX_BLOCK_NO_LINK,
    MUX_BLOCK_WINDOW,
    MUX_BLOCK_SCHEDULER,
    MUX_BLOCK_DETACHED /* permanently */
};

/* Returns the label of `reason` in metrics. */
const char *mux_reason_get_name(enum mux_reason reason);

void mux_stream_init(struct mux_stream *stream, const struct mux_stream_events *events);

static inline bool mux_stream_is_attached(const struct mux_stream *stream)
{
    return stream->mux != nullptr || stream->is_paired;
}

/* Initiator: opens a new or refused `stream` on `mux`, and starts to resend its retry copy. Returns
 * false if `mux` is draining or closing, has too many queued control frames, or needs a window for
 * which there is no memory. */
[[nodiscard]] bool mux_stream_open(struct mux_stream *stream, struct mux *mux,
                                   const struct mux_open_params *open);

/* Runs on_reset for `stream`, which must be detached. */
void mux_stream_fail(struct mux_stream *stream, const struct mux_reset *reset);

/* Responder, inside mux_events.on_open: binds `stream` to the OPEN frame that is being handled. */
void mux_stream_attach(struct mux_stream *stream, struct mux *mux);

/* As mux_stream_attach(), but to open->pair if that is set. */
void mux_stream_attach_incoming(struct mux_stream *stream, struct mux *mux,
                                const struct mux_open_params *open);

/* Responder: tells the initiator that `stream` will not be refused, and starts to grant window.
 * Sending any payload implies it. Idempotent. */
void mux_stream_accept(struct mux_stream *stream);

/* Requests an on_payload_request call. Allowed at any time, also while `stream` is detached. */
void mux_stream_schedule(struct mux_stream *stream);

/* As mux_stream_schedule(), but runs on_payload_request at once for as long as no other stream is
 * waiting, so that the owner need not queue its payload. That callback must not close `stream`. */
void mux_stream_send_now(struct mux_stream *stream);

/* Records that the owner has forwarded `len` received bytes, which reopens the receive window. */
void mux_stream_mark_consumed(struct mux_stream *stream, size_t len);

/* Replaces stream->peer with a new reference to `peer`, which may be nullptr. */
void mux_stream_set_peer(struct mux_stream *stream, struct peer_info *peer);

enum mux_block_reason mux_stream_get_block_reason(const struct mux_stream *stream);

/* Releases `stream`; no callback follows. Unless it was reset, or has both sent and received FIN,
 * the peer gets `reset` (nullptr means MUX_LOCAL_RESET) after all earlier payload. Idempotent. */
void mux_stream_close(struct mux_stream *stream, const struct mux_reset *reset);
