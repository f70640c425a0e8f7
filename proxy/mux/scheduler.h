/* mux/scheduler.h: selects the stream that writes next, and how many bytes.
 *
 * There are two round-robin queues, interactive and bulk. Interactive streams have priority until
 * they have written as much as the last bulk frame, so each queue gets at least half of the link.
 */
#pragma once
#include "base/list.h"
#include "mux/replay_log.h"

/* Embedded in each stream. */
struct scheduler_entry {
    struct list node;
    uint32_t round_bytes; /* bytes of the current bulk quantum that it has written */
    uint16_t run_bytes;   /* bytes written since it last ran out of data; saturates */
    bool is_bulk;
};

enum scheduler_outcome {
    SCHEDULER_FINISHED,
    SCHEDULER_HAS_MORE,
    SCHEDULER_BUFFER_FULL /* it filled the whole buffer, and has more data */
};

struct scheduler {
    struct list interactive, bulk;
    int64_t interactive_credit_bytes; /* below 0, bulk goes first */
    bool has_short_round_trip;        /* see mux_set_short_round_trip() */
    size_t limited_bulk_bytes; /* bulk has the small limit in flight for this many more bytes */
    size_t burst_bytes;        /* upper bound of a pick's payload_max */
};

struct scheduler_pick {
    struct scheduler_entry *entry; /* nullptr if none may write */
    size_t payload_max;
    size_t frame_min; /* a smaller frame is not worth a system call: wait for an acknowledgement */
};

static inline bool scheduler_entry_is_queued(const struct scheduler_entry *entry)
{
    return !list_is_empty(&entry->node);
}

static inline bool scheduler_has_only_entry(const struct scheduler *scheduler,
                                            const struct scheduler_entry *entry)
{
    return scheduler_entry_is_queued(entry) && entry->node.next == entry->node.prev &&
           (list_is_empty(&scheduler->interactive) || list_is_empty(&scheduler->bulk));
}

static inline bool scheduler_is_idle(const struct scheduler *scheduler)
{
    return list_is_empty(&scheduler->interactive) && list_is_empty(&scheduler->bulk);
}

/* `entry` must not be queued. */
void scheduler_enqueue(struct scheduler *scheduler, struct scheduler_entry *entry);

/* Does not dequeue the entry. */
struct scheduler_pick scheduler_pick_next(const struct scheduler *scheduler,
                                          const struct replay_log *replay);

/* Records that `entry` wrote a frame of `len` bytes, or none if `len` is 0. May reclassify `entry`,
 * or queue it at the front. */
void scheduler_charge_entry(struct scheduler *scheduler, const struct replay_log *replay,
                            struct scheduler_entry *entry, size_t len,
                            enum scheduler_outcome outcome);
