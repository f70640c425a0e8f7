#include "ring/sockaddr.h"

#include "base/real.h"

#include <sys/param.h>

constexpr int MAPPED_IPV4_OFFSET = 12;

bool sockaddr_decode(const struct sockaddr *address, socklen_t len, struct ring_address *out)
{
    union sockaddr_ip copy = {};
    if (address == nullptr || len < sizeof copy.v4)
        return false;
    memcpy(&copy, address, MIN(len, sizeof copy));
    *out = (struct ring_address){.ip_len = 4, .port = ntohs(copy.v4.sin_port)};
    if (copy.any.sa_family == AF_INET) {
        memcpy(out->ip, &copy.v4.sin_addr, 4);
        return true;
    }
    bool mapped = IN6_IS_ADDR_V4MAPPED(&copy.v6.sin6_addr);
    out->ip_len = mapped ? 4 : 16;
    memcpy(out->ip, copy.v6.sin6_addr.s6_addr + (mapped ? MAPPED_IPV4_OFFSET : 0), out->ip_len);
    return copy.any.sa_family == AF_INET6 && len >= offsetof(struct sockaddr_in6, sin6_scope_id);
}

socklen_t sockaddr_encode(const struct ring_address *address, int family, union sockaddr_ip *out)
{
    if (family == AF_INET) {
        out->v4 = (struct sockaddr_in){.sin_family = AF_INET, .sin_port = htons(address->port)};
        memcpy(&out->v4.sin_addr, address->ip, 4);
        return sizeof out->v4;
    }
    out->v6 = (struct sockaddr_in6){.sin6_family = AF_INET6, .sin6_port = htons(address->port)};
    uint8_t *ip = out->v6.sin6_addr.s6_addr;
    if (address->ip_len == 4) {
        memset(ip + MAPPED_IPV4_OFFSET - 2, 0xff, 2);
        memcpy(ip + MAPPED_IPV4_OFFSET, address->ip, 4);
    } else {
        memcpy(ip, address->ip, 16);
    }
    return sizeof out->v6;
}

bool sockaddr_query_socket(int fd, enum socket_side side, struct ring_address *out)
{
    union sockaddr_ip address;
    socklen_t len = sizeof address;
    int status = side == SOCKET_SIDE_LOCAL ? getsockname(fd, &address.any, &len)
                                           : REAL(getpeername)(fd, &address.any, &len);
    return status == 0 && sockaddr_decode(&address.any, len, out);
}
