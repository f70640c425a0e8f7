/* net/liveness.h: detects a dead or closed peer of a connected stream socket. Any thread. */
#pragma once
#include "base/util.h"

struct tcp_info;

/* A peer is dead only after at least this many unacknowledged probes or retransmissions. */
constexpr int LIVENESS_PROBE_COUNT_MIN = 3;

struct liveness_settings {
    uint16_t interval_s; /* between keepalive probes; 0 disables all detection */
    uint8_t probe_count; /* a peer is dead when it has sent no ACK for 1 + probe_count intervals */
};

/* Outlasts an outage of 15 minutes, as TCP's retransmissions do. */
constexpr struct liveness_settings LIVENESS_DEFAULT_SETTINGS = {.interval_s = 15,
                                                                .probe_count = 61};

enum liveness {
    LIVENESS_ALL_ACKED, /* no written bytes are unacknowledged, or it is not a TCP socket */
    LIVENESS_PENDING,   /* some are; check again later */
    LIVENESS_DEAD
};

/* Returns the duration of the idle interval and the `probe_count` intervals after it. */
static inline uint64_t liveness_get_timeout_ms(unsigned interval_s, unsigned probe_count)
{
    return (uint64_t)interval_s * 1000 * (1 + probe_count);
}

/* Enables TCP keepalive on `fd`. Returns false if it is not a TCP socket. */
bool liveness_enable_keepalive(int fd, struct liveness_settings settings);

/* The kernel sends no keepalives while data is unacknowledged, and retransmits for 15 to 30
 * minutes. TCP_USER_TIMEOUT would shorten that, but also resets a live peer that does not read. */
enum liveness liveness_check_writes(int fd, struct liveness_settings settings);

/* The test that liveness_check_writes() applies to a socket with unacknowledged bytes. */
bool liveness_is_peer_dead(const struct tcp_info *info, struct liveness_settings settings);

/* After EOF: true if the peer has called close() rather than shutdown(). Both send the same FIN,
 * so this is false for a peer on another host. */
bool liveness_is_peer_closed(int fd);
