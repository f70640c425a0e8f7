/* net/socket.h: stream sockets, always non-blocking and close-on-exec. The caller owns each
 * returned descriptor; -1 means failure. */
#pragma once
#include "net/address.h"

#include <sys/types.h>

/* Binds and listens, replacing a stale Unix socket file. It may block to resolve a host name, so do
 * not call it from a worker. `reuse_port` sets SO_REUSEPORT. */
int socket_listen(const struct endpoint *endpoint, bool reuse_port, struct error *err);

/* socket_listen() for a route: accepted sockets inherit reset-on-close. Unless `mode` is 0, it is
 * applied to a Unix socket's file before any client can connect. */
int socket_listen_for_clients(const struct endpoint *endpoint, bool reuse_port, mode_t mode,
                              struct error *err);

/* Binds a TCP socket with SO_REUSEPORT. The caller calls listen(). */
int socket_bind_reuse_port(const struct endpoint *endpoint, struct error *err);

/* Sets the permissions of the Unix socket file of `endpoint`. */
[[nodiscard]] bool socket_set_file_mode(const struct endpoint *endpoint, mode_t mode,
                                        struct error *err);

/* Does nothing for an endpoint that has no file. */
void socket_remove_file(const struct endpoint *endpoint);

/* Starts connecting; the socket becomes writable once that succeeds or fails. Sets errno. */
int socket_connect(const struct address *address);

/* The same within FD_CLASS_STREAM. System calls dominate the cost of a short connection, so it
 * leaves socket_is_self_connected() and socket_set_nodelay() to the caller. Unless `source` is
 * nullptr, the socket is bound to it; with port 0, connect() still chooses the port. */
int socket_connect_for_streams(const struct address *address, const struct address *source);

/* Makes socket_connect_for_streams() record each socket, at the cost of one system call. */
void self_connect_enable_tracking(void);

/* Detects a forwarding loop, whether through a name, a wildcard address or nftables: true if a
 * recorded socket is connected from `source` to `destination`. It misses one that another thread
 * has not recorded yet, so a connection may loop once more. */
bool self_connect_matches(const struct address *source, const struct address *destination);

/* If a local port has no listener, the kernel may choose it as the source port too, and the socket
 * connects to itself (TCP simultaneous open). Returns true if that happened when `fd` connected to
 * `address`; closing `fd` then frees the port immediately. */
bool socket_is_self_connected(int fd, const struct address *address);

/* Sets TCP_NODELAY, which the first write of a connection does not need. */
void socket_set_nodelay(int fd);

/* Both convert IPv4-mapped addresses to IPv4, and return an unknown address on failure. */
struct address socket_get_local_address(int fd);
struct address socket_get_remote_address(int fd);

/* Returns the destination of a connection from `source` before nftables redirected it, or unknown.
 */
struct address socket_get_original_dst(int fd, const struct address *source);

/* Returns and clears SO_ERROR. */
int socket_get_error(int fd);

/* While enabled, any close, even by process death, resets the connection and discards unsent
 * data. Accepted sockets inherit the setting from their listener. */
void socket_set_reset_on_close(int fd, bool enabled);

/* Sets SO_OOBINLINE, without which reads skip a byte sent with MSG_OOB. Sockets created here have
 * it, as do those accepted from a TCP listener, but not from a Unix one. */
void socket_set_oob_inline(int fd);

/* Returns the written bytes that the peer has not acknowledged, or 0 unless `fd` is TCP. */
size_t socket_get_unacked_bytes(int fd);

/* Sets TCP_NOTSENT_LOWAT: `fd` is not writable while it has `bytes` or more unsent. */
void socket_set_notsent_lowat(int fd, size_t bytes);

/* True if errno only means that the call should be retried later. */
bool socket_would_block(void);
