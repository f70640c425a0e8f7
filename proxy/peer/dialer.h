/* peer/dialer.h: maintains a link to one address. It dials, resumes the link after a disconnect,
 * and creates a new link when that is impossible. Call only from its worker. */
#pragma once
#include "base/hash.h"
#include "base/string_util.h"
#include "peer/dial_queue.h"
#include "peer/link_runner.h"

/* A peer counts as unreachable once connect() has been pending for this long, and the balancer
 * waits this long for a peer that is connecting. The kernel retransmits a lost SYN after 1 s. */
constexpr int DIALER_CONNECT_GRACE_MS = 1200;

/* The result of the dials so far. */
enum peer_reachability {
    PEER_NO_FAILURE,
    PEER_UNREACHABLE, /* a route may use its fallback */
    PEER_REFUSING     /* a proxy is there, so no route may */
};

/* The state that the dialers of one worker share; see dialer_set.h. Must not move. */
struct dialer_set {
    struct link_runner_set *runner_set;
    struct list all, pending_ticks;
    struct hash_table by_address;
    struct dial_queue queue;
    uint64_t last_id;
    uint64_t disconnect_sequence; /* incremented when a peer starts to drain or a link closes */
    uint64_t locality_version;    /* incremented when any dialer's `is_local` changes */
    bool is_stopped;
};

/* Others may read it, increment `hide_count` and raise the priority of `request`. */
struct dialer {
    struct list node, tick_node;
    struct hash_node address_node;
    struct dialer_set *set;
    uint64_t id; /* increasing, and unique within `set` */
    struct address address;
    char *identity; /* patterns for identity_matches(), or nullptr */
    unsigned ref_count;
    unsigned hide_count;          /* the next report omits it if this equals ref_count */
    bool is_local;                /* the latest link was to a peer on this host */
    uint64_t disconnect_sequence; /* the set's value after this dialer's latest disconnect, or 0 */

    /* The current link. */
    struct link_runner *runner; /* or nullptr */
    uint64_t serial;            /* identifies it in reports */
    bool has_counted_drain;
    struct link_counters counters; /* the sum over the previous links */
    struct owned_string peer_name; /* of the previous link */

    /* The next dial waits for `redial_timer`, then in the set's queue, then for `handshake`. */
    struct event *redial_timer;
    struct dial_request request;
    struct handshake *handshake; /* or nullptr */
    struct handshake_permit permit;
    unsigned failure_count, denial_count; /* consecutive */
    enum peer_reachability reachability;
    uint64_t dial_started_ms, grace_deadline_ms;
    struct owned_string reason; /* why the last dial failed or the last link closed */

    /* After the peer's hot restart, this one links to the new process while `runner` serves. */
    struct dialer *successor_dialer; /* a reference, or nullptr */
    bool is_successor_dialer;        /* dialer_acquire() never returns it */
};

/* After the last reference is dropped, the link closes once it has no streams. */
void dialer_unref(struct dialer *dialer);

/* Returns the current link, or nullptr. It is valid until the event loop next runs. */
static inline struct link *dialer_get_link(const struct dialer *dialer)
{
    return dialer->runner != nullptr ? dialer->runner->link : nullptr;
}

/* Returns the number of streams on the current link. */
size_t dialer_count_streams(const struct dialer *dialer);

bool dialer_has_had_link(const struct dialer *dialer);

/* True from a refusal until a link is created or a dial finds no listener. */
bool dialer_is_refused(const struct dialer *dialer);

/* True if the peer is down, or drains with no successor, and has not refused the link. */
bool dialer_is_unreachable(const struct dialer *dialer);

/* True for DIALER_CONNECT_GRACE_MS after it starts to create or resume a link, unless that fails.
 */
bool dialer_is_in_connect_grace(const struct dialer *dialer);

void dialer_fill_report(const struct dialer *dialer, struct link_report *out);

/* The functions below are for dialer_set.c. */

/* Returns a dialer with one reference that is in `set` under `hash`, or nullptr when out of memory.
 * Copies `address` and `identity`. */
struct dialer *dialer_new(struct dialer_set *set, const struct address *address,
                          const char *identity, uint64_t hash);

/* Frees `dialer` if it has no reference, link or successor_dialer. */
void dialer_free_if_unused(struct dialer *dialer);

dial_start_fn dialer_start_dial;
void dialer_cancel_dial(struct dialer *dialer);

/* Closes an unused link, and moves to the peer's successor. It may free `dialer` and its
 * successor_dialer, but no other. */
void dialer_tick(struct dialer *dialer);
