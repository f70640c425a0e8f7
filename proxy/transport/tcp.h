/* transport/tcp.h: the transport over a link's TCP connection, after the hellos. It also carries
 * the link's control messages.
 *
 * With setup->secret, control messages are always encrypted, and other records if setup->encrypt. A
 * connection reset is reported as TRANSPORT_RESET, whether a read or a write detected it. */
#pragma once
#include "event/loop.h"
#include "transport/transport.h"

/* Takes ownership of `fd`, also on failure. If this process is killed, the kernel resets the
 * connection; destroy writes what it can without blocking, and closes gracefully. The peer
 * distinguishes a crash from a shutdown by that. */
struct transport *tcp_transport_new(const struct transport_setup *setup, int fd, struct error *err);
