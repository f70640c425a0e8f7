/* link/path_set.h: a link's paths in order of preference, and the offer/answer exchange that
 * connects them. path_selection.c chooses the active one. */
#pragma once
#include "crypto/aead.h"
#include "link/control_message.h"
#include "link/path.h"

/* Called just before `path` goes down, while it has its previous state and reason. `failed` is
 * false if the path is only released. Must not modify the set. */
typedef void path_set_down_fn(void *user, const struct path *path, const struct error *reason,
                              bool failed);

/* Must not be moved after path_set_init(). */
struct path_set {
    const struct link_settings *settings;
    struct transport_order order; /* the negotiated transports, which may carry payload */
    struct path paths[TRANSPORT_PATH_COUNT];
    struct path *control; /* the control connection's path, even if it is not in `order` */
    /* The control connection after its failover_timeout, until another replaces it; or nullptr. It
     * carries no payload, but stays open: like a direct connection, it then gets a reset if the
     * peer exits, and causes none at a peer that is running. */
    struct transport *silent_connection;
    uint32_t last_attempt;
    struct transport_setup setup; /* for new transports; each tick updates its load_bytes */
    uint64_t transferred_at_tick;
    struct exporter_secret secret;
    path_set_down_fn *on_down; /* called with setup.user */
};

#define path_set_for_each(path, set)                                                               \
    for (auto(path) = (set)->paths; (path) < (set)->paths + TRANSPORT_PATH_COUNT; (path)++)

/* Negotiates the order: the initiator's list, without the transports that either side cannot use,
 * and with each substitute after its primary. The caller then sets `setup` and `on_down`. */
void path_set_init(struct path_set *set, const struct link_settings *settings, bool is_initiator,
                   const struct transport_order *peer_transports, bool same_host,
                   uint64_t features);

/* Responder: sends LAST_STREAM. path_set_deinit() must follow. */
void path_set_send_last_stream(struct path_set *set, uint64_t stream_id);

/* Destroys any silent_connection. Must not be called from its callback. */
void path_set_close_silent_connection(struct path_set *set);

/* Sends CLOSE unless `close_cause` is nullptr, and destroys all transports. Must not be called from
 * their callbacks. */
void path_set_deinit(struct path_set *set, const char *close_cause);

/* Takes ownership of `transport` as the control connection. Copies `secret`, which may be nullptr,
 * for later attempts. */
void path_set_attach_connection(struct path_set *set, struct transport *transport,
                                const struct exporter_secret *secret);

/* Sends a control message without a body, if there is a control connection. */
void path_set_send_notice(struct path_set *set, enum control_type type);

/* Sends the OFFER or ANSWER for `path`. */
void path_set_send_params(struct path_set *set, struct path *path, struct cursor params);

/* Initiator: offers each path whose backoff has expired, unless a better one is stable or on its
 * first attempt. An offer needs the control connection, so paths that rank below it are connected
 * in advance. */
void path_set_send_offers(struct path_set *set);

/* Handles OFFER, ANSWER, DOWN and RELEASE, and ignores other types. Returns false on a protocol
 * violation. */
[[nodiscard]] bool path_set_handle_message(struct path_set *set,
                                           const struct control_message *message,
                                           struct error *err);

/* Closes `path` after a failure, and sends `reason` to the peer. */
void path_set_fail_path(struct path_set *set, struct path *path, const struct error *reason);

/* Closes `path` for lack of local resources, and sends `reason` to the peer. */
void path_set_release_path(struct path_set *set, struct path *path, const struct error *reason);

/* Initiator: closes the paths that rank below `active`, which would only pin memory. */
void path_set_release_lower_ranked(struct path_set *set, const struct path *active);

/* Destroys the closed transports, and returns the lowest min_referenced_offset of the others. */
uint64_t path_set_destroy_deferred_transports(struct path_set *set);

/* Sends heartbeats, and fails the paths that have timed out. `active` may be nullptr.
 * `transferred_bytes` is the link's total in both directions. */
void path_set_tick(struct path_set *set, const struct path *active, uint64_t transferred_bytes);

/* See link_apply_missed_ticks(). */
void path_set_apply_missed_ticks(struct path_set *set, uint32_t tick_count);

/* Returns the best stable path, else the best path on probation, else nullptr. */
struct path *path_set_find_best(struct path_set *set);

/* Whether the best path that is not down is still connecting. */
bool path_set_expects_better(const struct path_set *set);

/* Returns the index of `path` in set->order, which must contain it. */
size_t path_set_get_rank(const struct path_set *set, const struct path *path);

/* Writes to `out` why the paths that rank above `active` are not used; all paths if `active` is
 * nullptr. Writes an empty string if there is nothing to report. */
void path_set_format_reason(const struct path_set *set, const struct path *active, char *out,
                            size_t size);
