/* link/link.c: creates, flushes, ticks and frees a link. */
#include "link/internal.h"

#include <assert.h>
#include <errno.h>
#include <stdlib.h>

/* A receive window shrinks if less than its size is consumed in this time. */
constexpr uint32_t WINDOW_IDLE_CHECK_MS = 2000;

static void on_mux_wake(void *user)
{
    link_schedule_flush(user);
}

static bool on_mux_open(void *user, const struct mux_open_params *open, struct mux_reset *refusal)
{
    struct link *link = user;
    if (link->suspend_cause == nullptr)
        return link->events->on_open(link->user, open, refusal);
    *refusal =
        (struct mux_reset){.reason = MUX_DENIED, .text = "the link's authentication has expired"};
    return false;
}

static void on_mux_drain(void *user)
{
    link_log(user, LOG_LEVEL_INFO, "the peer is draining");
}

static bool create_mux(struct link *link, struct error *err)
{
    static const struct mux_events events = {
        .on_wake = on_mux_wake, .on_open = on_mux_open, .on_drain = on_mux_drain};
    const struct link_settings *settings = link->settings;
    bool is_shared = false;
    path_set_for_each (path, &link->path_set)
        is_shared |= path->properties->shares_memory &&
                     transport_order_has(&link->path_set.order, path->kind);
    if (!replay_memory_map(&link->replay, settings->replay_bytes, is_shared, err))
        return false;
    link->mux = mux_new(&(struct mux_settings){
        .events = &events,
        .user = link,
        .is_initiator = link->is_initiator,
        .peer = link->peer,
        .features = link->features,
        .replay_memory = link->replay.memory,
        .replay_capacity = REPLAY_MEMORY_MIN,
        .max_window = settings->stream_window_bytes,
        .window_reserve = settings->window_reserve,
        .window_budget = settings->window_budget,
    });
    if (link->mux != nullptr)
        return true;
    replay_memory_unref(&link->replay);
    return error_set(err, ENOMEM, "cannot create a link");
}

struct link *link_new(const struct link_setup *setup, struct error *err)
{
    struct link *link = malloc(sizeof *link);
    struct peer_info *peer =
        peer_info_new(setup->peer_name, setup->peer_address, setup->peer_identity->names);
    if (link == nullptr || peer == nullptr) {
        peer_info_unref(peer);
        free(link);
        error_set(err, ENOMEM, "cannot create a link");
        return nullptr;
    }
    *link = (struct link){
        .settings = setup->settings,
        .events = setup->events,
        .user = setup->user,
        .phase =
            setup->is_initiator ? LINK_PHASE_AWAITING_BEST_PATH : LINK_PHASE_AWAITING_FIRST_PATH,
        .is_initiator = setup->is_initiator,
        .encrypt = setup->encrypt,
        .features = setup->settings->features & setup->peer_features,
        .peer = peer,
    };
    path_set_init(&link->path_set, setup->settings, setup->is_initiator, &setup->peer_transports,
                  setup->same_host, link->features);
    if (!create_mux(link, err)) {
        path_set_deinit(&link->path_set, nullptr);
        peer_info_unref(peer);
        free(link);
        return nullptr;
    }
    link->path_set.setup = link_get_transport_setup(link, nullptr);
    link->path_set.on_down = link_on_path_down;
    return link;
}

static struct error format_loss_error(const struct link *link)
{
    struct error cause;
    error_set(&cause, 0, "the link %s %s was lost: %s", link->is_initiator ? "to" : "from",
              link->peer->name, owned_string_get(&link->close_cause));
    return cause;
}

void link_reset_streams(struct link *link, size_t count)
{
    assert(link_is_closing(link));
    struct error cause = format_loss_error(link);
    mux_reset_streams(link->mux, count, cause.text);
}

