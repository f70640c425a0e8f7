/* ingress/captured_connect.h: completes a captured connect() once a backend has accepted its
 * stream, and fails it otherwise. Call only from the worker. */
#pragma once
#include "ring/ring_capture.h"
#include "ring/ring_conn.h"
#include "stream/tcp_relay.h"

/* Call it before the stream of `relay` is dispatched. Takes ownership of `held`, and borrows
 * `rings`. Returns false when out of memory, and has then freed `relay`. */
[[nodiscard]] bool captured_connect_start(struct ring_held_connect *held, struct tcp_relay *relay,
                                          struct ring_conn_set *rings);
