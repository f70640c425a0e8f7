/* peer/auth_state.h: the re-authentication state machine of one link. When the credentials of its
 * last handshake become invalid, or its TCP connection is lost, the link must complete another
 * handshake within REAUTH_GRACE_MS. Otherwise it is suspended: it accepts no new streams until a
 * handshake succeeds, and closes with its last stream. Call only from the link's worker. */
#pragma once
#include "base/string_util.h"
#include "link/link.h"
#include "peer/handshake/settings.h"

/* Together with the polling intervals and the default failover_timeout, this stays under 30 s. */
constexpr int REAUTH_GRACE_MS = 20000;

enum auth_phase {
    AUTH_VALID,
    AUTH_AWAITING_HANDSHAKE,
    AUTH_EXPIRED
};

/* Others may read `record` and `phase`. Must not move, since `link` borrows `reauth_reason`. */
struct auth_state {
    const struct peer_settings *settings;
    struct link *link;
    bool is_initiator;
    enum auth_phase phase;
    struct auth_record record;
    uint64_t next_action_ms; /* when to check `record`, or to request a handshake, next */
    uint64_t expiry_ms;      /* the end of the grace period */
    /* Until the deadline, a new grace period is shorter by `dormant_ms`. */
    uint64_t dormant_ms, dormant_deadline_ms;
    struct owned_string reauth_reason;
};

/* Borrows `settings` and `link`. */
void auth_state_init(struct auth_state *auth, const struct peer_settings *settings,
                     struct link *link, bool is_initiator, const struct auth_record *record);
void auth_state_deinit(struct auth_state *auth);

/* Returns to AUTH_VALID after a successful handshake that used the credentials in `record`. */
void auth_state_record_handshake(struct auth_state *auth, const struct auth_record *record);

/* Initiator only: the peer has requested a handshake. */
void auth_state_handle_reauth_request(struct auth_state *auth);

/* The link has had no tick for `dormant_ms`. Its credentials may have been invalid for that long,
 * so the time counts against a grace period that starts soon. */
void auth_state_record_dormancy(struct auth_state *auth, uint64_t dormant_ms);

/* Call with each tick of the link. While a handshake is needed, a responder requests it from the
 * peer once. For an initiator this returns true about every second, and the caller must dial. */
[[nodiscard]] bool auth_state_tick(struct auth_state *auth, uint64_t now_ms);
