/* mux/mux.c: acknowledgement and replay of the byte sequence, and the frames that concern the whole
 * link. stream.c handles the frames of one stream. */
#include "mux/internal.h"

#include <assert.h>
#include <inttypes.h>
#include <search.h>
#include <stdlib.h>

/* A short frame can cause much work, so at most this many are parsed between two calls of
 * mux_write_frames(). Further frames stay in the backlog unacknowledged, which throttles the peer.
 */
constexpr size_t FRAMES_PER_BATCH = 512;

/* A backlog that would exceed this size is parsed immediately. */
constexpr size_t BACKLOG_MAX = MIB(1);

/* Further services count as healthy, which costs a refused stream. */
constexpr size_t UNHEALTHY_SERVICES_MAX = 8192;

struct mux *mux_new(const struct mux_settings *settings)
{
    struct mux *mux = calloc(1, sizeof *mux);
    if (mux == nullptr)
        return nullptr;
    mux->settings = *settings;
    mux->replay.memory = settings->replay_memory;
    mux->replay.capacity = settings->replay_capacity;
    mux->peer_last_id = UINT64_MAX;
    mux->scheduler.burst_bytes = SIZE_MAX;
    list_init(&mux->scheduler.interactive);
    list_init(&mux->scheduler.bulk);
    list_init(&mux->initial_streams);
    list_init(&mux->grown_streams);
    mux_window_init(&mux->opening_window);
    return mux;
}

/* The key of a service in mux->unhealthy_services is the hash of its name, stored in the pointer. A
 * collision only makes this peer the last choice for a healthy service. */
static void *make_service_key(const void *name, size_t len)
{
    return (void *)(uintptr_t)hash_bytes(HASH_SEED, name, len); // NOLINT(performance-no-int-to-ptr)
}

static int compare_service_keys(const void *left, const void *right)
{
    return ((uintptr_t)left > (uintptr_t)right) - ((uintptr_t)left < (uintptr_t)right);
}

static void ignore_service_key(void *)
{
}

void mux_free(struct mux *mux, const char *cause)
{
    mux_reset_streams(mux, SIZE_MAX, cause);
    buffer_free(&mux->backlog);
    frame_parser_deinit(&mux->parser);
    tdestroy(mux->unhealthy_services, ignore_service_key);
    free(mux);
}

void mux_handle_last_stream(struct mux *mux, uint64_t stream_id)
{
    mux->peer_last_id = stream_id;
}

bool mux_has_unacked_open(const struct mux *mux)
{
    return mux->last_open_end > mux->state.acked;
}

bool mux_has_streams_to_resume(const struct mux *mux)
{
    return mux->state.stream_count > 0 || mux->last_close_end > mux->state.acked;
}

const struct mux_state *mux_get_state(const struct mux *mux)
{
    return &mux->state;
}

/* The initiator may already have used the window that its OPEN frame assumes, so the stream is
 * refused unless that window can be charged. Its DATA frames are then ignored. */
static bool admit_stream(struct mux *mux, const struct mux_open_params *open, uint8_t flags,
                         struct mux_reset *refusal)
{
    const struct mux_settings *settings = &mux->settings;
    struct mux_window *window = &mux->opening_window;
    /* on_open refuses an unknown protocol, and a service query needs the reason that it gives. */
    bool is_small = (mux_has_small_windows(mux) && (flags & FRAME_SMALL_WINDOW) != 0) ||
                    open->protocol == MUX_PROTOCOL_COUNT;
    mux_window_set_budgets(window, settings->window_reserve, settings->window_budget,
                           open->protocol == MUX_PROTOCOL_TCP);
    if (!is_small && !mux_window_raise(window, !mux_has_small_windows(mux))) {
        *refusal = (struct mux_reset){.reason = MUX_OVERLOADED,
                                      .needs_small_window = mux_has_small_windows(mux),
                                      .text = "no memory for a new stream's window (max_buffered)"};
        return false;
    }
    window->limit = window->size;
    bool is_admitted = settings->events->on_open(settings->user, open, refusal);
    mux_window_release(window); /* unless mux_stream_attach() has moved it */
    return is_admitted;
}

static bool handle_open(struct mux *mux, const struct frame *frame, struct cursor payload,
                        struct error *err)
{
    uint64_t id = frame->stream_id;
    struct mux_open_params open;
    if (mux->settings.is_initiator)
        return error_set(err, 0, "the responder sent OPEN for stream %" PRIu64, id);
    if (id != mux->last_id + 1)
        return error_set(err, 0, "OPEN has stream id %" PRIu64 ", expected %" PRIu64, id,
                         mux->last_id + 1);
    if (!frame_decode_open(payload, &open))
        return error_set(err, 0, "malformed OPEN for stream %" PRIu64, id);
    mux->last_id = id;
    mux->last_global_id = open.global_id;

