/* mux/mux.h: multiplexes streams onto one byte sequence in each direction. It has no I/O and no
 * clock: the owner moves bytes between the mux and a transport. Call only from the link's worker.
 */
#pragma once
#include "base/budget.h"
#include "base/error.h"
#include "mux/stream.h"

/* The receiver acknowledges after this many new bytes. A replay log must be several times larger.
 */
constexpr size_t MUX_ACK_BYTES = KIB(16);

/* The hello's feature bit for streams that open with MUX_MIN_WINDOW. */
constexpr uint64_t MUX_FEATURE_SMALL_WINDOWS = UINT64_C(1) << 9;

/* No callback may free the mux. */
struct mux_events {
    /* mux_write_frames() has work, there are unsent bytes, or the last stream has detached. */
    void (*on_wake)(void *user);
    /* Responder: calls mux_stream_attach(), or sets `refusal` and returns false. */
    bool (*on_open)(void *user, const struct mux_open_params *open, struct mux_reset *refusal);
    /* Initiator: the peer accepts no more streams. */
    void (*on_drain)(void *user);
};

/* All pointers are borrowed for the lifetime of the mux. */
struct mux_settings {
    const struct mux_events *events;
    void *user;
    bool is_initiator;      /* only the initiator opens streams */
    struct peer_info *peer; /* may be nullptr */
    uint64_t features;      /* the bits that both hellos set */
    uint8_t *replay_memory;
    size_t replay_capacity;
    size_t max_window;
    struct budget *window_reserve, *window_budget; /* shared by all links; see window.h */
};

struct mux_state {
    uint64_t written;          /* bytes appended to the replay log */
    uint64_t acked;            /* bytes of `written` that the peer has acknowledged */
    uint64_t received;         /* bytes parsed */
    uint64_t window_stalls;    /* times that a stream had data but no send window */
    uint64_t replay_stalls;    /* batches that ended because the replay log was full */
    uint64_t last_admitted_id; /* responder: of the last stream that on_open did not refuse */
    size_t stream_count;
    size_t unhealthy_service_count; /* initiator: from the peer's HEALTH frames */
    bool draining;                  /* the responder accepts no more streams */
    bool drained;                   /* the initiator has seen DRAIN, and sends no more OPEN */
};

enum mux_write_result {
    MUX_WRITE_DONE, /* until the next on_wake, mux_release_replay_log() or mux_limit_burst() */
    MUX_WRITE_MORE,
    MUX_WRITE_FAILED
};

/* Returns nullptr when out of memory. */
struct mux *mux_new(const struct mux_settings *settings);

/* Resets all streams with the text `cause`. Must not be called from a callback of the mux. */
void mux_free(struct mux *mux, const char *cause);

/* Resets up to `count` streams, to spread the work of mux_free() over several calls. Afterwards the
 * mux sends nothing, and mux_receive() must not be called. */
void mux_reset_streams(struct mux *mux, size_t count, const char *cause);

/* Initiator: the responder is closing, and has admitted no stream after `stream_id`. Resetting the
 * streams of the mux then refuses the later ones, so that they can be retried. */
void mux_handle_last_stream(struct mux *mux, uint64_t stream_id);

/* Initiator: whether a stream may exist whose OPEN frame the peer has not acknowledged. */
bool mux_has_unacked_open(const struct mux *mux);

/* Resets up to `count` such streams with the text `cause`. The mux remains usable. Must not be
 * called from a callback of the mux. */
void mux_reset_unacked_streams(struct mux *mux, size_t count, const char *cause);

/* Whether a stream is open, or the last frames of a closed one are unacknowledged. */
bool mux_has_streams_to_resume(const struct mux *mux);

const struct mux_state *mux_get_state(const struct mux *mux);

/* Parses `len` bytes at `offset` of the peer's byte sequence, and drops duplicates. Frames beyond
 * the batch limit go to a backlog. Like the next two functions, it returns false on a protocol
 * violation, after which only mux_free() may be called. */
[[nodiscard]] bool mux_receive(struct mux *mux, uint64_t offset, const uint8_t *data, size_t len,
                               struct error *err);

/* Parses the whole backlog now. */
[[nodiscard]] bool mux_process_backlog(struct mux *mux, struct error *err);

/* Records that the peer has every byte below `offset`. A stale `offset` is ignored. */
[[nodiscard]] bool mux_handle_ack(struct mux *mux, uint64_t offset, struct error *err);

/* Frees the acknowledged bytes of the replay log that lie below `min_referenced_offset`. */
void mux_release_replay_log(struct mux *mux, uint64_t min_referenced_offset);

/* Parses one batch of the backlog, and has the streams write one batch to the replay log. After
 * MUX_WRITE_FAILED, only mux_free() may be called. */
enum mux_write_result mux_write_frames(struct mux *mux, struct error *err);

/* Returns the length of the next contiguous unsent bytes, which are at *data and *offset. */
size_t mux_peek_unsent(const struct mux *mux, uint64_t *offset, const uint8_t **data);

/* Records that a transport accepted `len` of those bytes. */
void mux_mark_sent(struct mux *mux, size_t len);

/* Marks all unacknowledged bytes as unsent, for a change of transport. */
void mux_rewind_to_acked(struct mux *mux);

/* Limits the replay log to the first `replay_capacity` bytes of replay_memory. */
void mux_resize_replay_log(struct mux *mux, size_t replay_capacity);

/* Streams write at most `burst_bytes` at a time, and only while less than that is unsent, so that
 * scheduling is decided as late as possible. At least 1 KiB; initially SIZE_MAX. */
void mux_limit_burst(struct mux *mux, size_t burst_bytes);

/* If acknowledgements take only microseconds, bulk streams keep less in flight while other streams
 * send small messages. On a network that would cost most of their throughput. */
void mux_set_short_round_trip(struct mux *mux, bool is_short);

/* Shrinks each receive window of which less than its size was consumed since the last call. New
 * streams then try MUX_INITIAL_WINDOW again, if the peer had refused that. */
void mux_shrink_idle_windows(struct mux *mux);

/* Responder: sends DRAIN, and refuses further streams. Idempotent. */
void mux_start_drain(struct mux *mux);

/* Responder: sends a HEALTH frame for `service`. */
void mux_send_health(struct mux *mux, const char *service, bool is_unhealthy);

/* Initiator: whether the peer's last HEALTH frame for `service` reported it unhealthy. */
bool mux_is_service_unhealthy(const struct mux *mux, const char *service);

/* Writes about `len` bytes of PADDING frames, at most 1 MiB, and returns the exact count. */
size_t mux_write_padding(struct mux *mux, size_t len);
