/* The blocking pool and the serial queue, on real threads. */
#include "event/serial_queue.h"
#include "support/check.h"

#include <event2/event.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

constexpr size_t TASK_COUNT = 3 * (size_t)BLOCKING_POOL_THREADS_MAX;
constexpr int TIMEOUT_S = 60;

struct test_job {
    struct blocking_task task;
    pthread_t run_thread;
    size_t run_count, completion_count;
    size_t completions_before_run; /* counted over all jobs */
};

static struct event_base *base;
static struct blocking_pool *pool;
static struct serial_queue *queue;
static struct test_job jobs[TASK_COUNT];
static pthread_t loop_thread;
static sem_t entered, unblocked;
static atomic_size_t done_count;

static struct test_job *job_from_task(struct blocking_task *task)
{
    return container_of(task, struct test_job, task);
}

static void run_job(struct blocking_task *task)
{
    struct test_job *job = job_from_task(task);
    job->run_thread = pthread_self();
    job->completions_before_run = done_count;
    job->run_count++;
}

static void run_job_when_unblocked(struct blocking_task *task)
{
    sem_post(&entered);
    sem_wait(&unblocked);
    run_job(task);
}

static void on_done(struct blocking_task *task)
{
    struct test_job *job = job_from_task(task);
    assert_true(pthread_equal(pthread_self(), loop_thread));
    assert_false(pthread_equal(job->run_thread, loop_thread));
    assert_int_equal(job->run_count, ++job->completion_count);
    done_count++;
}

static struct blocking_task *init_job(size_t index, void (*run)(struct blocking_task *),
                                      void (*done_callback)(struct blocking_task *))
{
    jobs[index] = (struct test_job){.task = {.run = run, .on_done = done_callback}};
    return &jobs[index].task;
}

static void wait_for_completions(size_t count)
{
    while (done_count < count)
        assert_int_equal(event_base_loop(base, EVLOOP_ONCE), 0);
}

static void unblock_jobs(size_t count)
{
    for (size_t i = 0; i < count; i++)
        sem_post(&unblocked);
}

static int set_up(void **)
{
    struct error err;
    alarm(TIMEOUT_S); /* a lost wakeup would hang the test */
    loop_thread = pthread_self();
    done_count = 0;
    sem_init(&entered, 0, 0);
    sem_init(&unblocked, 0, 0);
    base = event_base_new();
    pool = blocking_pool_new(base);
    assert_non_null(pool);
    assert_true(blocking_pool_ensure_thread(pool, &err));
    return 0;
}

static int tear_down(void **)
{
    blocking_pool_free(pool);
    event_base_free(base);
    sem_destroy(&entered);
    sem_destroy(&unblocked);
    return 0;
}

static void blocked_task_does_not_delay_other_tasks(void **)
{
    blocking_pool_submit(pool, init_job(0, run_job_when_unblocked, on_done));
    blocking_pool_submit(pool, init_job(1, run_job, on_done));
    assert_int_equal(done_count, 0);
    wait_for_completions(1);
    assert_int_equal(jobs[1].completion_count, 1);
    assert_int_equal(blocking_pool_get_pending_count(pool), 1);
    unblock_jobs(1);
    wait_for_completions(2);
    assert_int_equal(blocking_pool_get_pending_count(pool), 0);
}

static void many_tasks_share_a_bounded_number_of_threads(void **)
{
    for (size_t i = 0; i < TASK_COUNT; i++)
        blocking_pool_submit(pool, init_job(i, run_job_when_unblocked, on_done));
    for (size_t i = 0; i < BLOCKING_POOL_THREADS_MAX; i++)
        sem_wait(&entered);
    unblock_jobs(TASK_COUNT);
    wait_for_completions(TASK_COUNT);

    size_t threads = 0;
    for (size_t i = 0; i < TASK_COUNT; i++) {
        size_t first = 0;
        while (!pthread_equal(jobs[first].run_thread, jobs[i].run_thread))
            first++;
        threads += first == i;
    }
    assert_int_equal(threads, BLOCKING_POOL_THREADS_MAX);
}

static void on_done_resubmit(struct blocking_task *task)
{
    on_done(task);
    if (job_from_task(task)->completion_count < TASK_COUNT)
        blocking_pool_submit(pool, task);
}

static void no_wakeup_is_lost_when_tasks_resubmit(void **)
{
    for (size_t i = 0; i < TASK_COUNT; i++)
        blocking_pool_submit(pool, init_job(i, run_job, on_done_resubmit));
    wait_for_completions(TASK_COUNT * TASK_COUNT);
    assert_int_equal(blocking_pool_get_pending_count(pool), 0);
}

static void free_waits_for_pending_and_resubmitted_tasks(void **)
{
    for (size_t i = 0; i < TASK_COUNT; i++)
        blocking_pool_submit(pool, init_job(i, run_job, on_done_resubmit));
    blocking_pool_free(pool);
    pool = nullptr;
    assert_int_equal(done_count, TASK_COUNT * TASK_COUNT);
}

static void create_serial_queue(void)
{
    queue = malloc(sizeof *queue);
    assert_non_null(queue);
    serial_queue_init(queue, pool);
}

static void on_done_free_queue(struct blocking_task *task)
{
    on_done(task);
    free(queue);
}

/* Submits the second half of the jobs from on_done, to both a non-empty and an empty queue. */
static void on_done_submit_next(struct blocking_task *task)
{
    size_t next = (size_t)(job_from_task(task) - jobs) + 1;
    on_done(task);
    if (next == 1)
        serial_queue_submit(queue, init_job(TASK_COUNT / 2, run_job, on_done_submit_next));
    else
        serial_queue_submit(
            queue, init_job(next, run_job,
                            next < TASK_COUNT - 1 ? on_done_submit_next : on_done_free_queue));
}

static void serial_queue_keeps_order_and_last_callback_may_free_it(void **)
{
    create_serial_queue();
    for (size_t i = 0; i < TASK_COUNT / 2; i++)
        serial_queue_submit(queue, init_job(i, run_job, i == 0 ? on_done_submit_next : on_done));
    assert_int_equal(blocking_pool_get_pending_count(pool), 1);
    wait_for_completions(TASK_COUNT);
    for (size_t i = 0; i < TASK_COUNT; i++)
        assert_int_equal(jobs[i].completions_before_run, i);
}

static void free_completes_a_serial_queue(void **)
{
    create_serial_queue();
    serial_queue_submit(queue, init_job(0, run_job_when_unblocked, on_done));
    serial_queue_submit(queue, init_job(1, run_job, on_done_free_queue));
    sem_wait(&entered);
    unblock_jobs(1);
    blocking_pool_free(pool);
    pool = nullptr;
    assert_int_equal(done_count, 2);
    assert_int_equal(jobs[1].completions_before_run, 1);
}

#define pool_test(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
    const struct CMUnitTest tests[] = {
        pool_test(blocked_task_does_not_delay_other_tasks),
        pool_test(many_tasks_share_a_bounded_number_of_threads),
        pool_test(no_wakeup_is_lost_when_tasks_resubmit),
        pool_test(free_waits_for_pending_and_resubmitted_tasks),
        pool_test(serial_queue_keeps_order_and_last_callback_may_free_it),
        pool_test(free_completes_a_serial_queue),
    };
    return cmocka_run_group_tests(tests, nullptr, nullptr);
}
