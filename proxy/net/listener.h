/* net/listener.h: accepts connections on a listening socket. When its class runs out of
 * descriptors it backs off, and clients wait in the backlog. Call only from the loop's thread. */
#pragma once
#include "net/address.h"
#include "net/fd_limit.h"

struct event_base;
struct listener;

/* The callee owns `fd`, and must not free the listener. */
typedef void listener_accept_fn(void *user, int fd, const struct address *source);

/* Takes ownership of `fd`, even on failure. Returns nullptr when out of memory. */
struct listener *listener_new(struct event_base *base, int fd, enum fd_class fd_class,
                              listener_accept_fn *on_accept, void *user);

/* Also accepts on `fd`, of which it takes ownership. Returns false when out of memory. */
[[nodiscard]] bool listener_add_socket(struct listener *listener, int fd);

/* Returns the first socket, which `listener` still owns. */
int listener_get_fd(const struct listener *listener);

/* Passes on_accept any connection that is waiting for a lower descriptor, with its reserved one.
 * Call it before listener_free(), which would close that connection. */
void listener_deliver_pending(struct listener *listener);

/* Accepts nullptr. */
void listener_free(struct listener *listener);

/* Clients wait in the backlog until listener_resume(). */
void listener_pause(struct listener *listener);
void listener_resume(struct listener *listener);
