/* link/control_message.h: the messages on a link's control connection (docs/protocol.md). */
#pragma once
#include "transport/transport.h"

/* The values are part of the wire protocol. */
enum control_type : uint8_t {
    CONTROL_INVALID,    /* never sent; an empty message decodes to it */
    CONTROL_OFFER,      /* the initiator's parameters for a new transport */
    CONTROL_ANSWER,     /* the responder's parameters for it */
    CONTROL_DOWN,       /* a transport has failed */
    CONTROL_CLOSE,      /* the link is closed */
    CONTROL_REAUTH,     /* the responder requests a new handshake, or the initiator announces one */
    CONTROL_REPLACED,   /* a successor process listens on the responder's address */
    CONTROL_RELEASE,    /* like DOWN, but without a failure; needs TRANSPORT_FEATURE_DATAGRAMS */
    CONTROL_LAST_STREAM /* precedes the responder's CLOSE; needs LINK_FEATURE_LAST_STREAM */
};

/* `type` and `kind` are not validated: a later release may define more values. */
struct control_message {
    enum control_type type;
    enum transport_kind kind;
    uint32_t attempt;
    struct cursor body; /* borrowed; body.failed if the header was truncated */
};

/* Returns the number of bytes written to `out`. */
static inline size_t control_message_encode(const struct control_message *message,
                                            uint8_t out[TRANSPORT_CONTROL_MAX])
{
    struct writer writer = writer_from_buffer(out, TRANSPORT_CONTROL_MAX);
    writer_put_u8(&writer, message->type);
    writer_put_u8(&writer, message->kind);
    writer_put_u32(&writer, message->attempt);
    writer_put_bytes(&writer, message->body.next, message->body.remaining);
    return writer.len;
}

static inline struct control_message control_message_decode(struct cursor in)
{
    struct control_message message;
    message.type = cursor_read_u8(&in);
    message.kind = cursor_read_u8(&in);
    message.attempt = cursor_read_u32(&in);
    message.body = in;
    return message;
}

/* Copies the body of a DOWN, RELEASE or CLOSE message to `out`, truncated to fit. Returns false,
 * with `out` empty, if it is not valid text. */
static inline bool control_message_get_cause(const struct control_message *message,
                                             char out[ERROR_TEXT_SIZE])
{
    struct cursor body = message->body;
    body.remaining = min(body.remaining, ERROR_TEXT_SIZE - 1);
    out[0] = '\0';
    cursor_read_string(&body, out, ERROR_TEXT_SIZE);
    return !body.failed;
}
