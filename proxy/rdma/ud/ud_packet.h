/* rdma/ud/ud_packet.h: the header of every UD packet, and its wire encoding. */
#pragma once
#include "transport/transport.h"

constexpr int UD_PACKET_HEADER_SIZE = 62;

/* The maximum number of unacked segments: the width of `sack_bitmap`. */
constexpr int UD_WINDOW_SEGMENTS = 64;

/* The values go on the wire. */
enum ud_packet_type : uint8_t {
    UD_PACKET_TYPE_INVALID,
    UD_PACKET_DATA,   /* one segment */
    UD_PACKET_STATUS, /* header only */
    UD_PACKET_PROBE,  /* the responder echoes it; `offset` is the seed of its body */
    UD_PACKET_TYPE_END
};

/* What the packet's sender has received. It is cumulative, so only the newest matters. */
struct ud_ack {
    uint64_t largest_packet; /* the highest packet number received, or 0 */
    uint32_t next_segment;   /* the first segment that is missing */
    uint64_t sack_bitmap;    /* bit N: segment next_segment + 1 + N was received */
};

struct ud_packet {
    uint64_t flow_id; /* the receiver's */
    uint64_t number;  /* starts at 1; a retransmitted segment gets a new packet number */
    enum ud_packet_type type;
    bool requests_ack; /* the receiver must not delay its ack */
    uint16_t key_generation;
    struct transport_status status;
    struct ud_ack ack;
    uint32_t segment; /* the segment number: starts at 0, and wraps */
    uint64_t offset;  /* of the body in the link's byte sequence */
};

void ud_packet_encode(const struct ud_packet *packet, uint8_t out[UD_PACKET_HEADER_SIZE]);
[[nodiscard]] bool ud_packet_decode(struct cursor *in, struct ud_packet *out);

/* Returns 0, which is no flow's id, if `len` is too short. */
static inline uint64_t ud_packet_peek_flow_id(const uint8_t *bytes, size_t len)
{
    struct cursor in = cursor_from_bytes(bytes, len);
    return cursor_read_u64(&in);
}
