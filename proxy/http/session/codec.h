/* http/session/codec.h: decodes one connection's bytes into events on its HTTP/2 streams, and
 * encodes their output. It has no I/O. Private to http/session/. */
#pragma once
#include "http/session/frame_reader.h"
#include "http/session/hpack_decoder.h"
#include "http/session/memory.h"
#include "http/session/stream.h"
#include "http/session/stream_ids.h"

/* Activity of a backend within this time proves that it is alive, with no probe. It is well below
 * any keepalive interval. */
constexpr uint64_t H2_RECENT_ACTIVITY_MS = 250;

enum h2_goaway_state {
    H2_GOAWAY_NONE,
    H2_GOAWAY_ANNOUNCED, /* waits for the PING ack, or for h2_codec_finish_goaway() */
    H2_GOAWAY_SENT
};

/* Embedded by its owner, which takes writer.output. Only codec.c writes the other members. */
struct h2_codec {
    struct h2_codec_settings settings;
    struct h2_frame_reader reader;
    struct h2_streams streams;
    enum h2_goaway_state goaway;
    struct buffer goaway_reason; /* describes the first GOAWAY with an error, sent or received */
    const char *failure_text;    /* why the connection must close without GOAWAY, or nullptr */
    uint64_t settings_ack_count;
    uint32_t peer_stream_limit; /* its MAX_CONCURRENT_STREAMS */

    /* Server role */
    struct h2_stream_ids stream_ids;
    int32_t last_request_id; /* of the requests that were processed */
    uint32_t request_limit;
    uint64_t reset_count, last_reset_ms;
    bool is_grpc_client, pings_only_for_keepalive;

    struct h2_frame_writer writer;
    struct hpack_decoder decoder;
};

enum h2_decode_status {
    H2_DECODE_OK,
    H2_DECODE_NOT_HTTP2,
    H2_DECODE_FAILED
};

/* Returns false when out of memory. In either case, call h2_codec_deinit() once no stream is
 * attached. */
[[nodiscard]] bool h2_codec_init(struct h2_codec *codec, const struct h2_codec_settings *settings);

/* Safe on a zeroed codec. */
void h2_codec_deinit(struct h2_codec *codec);

/* Consumes `input` until it is empty, or `call_budget` HEADERS or RST_STREAM frames, or their
 * equivalent in SETTINGS, have been processed. The peer may modify `input` meanwhile. On failure it
 * sets `err`, and the connection must close. */
[[nodiscard]] enum h2_decode_status h2_codec_decode(struct h2_codec *codec, struct cursor *input,
                                                    size_t call_budget, struct error *err);

enum h2_encode_status {
    H2_ENCODE_DONE,
    H2_ENCODE_MORE,  /* stopped at the batch limit */
    H2_ENCODE_FAILED /* the connection must close */
};

/* Appends the frames that wait for a flush to writer.output, until it has `batch_bytes`, and adapts
 * the windows to the available memory. Call only when all earlier output has been taken or can be.
 */
[[nodiscard]] enum h2_encode_status h2_codec_encode(struct h2_codec *codec, size_t batch_bytes);

/* Returns true if there is nothing more to send or receive. */
bool h2_codec_is_done(const struct h2_codec *codec);

/* Returns true if far more frames are queued than the open calls explain. */
bool h2_codec_has_backlog(const struct h2_codec *codec);

/* Returns true if an unfinished header block holds more memory than an idle connection may. */
bool h2_codec_has_large_partial_headers(const struct h2_codec *codec);

/* Includes reserved credit, and excludes the fixed reservation of each call. */
size_t h2_codec_get_memory_usage(const struct h2_codec *codec);

/* Sends a frame that the peer must ack. */
void h2_codec_send_ping(struct h2_codec *codec);

/* If too many acks are already queued, h2_codec_decode() fails from then on. */
void h2_codec_ack_ping(struct h2_codec *codec, uint64_t payload);

/* The two steps of a graceful GOAWAY. Only a server uses the first. The second is idempotent. */
void h2_codec_announce_goaway(struct h2_codec *codec);
void h2_codec_finish_goaway(struct h2_codec *codec);
