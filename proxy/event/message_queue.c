#include "event/message_queue.h"

#include "base/cleanup.h"

#include <event2/event.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>

constexpr size_t MESSAGES_PER_ITERATION = 32;

struct message_queue {
    int wakeup_fd; /* readable exactly while `messages` is not empty */
    struct event *wakeup_event;
    bool is_dispatching, is_free_deferred;

    pthread_mutex_t mutex; /* protects the fields below and the nodes of queued messages */
    struct list messages;
    size_t count;
};

void message_queue_post(struct message_queue *queue, struct message *message)
{
    LOCK_GUARD(&queue->mutex);
    if (!list_is_empty(&message->node))
        return;
    list_append(&queue->messages, &message->node);
    if (queue->count++ == 0)
        (void)eventfd_write(queue->wakeup_fd, 1);
}

static void remove_locked(struct message_queue *queue, struct message *message)
{
    list_remove(&message->node);
    if (--queue->count == 0)
        (void)eventfd_read(queue->wakeup_fd, &(eventfd_t){});
}

void message_queue_cancel(struct message_queue *queue, struct message *message)
{
    LOCK_GUARD(&queue->mutex);
    if (!list_is_empty(&message->node))
        remove_locked(queue, message);
}

bool message_queue_contains(struct message_queue *queue, const struct message *message)
{
    LOCK_GUARD(&queue->mutex);
    return !list_is_empty(&message->node);
}

static struct message *pop_message(struct message_queue *queue)
{
    LOCK_GUARD(&queue->mutex);
    if (queue->count == 0)
        return nullptr;
    struct message *message = container_of(queue->messages.next, struct message, node);
    remove_locked(queue, message);
    return message;
}

/* Fixed before the first callback, so that a message posted in response to one is delivered after
 * the loop has run its deferred tasks and polled its sockets. */
static size_t get_batch_size(struct message_queue *queue)
{
    LOCK_GUARD(&queue->mutex);
    return min(queue->count, MESSAGES_PER_ITERATION);
}

void message_queue_dispatch(struct message_queue *queue)
{
    queue->is_dispatching = true;
    for (size_t count = get_batch_size(queue); count > 0 && !queue->is_free_deferred; count--) {
        struct message *message = pop_message(queue);
        if (message != nullptr)
            message->on_receive(message);
    }
    queue->is_dispatching = false;
    if (queue->is_free_deferred)
        message_queue_free(queue);
}

bool message_queue_wait(const struct message_queue *queue, int timeout_ms)
{
    return poll(&(struct pollfd){.fd = queue->wakeup_fd, .events = POLLIN}, 1, timeout_ms) > 0;
}

static void on_wakeup(evutil_socket_t, short, void *queue)
{
    message_queue_dispatch(queue);
}

struct message_queue *message_queue_new(struct event_base *base)
{
    struct message_queue *queue = malloc(sizeof *queue);
    if (queue == nullptr)
        return nullptr;
    *queue = (struct message_queue){.wakeup_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
                                    .mutex = PTHREAD_MUTEX_INITIALIZER};
    list_init(&queue->messages);
    if (queue->wakeup_fd >= 0)
        queue->wakeup_event =
            event_new(base, queue->wakeup_fd, EV_READ | EV_PERSIST, on_wakeup, queue);
    if (queue->wakeup_event != nullptr && event_add(queue->wakeup_event, nullptr) == 0)
        return queue;
    message_queue_free(queue);
    return nullptr;
}

void message_queue_free(struct message_queue *queue)
{
    if (queue == nullptr)
        return;
    if (queue->is_dispatching) {
        queue->is_free_deferred = true;
        return;
    }
    if (queue->wakeup_event != nullptr)
        event_free(queue->wakeup_event);
    cleanup_close_fd(&queue->wakeup_fd);
    free(queue);
}
