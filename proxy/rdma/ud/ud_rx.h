/* rdma/ud/ud_rx.h: the receive state of a UD transport: duplicate detection, reordering and ack
 * scheduling. No I/O and no clock. */
#pragma once
#include "base/budget.h"
#include "rdma/ud/ud_packet.h"

struct out_of_order_segment {
    uint64_t offset;
    size_t len;
    uint8_t data[] COUNTED_BY(len);
};

enum ud_ack_state {
    UD_ACK_NONE,
    UD_ACK_DELAYED, /* may wait to be piggybacked on payload */
    UD_ACK_IMMEDIATE
};

struct ud_rx {
    struct ud_ack ack;
    uint64_t seen_bitmap; /* bit N: packet ack.largest_packet - N was received */
    enum ud_ack_state ack_state;
    unsigned unacked_count; /* segments received since the last ack was sent */
    /* UD_WINDOW_SEGMENTS pointers, allocated only while a segment is missing. */
    struct out_of_order_segment **out_of_order;
    struct budget *reorder_budget; /* limits the stored segments; borrowed */
};

void ud_rx_init(struct ud_rx *rx, struct budget *reorder_budget);
void ud_rx_deinit(struct ud_rx *rx);

/* Returns false for a duplicate, and for a packet that is older than the replay window. */
bool ud_rx_is_new_packet(const struct ud_rx *rx, uint64_t packet_number);

/* Records a new, authenticated packet. Returns true if it has the next segment: the caller then
 * delivers `body`, and every segment from ud_rx_pop_segment(). Copies an out-of-order segment. */
bool ud_rx_handle_packet(struct ud_rx *rx, const struct ud_packet *packet, const uint8_t *body,
                         size_t len);

/* Returns the next segment if it is stored, or nullptr. The caller frees it. */
struct out_of_order_segment *ud_rx_pop_segment(struct ud_rx *rx);

void ud_rx_record_ack_sent(struct ud_rx *rx);
