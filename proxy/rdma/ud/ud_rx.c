#include "rdma/ud/ud_rx.h"

#include <stdlib.h>

constexpr int REPLAY_WINDOW = 64;

/* A sender whose congestion window needs an earlier ack sets `requests_ack`. */
constexpr int SEGMENTS_PER_ACK = 16;

void ud_rx_init(struct ud_rx *rx, struct budget *reorder_budget)
{
    *rx = (struct ud_rx){.reorder_budget = reorder_budget};
}

static struct out_of_order_segment *remove_segment(struct ud_rx *rx, uint32_t number)
{
    struct out_of_order_segment *segment = rx->out_of_order[number % UD_WINDOW_SEGMENTS];
    rx->out_of_order[number % UD_WINDOW_SEGMENTS] = nullptr;
    if (segment != nullptr)
        budget_release(rx->reorder_budget, sizeof *segment + segment->len);
    return segment;
}

void ud_rx_deinit(struct ud_rx *rx)
{
    for (uint32_t number = 0; rx->out_of_order != nullptr && number < UD_WINDOW_SEGMENTS; number++)
        free(remove_segment(rx, number));
    free((void *)rx->out_of_order);
    rx->out_of_order = nullptr;
}

bool ud_rx_is_new_packet(const struct ud_rx *rx, uint64_t packet_number)
{
    uint64_t age = rx->ack.largest_packet - packet_number;
    if (packet_number > rx->ack.largest_packet)
        return true;
    return age < REPLAY_WINDOW && (rx->seen_bitmap >> age & 1) == 0;
}

/* A gap is acked immediately, since the missing packet may have been the sender's last segment. */
static void record_packet_number(struct ud_rx *rx, uint64_t number)
{
    if (number <= rx->ack.largest_packet) {
        rx->seen_bitmap |= UINT64_C(1) << (rx->ack.largest_packet - number);
        return;
    }
    uint64_t step = number - rx->ack.largest_packet;
    rx->seen_bitmap = (step < REPLAY_WINDOW ? rx->seen_bitmap << step : 0) | 1;
    rx->ack.largest_packet = number;
    if (step > 1)
        rx->ack_state = UD_ACK_IMMEDIATE;
}

/* Drops the segment if memory is short; the peer then retransmits it. */
static void store_out_of_order(struct ud_rx *rx, const struct ud_packet *packet,
                               const uint8_t *body, size_t len)
{
    uint32_t sack_bit = packet->segment - rx->ack.next_segment - 1;
    size_t size = sizeof(struct out_of_order_segment) + len;
    if (sack_bit >= UD_WINDOW_SEGMENTS - 1 || (rx->ack.sack_bitmap >> sack_bit & 1) != 0)
        return;
    if (rx->out_of_order == nullptr)
        rx->out_of_order =
            (struct out_of_order_segment **)calloc(UD_WINDOW_SEGMENTS, sizeof(void *));
    if (rx->out_of_order == nullptr || !budget_acquire(rx->reorder_budget, size))
        return;
    struct out_of_order_segment *segment = malloc(size);
    if (segment == nullptr) {
        budget_release(rx->reorder_budget, size);
        return;
    }
    *segment = (struct out_of_order_segment){.offset = packet->offset, .len = len};
    memcpy(segment->data, body, len);
    rx->out_of_order[packet->segment % UD_WINDOW_SEGMENTS] = segment;
    rx->ack.sack_bitmap |= UINT64_C(1) << sack_bit;
}

static void advance_next_segment(struct ud_rx *rx)
{
    rx->ack.next_segment++;
    rx->ack.sack_bitmap >>= 1;
}

bool ud_rx_handle_packet(struct ud_rx *rx, const struct ud_packet *packet, const uint8_t *body,
                         size_t len)
{
    record_packet_number(rx, packet->number);
    if (packet->requests_ack)
        rx->ack_state = UD_ACK_IMMEDIATE;
    if (packet->type != UD_PACKET_DATA)
        return false;
    if (++rx->unacked_count >= SEGMENTS_PER_ACK)
        rx->ack_state = UD_ACK_IMMEDIATE;
    else if (rx->ack_state == UD_ACK_NONE)
        rx->ack_state = UD_ACK_DELAYED;
    if (packet->segment != rx->ack.next_segment) {
        store_out_of_order(rx, packet, body, len);
        return false;
    }
    advance_next_segment(rx);
    return true;
}

struct out_of_order_segment *ud_rx_pop_segment(struct ud_rx *rx)
{
    if (rx->out_of_order == nullptr)
        return nullptr;
    struct out_of_order_segment *segment = remove_segment(rx, rx->ack.next_segment);
    if (segment != nullptr)
        advance_next_segment(rx);
    else if (rx->ack.sack_bitmap == 0)
        ud_rx_deinit(rx);
    return segment;
}

void ud_rx_record_ack_sent(struct ud_rx *rx)
{
    rx->ack_state = UD_ACK_NONE;
    rx->unacked_count = 0;
}
