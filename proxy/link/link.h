/* link/link.h: the session between one worker and one peer: a mux that survives the failure of any
 * transport. A link has no socket and no clock: its owner supplies TCP connections, and calls
 * link_tick() and link_flush(). Call only from that worker.
 *
 * The TCP connection is the link's control connection: it carries the control messages that set up
 * the other transports, and can also carry payload. */
#pragma once
#include "crypto/aead.h"
#include "link/report.h"
#include "link/settings.h"
#include "mux/mux.h"

struct link;

/* No callback may free the link. */
struct link_events {
    /* Requests one link_flush() at the end of the loop iteration. */
    void (*on_wake)(void *user);
    /* link_is_usable() may have changed. */
    void (*on_change)(void *user);
    /* The control connection closed. The initiator should redial. */
    void (*on_disconnect)(void *user);
    /* Initiator: the peer requests a new control connection, to authenticate again. */
    void (*on_reauth_request)(void *user);
    /* See mux_events.on_open. */
    bool (*on_open)(void *user, const struct mux_open_params *open, struct mux_reset *refusal);
};

/* The result of the first handshake. `settings`, `events` and `user` are borrowed for the lifetime
 * of the link; everything else is copied. */
struct link_setup {
    const struct link_settings *settings;
    const struct link_events *events;
    void *user;
    bool is_initiator;
    bool encrypt; /* requires a secret for every control connection */
    bool same_host;
    const char *peer_name, *peer_address;
    const struct identity *peer_identity;
    struct transport_order peer_transports;
    uint64_t peer_features;
};

enum link_flush_result {
    LINK_FLUSHED,
    LINK_CLOSED /* only link_reset_streams(), link_free() and the getters may follow */
};

/* Returns a link without a control connection, or nullptr on failure. */
struct link *link_new(const struct link_setup *setup, struct error *err);

/* Records the cause, unless one is set already. The next link_flush() returns LINK_CLOSED. */
PRINTF_LIKE(2, 3) void link_close(struct link *link, const char *format, ...);

/* Sends CLOSE and resets all streams; on_wake may still run. The link must be closed. Must not be
 * called from a callback of the link, its transports or its streams. */
void link_free(struct link *link);

/* Resets up to `count` streams, to spread the work of link_free(), whose preconditions it shares.
 */
void link_reset_streams(struct link *link, size_t count);

/* Selects a path if necessary, has the streams write, and sends. Must not be called from a
 * callback. */
[[nodiscard]] enum link_flush_result link_flush(struct link *link);

/* Call every link_get_tick_ms(), unless the link is dormant. May run the streams' on_reset. */
void link_tick(struct link *link);

/* Returns true if closing the link now would lose no data. Otherwise requests an acknowledgement.
 */
bool link_check_drained(struct link *link);

/* Refuses new streams until it is called with nullptr; open streams continue. Borrows `cause`. */
void link_suspend(struct link *link, const char *cause);

/* Initiator: marks the link as replaced by another, and zeroes the counters that the other
 * inherits. */
void link_retire(struct link *link);

/* The control connection */

/* Returns the setup for a new control connection. `secret` is nullptr without credentials. */
struct transport_setup link_get_transport_setup(struct link *link,
                                                const struct exporter_secret *secret);

/* Takes ownership of `transport`, which replaces any previous control connection. Copies
 * `peer_address` and `secret`, which must be the one that `transport` was created with. */
void link_attach_connection(struct link *link, struct transport *transport,
                            const struct exporter_secret *secret, const char *peer_address);

/* Initiator: records that a redial failed; `port_closed` if the connection was refused. */
void link_record_redial_failure(struct link *link, bool port_closed);

/* Sends REAUTH. The responder thereby requests a new control connection; the initiator announces
 * that it is about to dial one. The replacement of the current connection then counts as no
 * failure. */
void link_request_reauth(struct link *link);

/* Responder: sends REPLACED, now and on each later control connection, which tells the peer that a
 * new link to this address would reach a successor process. */
void link_announce_successor(struct link *link);

/* Whether REPLACED was sent or received. */
bool link_has_successor(const struct link *link);

/* Whether the link has a control connection. */
bool link_is_connected(const struct link *link);

/* How long the current control connection has been up; saturates at 10 s. */
uint32_t link_get_connected_ms(const struct link *link);

/* Dormancy */

/* Call after a flush. If it returns true, the link is idle and the owner may skip ticks: until a
 * flush after which it returns false, and for at most link_get_dormant_ticks(). The link's timeouts
 * do not advance while it is dormant. */
bool link_can_be_dormant(const struct link *link);

/* Ends a dormant period in which `tick_count` ticks were skipped. */
void link_apply_missed_ticks(struct link *link, uint32_t tick_count);

/* Call after a dormant period of full length. Pings the peer, and retries the paths that are down.
 */
void link_send_keepalive(struct link *link);

/* Getters */

struct mux *link_get_mux(const struct link *link);

/* Returns the peer's identity.names. */
const char *link_get_identity(const struct link *link);

/* Returns the feature bits that both hellos set. */
uint64_t link_get_features(const struct link *link);

/* Returns nullptr unless the link is closed. */
const char *link_get_close_cause(const struct link *link);

/* Whether a stream may be opened. */
bool link_is_usable(const struct link *link);

/* Whether the control connection is up, but no path can carry payload. */
bool link_lacks_data_path(const struct link *link);

/* Whether the link has had no input, or no path, for more than link_get_short_outage_ms(). */
bool link_is_in_long_outage(const struct link *link);

/* Whether a transport is connecting. The control connection counts only before the first active
 * path. */
bool link_is_setting_up(const struct link *link);

/* Leaves out->worker and out->serial zero. */
void link_fill_report(const struct link *link, struct link_report *out);
