/* peer/handshake/acceptor.h: the listener for incoming links. It authenticates peers outside the
 * workers, so that unauthenticated clients and slow handshakes do not delay traffic. One thread.
 *
 * A connection is queued when its first byte arrives. One queued handshake starts per loop
 * iteration, as accept_limiter allows, so that running handshakes finish first. A client that
 * stalls at any stage blocks no other. */
#pragma once
#include "peer/handshake/handshake.h"

struct acceptor;

/* Borrows `handshake`. The callee responds, with peer_manager_accept_link() on a worker. */
typedef void acceptor_peer_fn(void *user, struct handshake *handshake);

/* Owns the listening socket `fd`, also on failure, and borrows `settings`. With `max_handshakes`
 * pending, a new connection evicts an old one. Returns nullptr and sets `err` on failure. */
struct acceptor *acceptor_new(struct event_base *base, int fd, const struct peer_settings *settings,
                              size_t max_handshakes, acceptor_peer_fn *on_peer, void *user,
                              struct error *err);

/* Closes the listening socket; pending handshakes continue. Accepts nullptr. */
void acceptor_close_listener(struct acceptor *acceptor);

/* Accepts nullptr. */
void acceptor_free(struct acceptor *acceptor);
