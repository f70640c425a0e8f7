/* peer/dial_queue.h: starts the outgoing handshakes of one worker in priority order, as fast as a
 * handshake_limiter allows. Call only from that worker. */
#pragma once
#include "event/loop.h"
#include "peer/handshake/handshake_limiter.h"

#include <event2/event_struct.h>

/* From the highest priority to the lowest. */
enum dial_priority {
    DIAL_PRIORITY_OPEN_STREAMS,    /* resumes a link that has streams */
    DIAL_PRIORITY_WAITING_CLIENTS, /* streams are waiting for the link */
    DIAL_PRIORITY_FIRST_ATTEMPT,
    DIAL_PRIORITY_RETRY,
    DIAL_PRIORITY_COUNT
};

/* Embedded by its owner, which may read `priority`. */
struct dial_request {
    struct list node;
    enum dial_priority priority; /* DIAL_PRIORITY_COUNT while it is not queued */
};

/* Starts the handshake of `request`, which has left the queue. The callee owns `permit`. */
typedef void dial_start_fn(struct dial_request *request, struct handshake_permit permit);

/* Must not move. */
struct dial_queue {
    struct loop *loop;
    dial_start_fn *on_start;
    struct handshake_limiter limiter;
    struct list requests[DIAL_PRIORITY_COUNT];
    struct loop_task task;
    struct event limiter_timer; /* pending while `limiter` delays the next request */
};

/* Borrows `loop`. */
void dial_queue_init(struct dial_queue *queue, struct loop *loop, dial_start_fn *on_start);

/* Call after all requests have been cancelled. */
void dial_queue_stop(struct dial_queue *queue);

/* Appends `request` at `priority`. Does nothing if it is already queued at that or a higher one. */
void dial_queue_push(struct dial_queue *queue, struct dial_request *request,
                     enum dial_priority priority);

void dial_request_init(struct dial_request *request);

/* Idempotent. */
void dial_request_cancel(struct dial_request *request);

static inline bool dial_request_is_queued(const struct dial_request *request)
{
    return request->priority != DIAL_PRIORITY_COUNT;
}
