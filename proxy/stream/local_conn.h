/* stream/local_conn.h: the interface of a connection to a client or a backend, which a socket or
 * shared-memory rings implement. "Peer" here is that application. A connection has one owner and
 * belongs to one worker. No function here runs on_ready synchronously. */
#pragma once
#include "base/util.h"

#include <sys/uio.h>

enum io_status {
    IO_PROGRESS,    /* call again: on_ready is not guaranteed until IO_WOULD_BLOCK */
    IO_WOULD_BLOCK, /* `len` may be above 0; wait for on_ready */
    IO_EOF,         /* reads only; `len` is 0 */
    IO_ERROR        /* `len` is 0 */
};

struct io_result {
    size_t len;
    enum io_status status;
    int error; /* an errno value, with IO_ERROR */
};

enum local_readiness {
    /* A read may return data, EOF or an error. An owner that has paused reading still gets this on
     * new input, and can check for a reset with local_conn_pop_error(). */
    LOCAL_READABLE = 1,
    LOCAL_WRITABLE = 2
};

struct local_conn;

/* For stream reports. */
struct local_conn_info {
    bool uses_rings, has_requested_rings;
    const char *socket_reason; /* why it does not use rings: a static string, or nullptr */
    uint16_t source_port;      /* of an outbound TCP connection; otherwise 0 */
};

/* `readiness` is a mask of enum local_readiness. The callback may close the connection. */
typedef void local_ready_fn(void *user, unsigned readiness);

/* Each operation is documented at its wrapper below. */
struct local_conn_ops {
    bool (*start)(struct local_conn *conn);
    struct io_result (*read)(struct local_conn *conn, uint8_t *buffer, size_t len);
    struct iovec (*peek)(struct local_conn *conn); /* this and `consume` may be nullptr */
    enum io_status (*consume)(struct local_conn *conn, size_t len);
    struct io_result (*write)(struct local_conn *conn, const struct iovec *iov, size_t count);
    size_t (*get_unread_bytes)(struct local_conn *conn);
    size_t (*get_undelivered_bytes)(struct local_conn *conn);
    int (*pop_error)(struct local_conn *conn);
    bool (*is_peer_closed)(struct local_conn *conn);
    void (*shutdown_write)(struct local_conn *conn, bool is_final);
    void (*close)(struct local_conn *conn, bool graceful);
    struct local_conn_info (*get_info)(const struct local_conn *conn); /* may be nullptr */
};

/* Embedded by each implementation. */
struct local_conn {
    const struct local_conn_ops *ops;
    local_ready_fn *on_ready;
    void *user;
};

/* Call once, before any read or write. Returns false when out of memory; the owner must still
 * close `conn`. */
[[nodiscard]] static inline bool local_conn_start(struct local_conn *conn, local_ready_fn *on_ready,
                                                  void *user)
{
    conn->on_ready = on_ready;
    conn->user = user;
    return conn->ops->start(conn);
}

/* `len` must be above 0. Data that arrived before a reset is returned before the error. */
static inline struct io_result local_conn_read(struct local_conn *conn, uint8_t *buffer, size_t len)
{
    return conn->ops->read(conn, buffer, len);
}

/* Returns the next input in place, where the peer can still modify it. If that is empty, use
 * local_conn_read(). It is valid until the owner returns to the loop, or makes a call on `conn`
 * other than a write. */
static inline struct iovec local_conn_peek(struct local_conn *conn)
{
    return conn->ops->peek != nullptr ? conn->ops->peek(conn) : (struct iovec){};
}

/* Removes the first `len` bytes of a valid peek. Returns IO_PROGRESS or IO_WOULD_BLOCK. */
static inline enum io_status local_conn_consume(struct local_conn *conn, size_t len)
{
    return conn->ops->consume(conn, len);
}

/* The write may be partial, even with IO_PROGRESS. Fails with EPIPE if the peer had closed
 * gracefully before it rejected the data. */
static inline struct io_result local_conn_write(struct local_conn *conn, const struct iovec *iov,
                                                size_t count)
{
    return conn->ops->write(conn, iov, count);
}

/* Returns how many bytes can be read now. */
static inline size_t local_conn_get_unread_bytes(struct local_conn *conn)
{
    return conn->ops->get_unread_bytes(conn);
}

/* Returns how many written bytes an abort would discard. */
static inline size_t local_conn_get_undelivered_bytes(struct local_conn *conn)
{
    return conn->ops->get_undelivered_bytes(conn);
}

/* Returns and clears the pending errno value, as SO_ERROR does; 0 if there is none. */
static inline int local_conn_pop_error(struct local_conn *conn)
{
    return conn->ops->pop_error(conn);
}

/* After IO_EOF: returns true if the peer is known to have closed, and not only half-closed. Costs
 * several system calls. */
static inline bool local_conn_is_peer_closed(struct local_conn *conn)
{
    return conn->ops->is_peer_closed(conn);
}

/* Sends FIN after all written data. With `is_final` the exchange is complete, so neither an abort
 * nor the death of this process resets the connection any more. */
static inline void local_conn_shutdown_write(struct local_conn *conn, bool is_final)
{
    conn->ops->shutdown_write(conn, is_final);
}

/* Makes no system call. */
static inline struct local_conn_info local_conn_get_info(const struct local_conn *conn)
{
    return conn->ops->get_info != nullptr ? conn->ops->get_info(conn) : (struct local_conn_info){};
}

/* Frees `conn`. The peer reads all written data, then EOF. */
static inline void local_conn_close(struct local_conn *conn)
{
    conn->ops->close(conn, true);
}

/* Frees `conn` and resets the connection. Accepts nullptr. */
static inline void local_conn_abort(struct local_conn *conn)
{
    if (conn != nullptr)
        conn->ops->close(conn, false);
}
