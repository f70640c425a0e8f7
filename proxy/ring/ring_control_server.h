/* ring/ring_control_server.h: serves the requests that arrive on the control sockets, and forwards
 * them to the workers. Call only from the thread that runs its loop. That must be a dedicated
 * thread, since closing a descriptor from an untrusted process can block. */
#pragma once
#include "event/loop_thread.h"
#include "ring/ring_capture.h"
#include "ring/ring_conn.h"

struct ring_worker {
    struct loop_thread *thread;
    struct ring_conn_set *conns;
    ring_held_connect_fn *on_held_connect; /* runs on `thread` */
    void *user;
};

/* Borrowed for the server's lifetime. */
struct ring_control_settings {
    const struct ring_worker *workers;
    size_t worker_count;
    struct ring_captures *captures;
};

struct ring_control_server;

struct ring_control_server *ring_control_server_new(struct loop *loop,
                                                    const struct ring_control_settings *settings,
                                                    struct error *err);

/* Frees every notifier, which closes its rings, and waits for the workers. Accepts nullptr. */
void ring_control_server_free(struct ring_control_server *server);

/* Start this timer before closing any socket that may hold a passed descriptor. */
struct syscall_timer *ring_control_server_get_timer(struct ring_control_server *server);

/* Returns true if an accepted connection has not had its reply yet. */
bool ring_control_server_has_requests(const struct ring_control_server *server);

/* Takes ownership of `fd`, a connection accepted on a control socket. */
void ring_control_server_add_connection(struct ring_control_server *server, int fd);
