/* admin/drain_waiters.h: the requests for /drained, which wait until peers have acknowledged a
 * drain. Main thread only. */
#pragma once
#include "base/list.h"

struct event_base;
struct evhttp_request;

/* A process passes through these in order. */
enum drain_phase {
    DRAIN_NOT_STARTED,
    DRAIN_STARTED,
    DRAIN_ACKNOWLEDGED /* by every peer, or the wait for a silent one has timed out */
};

/* Must not move. */
struct drain_waiters {
    struct event_base *base;
    enum drain_phase phase;
    struct list waiters; /* oldest first */
    size_t count;
};

void drain_waiters_init(struct drain_waiters *set, struct event_base *base);

/* Ends every wait. Call before evhttp_free(). */
void drain_waiters_deinit(struct drain_waiters *set);

/* Replies to `request`, now or later. If the set is full, the oldest request of the source address
 * that has the most gets 503. */
void drain_waiters_add(struct drain_waiters *set, struct evhttp_request *request);

/* Call once for each phase after the first. */
void drain_waiters_set_phase(struct drain_waiters *set, enum drain_phase phase);
