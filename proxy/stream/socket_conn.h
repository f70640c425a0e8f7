/* stream/socket_conn.h: a local_conn on a connected TCP or Unix stream socket. */
#pragma once
#include "event/loop.h"
#include "net/liveness.h"
#include "stream/local_conn.h"

/* Takes ownership of `fd`, which must be set to reset on close. Returns nullptr when out of memory,
 * and then resets the connection. The connection fails when its peer is dead by `liveness`. */
struct local_conn *socket_conn_new(struct loop *loop, int fd, struct liveness_settings liveness);

/* Sets TCP_NODELAY before the second write, so a single exchange saves the system call. */
void socket_conn_defer_nodelay(struct local_conn *conn);

/* Returns the total read so far. `conn` must come from socket_conn_new(). */
uint64_t socket_conn_get_bytes_read(struct local_conn *conn);
