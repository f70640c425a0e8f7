/* ring/ring_session.h: one use of rings by a connection, from attach to detach. It keeps the data
 * in order across both switches: first the socket prefix (bytes in flight at the attach), then the
 * rings, then the socket again. FIN and RST always use the socket. Call only from its worker.
 * The up ring carries data from the application to the proxy, and the down ring the reverse. */
#pragma once
#include "ring/ring_notifier.h"
#include "stream/local_conn.h"

/* How often the owner calls ring_session_on_tick(). */
constexpr int RING_TICK_MS = 100;

struct ring_session;

struct ring_session_events {
    /* The rings have closed. May run inside any function here, and must not free the session. */
    void (*on_closed)(void *user, enum ring_reason reason, enum ring_cause cause);
    /* As for a local_conn. May free the session. */
    local_ready_fn *on_ready;
};

/* Every pointer is borrowed for the session's lifetime. */
struct ring_session_params {
    const struct ring_session_events *events;
    void *user;
    struct loop *loop;
    struct local_conn *socket;
    int socket_fd;
    uint64_t socket_prefix_bytes; /* bytes to read from the socket before the up ring */
    uint64_t *byte_counter;       /* incremented by the bytes that the rings transfer */
    struct ring_notifier *notifier;
    uint32_t ring_index;
    size_t size;
};

/* Sets *memory_fd to the rings' memfd for the application, which the caller owns. Returns nullptr
 * when out of memory or descriptors. */
struct ring_session *ring_session_new(const struct ring_session_params *params, int *memory_fd);

/* Closes the rings if they are open, and discards their remaining data. */
void ring_session_free(struct ring_session *self);

/* These replace the socket's local_conn operations while the session exists. */
struct io_result ring_session_read(struct ring_session *self, uint8_t *buffer, size_t len);
struct iovec ring_session_peek(const struct ring_session *self);
enum io_status ring_session_consume(struct ring_session *self, size_t len);
struct io_result ring_session_write(struct ring_session *self, const struct iovec *iov,
                                    size_t count);
size_t ring_session_get_unread_bytes(struct ring_session *self);
int ring_session_pop_error(struct ring_session *self);

/* Call from the socket's on_ready. It forwards `readiness` to events->on_ready. */
void ring_session_on_socket_ready(struct ring_session *self, unsigned readiness);

/* Closes the rings if they are idle, or have been stalled for `stall_timeout_ticks`. */
void ring_session_on_tick(struct ring_session *self, unsigned stall_timeout_ticks);

/* Idempotent. */
void ring_session_close(struct ring_session *self, enum ring_reason reason);

/* After a close: returns how many down ring bytes are still to be written to the socket. */
size_t ring_session_get_residual_bytes(struct ring_session *self);

/* Returns true once the session can be freed, and the socket used directly. */
bool ring_session_is_drained(struct ring_session *self);

/* Returns true if data was lost or may be reordered, so that the connection must be reset. */
bool ring_session_has_failed(const struct ring_session *self);
