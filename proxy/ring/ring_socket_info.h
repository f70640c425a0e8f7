/* ring/ring_socket_info.h: inspects the socket that an application passes to prove that it owns a
 * connection. The kernel's byte counters give the offsets at which the rings take over from the
 * socket. Thread-safe. */
#pragma once
#include "net/address.h"

/* The application's socket, at a moment when the application neither reads nor writes it. */
struct ring_socket_info {
    struct address local, remote; /* as the application sees them */
    bool established;
    uint64_t written_bytes, read_bytes; /* totals, by the application */
};

bool ring_socket_is_tcp(int fd);

/* Returns the id of the network namespace of `fd`, or 0 before Linux 5.14. */
uint64_t ring_socket_get_netns_cookie(int fd);

/* Returns false unless `fd` is a connected TCP socket in the namespace `netns_cookie`. */
[[nodiscard]] bool ring_socket_info_query(int fd, uint64_t netns_cookie,
                                          struct ring_socket_info *out);

/* Returns true if the proxy's socket `fd` is the other end of the connection in `info`. */
bool ring_socket_info_matches_fd(const struct ring_socket_info *info, int fd);

/* Stores the total written to `fd` in *out. Returns false if the connection is not established, or
 * the counters are ambiguous. */
[[nodiscard]] bool ring_socket_get_written_bytes(int fd, uint64_t *out);
