#include "peer/dial_queue.h"

#include "base/clock.h"

#include <event2/event.h>

static struct dial_request *peek_request(const struct dial_queue *queue)
{
    for (size_t priority = 0; priority < DIAL_PRIORITY_COUNT; priority++)
        if (!list_is_empty(&queue->requests[priority]))
            return container_of(queue->requests[priority].next, struct dial_request, node);
    return nullptr;
}

static void start_next_request(struct loop_task *task)
{
    struct dial_queue *queue = container_of(task, struct dial_queue, task);
    struct dial_request *request = peek_request(queue);
    if (request == nullptr)
        return;
    struct timeval delay = timeval_from_ms(handshake_limiter_get_delay_ms(&queue->limiter));
    if (timerisset(&delay) && evtimer_add(&queue->limiter_timer, &delay) == 0)
        return;

    dial_request_cancel(request);
    if (peek_request(queue) != nullptr)
        loop_queue_background_task(queue->loop, task);
    queue->on_start(request, handshake_limiter_acquire_permit(&queue->limiter));
}

static void on_limiter_timer(evutil_socket_t, short, void *user)
{
    struct dial_queue *queue = user;
    loop_queue_background_task(queue->loop, &queue->task);
}

void dial_queue_init(struct dial_queue *queue, struct loop *loop, dial_start_fn *on_start)
{
    *queue = (struct dial_queue){.loop = loop, .on_start = on_start};
    handshake_limiter_init(&queue->limiter);
    for (size_t priority = 0; priority < DIAL_PRIORITY_COUNT; priority++)
        list_init(&queue->requests[priority]);
    loop_task_init(&queue->task, start_next_request);
    evtimer_assign(&queue->limiter_timer, loop->base, on_limiter_timer, queue);
}

void dial_queue_stop(struct dial_queue *queue)
{
    loop_cancel_task(&queue->task);
    evtimer_del(&queue->limiter_timer);
}

void dial_queue_push(struct dial_queue *queue, struct dial_request *request,
                     enum dial_priority priority)
{
    if (request->priority <= priority)
        return;
    list_remove(&request->node);
    list_append(&queue->requests[priority], &request->node);
    request->priority = priority;
    loop_queue_background_task(queue->loop, &queue->task);
}

void dial_request_init(struct dial_request *request)
{
    list_init(&request->node);
    request->priority = DIAL_PRIORITY_COUNT;
}

void dial_request_cancel(struct dial_request *request)
{
    list_remove(&request->node);
    request->priority = DIAL_PRIORITY_COUNT;
}
