/* mux/internal.h: the state and functions that the files of mux/ share. */
#pragma once
#include "base/queue.h"
#include "mux/frame.h"
#include "mux/mux.h"

/* Only a peer that triggers replies and never acknowledges them approaches this limit. */
constexpr size_t MUX_CONTROL_QUEUE_MAX = MIB(4);

/* The frames that an initiator's stream has sent before it was accepted; see retry.c. */
struct mux_retry_copy {
    struct mux_window backing; /* owns the charge once the copy outlives the opening */
    size_t len, last_offset;   /* of `frames`, and of the last frame in it */
    size_t resend_offset, resent_payload_bytes; /* of the next frame to resend */
    uint8_t frames[];
};

struct mux {
    struct mux_settings settings;
    struct mux_state state;
    bool is_closing; /* mux_reset_streams() was called */

    /* Streams */
    struct hash_table streams_by_id;
    struct list initial_streams, grown_streams; /* by the size of their receive window */
    uint64_t last_id, last_global_id;           /* of the last OPEN frame */
    struct mux_window opening_window; /* responder: for the OPEN frame that is being handled */
    bool needs_small_windows;         /* initiator: the peer has lately refused a larger one */
    uint64_t last_open_end, last_close_end; /* the offsets after the last OPEN, and the last frame
                                               of a closed stream that the peer knows */
    uint64_t peer_last_id; /* initiator: from mux_handle_last_stream(), or else UINT64_MAX */

    /* Sending */
    struct replay_log replay;
    struct queue control_queue; /* control frames that did not fit into `replay` */
    uint8_t *reserved;          /* the start of requesting_stream's frame, or nullptr */
    const char *write_error;    /* once set, control frames are dropped */
    struct scheduler scheduler;
    struct mux_stream *requesting_stream; /* whose on_payload_request is running, with `request` */
    struct mux_payload_request request;
    uint64_t send_offset;    /* of the first byte that no transport has accepted */
    bool is_blocked_on_send; /* a whole burst is unsent, and streams have more */

    /* Receiving */
    struct frame_parser parser;
    size_t frames_parsed;     /* since the last mux_write_frames() */
    struct buffer backlog;    /* unparsed bytes, which start at state.received */
    void *unhealthy_services; /* a tsearch() tree: unlike a hash table, safe with a peer's keys */
};

static inline void wake_owner(const struct mux *mux)
{
    mux->settings.events->on_wake(mux->settings.user);
}

static inline bool mux_has_small_windows(const struct mux *mux)
{
    return (mux->settings.features & MUX_FEATURE_SMALL_WINDOWS) != 0;
}

static inline void mux_commit_bytes(struct mux *mux, const uint8_t *buffer, size_t len)
{
    replay_log_commit(&mux->replay, buffer, len);
    mux->state.written = mux->replay.head;
}

/* Each copies a control frame, and calls on_wake. A failure sets write_error. */
void mux_put_frame(struct mux *mux, struct frame frame, const void *payload);
void mux_put_reset(struct mux *mux, uint64_t stream_id, const struct mux_reset *reset);

/* Moves queued frames to the replay log. Returns false if some remain, or write_error is set. */
bool mux_flush_control_queue(struct mux *mux);

/* Handles a frame of one stream, other than OPEN. Returns false on a protocol violation. */
[[nodiscard]] bool mux_handle_stream_frame(struct mux *mux, const struct frame_chunk *chunk,
                                           struct error *err);

/* Writes the queued control frames, then one batch of payload. No frame starts after `max_bytes`.
 * Returns true if the batch limit, and not a lack of data or space, ended the call. */
bool mux_write_stream_frames(struct mux *mux, size_t max_bytes);

static inline bool mux_stream_has_ended(const struct mux_stream *stream)
{
    return stream->sent_fin && stream->received_fin;
}

static inline bool mux_stream_needs_grant(const struct mux_stream *stream)
{
    return mux_window_needs_grant(&stream->window) && stream->accepted && !stream->received_fin;
}

/* Frees the retry copy unless it is still to be resent, and runs any mux_retry.on_done. */
void mux_stream_finish_opening(struct mux_stream *stream, bool accepted);

/* Records the acceptance. Unless memory is short, a small window then needs a grant at once. */
static inline void mux_stream_mark_accepted(struct mux_stream *stream)
{
    stream->accepted = true;
    mux_stream_finish_opening(stream, true);
    if (!stream->received_fin && !mux_window_is_reserve_low(&stream->window))
        mux_window_raise(&stream->window, false);
}

static inline bool mux_request_has_payload(const struct mux_payload_request *request)
{
    return request->len > 0 || request->fin || request->block_end;
}

/* Counts the payload of `request` as sent by `stream`. Returns its frame, with no stream id. */
static inline struct frame mux_stream_record_sent(struct mux_stream *stream,
                                                  const struct mux_payload_request *request)
{
    struct frame frame = {
        .type = FRAME_DATA, .flags = request->fin ? FRAME_FIN : 0, .len = (uint32_t)request->len};
    if (request->is_headers) {
        frame.type = FRAME_HEADERS;
        frame.flags |= request->block_end ? FRAME_BLOCK_END : 0;
    } else {
        stream->sent += request->len;
        frame.flags |= stream->sent == stream->send_limit ? FRAME_FLOW_BLOCKED : 0;
    }
    stream->sent_fin = request->fin;
    return frame;
}

/* Appends a sent `frame` to the retry copy, if `stream` keeps one and is not resending it. */
void mux_stream_save_frame(struct mux_stream *stream, struct frame frame, const uint8_t *payload);

/* Starts an attempt to open `stream`, with both limits at `window_bytes`. */
void mux_stream_rewind(struct mux_stream *stream, size_t window_bytes);

/* While stream->is_resending, the first replaces on_payload_request. The second follows once that
 * payload is sent, and may run on_resent. */
void mux_stream_fill_from_copy(struct mux_stream *stream, struct mux_payload_request *request);
void mux_stream_finish_resend_if_done(struct mux_stream *stream);

/* Runs on_refused if the detached `stream` can be retried, and otherwise on_reset. */
void mux_stream_deliver_reset(struct mux_stream *stream, const struct mux_reset *reset);

/* Handles the payload of a PROBE frame. Returns false on a protocol violation. */
[[nodiscard]] bool mux_handle_probe(struct mux_stream *stream, uint8_t message, struct error *err);

static inline enum mux_probe_state mux_probe_get_next_state(enum mux_probe_message message)
{
    if (message == MUX_PROBE_REQUEST)
        return MUX_PROBE_AWAITING_PEER;
    return message == MUX_PROBE_DEFERRED ? MUX_PROBE_AWAITING_BACKEND : MUX_PROBE_NONE;
}

static inline void mux_stream_deliver_probe(struct mux_stream *stream,
                                            enum mux_probe_message message)
{
    stream->probe_state = mux_probe_get_next_state(message);
    stream->events->on_probe(stream, message);
}

/* The counterparts, for a paired stream, of what stream.c does on a mux. None runs a callback of
 * either stream. */
void stream_pair_attach_responder(struct stream_pair *pair, struct mux_stream *stream);
void stream_pair_schedule(struct stream_pair *pair);
void stream_pair_accept(struct stream_pair *pair);
void stream_pair_send_probe(struct mux_stream *stream, enum mux_probe_message message);
void stream_pair_grant_window(struct mux_stream *stream);
void stream_pair_close_stream(struct mux_stream *stream, const struct mux_reset *reset);
