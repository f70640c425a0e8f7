#include "ring/ring_control_client.h"

#include "base/deadline.h"
#include "base/process.h"
#include "base/real.h"
#include "base/sock_diag.h"
#include "ring/sockaddr.h"

#include <errno.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/tcp.h>
#include <sys/param.h>

/* The application is blocked during a request. A healthy proxy replies in about 0.25 ms. */
constexpr int DEFAULT_TIMEOUT_MS = 250;

constexpr int PAUSE_BACKOFF_MS = 10000;

/* The uid that the kernel reports for every user outside this user namespace. */
constexpr uid_t OVERFLOW_UID = 65534;

static _Atomic uint64_t paused_until_ms;

void ring_control_record_pause(void)
{
    if (!ring_control_is_proxy_paused())
        paused_until_ms = clock_read_coarse_ms() + PAUSE_BACKOFF_MS;
}

bool ring_control_is_proxy_paused(void)
{
    return clock_read_coarse_ms() < paused_until_ms;
}

/* Authentication of the proxy */

/* Queries sock_diag for the socket at the other end of the connection `fd`. */
static bool owns_peer_socket(uid_t uid, int fd)
{
    struct ring_address local;
    struct ring_address remote;
    if (uid == OVERFLOW_UID || !sockaddr_query_socket(fd, SOCKET_SIDE_LOCAL, &local) ||
        !sockaddr_query_socket(fd, SOCKET_SIDE_REMOTE, &remote))
        return false;
    struct {
        struct nlmsghdr header;
        struct inet_diag_req_v2 body;
    } request = {
        .header = {.nlmsg_len = sizeof request,
                   .nlmsg_type = SOCK_DIAG_BY_FAMILY,
                   .nlmsg_flags = NLM_F_REQUEST},
        .body = {.sdiag_family = local.ip_len == 4 ? AF_INET : AF_INET6,
                 .sdiag_protocol = IPPROTO_TCP,
                 .id = {.idiag_sport = htons(remote.port),
                        .idiag_dport = htons(local.port),
                        .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}},
    };
    memcpy(request.body.id.idiag_src, remote.ip, sizeof remote.ip);
    memcpy(request.body.id.idiag_dst, local.ip, sizeof local.ip);

    struct {
        struct nlmsghdr header;
        struct inet_diag_msg body;
    } response = {};
    /* If the peer is in another network namespace, the kernel may return a listener instead. */
    return sock_diag_query(&request.header, &response.header, sizeof response) &&
           response.body.idiag_state == TCP_ESTABLISHED && response.body.idiag_uid == uid;
}

/* Any process can bind an abstract socket name, so nothing is sent to it before this check. The
 * owner of the peer socket is trusted because it receives the connection's data anyway. */
static bool is_trusted_uid(const struct ring_control_call *call, uid_t uid)
{
    if (call->socket_fd < 0)
        return uid == call->target.uid;
    return uid == 0 || uid == geteuid() || uid == process.proxy_uid ||
           owns_peer_socket(uid, call->socket_fd);
}

/* Requests */

union ring_control_rights {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(RING_FD_COUNT * sizeof(int))];
};

static bool send_request(struct ring_control_call *call)
{
    union ring_control_rights rights = {.header = {.cmsg_len = CMSG_LEN(sizeof(int)),
                                                   .cmsg_level = SOL_SOCKET,
                                                   .cmsg_type = SCM_RIGHTS}};
    memcpy(rights.bytes + CMSG_LEN(0), &call->socket_fd, sizeof(int));
    call->request.version = RING_VERSION;
    struct msghdr message = {.msg_iov = &(struct iovec){&call->request, sizeof call->request},
                             .msg_iovlen = 1,
                             .msg_control = &rights,
                             .msg_controllen = call->socket_fd >= 0 ? CMSG_SPACE(sizeof(int)) : 0};
    return REAL(sendmsg)(call->control_fd, &message, MSG_NOSIGNAL) > 0;
}

static void wait_for_reply(const struct ring_control_call *call)
{
    int default_ms = ring_control_is_proxy_paused() ? 0 : DEFAULT_TIMEOUT_MS;
    uint64_t deadline = deadline_from_ms(call->timeout_ms != 0 ? call->timeout_ms : default_ms);
    struct timespec remaining;
    struct pollfd control = {.fd = call->control_fd, .events = POLLIN};
    while (REAL(ppoll)(&control, 1, deadline_get_remaining(deadline, &remaining), nullptr) < 0 &&
           errno == EINTR)
        continue;
    /* After shutdown(), either the reply is already queued or the proxy's send fails. */
    if (control.revents == 0)
        REAL(shutdown)(call->control_fd, SHUT_RDWR);
}

