#include "ring/ring_rendezvous.h"

#include "base/cleanup.h"
#include "common/ring_abi.h"
#include "net/fd_limit.h"
#include "net/socket.h"

#include <netinet/tcp.h>
#include <poll.h>

/* The listener drops packets with a lower TTL. */
constexpr int TTL_MAX = 255;

/* A loopback handshake completes inside connect(), unless the kernel defers packet processing. */
constexpr int HANDSHAKE_TIMEOUT_MS = 20;

static bool set_option(int fd, int level, int name, int value)
{
    return setsockopt(fd, level, name, &value, sizeof value) == 0;
}

static int open_socket(int family)
{
    return socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

static int poll_writable(int fd, int timeout_ms)
{
    struct pollfd poll_fd = {.fd = fd, .events = POLLOUT};
    (void)poll(&poll_fd, 1, timeout_ms);
    return poll_fd.revents;
}

static bool set_minimum_ttl(int fd, int family, int ttl)
{
    return family == AF_INET ? set_option(fd, IPPROTO_IP, IP_MINTTL, ttl)
                             : set_option(fd, IPPROTO_IPV6, IPV6_MINHOPCOUNT, ttl);
}

bool ring_rendezvous_adopt(int client_fd, struct address *address)
{
    /* Unlike getpeername(), this works during the handshake. It needs the exact length. */
    struct address local = {};
    socklen_t len = sizeof local;
    if (getsockname(client_fd, &local.any, &len) != 0 ||
        getsockopt(client_fd, SOL_SOCKET, SO_PEERNAME, &address->any, &len) != 0)
        return false;
    address_unmap(address);
    return address_is_localhost(address) && address_get_port(address) >= IPPORT_RESERVED &&
           set_minimum_ttl(client_fd, address->any.sa_family, 0);
}

int ring_rendezvous_create_socket(const struct address *address)
{
    AUTO_CLOSE int fd = fd_limit_enforce(open_socket(address->any.sa_family), FD_CLASS_STREAM);
    if (fd < 0 || !set_option(fd, SOL_SOCKET, SO_REUSEPORT, 1) ||
        bind(fd, &address->any, address_get_len(address)) != 0)
        return -1;
    socket_set_oob_inline(fd);
    socket_set_nodelay(fd);
    socket_set_reset_on_close(fd, true);
    return move_fd(&fd);
}

bool ring_rendezvous_accept(int fd, const struct address *client)
{
    if (connect(fd, &client->any, address_get_len(client)) != 0 && errno != EINPROGRESS)
        return false;
    return (poll_writable(fd, HANDSHAKE_TIMEOUT_MS) & POLLERR) == 0;
}

void ring_rendezvous_refuse(int fd, const struct address *client, bool is_unreachable)
{
    if (is_unreachable)
        set_option(fd, IPPROTO_TCP, TCP_MAXSEG, RING_UNREACHABLE_MSS);
    /* The option delays the handshake's last ACK, so the reset arrives before it. */
    if (set_option(fd, IPPROTO_TCP, TCP_DEFER_ACCEPT, 1))
        ring_rendezvous_accept(fd, client);
    close(fd);
}

/* Some sandboxes and hardened kernels ignore the minimum TTL, or lack simultaneous open. */
static bool is_supported(const struct address *address)
{
    AUTO_CLOSE int client_fd = socket_connect(address);
    AUTO_CLOSE int fd = ring_rendezvous_create_socket(address);
    if (client_fd < 0 || fd < 0 || poll_writable(client_fd, 0) != 0)
        return false;
    struct address client = socket_get_local_address(client_fd);
    return ring_rendezvous_accept(fd, &client) &&
           poll_writable(client_fd, HANDSHAKE_TIMEOUT_MS) == POLLOUT;
}

void ring_rendezvous_open(struct ring_rendezvous *rendezvous, int family)
{
    bool is_v4 = family == AF_INET;
    struct address loopback = is_v4 ? address_from_ip((const uint8_t[]){127, 0, 0, 1}, 4, 0)
                                    : address_from_ip(in6addr_loopback.s6_addr, 16, 0);
    AUTO_CLOSE int fd = open_socket(family);
    /* SO_REUSEPORT follows bind(), so that the port is not one that another listener shares. */
    bool is_listening = fd >= 0 && set_minimum_ttl(fd, family, TTL_MAX) &&
                        bind(fd, &loopback.any, address_get_len(&loopback)) == 0 &&
                        set_option(fd, SOL_SOCKET, SO_REUSEPORT, 1) && listen(fd, 1) == 0;
    rendezvous->address = socket_get_local_address(fd);
    rendezvous->listener_fd =
        is_listening && is_supported(&rendezvous->address) ? move_fd(&fd) : -1;
}

void ring_rendezvous_close(struct ring_rendezvous *rendezvous)
{
    cleanup_close_fd(&rendezvous->listener_fd);
    rendezvous->listener_fd = -1;
}

bool ring_rendezvous_can_hold(const struct ring_rendezvous *rendezvous, int client_fd)
{
    bool is_v4 = rendezvous->address.any.sa_family == AF_INET;
    int ttl = TTL_MAX;
    socklen_t len = sizeof ttl;
    if (rendezvous->listener_fd >= 0)
        (void)getsockopt(client_fd, is_v4 ? IPPROTO_IP : IPPROTO_IPV6,
                         is_v4 ? IP_TTL : IPV6_UNICAST_HOPS, &ttl, &len);
    return ttl < TTL_MAX;
}
