#include "event/blocking_pool.h"

#include "event/thread_pool.h"

#include <stdlib.h>

static_assert(BLOCKING_POOL_THREADS_MAX <= THREAD_POOL_THREADS_MAX);

struct blocking_pool {
    struct thread_pool threads;
    struct message_queue *completions;
    size_t pending_count;
};

static void run_task(struct list *node)
{
    struct blocking_task *task = container_of(node, struct blocking_task, node);
    task->run(task);
}

static void post_completion(struct list *node)
{
    struct blocking_task *task = container_of(node, struct blocking_task, node);
    message_queue_post(task->pool->completions, &task->completion);
}

static void on_completion(struct message *message)
{
    struct blocking_task *task = container_of(message, struct blocking_task, completion);
    task->pool->pending_count--;
    task->on_done(task);
}

struct blocking_pool *blocking_pool_new(struct event_base *base)
{
    static const struct thread_pool_config config = {.thread_name = "sidelane-pool",
                                                     .max_threads = BLOCKING_POOL_THREADS_MAX,
                                                     .run = run_task,
                                                     .finish = post_completion};
    struct blocking_pool *pool = malloc(sizeof *pool);
    if (pool == nullptr)
        return nullptr;
    *pool = (struct blocking_pool){.threads = THREAD_POOL_INITIALIZER(pool->threads, &config),
                                   .completions = message_queue_new(base)};
    if (pool->completions != nullptr)
        return pool;
    free(pool);
    return nullptr;
}

void blocking_pool_free(struct blocking_pool *pool)
{
    if (pool == nullptr)
        return;
    while (pool->pending_count > 0)
        if (message_queue_wait(pool->completions, -1))
            message_queue_dispatch(pool->completions);
    thread_pool_deinit(&pool->threads);
    message_queue_free(pool->completions);
    free(pool);
}

bool blocking_pool_ensure_thread(struct blocking_pool *pool, struct error *err)
{
    int error_code = thread_pool_ensure_thread(&pool->threads);
    return error_code == 0 || error_set(err, error_code, "cannot start a thread");
}

void blocking_pool_submit(struct blocking_pool *pool, struct blocking_task *task)
{
    pool->pending_count++;
    task->pool = pool;
    message_init(&task->completion, on_completion);
    thread_pool_submit(&pool->threads, &task->node, false);
}

size_t blocking_pool_get_pending_count(const struct blocking_pool *pool)
{
    return pool->pending_count;
}
