/* ring/ring_control_listeners.h: the control sockets, which are the abstract Unix sockets where the
 * library finds this proxy, and the thread that serves them. Call only from the main thread. */
#pragma once
#include "ring/ring_control_server.h"

struct ring_control_key {
    enum ring_control_kind kind;
    uint16_t port;
};

struct ring_control_listeners;

struct ring_control_listeners *
ring_control_listeners_start(const struct ring_control_settings *settings, struct error *err);

/* Call before the workers stop. Accepts nullptr. */
void ring_control_listeners_stop(struct ring_control_listeners *self);

/* Opens a control socket for each of `keys` and each rendezvous, and closes all others except those
 * for capture, on which the library must learn that a range has been removed. `keys` may have
 * duplicates. A failure is logged, and the applications on that port keep using their sockets. */
void ring_control_listeners_apply(struct ring_control_listeners *self,
                                  const struct ring_control_key *keys, size_t count);

/* Retries the control sockets that failed to open. */
void ring_control_listeners_retry(struct ring_control_listeners *self);

/* The remaining functions are for a hot restart. The successor inherits the capture sockets. Each
 * process has its own route and service sockets, since those lead to its own connections. */

struct ring_control_socket {
    uint16_t port;
    int fd;
};

/* Appends a struct ring_control_socket to `out` for each capture socket. The descriptors are
 * borrowed until the listeners change. */
void ring_control_listeners_export_capture(struct ring_control_listeners *self, struct buffer *out);

/* Takes ownership of inherited->fd, which the next ring_control_listeners_apply() uses or closes.
 * Returns false when out of memory. */
[[nodiscard]] bool ring_control_listeners_inherit(struct ring_control_listeners *self,
                                                  const struct ring_control_socket *inherited);

/* While `paused`, connections to the capture sockets wait in the backlog. Pausing blocks for up to
 * 100 ms, until the accepted requests have been served. */
void ring_control_listeners_pause_capture(struct ring_control_listeners *self, bool paused);

enum ring_control_selection {
    RING_CONTROL_SELECT_CAPTURE,
    RING_CONTROL_SELECT_ALL
};

void ring_control_listeners_close(struct ring_control_listeners *self,
                                  enum ring_control_selection selection);
