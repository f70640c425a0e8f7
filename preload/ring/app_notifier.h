/* preload/ring/app_notifier.h: the library's side of a ring notifier, which one process shares with
 * one proxy worker. Each side marks ready rings in a shared bitmap. The library wakes the worker
 * through an eventfd, and the worker wakes a waiter through a pipe. Thread-safe unless noted
 * otherwise. */
#pragma once
#include "base/internal_fd.h"
#include "ring/ring_control_client.h"

struct app_notifier;

/* Receives wakeups from the worker. An epoll set owns it, or a thread during one wait. */
struct app_waiter {
    struct app_notifier *notifier;
    struct ready_bitmap *bitmap;
    uint32_t index;
    struct internal_fd pipe; /* gets one byte per wakeup, and hangs up when the proxy exits */
    /* Keeps the socket of a blocked call open if another thread closes its descriptor. */
    struct internal_fd socket_copy;
    struct app_waiter *next_free;
};

/* The next two functions require a call guard, and only one thread at a time may call them. */

/* Lists the ids of this process's live notifiers in a RING_ATTACH request. Returns false if the
 * application may need the descriptors of a new one. */
bool app_notifiers_fill_request(struct ring_request *request);

/* Returns a reference to the notifier in `call->reply`, which it maps if it is new, or nullptr. */
struct app_notifier *app_notifier_from_reply(struct ring_control_call *call);

void app_notifier_unref(struct app_notifier *notifier);

/* Returns an index below RING_NOTIFIERS_MAX that is unique while `notifier` is referenced. */
unsigned app_notifier_get_index(const struct app_notifier *notifier);

/* A notifier is dead once its proxy is known to have exited or closed the control connection. */
bool app_notifier_is_dead(const struct app_notifier *notifier);
void app_notifier_mark_dead(struct app_notifier *notifier);

/* Polls the control connection for a hangup, at most once every few milliseconds. */
void app_notifier_check_liveness(struct app_notifier *notifier);

/* Marks `ring_index` as ready, and wakes the worker if it sleeps. Lock-free; preserves errno. */
void app_notifier_wake_worker(struct app_notifier *notifier, uint32_t ring_index);

/* Returns a free waiter, or requests one from the proxy; nullptr on failure. The waiter holds a
 * reference to `notifier`. Preserves errno. */
struct app_waiter *app_notifier_acquire_waiter(struct app_notifier *notifier);
void app_notifier_release_waiter(struct app_waiter *waiter);

/* Blocks until a wakeup. Returns 0, EINTR, or EAGAIN at `deadline`. As with a socket, a handler
 * with SA_RESTART restarts the wait only if it is `restartable` and has no deadline. */
int app_waiter_wait(struct app_waiter *waiter, uint64_t deadline, bool restartable);

/* The pipe must be readable or non-blocking. Preserves errno. */
void app_waiter_drain_pipe(struct app_waiter *waiter);

/* Marks every notifier as dead, so that each closes its descriptors with its last reference. */
void app_notifiers_retire_all(void);

/* Unmaps and closes the child's copies of the parent's notifiers. */
void app_notifiers_reset_after_fork(void);
