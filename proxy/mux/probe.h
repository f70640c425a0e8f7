/* mux/probe.h: lets the initiator ask whether the backend behind a stream is alive. A probe needs
 * no window, overtakes the stream's queued data, and does not accept the stream. */
#pragma once
#include "base/util.h"

struct mux_stream;

/* The hello's feature bit for the PROBE frame. */
constexpr uint64_t MUX_FEATURE_PROBES = UINT64_C(1) << 12;

/* The values are part of the wire protocol. All after the request are the responder's. */
enum mux_probe_message : uint8_t {
    MUX_PROBE_NO_MESSAGE, /* never sent */
    MUX_PROBE_REQUEST,
    MUX_PROBE_DEFERRED, /* one of the next two follows, unless the stream ends first */
    MUX_PROBE_ALIVE,
    MUX_PROBE_NO_BACKEND /* the stream has no backend connection to test */
};

/* The same on both sides. A detached stream has no probe. */
enum mux_probe_state : uint8_t {
    MUX_PROBE_NONE,
    MUX_PROBE_AWAITING_PEER,
    MUX_PROBE_AWAITING_BACKEND
};

/* Initiator: sends a probe unless one is outstanding. Returns false if `stream` is detached, its
 * peer lacks MUX_FEATURE_PROBES, or too many control frames are queued. */
[[nodiscard]] bool mux_stream_send_probe(struct mux_stream *stream);

/* Responder: does nothing unless `stream` has an outstanding probe. */
void mux_stream_answer_probe(struct mux_stream *stream, enum mux_probe_message answer);