void link_free(struct link *link)
{
    assert(link_is_closing(link));
    const char *close_cause = owned_string_get(&link->close_cause);
    bool has_streams = mux_get_state(link->mux)->stream_count > 0;
    link_log(link, has_streams ? LOG_LEVEL_WARNING : LOG_LEVEL_INFO, "ended: %s", close_cause);
    link->active.path = nullptr;
    if (link->phase == LINK_PHASE_CLOSING && !link->is_initiator &&
        (link->features & LINK_FEATURE_LAST_STREAM) != 0)
        path_set_send_last_stream(&link->path_set, mux_get_state(link->mux)->last_admitted_id);
    path_set_deinit(&link->path_set, link->phase == LINK_PHASE_CLOSING ? close_cause : nullptr);

    struct error cause = format_loss_error(link);
    mux_free(link->mux, cause.text);
    replay_memory_unref(&link->replay);
    peer_info_unref(link->peer);
    owned_string_clear(&link->close_cause);
    free(link);
}

void link_retire(struct link *link)
{
    link->is_retired = true;
    link->connection.reauth = LINK_REAUTH_NONE;
    link->counters = (struct link_counters){};
    link->stalls_reported = mux_get_state(link->mux)->window_stalls;
}

enum link_flush_result link_flush(struct link *link)
{
    if (link_is_closing(link))
        return LINK_CLOSED;
    mux_release_replay_log(link->mux, path_set_destroy_deferred_transports(&link->path_set));
    if (link->selection_pending)
        link_select_path(link);
    active_path_prepare_write(&link->active, link->mux);

    struct error err;
    enum mux_write_result result = mux_write_frames(link->mux, &err);
    /* Cleared only now: the frames just written are sent below, and need no further flush. */
    link->flush_pending = false;
    if (result == MUX_WRITE_FAILED)
        link_close(link, "%s", err.text);
    if (result == MUX_WRITE_MORE || link->selection_pending || link_is_closing(link) ||
        active_path_should_grow_replay(&link->active, link->mux))
        link_schedule_flush(link);

    if (link->phase == LINK_PHASE_AWAITING_BEST_PATH)
        return LINK_FLUSHED;
    path_set_for_each (path, &link->path_set)
        if (path->state == PATH_UP)
            link->counters.bytes_sent += path_flush(path, link->mux, path == link->active.path);
    return LINK_FLUSHED;
}

bool link_check_drained(struct link *link)
{
    const struct mux_state *state = mux_get_state(link->mux);
    /* Our last ack may have been lost with the connection. The responder cannot redial, so without
     * that ack or CLOSE it would wait for resume_timeout. */
    bool must_resume =
        link->is_initiator && link->active.path == nullptr && !link_is_connected(link);
    if (state->acked == state->written && state->draining == state->drained && !must_resume)
        return true;
    if (link->active.path != nullptr) {
        path_send_ping(link->active.path);
        link_schedule_flush(link);
    }
    /* A link that never had an active path has no stream data to lose. */
    return link->active.last_path == nullptr;
}

static void advance_timers(struct link *link, uint32_t tick_ms)
{
    link->age_ms = min(link->age_ms + tick_ms, (uint32_t)INT32_MAX);
    path_set_for_each (path, &link->path_set) {
        if (path->transport != nullptr && path->transport->has_partial_input) {
            path->transport->has_partial_input = false;
            link->silent_ms = path->silent_ms = 0;
        }
    }
    link->silent_ms += tick_ms;
    link->since_window_check_ms += tick_ms;
}

void link_tick(struct link *link)
{
    const struct mux_state *state = mux_get_state(link->mux);
    if (link_is_closing(link))
        return;
    advance_timers(link, link_get_tick_ms(link->settings));
    path_set_tick(&link->path_set, link->active.path, state->acked + state->received);
    link_tick_path_selection(link);
    if (link->since_window_check_ms >= WINDOW_IDLE_CHECK_MS) {
        link->since_window_check_ms = 0;
        mux_shrink_idle_windows(link->mux);
    }
    if (link->phase == LINK_PHASE_ACTIVE)
        link_tick_idle(link);
    link_schedule_flush(link);
    link_tick_outage(link);
}

struct mux *link_get_mux(const struct link *link)
{
    return link->mux;
}

const char *link_get_identity(const struct link *link)
{
    return link->peer->identity;
}

uint64_t link_get_features(const struct link *link)
{
    return link->features;
}
