/* http/session/codec_settings.h: how a codec and its streams reach their session. Private to http/.
 */
#pragma once
#include "http/session/context.h"
#include "http/session/frame_writer.h"
#include "net/address.h"

struct h2_codec;

/* Pointers are borrowed for the codec's lifetime. The callbacks are as in h2_session_events. */
struct h2_codec_settings {
    enum h2_role role;
    struct h2_context *context;
    const struct address *peer_address;
    struct loop_task *flush_task; /* deferred whenever a stream has something to send */
    void (*on_request)(void *user, const struct h2_request *request);
    void (*on_change)(void *user);
    /* Server role: the owner must call h2_codec_ack_ping(), now or later. */
    void (*on_ping)(struct h2_codec *codec, uint64_t payload);
    h2_write_fn *write_directly;
    void *user;
};
