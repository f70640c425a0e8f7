#include "event/thread_pool.h"

#include "base/cleanup.h"

/* Returns nullptr once the pool is stopping. */
static struct list *wait_for_job(struct thread_pool *pool)
{
    LOCK_GUARD(&pool->mutex);
    while (!pool->is_stopping && list_is_empty(&pool->jobs))
        pthread_cond_wait(&pool->has_jobs, &pool->mutex);
    return pool->is_stopping ? nullptr : list_pop(&pool->jobs);
}

static void *run_thread(void *user)
{
    struct thread_pool *pool = user;
    pthread_setname_np(pthread_self(), pool->config->thread_name);
    for (struct list *job; (job = wait_for_job(pool)) != nullptr;) {
        pool->config->run(job);
        pthread_mutex_lock(&pool->mutex);
        pool->job_count--;
        pthread_mutex_unlock(&pool->mutex);
        pool->config->finish(job);
    }
    return nullptr;
}

static int start_thread_locked(struct thread_pool *pool)
{
    int error_code = pthread_create(&pool->threads[pool->thread_count], nullptr, run_thread, pool);
    pool->thread_count += error_code == 0;
    return error_code;
}

int thread_pool_ensure_thread(struct thread_pool *pool)
{
    LOCK_GUARD(&pool->mutex);
    return pool->thread_count > 0 ? 0 : start_thread_locked(pool);
}

void thread_pool_submit(struct thread_pool *pool, struct list *job, bool is_urgent)
{
    pthread_mutex_lock(&pool->mutex);
    list_append(is_urgent ? pool->jobs.next : &pool->jobs, job);
    pool->job_count++;
    if (pool->thread_count < min(pool->job_count, pool->config->max_threads))
        (void)start_thread_locked(pool);
    pthread_mutex_unlock(&pool->mutex);
    pthread_cond_signal(&pool->has_jobs);
}

bool thread_pool_cancel(struct thread_pool *pool, struct list *job)
{
    LOCK_GUARD(&pool->mutex);
    if (list_is_empty(job))
        return false;
    list_remove(job);
    pool->job_count--;
    return true;
}

void thread_pool_deinit(struct thread_pool *pool)
{
    pthread_mutex_lock(&pool->mutex);
    pool->is_stopping = true;
    pthread_mutex_unlock(&pool->mutex);
    pthread_cond_broadcast(&pool->has_jobs);
    for (size_t i = 0; i < pool->thread_count; i++)
        pthread_join(pool->threads[i], nullptr);
}
