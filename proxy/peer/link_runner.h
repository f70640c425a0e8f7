/* peer/link_runner.h: connects one link, which has no I/O or clock, to a worker's event loop. The
 * runner flushes and ticks the link, attaches its TCP connections, counts it against max_links and
 * validates resumes. Call only from that worker. */
#pragma once
#include "peer/auth_state.h"
#include "peer/client_address.h"
#include "peer/handshake/handshake.h"
#include "peer/health_publisher.h"

/* As mux_events.on_open. `identity` is the peer's authenticated names. */
typedef bool link_runner_open_fn(void *user, struct mux *mux, const char *identity,
                                 const struct caller *caller, const struct mux_open_params *open,
                                 struct mux_reset *refusal);

/* Every pointer is borrowed. */
struct link_runner_set_setup {
    struct loop *loop;
    const struct peer_settings *settings;
    unsigned worker;
    struct transport_driver *const *drivers; /* indexed by kind; nullptr for tcp */
    struct loop_task *on_change;             /* deferred when a link may have become usable */
    link_runner_open_fn *on_open;
    void *user;
};

/* The runners of one worker. Others may read it. Must not move. */
struct link_runner_set {
    struct link_runner_set_setup setup;
    struct link_settings link_settings;
    struct list all, active, pending_ticks;
    struct list dormant[LINK_DORMANT_TICKS_MAX]; /* a timer wheel: each tick wakes one slot */
    uint64_t tick_count;
    struct loop_task tick_task;
    uint64_t last_serial;
    bool is_replaced; /* see link_runner_set_enter_replaced_state() */
};

/* Only an initiator has these. */
struct link_runner_events {
    void (*on_disconnect)(void *user);
    /* The link must be resumed on a new connection, while the current one remains in use. */
    void (*on_reauth_needed)(void *user);
    /* The link has had a tick. A dormant link has none, and its state does not change. */
    void (*on_tick)(void *user);
    /* The link is still readable. Afterwards the runner is freed and its streams are reset. */
    void (*on_closed)(void *user);
};

enum link_runner_role {
    RUNNER_RESPONDER,
    RUNNER_INITIATOR,
    RUNNER_RETIRED /* a previous initiator, which only finishes its streams */
};

/* Its owner may read it, and may set `user`, `generation`, `permit` and `health_subscriber`. */
struct link_runner {
    struct list node, tick_node;
    struct list activity_node;  /* in the set's `active` list or in a `dormant` slot */
    uint64_t first_missed_tick; /* 0 unless it is dormant */
    struct link_runner_set *set;
    struct link *link;
    struct loop_task flush_task;
    /* Background tasks, since thousands of links may close or drain at once. */
    struct loop_task destroy_task, drain_task;
    enum link_runner_role role;
    const struct link_runner_events *events; /* only used in RUNNER_INITIATOR */
    void *user;
    uint64_t serial;
    struct peer_id id, peer_incarnation;
    uint32_t generation, peer_worker; /* as in struct hello, for the latest resume */
    uint32_t replaced_for_ms;
    struct handshake_permit permit; /* released once the link's transports are set up */
    uint64_t setup_started_ms;
    struct auth_state auth;
    struct client_origin origin;
    struct health_subscriber health_subscriber;
};

void link_runner_set_init(struct link_runner_set *set, const struct link_runner_set_setup *setup);

/* Call every link_get_tick_ms(). */
void link_runner_set_tick(struct link_runner_set *set);

/* Closes and frees every link. Do not call from a link's callback. */
void link_runner_set_stop(struct link_runner_set *set);

/* Tells the peers of all incoming links to open no more streams. */
void link_runner_set_drain(struct link_runner_set *set);

/* A successor process now owns our peer port. Each current or later incoming link serves until its
 * peer has moved to the successor, and closes with its last stream. */
void link_runner_set_enter_replaced_state(struct link_runner_set *set);

/* Returns true if link_check_drained() is true for every link. In the replaced state, also requires
 * that no incoming link remains. */
bool link_runner_set_check_drained(struct link_runner_set *set);

/* Appends a struct link_report for each link that has no dialer: incoming or retired. */
void link_runner_set_append_reports(const struct link_runner_set *set, struct buffer *reports);

/* Returns false and sets `err` if max_links is reached. */
[[nodiscard]] bool link_runner_set_can_add_link(const struct link_runner_set *set,
                                                struct error *err);

/* Returns the incoming link that `peer` may resume, or nullptr. */
struct link_runner *link_runner_set_find_resumable(const struct link_runner_set *set,
                                                   const struct handshake_result *peer);

/* Creates a link to `peer`, with no connection yet. `events` is nullptr for a responder. The runner
 * frees itself when the link closes. Returns nullptr and sets `err` on failure. */
struct link_runner *link_runner_new(struct link_runner_set *set,
                                    const struct handshake_result *peer,
                                    const struct link_runner_events *events, void *user,
                                    struct error *err);

/* True if `peer` is the process that created the link, and neither side's names have changed. */
bool link_runner_matches_peer(const struct link_runner *runner,
                              const struct handshake_result *peer);

/* Makes the socket of `handshake` the link's TCP connection. Closes the link on failure. */
void link_runner_attach_connection(struct link_runner *runner, struct handshake *handshake);

/* Initiator: the link is never resumed, and closes with its last stream. No event follows, and the
 * caller must open no more streams on it. */
void link_runner_retire(struct link_runner *runner);

/* Responder: fills `out` with the hello that link_runner_accept_connection() sends. */
void link_runner_fill_response(const struct link_runner *runner, struct hello *out);

/* Responder: sends an accepting hello, then calls link_runner_attach_connection(). */
void link_runner_accept_connection(struct link_runner *runner, struct handshake *handshake);
