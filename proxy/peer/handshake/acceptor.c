#include "peer/handshake/acceptor.h"

#include "base/clock.h"
#include "base/log.h"
#include "net/listener.h"

#include <errno.h>
#include <event2/event.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

/* A queueing delay above handshake_timeout / OVERLOAD_DIVISOR counts as overload. */
constexpr int OVERLOAD_DIVISOR = 3;

enum acceptor_stage {
    STAGE_ACCEPTED, /* no byte has arrived */
    STAGE_QUEUED,
    STAGE_RUNNING,
    STAGE_COUNT
};

struct acceptor {
    struct event_base *base;
    const struct peer_settings *settings;
    struct listener *listener;
    acceptor_peer_fn *on_peer;
    void *user;
    struct list pending[STAGE_COUNT]; /* each in FIFO order */
    size_t counts[STAGE_COUNT], max_pending;
    struct event *queue_timer;
    uint64_t queue_started_ms;
    bool is_listener_paused;
    /* Separate, so that port scans do not suppress the log of a peer with the wrong secret. */
    struct log_limit failure_log_limit, denial_log_limit;
};

struct pending_handshake {
    struct list node;
    enum acceptor_stage stage;
    uint64_t accepted_ms;
    struct acceptor *acceptor;
    struct handshake *handshake;
};

static struct pending_handshake *pending_from_node(struct list *node)
{
    return container_of(node, struct pending_handshake, node);
}

static void pending_leave_stage(struct pending_handshake *pending)
{
    pending->acceptor->counts[pending->stage]--;
    list_remove(&pending->node);
}

static void pending_enter_stage(struct pending_handshake *pending, enum acceptor_stage stage)
{
    pending->stage = stage;
    pending->acceptor->counts[stage]++;
    list_append(&pending->acceptor->pending[stage], &pending->node);
}

static void pending_free(struct pending_handshake *pending)
{
    pending_leave_stage(pending);
    handshake_free(pending->handshake);
    free(pending);
}

static void on_done(void *user, struct handshake *handshake, enum handshake_outcome outcome,
                    const struct error *err)
{
    struct pending_handshake *pending = user;
    struct acceptor *acceptor = pending->acceptor;
    if (outcome == HANDSHAKE_DONE) {
        acceptor->on_peer(acceptor->user, handshake);
    } else {
        handshake_send_busy(handshake);
        ++*acceptor->settings->handshake_failures;
        log_limited(outcome == HANDSHAKE_DENIED ? &acceptor->denial_log_limit
                                                : &acceptor->failure_log_limit,
                    "rejected a handshake from %s: %s",
                    address_format(&handshake_get_result(handshake)->address).text, err->text);
    }
    pending_free(pending);
}

static bool is_full(const struct acceptor *acceptor)
{
    const size_t *counts = acceptor->counts;
    return counts[STAGE_ACCEPTED] + counts[STAGE_QUEUED] + counts[STAGE_RUNNING] ==
           acceptor->max_pending;
}

static bool exceeds_overload_delay(const struct acceptor *acceptor, uint64_t since_ms)
{
    return clock_now_ms() - since_ms > acceptor->settings->handshake_ms / OVERLOAD_DIVISOR;
}

/* A burst can wait in the kernel's backlog. Under overload, it would time out there. */
static void update_listener_pause(struct acceptor *acceptor)
{
    bool should_pause = is_full(acceptor) &&
                        acceptor->counts[STAGE_QUEUED] > acceptor->max_pending / 2 &&
                        !exceeds_overload_delay(acceptor, acceptor->queue_started_ms);
    if (should_pause == acceptor->is_listener_paused)
        return;
    acceptor->is_listener_paused = should_pause;
    if (should_pause)
        listener_pause(acceptor->listener);
    else
        listener_resume(acceptor->listener);
}

static void schedule_queue_timer(struct acceptor *acceptor, uint32_t delay_ms)
{
    struct timeval delay = timeval_from_ms(delay_ms);
    if (acceptor->counts[STAGE_QUEUED] > 0 && !evtimer_pending(acceptor->queue_timer, nullptr))
        evtimer_add(acceptor->queue_timer, &delay);
}

/* LIFO under overload, since only the newest connection has enough time left to finish. */
static void start_next_handshake(struct acceptor *acceptor)
{
    const struct list *queue = &acceptor->pending[STAGE_QUEUED];
    bool overloaded = exceeds_overload_delay(acceptor, pending_from_node(queue->next)->accepted_ms);
    struct pending_handshake *next = pending_from_node(overloaded ? queue->prev : queue->next);
    pending_leave_stage(next);
    pending_enter_stage(next, STAGE_RUNNING);
    handshake_proceed(next->handshake);
}

/* Rejects them before the initiator's own timeout, so that it still receives the response. */
static void reject_expired_handshakes(struct acceptor *acceptor)
{
    uint64_t limit_ms = 2 * (uint64_t)acceptor->settings->handshake_ms / OVERLOAD_DIVISOR;
    struct error err;
    list_for_each_safe (node, &acceptor->pending[STAGE_QUEUED]) {
        struct pending_handshake *oldest = pending_from_node(node);
        if (clock_now_ms() - oldest->accepted_ms < limit_ms)
            return;
        error_set(&err, 0, "it was queued behind other handshakes for %" PRIu64 " ms", limit_ms);
        on_done(oldest, oldest->handshake, HANDSHAKE_FAILED, &err);
    }
}