    struct mux_reset refusal = {.reason = MUX_DRAINING, .text = "the peer is draining"};
    if (!mux->state.draining && admit_stream(mux, &open, frame->flags, &refusal))
        return true;
    refusal.refused = true;
    mux_put_reset(mux, id, &refusal);
    return true;
}

static bool handle_drain(struct mux *mux, bool is_ack, struct error *err)
{
    if (is_ack == mux->settings.is_initiator || mux->state.draining != is_ack)
        return error_set(err, 0, "unexpected %s frame", is_ack ? "DRAINED" : "DRAIN");
    mux->state.draining = true;
    mux->state.drained = true;
    if (is_ack) {
        wake_owner(mux);
    } else {
        mux_put_frame(mux, (struct frame){.type = FRAME_DRAINED}, nullptr);
        mux->settings.events->on_drain(mux->settings.user);
    }
    return true;
}

static bool handle_health(struct mux *mux, const struct frame_chunk *chunk, struct error *err)
{
    if (!mux->settings.is_initiator)
        return error_set(err, 0, "the initiator sent a HEALTH frame");
    void *key = make_service_key(chunk->data, chunk->len);
    void **tree = &mux->unhealthy_services;
    size_t *count = &mux->state.unhealthy_service_count;
    if ((chunk->frame->flags & FRAME_UNHEALTHY) == 0)
        *count -= tdelete(key, tree, compare_service_keys) != nullptr;
    else if (*count < UNHEALTHY_SERVICES_MAX && tfind(key, tree, compare_service_keys) == nullptr)
        *count += tsearch(key, tree, compare_service_keys) != nullptr;
    return true;
}

static bool handle_chunk(struct mux *mux, const struct frame_chunk *chunk, struct error *err)
{
    switch (chunk->frame->type) {
    case FRAME_OPEN:
        return handle_open(mux, chunk->frame, cursor_from_bytes(chunk->data, chunk->len), err);
    case FRAME_DRAIN:
    case FRAME_DRAINED:
        return handle_drain(mux, chunk->frame->type == FRAME_DRAINED, err);
    case FRAME_HEALTH:
        return handle_health(mux, chunk, err);
    case FRAME_PADDING:
        return true;
    default:
        return mux_handle_stream_frame(mux, chunk, err);
    }
}

/* Stops, with the unparsed bytes left in `in`, once mux->frames_parsed reaches `max_frames`. */
static bool parse_frames(struct mux *mux, struct cursor *in, size_t max_frames, struct error *err)
{
    mux->state.received += in->remaining;
    for (; in->remaining > 0 && mux->frames_parsed < max_frames; mux->frames_parsed++) {
        struct frame_chunk chunk;
        enum frame_parser_result result = frame_parser_next(&mux->parser, in, &chunk, err);
        if (result != FRAME_PARSER_CHUNK)
            return result == FRAME_PARSER_NEEDS_MORE;
        if (!handle_chunk(mux, &chunk, err))
            return false;
    }
    mux->state.received -= in->remaining;
    return true;
}

static bool parse_backlog(struct mux *mux, size_t max_frames, struct error *err)
{
    struct buffer *backlog = &mux->backlog;
    struct cursor in = cursor_from_bytes(backlog->data, backlog->len);
    if (!parse_frames(mux, &in, max_frames, err))
        return false;
    if (in.remaining == 0) {
        buffer_free(backlog);
        return true;
    }
    memmove(backlog->data, backlog->data + backlog->len - in.remaining, in.remaining);
    backlog->len = in.remaining;
    return true;
}

bool mux_process_backlog(struct mux *mux, struct error *err)
{
    return parse_backlog(mux, SIZE_MAX, err);
}

static bool append_to_backlog(struct mux *mux, const uint8_t *data, size_t len, struct error *err)
{
    size_t new_len = mux->backlog.len + len;
    if (new_len <= BACKLOG_MAX)
        buffer_append(&mux->backlog, data, len);
    if (mux->backlog.len == new_len) {
        wake_owner(mux);
        return true;
    }
    if (!mux_process_backlog(mux, err))
        return false;
    struct cursor in = cursor_from_bytes(data, len);
    return parse_frames(mux, &in, SIZE_MAX, err);
}

bool mux_receive(struct mux *mux, uint64_t offset, const uint8_t *data, size_t len,
                 struct error *err)
{
    uint64_t next_offset = mux->state.received + mux->backlog.len;
    if (offset > next_offset)
        return error_set(err, 0, "payload has offset %" PRIu64 ", expected at most %" PRIu64,
                         offset, next_offset);
    uint64_t duplicate_len = next_offset - offset;
    if (duplicate_len >= len)
        return true;

