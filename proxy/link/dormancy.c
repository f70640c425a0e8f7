/* link/dormancy.c: frees the memory of an idle link, and lets it skip ticks. */
#include "link/internal.h"

/* By this time an RDMA transport has deregistered the replay log. */
constexpr uint32_t IDLE_AFTER_MS = 3000;

/* A dormant link does not update its transports' load_bytes, so that must have decayed first. */
constexpr size_t DORMANT_LOAD_MAX_BYTES = KIB(1);

static uint64_t get_transferred_bytes(const struct mux_state *state)
{
    return state->written + state->received;
}

static bool is_idle(const struct link_idle *idle, const struct mux_state *state)
{
    return idle->idle_ms == IDLE_AFTER_MS &&
           idle->transferred_bytes == get_transferred_bytes(state) &&
           state->acked == state->written;
}

/* A transport that shares the log with the peer must be up, to pass the new mapping. */
static bool can_discard_replay(const struct path_set *set)
{
    path_set_for_each (path, set) {
        if (path->transport != nullptr && path->transport->min_referenced_offset != UINT64_MAX)
            return false;
        if (path->properties->shares_memory && path_is_connecting(path))
            return false;
    }
    return true;
}

static void discard_replay(struct link *link)
{
    if (!replay_memory_discard_pages(&link->replay))
        return;
    path_set_for_each (path, &link->path_set)
        if (path->state == PATH_UP && path->transport->ops->on_replay_discarded != nullptr)
            path->transport->ops->on_replay_discarded(path->transport);
}

void link_tick_idle(struct link *link)
{
    struct link_idle *idle = &link->idle;
    const struct mux_state *state = mux_get_state(link->mux);
    bool has_traffic = idle->transferred_bytes != get_transferred_bytes(state);
    idle->idle_ms =
        has_traffic ? 0 : min(idle->idle_ms + link_get_tick_ms(link->settings), IDLE_AFTER_MS);
    idle->transferred_bytes = get_transferred_bytes(state);
    if (!is_idle(idle, state))
        return;
    if (state->written != idle->written_at_discard && can_discard_replay(&link->path_set)) {
        idle->written_at_discard = state->written;
        discard_replay(link);
    }
    /* With open streams the heartbeats continue, and would fault the trimmed pages back in. */
    if (state->stream_count > 0)
        return;
    path_set_for_each (path, &link->path_set)
        if (path->state == PATH_UP && path->transport->ops->trim != nullptr)
            path->transport->ops->trim(path->transport);
}

bool link_can_be_dormant(const struct link *link)
{
    const struct mux_state *state = mux_get_state(link->mux);
    const struct path_set *set = &link->path_set;
    if (link->phase != LINK_PHASE_ACTIVE || !is_idle(&link->idle, state) ||
        state->stream_count > 0 || set->setup.load_bytes >= DORMANT_LOAD_MAX_BYTES)
        return false;
    path_set_for_each (path, set)
        if (path->state != PATH_DOWN && (!path_is_stable(path) || path->ping_sent_us != 0))
            return false;
    return set->control->state == PATH_UP;
}

void link_apply_missed_ticks(struct link *link, uint32_t tick_count)
{
    path_set_apply_missed_ticks(&link->path_set, tick_count);
    if (link->active.path != nullptr)
        active_path_advance_time(&link->active, tick_count * link_get_tick_ms(link->settings));
}

void link_send_keepalive(struct link *link)
{
    path_set_for_each (path, &link->path_set)
        path_send_keepalive(path);
    link_schedule_flush(link);
}
