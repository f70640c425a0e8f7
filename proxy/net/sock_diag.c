#include "net/sock_diag.h"

#include "base/cleanup.h"
#include "base/clock.h"
#include "net/socket.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <stdatomic.h>
#include <string.h>

/* Without tcp_diag, each query blocks while the kernel runs modprobe. */
constexpr uint64_t MISSING_MODULE_RETRY_MS = 60000;

struct diag_response {
    struct nlmsghdr header;
    union {
        struct inet_diag_msg socket; /* with SOCK_DIAG_BY_FAMILY */
        int error;                   /* with NLMSG_ERROR and NLMSG_DONE */
    };
};

static void put_address(const struct address *address, __be32 *ip, __be16 *port)
{
    const uint8_t *bytes = nullptr;
    size_t len = address_get_ip(address, &bytes);
    memcpy(ip, bytes, len);
    *port = htons(address_get_port(address));
}

/* Returns the type of the response, or 0 on failure. */
static unsigned send_request(const struct inet_diag_req_v2 *body, uint16_t flags,
                             struct diag_response *out)
{
    struct {
        struct nlmsghdr header;
        struct inet_diag_req_v2 body;
    } request = {
        .header = {.nlmsg_len = sizeof request,
                   .nlmsg_type = SOCK_DIAG_BY_FAMILY,
                   .nlmsg_flags = flags},
        .body = *body,
    };
    *out = (struct diag_response){};
    AUTO_CLOSE int netlink_fd =
        socket(AF_NETLINK, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
    if (netlink_fd < 0 || send(netlink_fd, &request, sizeof request, 0) != sizeof request ||
        recv(netlink_fd, out, sizeof *out, 0) < 0)
        return 0;
    return out->header.nlmsg_type;
}

/* Finds the socket that would receive a packet from `source` to `destination`. Returns as
 * send_request(). */
static unsigned find_socket(const struct address *source, const struct address *destination,
                            struct diag_response *out)
{
    struct inet_diag_req_v2 body = {.sdiag_family = (uint8_t)destination->any.sa_family,
                                    .sdiag_protocol = IPPROTO_TCP,
                                    .id.idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}};
    put_address(destination, body.id.idiag_src, &body.id.idiag_sport);
    put_address(source, body.id.idiag_dst, &body.id.idiag_dport);
    return send_request(&body, NLM_F_REQUEST, out);
}

/* A closed socket stays in the kernel's table for a while, with inode 0. Once it has left, the
 * lookup finds a listener on its port, if there is one. */
bool sock_diag_query_peer(int fd, struct sock_diag_peer *out)
{
    struct address remote = socket_get_remote_address(fd);
    struct address local = socket_get_local_address(fd);
    struct diag_response response;
    if (address_get_port(&remote) == 0 ||
        find_socket(&local, &remote, &response) != SOCK_DIAG_BY_FAMILY ||
        response.socket.id.idiag_dport == 0)
        return false;
    *out = (struct sock_diag_peer){.is_closed = response.socket.idiag_inode == 0,
                                   .uid = response.socket.idiag_uid,
                                   .inode = response.socket.idiag_inode};
    return true;
}

/* ENOENT means that either the socket or tcp_diag is missing. A dump of no states needs no socket.
 */
static bool has_tcp_diag(void)
{
    static atomic_bool is_confirmed;
    struct inet_diag_req_v2 body = {.sdiag_family = AF_INET, .sdiag_protocol = IPPROTO_TCP};
    struct diag_response response;
    if (!is_confirmed && send_request(&body, NLM_F_REQUEST | NLM_F_DUMP, &response) == NLMSG_DONE &&
        response.error == 0)
        is_confirmed = true;
    return is_confirmed;
}

enum sock_diag_listener sock_diag_query_listener(const struct address *address)
{
    static _Atomic uint64_t retry_ms;
    if (clock_now_ms() < retry_ms)
        return SOCK_DIAG_UNAVAILABLE;
    struct diag_response response;
    unsigned type = find_socket(&(struct address){}, address, &response);
    if (type == NLMSG_ERROR && response.error == -ENOENT) {
        if (has_tcp_diag())
            return SOCK_DIAG_NO_LISTENER;
        retry_ms = clock_now_ms() + MISSING_MODULE_RETRY_MS;
    }
    if (type != SOCK_DIAG_BY_FAMILY)
        return SOCK_DIAG_UNAVAILABLE;
    struct address bound = address_from_ip((const uint8_t *)response.socket.id.idiag_src,
                                           response.socket.idiag_family == AF_INET ? 4 : 16, 0);
    return address_is_unspecified(&bound) ? SOCK_DIAG_WILDCARD : SOCK_DIAG_SPECIFIC;
}
