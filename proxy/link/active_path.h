/* link/active_path.h: the path that a link sends on, and two sizes that follow its throughput.
 *
 * The replay log's capacity bounds the bytes in flight, so it must cover the bandwidth-delay
 * product. The burst is how much the link passes to the transport at a time. A small request cannot
 * overtake those bytes, so a burst is only a few milliseconds of throughput. It does not bound the
 * bytes in flight: a wrong estimate costs system calls or latency, never throughput. */
#pragma once
#include "link/path.h"

/* Zero-initialize it. */
struct active_path {
    struct path *path;            /* nullptr while no path is active */
    const struct path *last_path; /* `path` or its predecessor; nullptr before the first switch */
    uint32_t active_ms;           /* since the last switch; saturates */
    uint64_t written_at_tick, acked_at_tick;

    size_t replay_target_bytes;
    uint64_t replay_stalls; /* mux_state.replay_stalls before the last write */
    bool may_fit_more;      /* set on on_writable: the transport may have registered more memory */

    size_t burst_bytes;
    uint64_t speedup_offset; /* the burst grows if this offset is acked before the next tick */
};

/* Makes `path` active, and retransmits all unacknowledged bytes on it. */
void active_path_switch(struct active_path *active, struct path *path, struct mux *mux);

/* Call before mux_write_frames(). Grows the burst and the replay log between ticks. */
void active_path_prepare_write(struct active_path *active, struct mux *mux);

/* Whether the last write filled a replay log that active_path_prepare_write() would enlarge. */
bool active_path_should_grow_replay(const struct active_path *active, const struct mux *mux);

/* Fits both sizes to the throughput of the last tick. Requires active->path. */
void active_path_tick(struct active_path *active, struct mux *mux);

/* Adds `ms` to active_ms, as a tick does. Requires active->path. */
void active_path_advance_time(struct active_path *active, uint32_t ms);
