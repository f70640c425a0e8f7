/* load/load.h: the components of bench-load. A run that loses or corrupts a byte is invalid, so
 * every failure prints its cause and exits with status 1. */
#pragma once
#include "histogram.h"
#include "net/address.h"
#include "pattern.h"

#include <pthread.h>
#include <stdatomic.h>

/* Long enough for emulated guests. */
constexpr int REPLY_TIMEOUT_MS = 30000;

/* Serves each connection in its load_mode until the process is killed. */
[[noreturn]] void backend_serve(const struct endpoint *endpoint);

/* A set of connections with at most one request in flight each. The caller sets the first three
 * fields and zeroes the others. The connections stay open until the process exits. */
struct request_clients {
    struct address address;
    size_t count;
    enum load_mode mode; /* MODE_ECHO_ONCE opens a new connection for every request */

    struct request_client *clients;
    int epoll_fd;
    uint64_t request_count;
    uint64_t deadline_ns;
    struct histogram latency_ns;
};

/* Returns after one exchange on every connection, which is not recorded in `latency_ns`. */
void request_clients_connect(struct request_clients *clients);

/* Sends each connection's next request as soon as its reply arrives, until `deadline_ns`. */
void request_clients_run(struct request_clients *clients, uint64_t deadline_ns);

/* One download, on its own thread. */
struct bulk_download {
    int fd;
    pthread_t thread;
    atomic_bool stop;
    uint64_t bytes; /* received and verified; read it only after bulk_stop() */
    uint8_t buffer[PATTERN_SPAN_BYTES];
};

/* Returns after the first byte arrives. `bulk` must be zeroed. */
void bulk_start(struct bulk_download *bulk, const struct address *address);
void bulk_stop(struct bulk_download *bulk);
