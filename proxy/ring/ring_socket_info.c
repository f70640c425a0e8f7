#include "ring/ring_socket_info.h"

#include "net/socket.h"

#include <linux/sockios.h>
#include <linux/tcp.h>
#include <sys/ioctl.h>

#ifndef SO_NETNS_COOKIE
#define SO_NETNS_COOKIE 71
#endif

/* From netinet/tcp.h, which conflicts with linux/tcp.h and lacks the byte counters. */
constexpr int TCP_ESTABLISHED = 1;

/* The counters may change between the system calls that read them. */
constexpr int READ_ATTEMPTS_MAX = 8;

struct ring_tcp_counters {
    struct tcp_info info;
    unsigned unread, unacked;
};

static bool read_info(int fd, struct tcp_info *out)
{
    socklen_t len = sizeof *out;
    *out = (struct tcp_info){};
    return getsockopt(fd, IPPROTO_TCP, TCP_INFO, out, &len) == 0;
}

static bool read_counters(int fd, struct ring_tcp_counters *out)
{
    struct tcp_info after;
    for (int i = 0; i < READ_ATTEMPTS_MAX; i++) {
        if (!read_info(fd, &out->info) || ioctl(fd, SIOCINQ, &out->unread) != 0 ||
            ioctl(fd, SIOCOUTQ, &out->unacked) != 0 || !read_info(fd, &after))
            return false;
        if (after.tcpi_bytes_received == out->info.tcpi_bytes_received &&
            after.tcpi_bytes_acked == out->info.tcpi_bytes_acked)
            return out->info.tcpi_state == TCP_ESTABLISHED;
    }
    return false;
}

/* Computes the total in two ways. The first counts a packet twice if a filter dropped it on output,
 * and the second may count the SYN. Returns true if they agree, in which case *out is exact. */
static bool count_written(const struct ring_tcp_counters *counters, uint64_t *out)
{
    const struct tcp_info *info = &counters->info;
    *out = info->tcpi_bytes_sent - info->tcpi_bytes_retrans + info->tcpi_notsent_bytes;
    return info->tcpi_bytes_acked + counters->unacked - *out <= 1;
}

bool ring_socket_get_written_bytes(int fd, uint64_t *out)
{
    struct ring_tcp_counters counters;
    return read_counters(fd, &counters) ? count_written(&counters, out) : false;
}

bool ring_socket_is_tcp(int fd)
{
    int protocol = 0;
    int type = 0;
    socklen_t len = sizeof(int);
    (void)getsockopt(fd, SOL_SOCKET, SO_PROTOCOL, &protocol, &len);
    (void)getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &len);
    return protocol == IPPROTO_TCP && type == SOCK_STREAM;
}

uint64_t ring_socket_get_netns_cookie(int fd)
{
    uint64_t cookie = 0;
    socklen_t len = sizeof cookie;
    (void)getsockopt(fd, SOL_SOCKET, SO_NETNS_COOKIE, &cookie, &len);
    return cookie;
}

bool ring_socket_info_query(int fd, uint64_t netns_cookie, struct ring_socket_info *out)
{
    if (!ring_socket_is_tcp(fd) || netns_cookie == 0 ||
        ring_socket_get_netns_cookie(fd) != netns_cookie)
        return false;
    *out = (struct ring_socket_info){.local = socket_get_local_address(fd),
                                     .remote = socket_get_remote_address(fd)};
    struct ring_tcp_counters counters;
    if (read_counters(fd, &counters)) {
        out->established = count_written(&counters, &out->written_bytes);
        out->read_bytes = counters.info.tcpi_bytes_received - counters.unread;
    }
    return address_get_port(&out->remote) != 0;
}

bool ring_socket_info_matches_fd(const struct ring_socket_info *info, int fd)
{
    struct address remote = socket_get_remote_address(fd);
    if (!address_equal(&remote, &info->local))
        return false;
    struct address local = socket_get_local_address(fd);
    struct address original_dst = socket_get_original_dst(fd, &remote);
    return address_equal(&local, &info->remote) || address_equal(&original_dst, &info->remote);
}
