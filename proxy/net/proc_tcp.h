/* net/proc_tcp.h: finds a socket in /proc/net/tcp and tcp6, for kernels without tcp_diag. Any
 * thread. */
#pragma once
#include "net/sock_diag.h"

/* As sock_diag_query_peer(), but it reads a line for every TCP socket of the network namespace, so
 * do not call it from a worker. */
[[nodiscard]] bool proc_tcp_query_peer(int fd, struct sock_diag_peer *out);