static void on_queue_timer(evutil_socket_t, short, void *user)
{
    struct acceptor *acceptor = user;
    struct handshake_limiter *limiter = acceptor->settings->accept_limiter;
    uint32_t delay_ms = limiter != nullptr ? handshake_limiter_get_delay_ms(limiter) : 0;
    if (delay_ms == 0 && acceptor->counts[STAGE_QUEUED] > 0)
        start_next_handshake(acceptor);
    reject_expired_handshakes(acceptor);
    update_listener_pause(acceptor);
    schedule_queue_timer(acceptor, delay_ms);
}

static void on_first_byte(void *user)
{
    struct pending_handshake *pending = user;
    struct acceptor *acceptor = pending->acceptor;
    if (acceptor->counts[STAGE_QUEUED] == 0)
        acceptor->queue_started_ms = clock_now_ms();
    pending_leave_stage(pending);
    pending_enter_stage(pending, STAGE_QUEUED);
    schedule_queue_timer(acceptor, 0);
}

/* Evicts a running handshake only if they are the majority, and so have probably stalled. */
static struct pending_handshake *select_eviction_victim(const struct acceptor *acceptor)
{
    const struct list *lists = acceptor->pending;
    if (acceptor->counts[STAGE_RUNNING] > acceptor->max_pending / 2)
        return pending_from_node(lists[STAGE_RUNNING].next);
    if (list_is_empty(&lists[STAGE_ACCEPTED]))
        return pending_from_node(lists[STAGE_QUEUED].next);
    struct pending_handshake *accepted = pending_from_node(lists[STAGE_ACCEPTED].next);
    if (list_is_empty(&lists[STAGE_QUEUED]))
        return accepted;
    struct pending_handshake *queued = pending_from_node(lists[STAGE_QUEUED].next);
    return queued->accepted_ms < accepted->accepted_ms ? queued : accepted;
}

/* Refusing new connections instead would let a few idle ones block all peers. */
static void evict_handshake(struct acceptor *acceptor)
{
    struct pending_handshake *victim = select_eviction_victim(acceptor);
    struct error err;
    error_set(&err, 0, "%zu handshakes are pending (max_handshakes)", acceptor->max_pending);
    on_done(victim, victim->handshake, HANDSHAKE_FAILED, &err);
}

static void on_accept(void *user, int fd, const struct address *source)
{
    struct acceptor *acceptor = user;
    if (is_full(acceptor))
        evict_handshake(acceptor);

    struct pending_handshake *pending = malloc(sizeof *pending);
    if (pending == nullptr) {
        close(fd);
        return;
    }
    struct handshake_setup setup = {.base = acceptor->base,
                                    .settings = acceptor->settings,
                                    .address = *source,
                                    .on_done = on_done,
                                    .on_first_byte = on_first_byte,
                                    .user = pending};
    pending->acceptor = acceptor;
    pending->handshake = handshake_accept(&setup, fd);
    pending->accepted_ms = clock_now_ms();
    pending_enter_stage(pending, STAGE_ACCEPTED);
    if (pending->handshake == nullptr)
        pending_free(pending);
    update_listener_pause(acceptor);
}

struct acceptor *acceptor_new(struct event_base *base, int fd, const struct peer_settings *settings,
                              size_t max_handshakes, acceptor_peer_fn *on_peer, void *user,
                              struct error *err)
{
    error_set(err, ENOMEM, "cannot listen for peers");
    struct acceptor *acceptor = malloc(sizeof *acceptor);
    if (acceptor == nullptr) {
        close(fd);
        return nullptr;
    }
    *acceptor = (struct acceptor){.base = base,
                                  .settings = settings,
                                  .on_peer = on_peer,
                                  .user = user,
                                  .max_pending = max_handshakes};
    for (size_t stage = 0; stage < STAGE_COUNT; stage++)
        list_init(&acceptor->pending[stage]);
    acceptor->queue_timer = evtimer_new(base, on_queue_timer, acceptor);
    acceptor->listener = listener_new(base, fd, FD_CLASS_PEER, on_accept, acceptor);
    if (acceptor->listener != nullptr && acceptor->queue_timer != nullptr)
        return acceptor;
    acceptor_free(acceptor);
    return nullptr;
}

void acceptor_close_listener(struct acceptor *acceptor)
{
    if (acceptor == nullptr)
        return;
    listener_free(acceptor->listener);
    acceptor->listener = nullptr;
}

void acceptor_free(struct acceptor *acceptor)
{
    if (acceptor == nullptr)
        return;
    listener_free(acceptor->listener);
    if (acceptor->queue_timer != nullptr)
        event_free(acceptor->queue_timer);
    for (size_t stage = 0; stage < STAGE_COUNT; stage++)
        list_for_each_safe (node, &acceptor->pending[stage])
            pending_free(pending_from_node(node));
    free(acceptor);
}
