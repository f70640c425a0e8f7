/* preload/ring/sockaddr.h: converts between struct sockaddr and the control protocol's
 * ring_address. */
#pragma once
#include "common/ring_abi.h"

#include <netinet/in.h>

union sockaddr_ip {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

enum socket_side {
    SOCKET_SIDE_LOCAL,
    SOCKET_SIDE_REMOTE
};

/* Converts ::ffff:a.b.c.d to a.b.c.d. Returns false for a non-IP family or a short `len`. */
bool sockaddr_decode(const struct sockaddr *address, socklen_t len, struct ring_address *out);

/* Writes `address` in the format for a socket of `family`. Returns its length. */
socklen_t sockaddr_encode(const struct ring_address *address, int family, union sockaddr_ip *out);

/* Returns the kernel's address, even for a captured connection. A failure may change errno. */
bool sockaddr_query_socket(int fd, enum socket_side side, struct ring_address *out);
