/* ring/ring_capture.h: capture without privileges. The library passes a socket that is about to
 * connect, and the proxy connects it in one of two ways. Thread-safe.
 *
 * A held connect() stays in progress at the rendezvous until a worker accepts or refuses it. Any
 * other goes to the route's listener, and its original destination is recorded until accept(). */
#pragma once
#include "base/buffer.h"
#include "common/ring_abi.h"
#include "event/loop_thread.h"
#include "net/address.h"

constexpr size_t RING_RENDEZVOUS_COUNT = 2; /* IPv4 and IPv6 */

struct ring_capture_rule {
    struct address_range range;
    struct endpoint listen;
    bool allows_direct; /* fallback = direct */
    bool holds_connect; /* each connection is one stream, whose outcome connect() can report */
};

struct ring_held_connect;

/* Takes ownership of `held`. */
typedef void ring_held_connect_fn(void *user, struct ring_held_connect *held);

/* Its owner may read the first three members, and must accept or refuse it. */
struct ring_held_connect {
    struct endpoint listen; /* of the route */
    struct address source, destination;

    struct ring_captures *captures;
    struct hash_node source_node;
    bool is_superseded; /* the application has closed the socket, and another has its address */
    int fd;
    struct message message;
    ring_held_connect_fn *on_receive;
    void *user;
};

/* Passes `held` to `on_receive` on `thread`. */
void ring_held_connect_post(struct ring_held_connect *held, struct loop_thread *thread,
                            ring_held_connect_fn *on_receive, void *user);

/* Both free `held`. The first returns the proxy's end of the connection, or -1 if the application
 * has closed its socket. `is_unreachable` selects EHOSTUNREACH in place of ECONNREFUSED. */
int ring_held_connect_accept(struct ring_held_connect *held);
void ring_held_connect_refuse(struct ring_held_connect *held, bool is_unreachable);

/* A connection that has not been accepted yet. */
struct ring_capture {
    struct ip_port source, destination;
};

struct ring_captures;

/* Returns nullptr when out of memory. */
struct ring_captures *ring_captures_new(void);

/* Accepts nullptr. */
void ring_captures_free(struct ring_captures *captures);

/* Copies `rules`. Returns false when out of memory, and keeps the previous rules. */
[[nodiscard]] bool ring_captures_set_rules(struct ring_captures *captures,
                                           const struct ring_capture_rule *rules, size_t count);

/* Returns the port that held connections have as their remote one, or 0 if that rendezvous is not
 * open. `index` is below RING_RENDEZVOUS_COUNT. */
uint16_t ring_captures_get_rendezvous_port(struct ring_captures *captures, size_t index);

/* Returns the reply to a RING_CONNECT `request` that passed `fd` on `control_fd`. If a rule
 * matches, it calls connect() on `fd`. It sets *held if that is held, and the caller then owns it.
 */
struct ring_reply ring_captures_connect(struct ring_captures *captures,
                                        const struct ring_request *request, int control_fd, int fd,
                                        struct ring_held_connect **held);

/* Appends a struct ring_capture for each pending connection to `out`, for a hot restart. */
void ring_captures_export(struct ring_captures *captures, struct buffer *out);

/* Adds one exported `capture`. Returns false when out of memory. */
[[nodiscard]] bool ring_captures_import(struct ring_captures *captures,
                                        const struct ring_capture *capture);

/* Removes the record for a connection accepted from `source`, and stores its original destination.
 * Returns false if there is none. */
bool ring_captures_pop_destination(struct ring_captures *captures, const struct address *source,
                                   struct address *destination);
