#include "mux/internal.h"

static void send_message(struct mux_stream *stream, enum mux_probe_message message)
{
    stream->probe_state = mux_probe_get_next_state(message);
    if (stream->is_paired) {
        stream_pair_send_probe(stream, message);
        return;
    }
    struct frame frame = {
        .type = FRAME_PROBE, .len = sizeof message, .stream_id = stream->id_node.hash};
    mux_put_frame(stream->mux, frame, &message);
}

static bool supports_probes(const struct mux *mux)
{
    return (mux->settings.features & MUX_FEATURE_PROBES) != 0;
}

bool mux_stream_send_probe(struct mux_stream *stream)
{
    if (stream->probe_state != MUX_PROBE_NONE)
        return true;
    const struct mux *mux = stream->mux;
    /* Each probe may get two answers, which must fit into the peer's queue. */
    bool can_send = stream->is_paired || (mux != nullptr && supports_probes(mux) &&
                                          mux->control_queue.len < MUX_CONTROL_QUEUE_MAX / 4);
    if (can_send)
        send_message(stream, MUX_PROBE_REQUEST);
    return can_send;
}

void mux_stream_answer_probe(struct mux_stream *stream, enum mux_probe_message answer)
{
    if (stream->probe_state != MUX_PROBE_NONE)
        send_message(stream, answer);
}

bool mux_handle_probe(struct mux_stream *stream, uint8_t message, struct error *err)
{
    bool is_expected = stream->mux->settings.is_initiator
                           ? stream->probe_state != MUX_PROBE_NONE &&
                                 message >= MUX_PROBE_DEFERRED && message <= MUX_PROBE_NO_BACKEND
                           : stream->probe_state == MUX_PROBE_NONE && message == MUX_PROBE_REQUEST;
    if (!is_expected || !supports_probes(stream->mux) || stream->events->on_probe == nullptr)
        return error_set(err, 0, "unexpected PROBE frame with message %u", message);
    mux_stream_deliver_probe(stream, message);
    return true;
}