    struct cursor in = cursor_from_bytes(data + duplicate_len, len - (size_t)duplicate_len);
    if (!parse_frames(mux, &in, mux->backlog.len == 0 ? FRAMES_PER_BATCH : 0, err))
        return false;
    if (in.remaining == 0)
        return true;
    return append_to_backlog(mux, data + len - in.remaining, in.remaining, err);
}

bool mux_handle_ack(struct mux *mux, uint64_t offset, struct error *err)
{
    if (offset > mux->state.written)
        return error_set(err, 0, "the peer acknowledged %" PRIu64 " bytes of %" PRIu64 " written",
                         offset, mux->state.written);
    mux->state.acked = max(mux->state.acked, offset);
    /* Bytes that await retransmission may have arrived over the previous transport. */
    mux->send_offset = max(mux->send_offset, offset);
    return true;
}

void mux_release_replay_log(struct mux *mux, uint64_t min_referenced_offset)
{
    replay_log_release(&mux->replay, min(mux->state.acked, min_referenced_offset));
}

static size_t get_remaining_burst(const struct mux *mux)
{
    size_t burst = mux->scheduler.burst_bytes;
    return burst - (size_t)min(burst, mux->state.written - mux->send_offset);
}

enum mux_write_result mux_write_frames(struct mux *mux, struct error *err)
{
    struct error violation;
    if (mux->backlog.len > 0 && !parse_backlog(mux, FRAMES_PER_BATCH, &violation)) {
        error_set(err, 0, "protocol error: %s", violation.text);
        return MUX_WRITE_FAILED;
    }
    mux->frames_parsed = 0;

    bool has_more = mux_write_stream_frames(mux, get_remaining_burst(mux));
    mux->is_blocked_on_send = has_more && get_remaining_burst(mux) == 0;
    if (has_more && !mux->is_blocked_on_send)
        return MUX_WRITE_MORE;
    if (mux->write_error == nullptr)
        return mux->backlog.len > 0 ? MUX_WRITE_MORE : MUX_WRITE_DONE;
    error_set(err, 0, "%s", mux->write_error);
    return MUX_WRITE_FAILED;
}

size_t mux_peek_unsent(const struct mux *mux, uint64_t *offset, const uint8_t **data)
{
    *offset = mux->send_offset;
    return replay_log_peek(&mux->replay, mux->send_offset, data);
}

void mux_mark_sent(struct mux *mux, size_t len)
{
    mux->send_offset += len;
    if (mux->is_blocked_on_send && get_remaining_burst(mux) > 0) {
        mux->is_blocked_on_send = false;
        wake_owner(mux);
    }
}

void mux_rewind_to_acked(struct mux *mux)
{
    mux->send_offset = mux->state.acked;
}

void mux_resize_replay_log(struct mux *mux, size_t replay_capacity)
{
    mux->replay.capacity = replay_capacity;
}

void mux_limit_burst(struct mux *mux, size_t burst_bytes)
{
    mux->scheduler.burst_bytes = burst_bytes;
}

void mux_set_short_round_trip(struct mux *mux, bool is_short)
{
    mux->scheduler.has_short_round_trip = is_short;
}

void mux_start_drain(struct mux *mux)
{
    if (mux->state.draining)
        return;
    mux->state.draining = true;
    mux_put_frame(mux, (struct frame){.type = FRAME_DRAIN}, nullptr);
}

void mux_send_health(struct mux *mux, const char *service, bool is_unhealthy)
{
    assert(!mux->settings.is_initiator);
    struct frame frame = {.type = FRAME_HEALTH,
                          .flags = is_unhealthy ? FRAME_UNHEALTHY : 0,
                          .len = (uint32_t)strlen(service)};
    mux_put_frame(mux, frame, service);
}

bool mux_is_service_unhealthy(const struct mux *mux, const char *service)
{
    return mux->unhealthy_services != nullptr &&
           tfind(make_service_key(service, strlen(service)), &mux->unhealthy_services,
                 compare_service_keys) != nullptr;
}

size_t mux_write_padding(struct mux *mux, size_t len)
{
    static const uint8_t zeros[KIB(16)];
    size_t written = 0;
    while (written < len) {
        size_t remaining = max(len - written, FRAME_HEADER_SIZE) - FRAME_HEADER_SIZE;
        struct frame frame = {.type = FRAME_PADDING, .len = (uint32_t)min(remaining, sizeof zeros)};
        mux_put_frame(mux, frame, zeros);
        written += FRAME_HEADER_SIZE + frame.len;
    }
    return written;
}
