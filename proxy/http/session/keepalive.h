/* http/session/keepalive.h: withholds the ack of a client's PING until a backend of its calls has
 * shown that it is alive, so that the client's own timeout applies as on a direct connection.
 *
 * The calls may have several backends. One that is alive suffices, or the client would end its
 * calls too. The calls of the others then fail after a fixed timeout. Private to http/. */
#pragma once
#include "base/util.h"

struct h2_codec;

/* A further PING gets the oldest acked. */
constexpr size_t H2_PENDING_PINGS_MAX = 32;

/* Embedded by a session in the server role. Only keepalive.c writes its members. */
struct h2_keepalive {
    struct h2_codec *codec;
    struct event *timer;
    uint64_t last_alive_ms, last_probe_ms;
    uint64_t last_write_count; /* the writer's message_write_count at the last PING, if any */
    size_t pending_count;
    uint64_t pending_pings[H2_PENDING_PINGS_MAX]; /* their payloads, oldest first */
};

/* Borrows `codec`. Returns false when out of memory. Deinit is safe on a zeroed `keepalive`. */
[[nodiscard]] bool h2_keepalive_init(struct h2_keepalive *keepalive, struct h2_codec *codec);
void h2_keepalive_deinit(struct h2_keepalive *keepalive);

void h2_keepalive_on_ping(struct h2_keepalive *keepalive, uint64_t payload);

/* Call when a probe has found a backend alive, and after encoding DATA for the client. */
void h2_keepalive_on_backend_alive(struct h2_keepalive *keepalive);
