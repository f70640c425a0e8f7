/* event/thread_pool.h: runs jobs on a bounded number of threads, which start on demand. A job is a
 * list node that its owner embeds. Any thread. */
#pragma once
#include "base/list.h"

#include <pthread.h>

constexpr size_t THREAD_POOL_THREADS_MAX = 16;

struct thread_pool_config {
    const char *thread_name;
    size_t max_threads; /* at most THREAD_POOL_THREADS_MAX */
    /* Both run on a pool thread with no lock held. `run` may block. `finish` follows it and must
     * not block: the thread already counts as idle, so submitting from there starts no new one. */
    void (*run)(struct list *job);
    void (*finish)(struct list *job);
};

/* The fields are private. */
struct thread_pool {
    const struct thread_pool_config *config;
    pthread_mutex_t mutex; /* protects the fields below and the nodes of queued jobs */
    pthread_cond_t has_jobs;
    struct list jobs;
    size_t job_count; /* queued or running */
    pthread_t threads[THREAD_POOL_THREADS_MAX];
    size_t thread_count;
    bool is_stopping;
};

/* The initializer of `pool`, a struct thread_pool, which borrows `pool_config`. */
#define THREAD_POOL_INITIALIZER(pool, pool_config)                                                 \
    {                                                                                              \
        .config = (pool_config), .mutex = PTHREAD_MUTEX_INITIALIZER,                               \
        .has_jobs = PTHREAD_COND_INITIALIZER, .jobs = {                                            \
            &(pool).jobs,                                                                          \
            &(pool).jobs                                                                           \
        }                                                                                          \
    }

/* Waits for running jobs and joins the threads. Queued jobs are dropped. */
void thread_pool_deinit(struct thread_pool *pool);

/* Starts the first thread unless there is one. Returns 0 or an errno value. */
[[nodiscard]] int thread_pool_ensure_thread(struct thread_pool *pool);

/* Queues `job`, ahead of all others if `is_urgent`. Call thread_pool_ensure_thread() first: if no
 * further thread can start, the job waits for an existing one. */
void thread_pool_submit(struct thread_pool *pool, struct list *job, bool is_urgent);

/* Removes a submitted `job`. Returns false if it has already started. */
[[nodiscard]] bool thread_pool_cancel(struct thread_pool *pool, struct list *job);
