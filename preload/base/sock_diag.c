#include "base/sock_diag.h"

#include "base/real.h"

#include <linux/sock_diag.h>

bool sock_diag_query(const struct nlmsghdr *request, struct nlmsghdr *response, size_t size)
{
    int netlink = REAL(socket)(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
    if (netlink < 0)
        return false;
    if (REAL(send)(netlink, request, request->nlmsg_len, 0) > 0)
        REAL(recv)(netlink, response, size, MSG_DONTWAIT);
    REAL(close)(netlink);
    return response->nlmsg_type == SOCK_DIAG_BY_FAMILY;
}
