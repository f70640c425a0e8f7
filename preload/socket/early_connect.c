#include "socket/early_connect.h"

#include "base/process.h"
#include "base/real.h"
#include "ring/sockaddr.h"

#include <errno.h>
#include <netinet/tcp.h>

static void set_option(int fd, int level, int name, int value)
{
    REAL(setsockopt)(fd, level, name, &value, sizeof value);
}

static void set_minimum_ttl(int fd, const struct ring_address *destination, int ttl)
{
    bool is_v4 = destination->ip_len == 4;
    set_option(fd, is_v4 ? IPPROTO_IP : IPPROTO_IPV6, is_v4 ? IP_MINTTL : IPV6_MINHOPCOUNT, ttl);
}

/* The library's counterpart of bind_direct_source() in proxy/ring/ring_capture.c. */
static void bind_source(int fd, int family, const struct ring_address *destination)
{
    struct ring_address source;
    if (!sockaddr_query_socket(fd, SOCKET_SIDE_LOCAL, &source) || source.port != 0 ||
        memcmp(source.ip, &in6addr_any, sizeof source.ip) != 0)
        return;
    union sockaddr_ip address;
    socklen_t len = sockaddr_encode(destination, family, &address);
    int probe_fd = REAL(socket)(family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (probe_fd < 0)
        return;
    if (REAL(connect)(probe_fd, &address.any, len) == 0 &&
        sockaddr_query_socket(probe_fd, SOCKET_SIDE_LOCAL, &source)) {
        source.port = 0;
        set_option(fd, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1);
        if (bind(fd, &address.any, sockaddr_encode(&source, family, &address)) != 0)
            process_log_debug("descriptor %d keeps a loopback source address: errno %d", fd, errno);
    }
    REAL(close)(probe_fd);
}

static bool is_unconnected(int fd)
{
    struct tcp_info info = {};
    socklen_t len = sizeof info;
    REAL(getsockopt)(fd, IPPROTO_TCP, TCP_INFO, &info, &len);
    return info.tcpi_state == TCP_CLOSE;
}

int early_connect_start(int fd, int family, const struct ring_address *destination,
                        uint16_t rendezvous_port)
{
    struct ring_address rendezvous = destination->ip_len == 4
                                         ? (struct ring_address){{127, 0, 0, 1}, 4, rendezvous_port}
                                         : (struct ring_address){{[15] = 1}, 16, rendezvous_port};
    union sockaddr_ip address;
    socklen_t len = sockaddr_encode(&rendezvous, family, &address);
    bool is_starting = is_unconnected(fd);
    if (is_starting) {
        bind_source(fd, family, destination);
        set_option(fd, IPPROTO_TCP, TCP_FASTOPEN_CONNECT, 0);
        set_minimum_ttl(fd, destination, UINT8_MAX);
    }
    int error = REAL(connect)(fd, &address.any, len) == 0 ? 0 : errno;
    if (error != EINPROGRESS && is_starting)
        set_minimum_ttl(fd, destination, 0);
    return error;
}

void early_connect_cancel(int fd, const struct ring_address *destination)
{
    REAL(connect)(fd, &(struct sockaddr){.sa_family = AF_UNSPEC}, sizeof(struct sockaddr));
    set_minimum_ttl(fd, destination, 0);
}
