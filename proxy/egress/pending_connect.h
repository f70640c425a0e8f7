/* egress/pending_connect.h: an incoming TCP stream until one of its service's backends is
 * connected. Call only from its worker. */
#pragma once
#include "egress/backend_set.h"

struct caller;
struct ring_conn_set;

/* Call from on_open. Attaches a stream, or returns false and fills `refusal`, which is already
 * counted. Until it connects or fails, it references `backends` and is on `pending_list`. */
[[nodiscard]] bool pending_connect_start(struct backend_set *backends, struct account *account,
                                         struct ring_conn_set *rings, struct list *pending_list,
                                         struct mux *mux, const struct caller *caller,
                                         const struct mux_open_params *open,
                                         struct mux_reset *refusal);

void pending_connect_abort_all(struct list *pending_list);
