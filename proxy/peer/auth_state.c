#include "peer/auth_state.h"

#include "base/clock.h"
#include "base/random.h"

constexpr uint64_t CHECK_INTERVAL_MS = 1000;
constexpr int RETRY_INTERVAL_MS = 1000;

/* One changed file invalidates all links at once, so their handshakes get random delays. */
constexpr int SPREAD_MS_PER_LINK = 10;
constexpr int SPREAD_MAX_MS = REAUTH_GRACE_MS / 2;

void auth_state_init(struct auth_state *auth, const struct peer_settings *settings,
                     struct link *link, bool is_initiator, const struct auth_record *record)
{
    *auth = (struct auth_state){
        .settings = settings, .link = link, .is_initiator = is_initiator, .record = *record};
}

void auth_state_deinit(struct auth_state *auth)
{
    owned_string_clear(&auth->reauth_reason);
}

void auth_state_record_handshake(struct auth_state *auth, const struct auth_record *record)
{
    if (auth->phase == AUTH_EXPIRED)
        link_suspend(auth->link, nullptr);
    auth->phase = AUTH_VALID;
    owned_string_clear(&auth->reauth_reason);
    auth->record = *record;
    auth->next_action_ms = auth->dormant_ms = 0;
}

static void begin_grace_period(struct auth_state *auth, uint64_t now_ms)
{
    uint64_t spread_ms = SPREAD_MS_PER_LINK * budget_get_used(auth->settings->links);
    uint64_t elapsed_ms = now_ms < auth->dormant_deadline_ms ? auth->dormant_ms : 0;
    uint32_t random_value = 0;
    random_fill_bytes(&random_value, sizeof random_value);
    auth->phase = AUTH_AWAITING_HANDSHAKE;
    auth->next_action_ms = now_ms + random_value % (min(spread_ms, SPREAD_MAX_MS - elapsed_ms) + 1);
    auth->expiry_ms = now_ms + REAUTH_GRACE_MS - elapsed_ms;
}

/* A connection that was lost during dormancy is detected only after failover_timeout. */
void auth_state_record_dormancy(struct auth_state *auth, uint64_t dormant_ms)
{
    uint64_t now_ms = clock_now_ms();
    auth->dormant_ms = min(dormant_ms, SPREAD_MAX_MS);
    auth->dormant_deadline_ms = now_ms + auth->settings->failover_ms + 2 * CHECK_INTERVAL_MS;
    if (auth->phase == AUTH_VALID)
        auth->next_action_ms = now_ms;
}

void auth_state_handle_reauth_request(struct auth_state *auth)
{
    if (auth->phase != AUTH_VALID)
        return;
    uint64_t now_ms = clock_now_ms();
    owned_string_set(&auth->reauth_reason, "the peer requests a new handshake");
    begin_grace_period(auth, now_ms);
    auth->next_action_ms = now_ms; /* the peer has already applied the random delay */
}

static void check_auth_record(struct auth_state *auth, uint64_t now_ms)
{
    struct error reason;
    auth->next_action_ms = now_ms + CHECK_INTERVAL_MS;
    if (!link_is_connected(auth->link))
        error_set(&reason, 0, "its TCP connection is lost");
    else if (credentials_evaluate_auth(auth->settings->credentials, &auth->record, &reason) ==
             CREDENTIALS_VALID)
        return;
    owned_string_set(&auth->reauth_reason, reason.text);
    begin_grace_period(auth, now_ms);
}

static void expire_auth(struct auth_state *auth)
{
    struct error reason;
    auth->phase = AUTH_EXPIRED;
    error_set(&reason, 0, "%s, and it has not authenticated again within %d s",
              owned_string_get(&auth->reauth_reason), REAUTH_GRACE_MS / 1000);
    owned_string_set(&auth->reauth_reason, reason.text);
    link_suspend(auth->link, owned_string_get(&auth->reauth_reason));
}

static void close_if_idle(struct auth_state *auth)
{
    if (mux_get_state(link_get_mux(auth->link))->stream_count == 0 &&
        link_check_drained(auth->link))
        link_close(auth->link, "%s", owned_string_get(&auth->reauth_reason));
}

bool auth_state_tick(struct auth_state *auth, uint64_t now_ms)
{
    if (auth->settings->credentials == nullptr || link_get_close_cause(auth->link) != nullptr)
        return false;
    if (auth->phase == AUTH_VALID && now_ms >= auth->next_action_ms)
        check_auth_record(auth, now_ms);
    else if (auth->phase == AUTH_AWAITING_HANDSHAKE && now_ms >= auth->expiry_ms)
        expire_auth(auth);
    else if (auth->phase == AUTH_EXPIRED)
        close_if_idle(auth);

    if (auth->phase == AUTH_VALID || now_ms < auth->next_action_ms)
        return false;
    auth->next_action_ms =
        auth->is_initiator ? now_ms + random_add_jitter(RETRY_INTERVAL_MS) : UINT64_MAX;
    link_request_reauth(auth->link);
    return auth->is_initiator;
}