static enum ring_control_result receive_reply(struct ring_control_call *call)
{
    union ring_control_rights rights = {};
    struct msghdr message = {.msg_iov = &(struct iovec){&call->reply, sizeof call->reply},
                             .msg_iovlen = 1,
                             .msg_control = &rights,
                             .msg_controllen = sizeof rights};
    ssize_t received = REAL(recvmsg)(call->control_fd, &message, MSG_CMSG_CLOEXEC);
    if (received <= 0)
        return RING_CONTROL_TIMED_OUT;
    if (message.msg_controllen > 0 && rights.header.cmsg_type == SCM_RIGHTS) {
        size_t len = rights.header.cmsg_len - CMSG_LEN(0);
        memcpy(call->received_fds, rights.bytes + CMSG_LEN(0), MIN(len, sizeof call->received_fds));
    }
    if (received != sizeof call->reply || call->reply.version != RING_VERSION) {
        process_log_debug(
            "the proxy for port %u replied with ring version %u in %zd bytes, expected %d in %zu",
            call->target.port, call->reply.version, received, (int)RING_VERSION,
            sizeof call->reply);
        return RING_CONTROL_NO_PROXY;
    }
    return call->reply.status == RING_NOT_FOUND ? RING_CONTROL_NOT_FOUND : RING_CONTROL_OK;
}

static enum ring_control_result exchange_messages(struct ring_control_call *call)
{
    struct ucred peer = {.uid = (uid_t)-1};
    socklen_t len = sizeof peer;
    if (REAL(getsockopt)(call->control_fd, SOL_SOCKET, SO_PEERCRED, &peer, &len) != 0 ||
        peer.pid == process.pid) /* the proxy itself was started with this library */
        return RING_CONTROL_NO_PROXY;
    if (!is_trusted_uid(call, peer.uid)) {
        process_log_debug("the control socket for port %u belongs to untrusted uid %u; "
                          "set SIDELANE_UID=%u if that is the proxy",
                          call->target.port, peer.uid, peer.uid);
        return RING_CONTROL_NO_PROXY;
    }
    call->target.uid = peer.uid;
    if (!send_request(call))
        return errno == ETOOMANYREFS ? RING_CONTROL_NO_RESOURCES : RING_CONTROL_TIMED_OUT;
    wait_for_reply(call);
    return receive_reply(call);
}

enum ring_control_result ring_control_send_request(struct ring_control_call *call)
{
    enum ring_control_result best = RING_CONTROL_NO_PROXY;
    call->control_fd = -1;
    call->instance_mask = 0;
    memset(call->received_fds, -1, sizeof call->received_fds);
    if (call->timeout_ms == 0 && call->request.kind != RING_EVICT && ring_control_is_proxy_paused())
        return RING_CONTROL_TIMED_OUT;
    for (unsigned instance_index = 0; instance_index < RING_CONTROL_INSTANCES; instance_index++) {
        if (call->control_fd < 0)
            call->control_fd =
                REAL(socket)(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
        struct sockaddr_un address;
        socklen_t len = ring_control_get_address(call->target.kind, call->target.port,
                                                 instance_index, &address);
        if (REAL(connect)(call->control_fd, (struct sockaddr *)&address, len) != 0) {
            if (best < RING_CONTROL_NO_RESOURCES && (call->control_fd < 0 || errno == EAGAIN))
                best = RING_CONTROL_NO_RESOURCES;
            continue;
        }
        enum ring_control_result result = exchange_messages(call);
        if (result == RING_CONTROL_OK) {
            call->instance_mask = 1U << instance_index;
            return result;
        }
        if (result == RING_CONTROL_NOT_FOUND)
            call->instance_mask |= 1U << instance_index;
        best = MAX(best, result);
        ring_control_close_call(call);
    }
    if (best == RING_CONTROL_TIMED_OUT && call->timeout_ms == 0)
        ring_control_record_pause();
    return best;
}

static void close_fd(int *fd)
{
    if (*fd >= 0)
        REAL(close)(*fd);
    *fd = -1;
}

void ring_control_close_call(struct ring_control_call *call)
{
    close_fd(&call->control_fd);
    for (size_t i = 0; i < RING_FD_COUNT; i++)
        close_fd(&call->received_fds[i]);
}

bool ring_control_target_from_socket(int fd, bool accepted, struct ring_control_target *out)
{
    struct ring_address address;
    if (!sockaddr_query_socket(fd, accepted ? SOCKET_SIDE_LOCAL : SOCKET_SIDE_REMOTE, &address))
        return false;
    *out = (struct ring_control_target){
        .kind = accepted ? RING_CONTROL_SERVICE : RING_CONTROL_ROUTE, .port = address.port};
    return true;
}
