#include "net/liveness.h"

#include "net/sock_diag.h"

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

/* A live peer acknowledges a segment within this time. */
constexpr uint32_t ACK_TIMEOUT_MS = 1000;

static bool set_option(int fd, int level, int option, unsigned value)
{
    return setsockopt(fd, level, option, &value, sizeof value) == 0;
}

bool liveness_enable_keepalive(int fd, struct liveness_settings settings)
{
    if (!set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, settings.interval_s))
        return false;
    set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, settings.interval_s);
    set_option(fd, IPPROTO_TCP, TCP_KEEPCNT, settings.probe_count);
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    return true;
}

/* A long time without an ACK is not enough: zero-window probes are up to two minutes apart. */
static bool is_unresponsive(const struct tcp_info *info)
{
    if (info->tcpi_probes >= LIVENESS_PROBE_COUNT_MIN)
        return true;
    return info->tcpi_retransmits >= LIVENESS_PROBE_COUNT_MIN &&
           info->tcpi_last_data_sent >= ACK_TIMEOUT_MS &&
           info->tcpi_last_data_sent + ACK_TIMEOUT_MS < info->tcpi_last_ack_recv;
}

bool liveness_is_peer_dead(const struct tcp_info *info, struct liveness_settings settings)
{
    uint64_t timeout_ms = liveness_get_timeout_ms(settings.interval_s, settings.probe_count);
    return info->tcpi_last_ack_recv >= timeout_ms && is_unresponsive(info);
}

enum liveness liveness_check_writes(int fd, struct liveness_settings settings)
{
    struct tcp_info info;
    socklen_t len = sizeof info;
    int unacked_bytes = 0;
    if (ioctl(fd, SIOCOUTQ, &unacked_bytes) != 0 || unacked_bytes == 0)
        return LIVENESS_ALL_ACKED;
    if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &len) != 0 || info.tcpi_state == TCP_CLOSE)
        return LIVENESS_ALL_ACKED;
    return liveness_is_peer_dead(&info, settings) ? LIVENESS_DEAD : LIVENESS_PENDING;
}

bool liveness_is_peer_closed(int fd)
{
    struct pollfd hangup = {.fd = fd};
    struct sock_diag_peer peer;
    return poll(&hangup, 1, 0) > 0 || (sock_diag_query_peer(fd, &peer) && peer.is_closed);
}
