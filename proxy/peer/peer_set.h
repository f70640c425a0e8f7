/* peer/peer_set.h: the peers of one route, and load balancing among them. Sets share their sources
 * and one link per address. Call only from the route's worker. */
#pragma once
#include "balance/saved_targets.h"
#include "balance/sticky_state.h"
#include "peer/peer_manager.h"

struct peer_set;

/* The default is round robin with equal weights. */
struct peer_balance_config {
    enum balancer_policy policy;
    const uint32_t *weights; /* one for each endpoint, or nullptr */
    bool prefer_local;
    const char *service; /* a peer that reports it as unhealthy is picked only as a last resort */
    struct sticky_state *sticky_state; /* for BALANCER_STICKY */
};

/* Copies its arguments and starts to dial `endpoints`. `identity` is patterns for
 * identity_matches(), or nullptr. Returns nullptr when out of memory. */
struct peer_set *peer_set_new(struct peer_manager *manager, const struct endpoint *endpoints,
                              size_t count, const char *identity, void (*on_change)(void *user),
                              void *user);

/* Call before the first pick. Copies the weights, and borrows `service` and `sticky_state`. */
void peer_set_configure_balancer(struct peer_set *set, const struct peer_balance_config *config);

/* A link that no other set uses closes with its last stream. Accepts nullptr. */
void peer_set_free(struct peer_set *set);

/* Call while streams wait for a link. `on_change` runs once, when a link may have become usable,
 * and may free any set. Also refreshes DNS names, whose addresses may have changed, and raises the
 * priority of one queued dial. */
void peer_set_wait_for_link(struct peer_set *set);

/* Returns the mux of a usable link whose peer is not in `attempts`, and adds that peer; or nullptr.
 * The mux is valid until the event loop next runs. */
struct mux *peer_set_pick_mux(struct peer_set *set, struct balancer_attempts *attempts);

enum peer_host_match {
    PEER_HOST_FOUND,
    PEER_HOST_ABSENT,
    PEER_HOST_UNKNOWN, /* not found, but a name has never had an address */
    PEER_HOST_PENDING  /* not found so far, but the first lookup of a name has not finished */
};

constexpr size_t PEER_HOST_PEERS_MAX = 32;

/* The peers on one host, by IP address. */
struct peer_host {
    struct endpoint endpoints[PEER_HOST_PEERS_MAX];
    uint32_t weights[PEER_HOST_PEERS_MAX];
    size_t count;
    const char *identity; /* as for peer_set_new(); borrowed from the set */
};

/* Finds the peers that have the IP address of `address`, or had it until DNS omitted it. `out` is
 * valid for PEER_HOST_FOUND. */
enum peer_host_match peer_set_find_host(struct peer_set *set, const struct address *address,
                                        struct peer_host *out);

/* Copies the ejections of the peers that are also in `previous`, unless out of memory. Call after
 * peer_set_configure_balancer() and before the first pick. */
void peer_set_inherit_ejections(struct peer_set *set, const struct peer_set *previous);

/* For a hot restart. The first merges the ejections and the sticky peer into `saved`. The second
 * applies them, the ejections only if the service and `identity` are unchanged, and shows those in
 * `outliers`. Both do nothing when out of memory. */
void peer_set_save_targets(struct peer_set *set, struct saved_targets *saved);
void peer_set_restore_targets(struct peer_set *set, const struct saved_targets *saved,
                              struct outlier_stats *outliers);

struct peer_ejection_report {
    struct address address;
    char name[PEER_NAME_SIZE];
    struct ejection_sample sample;
    struct ejection_decision decision;
};

/* Records the `outcome` of a stream that was sent to peer `id` at `sent_ms`. Returns true and fills
 * `out` if the outcome is a fault or ends an ejection. */
[[nodiscard]] bool peer_set_record_outcome(struct peer_set *set, uint64_t id, enum outcome outcome,
                                           uint64_t sent_ms, struct peer_ejection_report *out);

/* Returns the timeout of a stream that waits for a link: `connect_timeout_ms`. While a connected
 * peer lacks only a transport, it is raised to LINK_SHORT_OUTAGE_MS and capped at resume_timeout.
 */
uint32_t peer_set_get_link_timeout_ms(const struct peer_set *set, uint32_t connect_timeout_ms);

/* True if every name is resolved, and dialer_is_unreachable() is true for every peer. */
bool peer_set_is_unreachable(const struct peer_set *set);

bool peer_set_has_link(const struct peer_set *set);

/* Also counts the streams of other routes on the links of `set`. */
bool peer_set_has_streams(const struct peer_set *set);

/* Sets `out` to the reason why no link is usable. */
void peer_set_format_failure(const struct peer_set *set, struct error *out);

/* Returns the patterns that the peer at `endpoint` must match, or nullptr to accept any peer.
 * `identity` is the route's peer_identity, or nullptr. The result points into an argument, or into
 * a thread-local buffer that the next call may overwrite. */
const char *peer_set_get_expected_identity(const struct peer_settings *settings,
                                           const char *identity, const struct endpoint *endpoint);
