#include "link/active_path.h"

/* The replay log holds this many round trips of the current throughput, so that it can increase. */
constexpr uint64_t REPLAY_ROUND_TRIPS = 4;

/* A burst is a power of two, and takes between BURST_MS / 2 and BURST_MS to transmit. */
constexpr uint32_t BURST_MS = 16;
constexpr size_t BURST_MIN = KIB(2);
constexpr size_t BURST_INITIAL = KIB(16);
constexpr size_t BURST_MAX = MIB(256);

/* A path's failure history is cleared once it has been active for this long. */
constexpr uint32_t FAILURE_HISTORY_RESET_MS = 60000;

/* Returns the bytes acknowledged in `ms`, as if the current tick were already over. Within a tick,
 * that is a lower bound. */
static uint64_t estimate_bytes_in(const struct active_path *active, const struct mux *mux,
                                  uint32_t ms)
{
    uint64_t acked_bytes = mux_get_state(mux)->acked - active->acked_at_tick;
    return acked_bytes * ms / link_get_tick_ms(active->path->settings);
}

static size_t get_replay_growth_target(const struct active_path *active, const struct mux *mux)
{
    const struct transport_properties *properties = active->path->properties;
    return (size_t)min(estimate_bytes_in(active, mux, properties->replay_growth_ms),
                       properties->replay_growth_max_bytes);
}

static void resize_replay(const struct active_path *active, struct mux *mux)
{
    struct transport *transport = active->path->transport;
    size_t capacity = transport->ops->fit_replay_capacity(transport, active->replay_target_bytes);
    mux_resize_replay_log(mux, capacity);
}

static size_t get_measured_burst(const struct active_path *active, const struct mux *mux)
{
    uint64_t limit = min(estimate_bytes_in(active, mux, BURST_MS), BURST_MAX);
    size_t burst_bytes = BURST_MIN;
    while (2 * burst_bytes <= limit)
        burst_bytes *= 2;
    return burst_bytes;
}

static void set_burst(struct active_path *active, struct mux *mux, size_t burst_bytes)
{
    struct transport *transport = active->path->transport;
    if (transport->ops->limit_burst == nullptr)
        burst_bytes = SIZE_MAX;
    else if (burst_bytes != active->burst_bytes)
        transport->ops->limit_burst(transport, burst_bytes);
    mux_limit_burst(mux, burst_bytes);
    active->burst_bytes = burst_bytes;

    uint64_t tick_ms = link_get_tick_ms(active->path->settings);
    active->speedup_offset = burst_bytes < BURST_MAX
                                 ? active->acked_at_tick + 2 * tick_ms * burst_bytes / BURST_MS
                                 : UINT64_MAX;
}

void active_path_switch(struct active_path *active, struct path *path, struct mux *mux)
{
    active->path = path;
    active->last_path = path;
    active->active_ms = 0;
    active->written_at_tick = 0;
    active->acked_at_tick = mux_get_state(mux)->acked;
    active->burst_bytes = 0;
    path->probation_left_ms = 0;
    mux_rewind_to_acked(mux);
    mux_set_short_round_trip(mux, path->properties->shares_memory);
    set_burst(active, mux, BURST_INITIAL);
    resize_replay(active, mux);
    path_send_ping(path);
}

void active_path_prepare_write(struct active_path *active, struct mux *mux)
{
    const struct mux_state *state = mux_get_state(mux);
    if (active->path == nullptr)
        return;
    if (state->acked >= active->speedup_offset)
        set_burst(active, mux, get_measured_burst(active, mux));

    bool should_grow = active_path_should_grow_replay(active, mux);
    active->replay_stalls = state->replay_stalls;
    if (should_grow)
        active->replay_target_bytes = get_replay_growth_target(active, mux);
    if (should_grow || active->may_fit_more)
        resize_replay(active, mux);
    active->may_fit_more = false;
}

bool active_path_should_grow_replay(const struct active_path *active, const struct mux *mux)
{
    return active->path != nullptr && active->replay_stalls != mux_get_state(mux)->replay_stalls &&
           get_replay_growth_target(active, mux) > active->replay_target_bytes;
}

/* The target covers the bandwidth-delay product, keeps earlier growth that the throughput still
 * requires, and otherwise decays by an eighth in each tick. */
static size_t compute_replay_target(const struct active_path *active, const struct mux *mux)
{
    size_t previous = active->replay_target_bytes;
    uint64_t in_flight =
        REPLAY_ROUND_TRIPS * estimate_bytes_in(active, mux, 1) * active->path->min_rtt_us / 1000;
    size_t required = min(previous, get_replay_growth_target(active, mux));
    size_t decayed = previous - previous / 8;
    return (size_t)min(max(in_flight, max(required, decayed)),
                       active->path->settings->replay_bytes);
}

void active_path_tick(struct active_path *active, struct mux *mux)
{
    const struct mux_state *state = mux_get_state(mux);
    /* The burst shrinks only if the network was the bottleneck for the whole tick. The peer may
     * leave less than MUX_ACK_BYTES unacknowledged, so a smaller backlog does not show that. */
    bool is_backlogged = active->written_at_tick >= state->acked + MUX_ACK_BYTES;
    size_t burst_bytes = is_backlogged ? get_measured_burst(active, mux) : active->burst_bytes;
    active->replay_target_bytes = compute_replay_target(active, mux);
    active->written_at_tick = state->written;
    active->acked_at_tick = state->acked;
    set_burst(active, mux, burst_bytes);
    active_path_advance_time(active, link_get_tick_ms(active->path->settings));
    resize_replay(active, mux);
}

void active_path_advance_time(struct active_path *active, uint32_t ms)
{
    active->active_ms = min(active->active_ms + ms, FAILURE_HISTORY_RESET_MS);
    if (active->active_ms == FAILURE_HISTORY_RESET_MS)
        active->path->history = (struct path_failure_history){};
}
