/* link/report.h: a snapshot of a link for status pages and metrics. It may be passed between
 * threads. */
#pragma once
#include "crypto/identity.h"
#include "mux/peer_info.h"
#include "transport/transport.h"

enum link_state {
    LINK_CONNECTING,
    LINK_UP,
    LINK_RESUMING,
    LINK_DRAINING
};

/* On the initiator these accumulate across successive links to one peer. */
struct link_counters {
    uint64_t bytes_sent, bytes_received;
    uint64_t failovers; /* the active path failed */
    uint64_t returns;   /* the link switched to a path that ranks at least as high as the last */
    uint64_t resumes;   /* the TCP connection was replaced */
    struct transport_counters transport;
};

struct link_report {
    char peer[PEER_NAME_SIZE];       /* from its hello; empty until then */
    char address[PEER_ADDRESS_SIZE]; /* the remote address of the control connection */
    struct identity identity;
    uint64_t serial; /* unique within one direction of one worker */
    unsigned worker;
    enum link_state state;
    enum transport_kind transport;
    struct transport_device_report device; /* zero unless the transport uses a device */
    bool is_initiator, has_transport, encrypted;
    bool datagrams;                   /* on rdma, over UD instead of RC */
    char reason[2 * ERROR_TEXT_SIZE]; /* why it is not on its best transport; or empty */
    unsigned consecutive_failures;    /* of the best negotiated transport */
    size_t stream_count;
    size_t unhealthy_service_count; /* as reported by the peer */
    uint64_t rtt_us;                /* 0 until measured */
    struct link_counters counters;
};

const char *link_state_get_name(enum link_state state);

/* Returns "connected" or "datagram"; or nullptr unless the link is on rdma. */
const char *link_report_get_queue_pair_name(const struct link_report *report);

void link_counters_add(struct link_counters *sum, const struct link_counters *more);
