/* egress/dial.h: a non-blocking connect() to one backend address, with a timeout. One thread. */
#pragma once
#include "base/cursor.h"
#include "net/source_address.h"

struct dial;
struct event_base;

/* dial_start() copies everything. */
struct dial_params {
    const struct address *address;
    struct caller caller;
    struct cursor header; /* a PROXY protocol header to send first, or empty */
    uint32_t timeout_ms;
};

/* `fd` is a connected socket, which the callee owns; or -1, and `error_code` is an errno value. The
 * socket resets on close, and the callee must still call socket_set_nodelay(). */
typedef void dial_done_fn(void *user, int fd, int error_code);

/* `on_done` runs once, possibly before this returns. *handle is set while the dial is pending, and
 * is nullptr again when on_done runs. */
void dial_start(struct event_base *base, const struct dial_params *params, dial_done_fn *on_done,
                void *user, struct dial **handle);

/* on_done will not run. Accepts nullptr. */
void dial_cancel(struct dial *dial);

/* True if `error_code` means that this process lacks descriptors or memory. */
bool dial_is_local_error(int error_code);
