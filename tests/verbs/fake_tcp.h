/* One side of a link's simulated TCP connection. It is lossless, has an unlimited buffer and adds
 * a fixed delay. */
#pragma once
#include "double/double.h"
#include "link/link.h"

struct fake_tcp;

/* Tells the owner of `connection` to call fake_tcp_deliver_messages() at `arrival_ns`. */
typedef void fake_tcp_enqueue_fn(struct fake_tcp *connection, uint64_t arrival_ns);

struct fake_tcp {
    struct transport transport;
    struct fake_host *host;
    struct fake_tcp *peer;
    fake_tcp_enqueue_fn *on_enqueue;
    struct list rx_queue;
};

void fake_tcp_init(struct fake_tcp *connection, struct fake_tcp *peer, struct fake_host *host,
                   fake_tcp_enqueue_fn *on_enqueue);

/* Creates a link on `connection`, to a peer with the same transport list. The caller frees it. */
struct link *fake_tcp_create_link(struct fake_tcp *connection, struct link_setup setup);

/* Delivers the messages that have arrived. Returns the next arrival time, or UINT64_MAX. */
uint64_t fake_tcp_deliver_messages(struct fake_tcp *connection);

/* Frees the undelivered messages. Call it after the links of both sides are freed. */
void fake_tcp_deinit(struct fake_tcp *connection);
