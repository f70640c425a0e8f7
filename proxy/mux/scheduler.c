#include "mux/scheduler.h"

constexpr size_t INTERACTIVE_QUANTUM = KIB(16);
constexpr size_t BULK_QUANTUM = KIB(512);

/* A stream that writes more than this without running out of data is classified as bulk. */
constexpr size_t INTERACTIVE_RUN_MAX = KIB(8) + 64;

constexpr size_t INTERACTIVE_FRAME_MIN = 512;
constexpr size_t BULK_FRAME_MIN = KIB(16);

/* Bytes of the replay log that only interactive streams may use. */
constexpr size_t INTERACTIVE_RESERVE = KIB(16);

/* A small message waits behind all bulk data in flight. Where the round trip is short, bulk may
 * therefore fill only this much of the replay log, until it has written LIMITED_BULK_RUN bytes with
 * no small message in between. */
constexpr size_t LIMITED_BULK_CAPACITY = KIB(128);
constexpr size_t LIMITED_BULK_RUN = MIB(4);

void scheduler_enqueue(struct scheduler *scheduler, struct scheduler_entry *entry)
{
    list_append(entry->is_bulk ? &scheduler->bulk : &scheduler->interactive, &entry->node);
}

static struct scheduler_entry *get_first_entry(const struct list *queue)
{
    return container_of(queue->next, struct scheduler_entry, node);
}

static size_t get_bulk_capacity(const struct scheduler *scheduler, const struct replay_log *replay)
{
    return scheduler->has_short_round_trip && scheduler->limited_bulk_bytes > 0
               ? min(replay->capacity, LIMITED_BULK_CAPACITY)
               : replay->capacity;
}

/* The replay log holds several frames, so that one is in flight while the next is written. */
static size_t get_bulk_quantum(const struct scheduler *scheduler, const struct replay_log *replay)
{
    return min(min(BULK_QUANTUM, get_bulk_capacity(scheduler, replay) / 3), scheduler->burst_bytes);
}

static struct scheduler_pick pick_bulk_entry(const struct scheduler *scheduler,
                                             const struct replay_log *replay)
{
    size_t unavailable_bytes = replay_log_get_used(replay) + INTERACTIVE_RESERVE;
    size_t capacity = get_bulk_capacity(scheduler, replay);
    if (unavailable_bytes + BULK_FRAME_MIN > capacity)
        return (struct scheduler_pick){};
    size_t quantum = get_bulk_quantum(scheduler, replay);
    return (struct scheduler_pick){.entry = get_first_entry(&scheduler->bulk),
                                   .payload_max = min(quantum, capacity - unavailable_bytes),
                                   .frame_min = min(BULK_FRAME_MIN, quantum)};
}

/* A bulk stream that is next but does not fit also blocks the interactive streams, which would
 * otherwise use all space as soon as it is freed. */
struct scheduler_pick scheduler_pick_next(const struct scheduler *scheduler,
                                          const struct replay_log *replay)
{
    bool has_interactive = !list_is_empty(&scheduler->interactive);
    if (!list_is_empty(&scheduler->bulk) &&
        (!has_interactive || scheduler->interactive_credit_bytes < 0))
        return pick_bulk_entry(scheduler, replay);
    if (!has_interactive)
        return (struct scheduler_pick){};
    return (struct scheduler_pick){.entry = get_first_entry(&scheduler->interactive),
                                   .payload_max = min(INTERACTIVE_QUANTUM, scheduler->burst_bytes),
                                   .frame_min = INTERACTIVE_FRAME_MIN};
}

static void move_to_front(struct list *queue, struct scheduler_entry *entry)
{
    list_remove(&entry->node);
    list_append(queue->next, &entry->node);
}

/* A small message stays at the front until it is complete, so that it is queued only once. */
static void charge_interactive(struct scheduler *scheduler, struct scheduler_entry *entry,
                               size_t len, bool is_buffer_full)
{
    if (!list_is_empty(&scheduler->bulk))
        scheduler->interactive_credit_bytes -= (int64_t)len;
    if (is_buffer_full && entry->run_bytes <= INTERACTIVE_RUN_MAX)
        move_to_front(&scheduler->interactive, entry);
}

/* Space is freed in the sizes that were written, so one stream could get the small remainder in
 * every round. It therefore stays at the front until it has written a whole quantum. */
static void charge_bulk(struct scheduler *scheduler, const struct replay_log *replay,
                        struct scheduler_entry *entry, size_t len, bool is_buffer_full)
{
    if (scheduler->interactive_credit_bytes > 0)
        scheduler->interactive_credit_bytes = 0;
    scheduler->interactive_credit_bytes += (int64_t)len;
    scheduler->limited_bulk_bytes -= min(scheduler->limited_bulk_bytes, len);
    if (!is_buffer_full)
        return;
    size_t quantum = get_bulk_quantum(scheduler, replay);
    size_t round_bytes = entry->round_bytes + len;
    entry->round_bytes = (uint32_t)(round_bytes % quantum);
    if (round_bytes < quantum)
        move_to_front(&scheduler->bulk, entry);
}

void scheduler_charge_entry(struct scheduler *scheduler, const struct replay_log *replay,
                            struct scheduler_entry *entry, size_t len,
                            enum scheduler_outcome outcome)
{
    bool finished = outcome == SCHEDULER_FINISHED;
    if (len > 0) {
        entry->run_bytes = (uint16_t)min(entry->run_bytes + len, INTERACTIVE_RUN_MAX + 1);
        if (entry->is_bulk)
            charge_bulk(scheduler, replay, entry, len, outcome == SCHEDULER_BUFFER_FULL);
        else
            charge_interactive(scheduler, entry, len, outcome == SCHEDULER_BUFFER_FULL);
        entry->is_bulk = entry->run_bytes > INTERACTIVE_RUN_MAX || (entry->is_bulk && !finished);
        if (finished && !entry->is_bulk)
            scheduler->limited_bulk_bytes = LIMITED_BULK_RUN;
    }
    if (finished)
        entry->run_bytes = 0;
}
