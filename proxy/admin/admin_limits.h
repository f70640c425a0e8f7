/* admin/admin_limits.h: timeouts and size limits for clients of the admin port. Main thread only.
 * The state is global, because libevent passes no user pointer to some of these callbacks. */
#pragma once
#include "base/util.h"

struct evhttp;
struct evhttp_bound_socket;

/* Returns false when out of memory. */
[[nodiscard]] bool admin_limits_init(struct evhttp *http, struct evhttp_bound_socket *bound_socket);

/* Call before closing the listening socket, unless evhttp_free() closes it. */
void admin_limits_cancel_backoff(void);

/* Call after evhttp_free(). Safe without admin_limits_init(). */
void admin_limits_deinit(void);
