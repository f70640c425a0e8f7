/* event/blocking_pool.h: runs blocking calls on a thread pool and reports their completion to an
 * event loop. Call only from the loop's thread. */
#pragma once
#include "base/error.h"
#include "event/message_queue.h"

constexpr size_t BLOCKING_POOL_THREADS_MAX = 16;

struct blocking_pool;

/* From submission until on_done, only `run` may access the data that it works on. */
struct blocking_task {
    void (*run)(struct blocking_task *task);     /* on a pool thread */
    void (*on_done)(struct blocking_task *task); /* on the loop; may free or resubmit `task` */

    /* Private; they need no initialization. */
    struct list node;
    struct message completion;
    struct blocking_pool *pool;
};

/* Starts no thread. Returns nullptr and sets errno on failure. */
struct blocking_pool *blocking_pool_new(struct event_base *base);

/* Waits for all tasks, including those that an on_done submits. Accepts nullptr. */
void blocking_pool_free(struct blocking_pool *pool);

/* Starts the first thread unless there is one. Must succeed before a task is submitted. */
[[nodiscard]] bool blocking_pool_ensure_thread(struct blocking_pool *pool, struct error *err);

/* Tasks run concurrently, in no defined order. on_done never runs within this call. */
void blocking_pool_submit(struct blocking_pool *pool, struct blocking_task *task);

/* Returns the number of submitted tasks whose on_done has not been called. */
size_t blocking_pool_get_pending_count(const struct blocking_pool *pool);
