/* rdma/ud/ud_tx.h: the send state of a UD transport: unacked segments, loss detection and
 * retransmission. The segments' bytes stay in the replay log. No I/O and no clock. */
#pragma once
#include "rdma/ud/congestion.h"
#include "rdma/ud/ud_packet.h"

enum ud_segment_state {
    UD_SEGMENT_PENDING, /* waits to be transmitted or retransmitted */
    UD_SEGMENT_IN_FLIGHT,
    UD_SEGMENT_ACKED
};

struct ud_segment {
    uint64_t offset;
    const uint8_t *data;
    uint32_t len, number;
    enum ud_segment_state state;
    unsigned transmit_count;
    uint64_t packet_number; /* of the last transmission */
    uint64_t first_sent_us;
};

struct ud_tx {
    struct ud_segment *segments; /* a ring of UD_WINDOW_SEGMENTS, or nullptr while idle */
    uint32_t first_segment,
        next_segment; /* the segment numbers in the ring, as a half-open range */
    unsigned pending_count, in_flight_count;
    bool may_exceed_cwnd;         /* by one segment, after a timeout */
    uint64_t last_packet;         /* the highest packet number used */
    uint64_t last_segment_packet; /* the highest that carried a segment */
    uint64_t tail_probe_until;    /* tail probes are enabled below this packet number */
    uint64_t acked_offset;        /* the end offset of the last cumulatively acked segment */
    struct congestion congestion;
};

void ud_tx_init(struct ud_tx *tx);

void ud_tx_deinit(struct ud_tx *tx);

/* Frees the ring and resets the congestion window, unless a segment is unacked. */
void ud_tx_trim(struct ud_tx *tx);

static inline bool ud_tx_is_empty(const struct ud_tx *tx)
{
    return tx->first_segment == tx->next_segment;
}

/* Returns whether a new segment could be sent immediately. */
bool ud_tx_is_writable(const struct ud_tx *tx);

/* Requires ud_tx_is_writable(). Returns false when out of memory. */
[[nodiscard]] bool ud_tx_add_segment(struct ud_tx *tx, uint64_t offset, const uint8_t *data,
                                     size_t len);

/* Returns the oldest pending segment if the congestion window allows it, or nullptr. */
const struct ud_segment *ud_tx_peek_segment(const struct ud_tx *tx);

/* Returns the number of a new packet. `segment` is from ud_tx_peek_segment(), or nullptr. */
uint64_t ud_tx_record_packet(struct ud_tx *tx, const struct ud_segment *segment, uint64_t now_us);

/* Call when one of the peer's packets is lost. Losses of local packets are detected here. */
void ud_tx_enable_tail_probes(struct ud_tx *tx);

/* Returns whether the batch should end with a header-only packet. A loss is detected quickly only
 * if another packet follows it, which is worth the cost only on a path with recent losses. */
bool ud_tx_needs_tail_probe(const struct ud_tx *tx);

/* Returns whether `ack` covers only what was sent. */
bool ud_tx_is_valid_ack(const struct ud_tx *tx, const struct ud_ack *ack);

/* `ack` must be valid, and from the newest packet. Returns whether any segment changed state. */
bool ud_tx_handle_ack(struct ud_tx *tx, const struct ud_ack *ack, uint64_t now_us);

/* Handles a retransmission timeout: the oldest segment becomes pending. */
void ud_tx_on_timeout(struct ud_tx *tx);

/* Returns whether one segment is lost repeatedly while acks arrive, as after the path MTU shrinks.
 */
bool ud_tx_has_mtu_black_hole(const struct ud_tx *tx, uint64_t now_us);

/* Returns the lowest replay log offset that may be retransmitted, or UINT64_MAX. */
uint64_t ud_tx_get_min_referenced_offset(const struct ud_tx *tx);
