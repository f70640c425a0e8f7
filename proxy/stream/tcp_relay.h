/* stream/tcp_relay.h: copies data between one local connection and one mux stream, and preserves
 * TCP's half-close and reset semantics. A relay frees itself when both directions have ended. Call
 * only from its worker. */
#pragma once
#include "stream/account.h"
#include "stream/local_conn.h"

struct tcp_relay;

/* The relay buffers incoming data until tcp_relay_attach_conn(). Returns nullptr if the stream
 * cannot be admitted; `rejection` then has the reason, and has been counted. */
struct tcp_relay *tcp_relay_new(struct account *account, struct mux_reset *rejection);

/* `on_cancel(user)` runs if `relay` is freed before tcp_relay_attach_conn(). Without this call, a
 * reset of the stream does not free a relay that has no connection. */
void tcp_relay_wait_for_conn(struct tcp_relay *relay, void (*on_cancel)(void *user), void *user);

/* After that call: `on_accept(user)` runs when the peer accepts the stream. It must not call the
 * functions below. */
void tcp_relay_notify_accept(struct tcp_relay *relay, void (*on_accept)(void *user));

struct mux_stream *tcp_relay_get_stream(struct tcp_relay *relay);
struct stream_info *tcp_relay_get_info(struct tcp_relay *relay);

/* Takes ownership of `conn`; nullptr is treated as out of memory. `readable` schedules a read
 * immediately, which saves a loop iteration if data is likely to be waiting. Returns false if
 * `relay` has been freed. */
bool tcp_relay_attach_conn(struct tcp_relay *relay, struct local_conn *conn, bool readable);

/* Resets the connection and the stream, and frees the relay. */
void tcp_relay_abort(struct tcp_relay *relay, const struct mux_reset *reset);
void tcp_relay_abort_all(struct worker_context *context, const struct mux_reset *reset);

/* For a shutdown: aborts the relays whose application has closed and whose input has all been
 * forwarded. Each call checks a bounded number, continuing where the previous call stopped. */
void tcp_relay_abort_closed(struct worker_context *context);
