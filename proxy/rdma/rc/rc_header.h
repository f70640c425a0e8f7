/* rdma/rc/rc_header.h: the header of every RC message, and its wire encoding. */
#pragma once
#include "transport/transport.h"

constexpr int RC_HEADER_SIZE = 36;

/* The values go on the wire. */
enum rc_message_type : uint8_t {
    RC_TYPE_INVALID,
    RC_DATA,           /* `len` bytes of payload follow the header */
    RC_BULK,           /* `len` bytes of payload are in the write buffer, at `position` */
    RC_PROBE,          /* the responder echoes it; `offset` is the seed of its body */
    RC_STATUS,         /* only the status and credit returns */
    RC_BUFFER_REQUEST, /* for a write buffer of `len` bytes */
    RC_BUFFER_GRANT,   /* `len` bytes (0 declines) at address `offset`; `position` is the rkey */
    RC_BUFFER_RELEASE, /* no further write follows */
    RC_BULK_PROBE,     /* like RC_BULK, with the body of a probe */
    RC_TYPE_END
};

struct rc_header {
    enum rc_message_type type;
    bool key_phase;
    struct transport_status status;
    uint32_t len;
    uint64_t offset;                            /* of the payload in the link's byte sequence */
    uint32_t slots_returned, reserved_returned; /* cumulative credit returns */
    uint32_t position;
};

static inline bool rc_header_is_write_notification(const struct rc_header *header)
{
    return header->type == RC_BULK || header->type == RC_BULK_PROBE;
}

/* A message with a body has `len` bytes and uses a payload credit. The others are header-only. */
static inline bool rc_header_has_body(const struct rc_header *header)
{
    return header->type <= RC_PROBE || header->type == RC_BULK_PROBE;
}

void rc_header_encode(const struct rc_header *header, uint8_t *out);
[[nodiscard]] bool rc_header_decode(struct cursor *in, struct rc_header *out);
