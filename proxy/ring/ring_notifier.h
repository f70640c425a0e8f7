/* ring/ring_notifier.h: readiness notification between a worker and its applications. The worker
 * has one notifier for each process, with one entry per ring pair. Call only from that worker. */
#pragma once
#include "event/loop.h"
#include "ring/ring.h"

struct ring_notifier;
struct ring_notifier_entry;

/* All notifiers of one worker. Only those with recent events are polled in each iteration. */
struct ring_notifier_set {
    struct loop *loop;
    struct loop_poller poller;
    struct loop_task notify_task;
    struct list polled, wakeup_pending; /* notifiers */
    struct list ready, notify_pending;  /* entries */
};

struct ring_notifier_entry_events {
    /* The application marked `entry` ready, the up ring's head was loaded, and the loop has polled
     * all sockets since. May free `entry`. */
    void (*on_ready)(struct ring_notifier_entry *entry);
    /* The notifier is being freed, or has reassigned the index. Must close the rings, and must not
     * free `entry`. */
    void (*on_unregistered)(struct ring_notifier_entry *entry);
};

/* Embedded by its owner. Only ring_notifier.c writes its members. */
struct ring_notifier_entry {
    const struct ring_notifier_entry_events *events;
    struct ring *ring;
    struct ring_notifier *notifier; /* nullptr once unregistered */
    uint32_t ring_index;
    unsigned pending_roles;
    struct list ready_node, notify_node;
};

void ring_notifier_set_init(struct ring_notifier_set *set, struct loop *loop);

/* Call after every notifier has been freed. */
void ring_notifier_set_deinit(struct ring_notifier_set *set);

/* Sets *memory_fd and *wakeup_fd to descriptors for the application, which the caller owns. Returns
 * nullptr when out of memory or descriptors. */
struct ring_notifier *ring_notifier_new(struct ring_notifier_set *set, int *memory_fd,
                                        int *wakeup_fd);

/* Runs on_unregistered for each remaining entry. */
void ring_notifier_free(struct ring_notifier *notifier);

/* Returns the read end of the new waiter's pipe, which the caller owns, or -1. */
int ring_notifier_add_waiter(struct ring_notifier *notifier, uint32_t *waiter_index);

/* Replaces any entry at `index`, below RING_INDEX_COUNT. Returns false when out of memory. */
[[nodiscard]] bool ring_notifier_entry_register(struct ring_notifier_entry *entry,
                                                struct ring_notifier *notifier, uint32_t index,
                                                struct ring *ring,
                                                const struct ring_notifier_entry_events *events);

/* Also wakes every waiter of the rings, so that it sees them closed. Idempotent. */
void ring_notifier_entry_unregister(struct ring_notifier_entry *entry);

/* At the end of the iteration, wakes the waiter for `role` and the epoll waiter. */
void ring_notifier_entry_notify(struct ring_notifier_entry *entry, enum ring_role role);

/* Schedules on_ready, as if the application had marked `entry` ready. */
void ring_notifier_entry_mark_ready(struct ring_notifier_entry *entry);
