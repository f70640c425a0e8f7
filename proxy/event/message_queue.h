/* event/message_queue.h: delivers messages from any thread to one event loop, in FIFO order.
 * The sender embeds the message, so posting neither allocates nor fails. */
#pragma once
#include "base/list.h"

struct event_base;
struct message;
struct message_queue;

/* Runs on the queue's thread with no lock held. It may free or post `message`, cancel other
 * messages, and free the queue. */
typedef void message_fn(struct message *message);

/* Must stay valid while it is queued, and be in at most one queue at a time. */
struct message {
    struct list node;
    message_fn *on_receive;
};

static inline void message_init(struct message *message, message_fn *on_receive)
{
    list_init(&message->node);
    message->on_receive = on_receive;
}

/* The queue's thread is the one that runs `base`. Returns nullptr and sets errno on failure. */
struct message_queue *message_queue_new(struct event_base *base);

/* Call once no other thread can post. Drops undelivered messages. Accepts nullptr. */
void message_queue_free(struct message_queue *queue);

/* Any thread. Does nothing if `message` is already queued; never runs the callback itself. */
void message_queue_post(struct message_queue *queue, struct message *message);

/* Removes `message` if it is queued. Any thread, but only on the queue's thread is it certain that
 * the callback is not about to run. */
void message_queue_cancel(struct message_queue *queue, struct message *message);

/* Any thread. */
bool message_queue_contains(struct message_queue *queue, const struct message *message);

/* Blocks until a message is queued. Returns false after `timeout_ms` (-1 for none) or a signal. */
bool message_queue_wait(const struct message_queue *queue, int timeout_ms);

/* Delivers one batch of messages. The event loop does that by itself; this is for the queue's
 * thread while its loop is not running. */
void message_queue_dispatch(struct message_queue *queue);
