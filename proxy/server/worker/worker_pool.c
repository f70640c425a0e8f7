#include "server/worker/worker_pool.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>

void worker_pool_init(struct worker_pool *pool, struct process_state *process)
{
    *pool = (struct worker_pool){.process = process};
    socket_registry_init(&pool->sockets);
    list_init(&pool->queued_tasks);
}

bool worker_pool_start(struct worker_pool *pool, struct event_base *base, struct error *err)
{
    pool->umask = umask(0); /* reading it changes it, so do that before the workers start */
    umask(pool->umask);
    pool->replies = message_queue_new(base);
    if (pool->replies == nullptr)
        return error_set(err, errno, "cannot create the main thread's message queue");
    pool->workers = calloc(pool->process->worker_count, sizeof(struct worker *));
    pool->ring_workers = calloc(pool->process->worker_count, sizeof *pool->ring_workers);
    if (pool->workers == nullptr || pool->ring_workers == nullptr)
        return error_set(err, ENOMEM, "cannot start the workers");
    while (pool->count < pool->process->worker_count) {
        struct worker *worker = worker_start(pool->process, pool->count, err);
        if (worker == nullptr)
            return false;
        pool->ring_workers[pool->count] = (struct ring_worker){
            worker->thread, worker->rings, ingress_serve_held_connect, worker->ingress};
        pool->workers[pool->count++] = worker;
    }
    struct ring_control_settings control_settings = {.workers = pool->ring_workers,
                                                     .worker_count = pool->count,
                                                     .captures = pool->process->captures};
    pool->ring_control = ring_control_listeners_start(&control_settings, err);
    return pool->ring_control != nullptr;
}

void worker_pool_stop(struct worker_pool *pool)
{
    health_monitor_stop(pool->health);
    ring_control_listeners_stop(pool->ring_control);
    worker_pool_for_each(pool, worker_stop);
    free(pool->ring_workers);
    free(pool->workers);
    message_queue_free(pool->replies);
    endpoint_map_deinit(&pool->route_by_endpoint);
    config_free(pool->config);
    socket_registry_deinit(&pool->sockets);
}

void worker_pool_for_each(const struct worker_pool *pool, void (*action)(struct worker *worker))
{
    for (unsigned i = 0; i < pool->count; i++)
        action(pool->workers[i]);
}

static unsigned get_link_owner_index(const struct worker_pool *pool, const struct hello *resume)
{
    return resume->worker % (1U << HELLO_WORKER_BITS) % pool->count;
}

void worker_pool_accept_peer(struct worker_pool *pool, struct handshake *handshake)
{
    const struct hello *hello = &handshake_get_result(handshake)->hello;
    unsigned index = hello->generation > 0 ? get_link_owner_index(pool, hello)
                                           : pool->next_index++ % pool->count;
    worker_accept_peer(pool->workers[index], handshake);
}

static void on_batch_done(struct message *message);

/* Runs on a worker, or on the health thread if worker_index is past the last worker. */
static void run_batch(struct message *message)
{
    struct worker_task *task = container_of(message, struct worker_task, message);
    struct worker_pool *pool = task->pool;
    if (task->worker_index < pool->count)
        task->has_more = task->run_batch(task, pool->workers[task->worker_index]);
    else
        task->run_on_health_thread(task, pool->health);
    message_init(message, on_batch_done);
    message_queue_post(pool->replies, message);
}

static void post_batch(struct worker_task *task)
{
    struct worker_pool *pool = task->pool;
    message_init(&task->message, run_batch);
    loop_thread_post(task->worker_index < pool->count ? pool->workers[task->worker_index]->thread
                                                      : health_monitor_get_thread(pool->health),
                     &task->message);
}

/* Moves a queued task to its next thread. Returns false if it has visited all of them. */
static bool advance_task(struct worker_task *task)
{
    bool visits_health_thread =
        task->run_on_health_thread != nullptr && task->pool->health != nullptr;
    return ++task->worker_index < task->pool->count + visits_health_thread;
}

static void on_batch_done(struct message *message)
{
    struct worker_task *task = container_of(message, struct worker_task, message);
    struct worker_pool *pool = task->pool;
    bool is_queued = !list_is_empty(&task->node);
    if (task->has_more || (is_queued && advance_task(task))) {
        post_batch(task);
        return;
    }
    if (is_queued) {
        list_remove(&task->node);
        if (--pool->queued_task_count > 0)
            post_batch(container_of(pool->queued_tasks.next, struct worker_task, node));
    }
    pool->pending_task_count--;
    task->on_done(task);
}

static void init_task(struct worker_pool *pool, struct worker_task *task, unsigned worker_index)
{
    task->pool = pool;
    task->worker_index = worker_index;
    list_init(&task->node);
    pool->pending_task_count++;
}

void worker_pool_submit_task(struct worker_pool *pool, struct worker_task *task)
{
    init_task(pool, task, 0);
    list_append(&pool->queued_tasks, &task->node);
    if (pool->queued_task_count++ == 0)
        post_batch(task);
}

void worker_pool_submit_link_task(struct worker_pool *pool, const struct hello *resume,
                                  struct worker_task *task)
{
    init_task(pool, task, get_link_owner_index(pool, resume));
    post_batch(task);
}

void worker_pool_finish_tasks(struct worker_pool *pool)
{
    while (pool->pending_task_count > 0)
        if (message_queue_wait(pool->replies, -1))
            message_queue_dispatch(pool->replies);
}
