/* The fault simulator: two real links, with fake applications and transports, on a virtual clock.
 */
#pragma once
#include "link/link.h"
#include "support/check.h"
#include "support/prng.h"

#include <inttypes.h>

constexpr int SIM_STEP_MS = 10;
constexpr int SIM_STREAMS = 24;
constexpr int SIM_RESUME_MAX_MS = 40000;
constexpr int SIM_PROBATION_MS = 8000;
constexpr size_t SIM_REPLAY_MAX = KIB(768);

#define sim_require(sim, condition)                                                                \
    do {                                                                                           \
        if (!(condition))                                                                          \
            fail_msg("SIM_FIRST_SEED=%" PRIu64 ", at time %" PRIu64 ": %s", (sim)->seed,           \
                     (sim)->now, #condition);                                                      \
    } while (0)

/* One node's transport, and its outgoing messages that are in flight. */
struct sim_transport {
    struct transport transport;
    struct sim_channel *channel;
    struct sim_node *node;
    bool live;         /* created, and not yet destroyed */
    bool is_validated; /* the link may send on it */
    bool in_callback;
    bool fails_next_send;
    uint64_t last_input_ms; /* in its node's ticked_ms */
    uint64_t last_fit_ms;   /* of the last fit_replay_capacity call */
    struct list messages;
    uint64_t last_delivery_time;
    size_t bytes, byte_limit, replay_capacity;
};

/* One attempt of one transport. As in the real ones, tcp copies the payload, shm reads the replay
 * log on delivery, and rdma does so too but keeps min_referenced_offset until then. */
struct sim_channel {
    struct list list_node;
    enum transport_kind kind;
    uint32_t attempt;
    bool is_cut; /* it silently drops all further messages */
    struct sim_transport endpoints[2];
};

/* The state of the network under all channels of one kind. */
enum sim_fabric_state {
    FABRIC_UP,
    FABRIC_SILENT, /* messages are delayed until it is up again */
    FABRIC_DOWN    /* likewise, and new attempts fail with an error */
};

struct sim_driver {
    struct transport_driver driver;
    struct sim_node *node;
    enum transport_kind kind;
};

/* A link and its owner. */
struct sim_node {
    struct sim *sim;
    struct link_settings settings;
    struct sim_driver drivers[TRANSPORT_KIND_COUNT];
    struct budget window_reserve, window_budget;
    struct link *link; /* nullptr once it is freed */
    struct mux *mux;
    bool needs_flush, allows_dormancy, is_dormant;
    uint32_t missed_ticks; /* in the current dormant period */
    uint64_t ticked_ms, last_input_ms;
    uint32_t last_attempt;
    struct link_report last_report; /* accepted when the link is freed */
    char close_cause[ERROR_TEXT_SIZE];
};

/* One end of one stream. It sends `header_bytes` of headers, then `total` of data. */
struct sim_stream_end {
    struct mux_stream stream;
    struct sim_stream *pair;
    struct sim_node *node;
    uint64_t pattern_seed;
    size_t header_bytes, headers_sent, headers_received;
    size_t total, available, sent, received, buffered_bytes;
    bool open, started, sent_fin, received_fin, stalled;
};

struct sim_stream {
    struct sim_stream_end ends[2]; /* the initiator's first */
    struct mux_retry retry;
    unsigned refusals;
    bool needs_link, aborted;
    bool is_admitted;        /* the responder has the current attempt */
    bool is_refused_by_stop; /* it may be retried on another link */
};

enum fault_mode {
    FAULTS_NONE,
    FAULTS_EXCEPT_TCP,  /* the TCP fabric stays up, and its connections fail only one at a time */
    FAULTS_EXCEPT_BEST, /* the link is on its best transport, and only the others fail */
    FAULTS_ALL
};

struct sim {
    uint64_t seed, now; /* in steps */
    struct prng prng;
    struct sim_node nodes[2]; /* the initiator first */
    struct sim_stream streams[SIM_STREAMS];
    size_t stream_count, max_window;
    bool apps_cooperate; /* the applications no longer stall or abort */
    bool apps_paused;    /* the applications neither write nor accept */
    bool ticks_disabled; /* so that no tick masks a lost wakeup */
    bool may_close;      /* a link that closes does not fail the test */

    struct transport_order order; /* the expected result of the negotiation */
    enum fault_mode fault_mode;
    enum sim_fabric_state fabrics[TRANSPORT_KIND_COUNT];
    struct list channels; /* the oldest first */
    size_t delay_max;
    uint64_t redial_at; /* 0 if no redial is scheduled */
    bool port_closed;
};

static inline bool sim_has_both_links(const struct sim *sim)
{
    return sim->nodes[0].link != nullptr && sim->nodes[1].link != nullptr;
}

/* node.c */
void nodes_start(struct sim *sim);
/* Redials, ticks and flushes. */
void nodes_run_step(struct sim *sim);
/* Closes and frees the node's link, if it has one. */
void node_stop(struct sim_node *node, const char *cause);
bool nodes_use_transport(const struct sim *sim, enum transport_kind kind);

/* network.c */
void network_add_drivers(struct sim_node *node);
/* Adds a TCP connection, which a node sees only after network_attach_endpoint(). */
struct sim_channel *network_add_tcp_channel(struct sim *sim);
struct transport *network_attach_endpoint(struct sim_channel *channel, struct sim_node *node,
                                          const struct transport_setup *setup);
/* Delivers the messages whose time has come. Returns false if none remains in flight. */
bool network_deliver(struct sim *sim);
/* Returns the newest channel of `kind` if both of its endpoints work, and otherwise nullptr. */
struct sim_channel *network_find_channel(const struct sim *sim, enum transport_kind kind);
void network_fail_endpoint(struct sim_transport *endpoint, enum transport_failure failure);
/* Drops the messages that still refer to the replay log of the node's freed link. */
void network_drop_node_messages(struct sim_node *node);
/* A keepalive restarts the timeout of shm without pinging it. */
void network_reset_shm_silence(struct sim_node *node);
void network_stop(struct sim *sim);

/* fault_injection.c */
void faults_inject(struct sim *sim);
/* Whether `channel` is cut during the message that it is about to deliver. */
bool faults_should_cut_channel(struct sim *sim, const struct sim_channel *channel);
/* Brings all fabrics up and stops injecting faults. A channel that was cut stays cut. */
void faults_clear(struct sim *sim);

/* streams.c */
bool streams_on_open(void *user, const struct mux_open_params *open, struct mux_reset *refusal);
void streams_add(struct sim *sim);
/* Adds a stream that is never refused, and opens it at once. For use with sim.apps_paused. */
void streams_add_idle(struct sim *sim);
/* Returns false if neither application had any work. */
bool streams_run_step(struct sim *sim, struct sim_stream *pair);
/* Call once the initiator has the CLOSE of a responder that stopped. */
void streams_check_retries_after_stop(const struct sim *sim);
void streams_check_credit(const struct sim *sim);
