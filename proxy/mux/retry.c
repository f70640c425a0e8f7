/* mux/retry.c: keeps a stream's retry copy until it is accepted, resends it after a refusal, and
 * routes a reset to mux_retry or to the stream's owner. Streams on a mux and paired streams both
 * use it.
 *
 * A stream receives nothing until it is accepted, and until then sends no more data than the size
 * of its own receive window. So that window's memory backs the copy. */
#include "base/block_cache.h"
#include "mux/internal.h"

#include <assert.h>

static void free_retry_copy(struct mux_stream *stream)
{
    stream->is_resending = false;
    if (stream->retry_copy == nullptr)
        return;
    mux_window_release(&stream->retry_copy->backing);
    block_cache_free(stream->retry_copy);
    stream->retry_copy = nullptr;
}

/* Adds space for exactly `len` bytes, since spare capacity would not be charged. */
static bool extend_retry_copy(struct mux_stream *stream, size_t len)
{
    bool is_new = stream->retry_copy == nullptr;
    size_t old_len = is_new ? 0 : stream->retry_copy->len;
    struct mux_retry_copy *copy =
        block_cache_realloc(stream->retry_copy, sizeof *copy + old_len + len);
    if (copy == nullptr)
        return false;
    if (is_new) {
        *copy = (struct mux_retry_copy){};
        mux_window_init(&copy->backing);
    }
    stream->retry_copy = copy;
    return true;
}

void mux_stream_save_frame(struct mux_stream *stream, struct frame frame, const uint8_t *payload)
{
    if (stream->retry == nullptr || stream->is_resending || stream->retry->is_copy_lost)
        return;
    if (!extend_retry_copy(stream, FRAME_HEADER_SIZE + frame.len)) {
        free_retry_copy(stream);
        stream->retry->is_copy_lost = true;
        return;
    }

    /* Consecutive DATA frames are merged, so that small writes add no frame headers. */
    struct mux_retry_copy *copy = stream->retry_copy;
    uint32_t merged_len = 0;
    if (copy->len > 0 && frame.type == FRAME_DATA &&
        frame_decode(copy->frames + copy->last_offset).type == FRAME_DATA) {
        merged_len = frame_decode(copy->frames + copy->last_offset).len;
    } else {
        copy->last_offset = copy->len;
        copy->len += FRAME_HEADER_SIZE;
    }
    memcpy(copy->frames + copy->len, payload, frame.len);
    copy->len += frame.len;
    frame.len += merged_len;
    frame_encode(&frame, copy->frames + copy->last_offset);
}

void mux_stream_rewind(struct mux_stream *stream, size_t window_bytes)
{
    stream->window.limit = stream->send_limit = window_bytes;
    struct mux_retry_copy *copy = stream->retry_copy;
    if (copy == nullptr)
        return;
    copy->resend_offset = copy->resent_payload_bytes = 0;
    stream->sent = 0;
    stream->sent_fin = false;
    stream->is_resending = stream->has_output = true;
}

void mux_stream_fill_from_copy(struct mux_stream *stream, struct mux_payload_request *request)
{
    struct mux_retry_copy *copy = stream->retry_copy;
    const uint8_t *header = copy->frames + copy->resend_offset;
    struct frame frame = frame_decode(header);
    request->is_headers = frame.type == FRAME_HEADERS;
    request->len = min(frame.len - copy->resent_payload_bytes,
                       request->is_headers ? request->capacity : request->data_capacity);
    memcpy(request->buffer, header + FRAME_HEADER_SIZE + copy->resent_payload_bytes, request->len);
    copy->resent_payload_bytes += request->len;
    if (copy->resent_payload_bytes == frame.len) {
        request->block_end = (frame.flags & FRAME_BLOCK_END) != 0;
        request->fin = (frame.flags & FRAME_FIN) != 0;
        copy->resend_offset += FRAME_HEADER_SIZE + frame.len;
        copy->resent_payload_bytes = 0;
    }
    request->has_more = !request->fin; /* after the copy, the owner may have more */
}

void mux_stream_finish_resend_if_done(struct mux_stream *stream)
{
    if (stream->retry_copy->resend_offset < stream->retry_copy->len)
        return;
    stream->is_resending = false;
    if (stream->retry == nullptr)
        free_retry_copy(stream);
    if (stream->events->on_resent != nullptr)
        stream->events->on_resent(stream);
}

void mux_stream_finish_opening(struct mux_stream *stream, bool accepted)
{
    /* A copy that waits for window outlives the opening, and so needs a charge of its own. */
    if (!accepted || !stream->is_resending)
        free_retry_copy(stream);
    else if (stream->window.limit == MUX_MIN_WINDOW)
        stream->retry_copy->backing = mux_window_move(&stream->window);

    struct mux_retry *retry = stream->retry;
    stream->retry = nullptr;
    if (retry == nullptr)
        return;
    retry->on_done(retry, accepted);
    if (accepted && stream->events->on_accepted != nullptr)
        stream->events->on_accepted(stream);
}

void mux_stream_fail(struct mux_stream *stream, const struct mux_reset *reset)
{
    assert(!mux_stream_is_attached(stream));
    mux_stream_finish_opening(stream, false);
    stream->events->on_reset(stream, reset);
}

void mux_stream_deliver_reset(struct mux_stream *stream, const struct mux_reset *reset)
{
    struct mux_retry *retry = stream->retry;
    if (reset->refused && retry != nullptr && !retry->is_copy_lost)
        retry->on_refused(retry, reset);
    else
        mux_stream_fail(stream, reset);
}
