/* mux/frame_writer.c: writes control frames to the replay log, and queues in order those that do
 * not fit. Streams write their payload directly into the log (stream.c). */
#include "mux/internal.h"

static void enqueue_bytes(struct mux *mux, const void *bytes, size_t len)
{
    if (!queue_push(&mux->control_queue, bytes, len))
        mux->write_error = "out of memory";
}

void mux_put_frame(struct mux *mux, struct frame frame, const void *payload)
{
    if (mux->write_error != nullptr)
        return;
    size_t len = FRAME_HEADER_SIZE + frame.len;
    uint8_t *buffer = nullptr;
    /* During on_payload_request, the free space of the log is reserved for that stream. */
    if (mux->reserved == nullptr && mux->control_queue.len == 0 &&
        replay_log_reserve(&mux->replay, len, &buffer) == len) {
        frame_encode(&frame, buffer);
        if (payload != nullptr)
            memcpy(buffer + FRAME_HEADER_SIZE, payload, frame.len);
        mux_commit_bytes(mux, buffer, len);
    } else if (mux->control_queue.len > MUX_CONTROL_QUEUE_MAX) {
        mux->write_error = "unacknowledged control frames exceed 4 MiB";
    } else {
        uint8_t header[FRAME_HEADER_SIZE];
        frame_encode(&frame, header);
        enqueue_bytes(mux, header, sizeof header);
        enqueue_bytes(mux, payload, frame.len);
    }
    wake_owner(mux);
}

void mux_put_reset(struct mux *mux, uint64_t stream_id, const struct mux_reset *reset)
{
    uint8_t payload[FRAME_CONTROL_MAX];
    struct writer out = writer_from_buffer(payload, sizeof payload);
    frame_encode_reset(&out, reset);
    struct frame frame = {.type = FRAME_RESET,
                          .flags = (reset->refused ? FRAME_REFUSED : 0) |
                                   (reset->needs_small_window ? FRAME_SMALL_WINDOW : 0),
                          .len = (uint32_t)out.len,
                          .stream_id = stream_id};
    mux_put_frame(mux, frame, payload);
}

bool mux_flush_control_queue(struct mux *mux)
{
    while (mux->write_error == nullptr && mux->control_queue.len > 0) {
        uint8_t *buffer = nullptr;
        size_t len = replay_log_reserve(&mux->replay, mux->control_queue.len, &buffer);
        if (len == 0)
            return false;
        mux_commit_bytes(mux, buffer, queue_pull(&mux->control_queue, buffer, len));
    }
    return mux->write_error == nullptr;
}
