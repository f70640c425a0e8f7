/* A local_conn whose peer is the test. */
#pragma once
#include "base/buffer.h"
#include "base/queue.h"
#include "stream/local_conn.h"

enum fake_close_state {
    FAKE_OPEN,
    FAKE_CLOSED, /* gracefully */
    FAKE_ABORTED
};

/* The test may read and write any member, and then calls fake_conn_notify(). */
struct fake_conn {
    struct local_conn base;
    struct queue input; /* for the owner to read, followed by `error` or EOF */
    bool input_eof, peer_closed;
    int error;             /* reported once, as on a socket; reads then return EOF */
    struct buffer output;  /* what the owner wrote */
    size_t write_capacity; /* how many more bytes writes accept */
    size_t undelivered_bytes;
    bool write_shut_down, shutdown_is_final;
    enum fake_close_state close_state; /* closing does not free the struct */
};

/* `write_capacity` starts unlimited. Release `fake` with fake_conn_deinit(). */
void fake_conn_init(struct fake_conn *fake);
void fake_conn_deinit(struct fake_conn *fake);

/* Does nothing once the owner has closed it. */
void fake_conn_notify(struct fake_conn *fake, unsigned readiness);

/* Appends to `input`, and notifies. */
void fake_conn_push_input(struct fake_conn *fake, const void *data, size_t len);
