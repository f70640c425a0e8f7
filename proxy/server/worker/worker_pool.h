/* server/worker/worker_pool.h: starts and stops the worker threads, and runs tasks on them without
 * blocking the main thread. Main thread only. */
#pragma once
#include "health/health_monitor.h"
#include "server/worker/socket_registry.h"
#include "server/worker/worker.h"

/* Must not move after worker_pool_init(). */
struct worker_pool {
    struct process_state *process;
    struct config *config;                 /* the active one */
    struct endpoint_map route_by_endpoint; /* as in struct worker_config, for `config` */
    struct socket_registry sockets;        /* includes the peer port and the admin port */
    struct worker **workers;
    struct ring_worker *ring_workers;
    struct ring_control_listeners *ring_control;
    struct health_monitor *health; /* nullptr until a service has a health check */
    unsigned count, next_index;
    mode_t umask;
    bool is_replaced;

    struct message_queue *replies; /* returns tasks to the main thread */
    struct list queued_tasks;      /* from worker_pool_submit_task(); the first is running */
    size_t queued_task_count, pending_task_count; /* the second includes link tasks */
};

/* Embedded by its owner, who sets the callbacks and keeps it valid until on_done. */
struct worker_task {
    /* Runs on a worker. If it returns true, it runs again after a loop iteration there. */
    bool (*run_batch)(struct worker_task *task, struct worker *worker);
    /* Optional. Runs after the last worker, if there is a health monitor. */
    void (*run_on_health_thread)(struct worker_task *task, const struct health_monitor *monitor);
    /* Runs on the main thread, never within the call that submits. It may free the task. */
    void (*on_done)(struct worker_task *task);

    /* Private to the pool. */
    struct worker_pool *pool;
    struct message message;
    struct list node;
    unsigned worker_index;
    bool has_more;
};

/* Borrows `process`. Call worker_pool_stop() afterwards, even if the pool never starts. */
void worker_pool_init(struct worker_pool *pool, struct process_state *process);

/* `base` is the main thread's event loop. */
[[nodiscard]] bool worker_pool_start(struct worker_pool *pool, struct event_base *base,
                                     struct error *err);

/* Resets open streams and frees the pool's resources. No task may be pending. */
void worker_pool_stop(struct worker_pool *pool);

/* Runs `task` on each worker in turn. These tasks run one at a time, in FIFO order. */
void worker_pool_submit_task(struct worker_pool *pool, struct worker_task *task);

/* Runs `task` only on the worker that owns the link which the hello `resume` refers to. */
void worker_pool_submit_link_task(struct worker_pool *pool, const struct hello *resume,
                                  struct worker_task *task);

/* Blocks until on_done has run for every submitted task. Not from within an on_done. */
void worker_pool_finish_tasks(struct worker_pool *pool);

/* Assigns a new link to a worker by round robin, and a resumed link to its owner. See
 * worker_accept_peer(). */
void worker_pool_accept_peer(struct worker_pool *pool, struct handshake *handshake);

void worker_pool_for_each(const struct worker_pool *pool, void (*action)(struct worker *worker));
