/* rdma/ud/congestion.h: the congestion window and retransmission timeout of one UD flow. All peers
 * share a receiver's slots, so a loss usually means that those were exhausted. */
#pragma once
#include "base/util.h"

/* A receiver may delay an ack this long to piggyback it on payload. That covers most responses; a
 * separate ack packet would cost the sender a wakeup. */
constexpr int CONGESTION_MAX_ACK_DELAY_US = 20000;

struct congestion {
    unsigned cwnd, ssthresh;      /* in packets */
    unsigned acks_since_increase; /* during congestion avoidance */
    uint64_t recovery_end_packet; /* losses up to this packet number are one congestion event */
    uint64_t srtt_us, rttvar_us;
    unsigned consecutive_timeouts;
};

void congestion_init(struct congestion *congestion);

void congestion_update_rtt(struct congestion *congestion, uint64_t rtt_us);

/* `cwnd` grows only if `is_cwnd_limited`, that is, while the sender uses it. */
void congestion_on_ack(struct congestion *congestion, uint64_t packet_number, bool is_cwnd_limited);

/* `last_sent` is the highest packet number so far. */
void congestion_on_loss(struct congestion *congestion, uint64_t packet_number, uint64_t last_sent);
void congestion_on_timeout(struct congestion *congestion);

/* Restarts slow start, since `cwnd` is out of date after an idle period. */
void congestion_on_idle(struct congestion *congestion);

/* Returns the retransmission timeout, measured from the last ack-eliciting packet. */
uint64_t congestion_get_rto_us(const struct congestion *congestion);
