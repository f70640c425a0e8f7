/* preload/socket/early_connect.h: starts a captured, non-blocking connect() while the proxy is
 * paused, by dialling the rendezvous that the proxy has used before. Requires a call guard. */
#pragma once
#include "common/ring_abi.h"

/* Returns the errno value of connect() or 0. After EINPROGRESS the socket ignores every answer, so
 * that it cannot reach another server, until the proxy serves a request with RING_IS_CONNECTING. */
int early_connect_start(int fd, int family, const struct ring_address *destination,
                        uint16_t rendezvous_port);

/* Disconnects a socket whose request could not be sent. */
void early_connect_cancel(int fd, const struct ring_address *destination);
