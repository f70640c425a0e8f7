/* net/sock_diag.h: queries the TCP sockets of this network namespace. Any thread. */
#pragma once
#include "net/address.h"

#include <sys/types.h>

struct sock_diag_peer {
    bool is_closed; /* by its process; the other fields are then invalid */
    uid_t uid;
    uint32_t inode;
};

/* Returns false if the peer of `fd` is remote or the query fails. Takes six system calls. */
[[nodiscard]] bool sock_diag_query_peer(int fd, struct sock_diag_peer *out);

enum sock_diag_listener {
    SOCK_DIAG_UNAVAILABLE, /* the query failed, as on a kernel without tcp_diag */
    SOCK_DIAG_NO_LISTENER,
    SOCK_DIAG_SPECIFIC, /* bound to one IP address */
    SOCK_DIAG_WILDCARD
};

/* Describes the listener that would accept a connection to the IP address `address`. */
enum sock_diag_listener sock_diag_query_listener(const struct address *address);
