#include "rdma/ud/ud_tx.h"

#include <stdlib.h>

/* Tail probes continue for this many packets after a loss. That bounds the rate of losses which
 * need a timeout to 1 in this many packets. */
constexpr int TAIL_PROBE_PACKETS = 1024;

constexpr int BLACK_HOLE_TRANSMITS = 12;
constexpr int BLACK_HOLE_TIMEOUT_US = 5000000;

static struct ud_segment *get_segment(const struct ud_tx *tx, uint32_t number)
{
    return &tx->segments[number % UD_WINDOW_SEGMENTS];
}

void ud_tx_init(struct ud_tx *tx)
{
    *tx = (struct ud_tx){};
    congestion_init(&tx->congestion);
}

void ud_tx_deinit(struct ud_tx *tx)
{
    free(tx->segments);
    tx->segments = nullptr;
}

void ud_tx_trim(struct ud_tx *tx)
{
    if (!ud_tx_is_empty(tx))
        return;
    ud_tx_deinit(tx);
    congestion_on_idle(&tx->congestion);
}

bool ud_tx_is_writable(const struct ud_tx *tx)
{
    return tx->next_segment - tx->first_segment < UD_WINDOW_SEGMENTS && tx->pending_count == 0 &&
           tx->in_flight_count < tx->congestion.cwnd;
}

bool ud_tx_add_segment(struct ud_tx *tx, uint64_t offset, const uint8_t *data, size_t len)
{
    if (tx->segments == nullptr)
        tx->segments = malloc(UD_WINDOW_SEGMENTS * sizeof *tx->segments);
    if (tx->segments == nullptr)
        return false;
    *get_segment(tx, tx->next_segment) = (struct ud_segment){
        .offset = offset, .data = data, .len = (uint32_t)len, .number = tx->next_segment};
    tx->next_segment++;
    tx->pending_count++;
    return true;
}

const struct ud_segment *ud_tx_peek_segment(const struct ud_tx *tx)
{
    if (tx->pending_count == 0 ||
        (tx->in_flight_count >= tx->congestion.cwnd && !tx->may_exceed_cwnd))
        return nullptr;
    uint32_t number = tx->first_segment;
    while (get_segment(tx, number)->state != UD_SEGMENT_PENDING)
        number++;
    return get_segment(tx, number);
}

static void set_segment_state(struct ud_tx *tx, struct ud_segment *segment,
                              enum ud_segment_state state)
{
    tx->pending_count -= segment->state == UD_SEGMENT_PENDING;
    tx->in_flight_count -= segment->state == UD_SEGMENT_IN_FLIGHT;
    segment->state = state;
    tx->pending_count += state == UD_SEGMENT_PENDING;
    tx->in_flight_count += state == UD_SEGMENT_IN_FLIGHT;
}

uint64_t ud_tx_record_packet(struct ud_tx *tx, const struct ud_segment *segment, uint64_t now_us)
{
    tx->last_packet++;
    if (segment == nullptr)
        return tx->last_packet;
    struct ud_segment *sent = get_segment(tx, segment->number);
    set_segment_state(tx, sent, UD_SEGMENT_IN_FLIGHT);
    sent->packet_number = tx->last_segment_packet = tx->last_packet;
    if (sent->transmit_count++ == 0)
        sent->first_sent_us = now_us;
    tx->may_exceed_cwnd = false;
    return tx->last_packet;
}

void ud_tx_enable_tail_probes(struct ud_tx *tx)
{
    tx->tail_probe_until = tx->last_packet + TAIL_PROBE_PACKETS;
}

bool ud_tx_needs_tail_probe(const struct ud_tx *tx)
{
    return tx->in_flight_count > 0 && tx->last_packet == tx->last_segment_packet &&
           tx->last_packet < tx->tail_probe_until;
}

bool ud_tx_is_valid_ack(const struct ud_tx *tx, const struct ud_ack *ack)
{
    return ack->largest_packet <= tx->last_packet &&
           ack->next_segment - tx->first_segment <= tx->next_segment - tx->first_segment;
}

static bool is_segment_acked(const struct ud_tx *tx, const struct ud_ack *ack, uint32_t number)
{
    uint32_t sack_bit = number - ack->next_segment - 1;
    if (number - tx->first_segment < ack->next_segment - tx->first_segment)
        return true;
    return sack_bit < UD_WINDOW_SEGMENTS && (ack->sack_bitmap >> sack_bit & 1) != 0;
}

/* RDMA fabrics do not reorder, so a segment is lost as soon as a later packet is acked. */
bool ud_tx_handle_ack(struct ud_tx *tx, const struct ud_ack *ack, uint64_t now_us)
{
    struct congestion *congestion = &tx->congestion;
    bool is_cwnd_limited = 2 * tx->in_flight_count >= congestion->cwnd;
    bool changed = ack->next_segment != tx->first_segment;
    const struct ud_segment *rtt_sample = nullptr;
    for (uint32_t number = tx->first_segment; number != tx->next_segment; number++) {
        struct ud_segment *segment = get_segment(tx, number);
        if (segment->state != UD_SEGMENT_ACKED && is_segment_acked(tx, ack, number)) {
            set_segment_state(tx, segment, UD_SEGMENT_ACKED);
            congestion_on_ack(congestion, segment->packet_number, is_cwnd_limited);
            rtt_sample = segment->transmit_count == 1 ? segment : rtt_sample;
            changed = true;
        } else if (segment->state == UD_SEGMENT_IN_FLIGHT &&
                   segment->packet_number <= ack->largest_packet) {
            set_segment_state(tx, segment, UD_SEGMENT_PENDING);
            congestion_on_loss(congestion, segment->packet_number, tx->last_packet);
            ud_tx_enable_tail_probes(tx);
            changed = true;
        }
    }
    if (rtt_sample != nullptr)
        congestion_update_rtt(congestion, now_us - rtt_sample->first_sent_us);
    for (; tx->first_segment != ack->next_segment; tx->first_segment++) {
        const struct ud_segment *segment = get_segment(tx, tx->first_segment);
        tx->acked_offset = segment->offset + segment->len;
    }
    return changed;
}

void ud_tx_on_timeout(struct ud_tx *tx)
{
    congestion_on_timeout(&tx->congestion);
    if (ud_tx_is_empty(tx))
        return;
    set_segment_state(tx, get_segment(tx, tx->first_segment), UD_SEGMENT_PENDING);
    tx->may_exceed_cwnd = true;
    ud_tx_enable_tail_probes(tx);
}

bool ud_tx_has_mtu_black_hole(const struct ud_tx *tx, uint64_t now_us)
{
    if (ud_tx_is_empty(tx))
        return false;
    const struct ud_segment *oldest = get_segment(tx, tx->first_segment);
    return oldest->state == UD_SEGMENT_PENDING && oldest->transmit_count >= BLACK_HOLE_TRANSMITS &&
           now_us - oldest->first_sent_us >= BLACK_HOLE_TIMEOUT_US;
}

/* After the link rewinds its replay log, the oldest segment may not have the lowest offset. */
uint64_t ud_tx_get_min_referenced_offset(const struct ud_tx *tx)
{
    uint64_t min_offset = UINT64_MAX;
    for (uint32_t number = tx->first_segment; number != tx->next_segment; number++)
        min_offset = min(min_offset, get_segment(tx, number)->offset);
    return min_offset;
}
