#include "rdma/ud/congestion.h"

#include "rdma/ud/ud_packet.h"

constexpr int INITIAL_CWND = 8;
constexpr int MIN_CWND = 2;

constexpr int INITIAL_RTT_US = 10000;
constexpr int TIMER_GRANULARITY_US = 1000;
constexpr int MAX_RTO_US = 500000;
constexpr int MAX_BACKOFF_EXPONENT = 8;

void congestion_init(struct congestion *congestion)
{
    *congestion = (struct congestion){.cwnd = INITIAL_CWND, .ssthresh = UD_WINDOW_SEGMENTS};
}

/* As in RFC 6298. */
void congestion_update_rtt(struct congestion *congestion, uint64_t rtt_us)
{
    uint64_t srtt_us = congestion->srtt_us;
    rtt_us = max(rtt_us, 1);
    if (srtt_us == 0) {
        congestion->srtt_us = rtt_us;
        congestion->rttvar_us = rtt_us / 2;
        return;
    }
    uint64_t error_us = max(srtt_us, rtt_us) - min(srtt_us, rtt_us);
    congestion->rttvar_us = (3 * congestion->rttvar_us + error_us) / 4;
    congestion->srtt_us = max((7 * srtt_us + rtt_us) / 8, 1);
}

void congestion_on_ack(struct congestion *congestion, uint64_t packet_number, bool is_cwnd_limited)
{
    congestion->consecutive_timeouts = 0;
    if (!is_cwnd_limited || packet_number <= congestion->recovery_end_packet ||
        congestion->cwnd == UD_WINDOW_SEGMENTS)
        return;
    if (congestion->cwnd >= congestion->ssthresh &&
        ++congestion->acks_since_increase < congestion->cwnd)
        return;
    congestion->cwnd++;
    congestion->acks_since_increase = 0;
}

void congestion_on_loss(struct congestion *congestion, uint64_t packet_number, uint64_t last_sent)
{
    if (packet_number <= congestion->recovery_end_packet)
        return;
    congestion->recovery_end_packet = last_sent;
    congestion->cwnd = max(congestion->cwnd * 7 / 10, MIN_CWND);
    congestion->ssthresh = congestion->cwnd;
    congestion->acks_since_increase = 0;
}

/* The first timeouts do not reduce `cwnd`: the peer may only have been descheduled. */
void congestion_on_timeout(struct congestion *congestion)
{
    congestion->consecutive_timeouts += congestion->consecutive_timeouts < MAX_BACKOFF_EXPONENT;
    if (congestion->consecutive_timeouts > 2)
        congestion->cwnd = MIN_CWND;
}

void congestion_on_idle(struct congestion *congestion)
{
    congestion->cwnd = min(congestion->cwnd, INITIAL_CWND);
    congestion->ssthresh = UD_WINDOW_SEGMENTS;
}

uint64_t congestion_get_rto_us(const struct congestion *congestion)
{
    uint64_t rtt_us = congestion->srtt_us != 0 ? congestion->srtt_us : INITIAL_RTT_US;
    uint64_t timeout_us =
        rtt_us + max(4 * congestion->rttvar_us, TIMER_GRANULARITY_US) + CONGESTION_MAX_ACK_DELAY_US;
    return min(timeout_us << congestion->consecutive_timeouts, MAX_RTO_US);
}
