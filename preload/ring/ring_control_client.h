/* preload/ring/ring_control_client.h: sends one request to a proxy's control socket and receives
 * the reply. The functions acquire no lock, and require a call guard. */
#pragma once
#include "common/ring_abi.h"

#include <sys/types.h>

/* Identifies a control socket. */
struct ring_control_target {
    enum ring_control_kind kind;
    uint16_t port;
    uid_t uid; /* of the proxy that replied on it */
};

struct ring_control_call {
    struct ring_control_target target;
    struct ring_request request; /* the caller sets all fields except `version` */
    int socket_fd;               /* passed to the proxy. If -1, the proxy must have `target.uid` */
    int timeout_ms;              /* 0 for the default, or -1 for none */

    unsigned instance_mask; /* a bit for each instance whose reply gave the result */

    /* Valid after RING_CONTROL_OK. To take ownership of a descriptor, replace it with -1. */
    struct ring_reply reply;
    int received_fds[RING_FD_COUNT];
    int control_fd;
};

/* If several proxies share a control socket name, the highest of their results applies. */
enum ring_control_result {
    RING_CONTROL_NO_PROXY,     /* no trusted proxy with this RING_VERSION is listening */
    RING_CONTROL_NOT_FOUND,    /* the proxy does not know the connection or destination */
    RING_CONTROL_NO_RESOURCES, /* out of descriptors, or the listen backlog is full */
    RING_CONTROL_TIMED_OUT,
    RING_CONTROL_OK
};

/* Tries each instance of `call->target`. Always call ring_control_close_call() next. */
enum ring_control_result ring_control_send_request(struct ring_control_call *call);
void ring_control_close_call(struct ring_control_call *call);

/* After a wait for the proxy expires, the proxy counts as paused for some seconds. A request with
 * the default timeout then fails at once, although an eviction is still sent. */
void ring_control_record_pause(void);
bool ring_control_is_proxy_paused(void);

/* Derives the control socket from the local port of `fd` if it was `accepted`, and otherwise from
 * its remote port. Returns false if `fd` has no such IP address. */
[[nodiscard]] bool ring_control_target_from_socket(int fd, bool accepted,
                                                   struct ring_control_target *out);
