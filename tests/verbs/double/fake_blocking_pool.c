#include "fake_blocking_pool.h"

#include "base/clock.h"
#include "double.h"
#include "fiber.h"
#include "support/allocations.h"

#include <event2/event.h>
#include <stdlib.h>

/* The step interval when the wire has a rate: roughly the time to register 1 MiB. */
constexpr int TIMED_STEP_US = 500;

struct blocking_pool {
    struct list node;
    struct event *step;
    struct list queued, completed;
    size_t pending;
};

static struct list all_pools = {&all_pools, &all_pools};

static struct {
    struct blocking_pool *pool;
    struct blocking_task *task;
    struct fiber *fiber; /* set while `task` is blocked in ARP resolution */
    bool resolved;
} arp;

static bool has_tasks(const struct blocking_pool *pool)
{
    return !list_is_empty(&pool->queued) || !list_is_empty(&pool->completed);
}

static void schedule_step(struct blocking_pool *pool)
{
    struct timeval wait = timeval_from_us(fake.wire.gbit_per_s > 0 ? TIMED_STEP_US : 0);
    allocations_set_paused(true);
    if (has_tasks(pool) && !evtimer_pending(pool->step, nullptr))
        assert_int_equal(evtimer_add(pool->step, &wait), 0);
    allocations_set_paused(false);
}

static struct blocking_task *pop_random_task(struct list *queue)
{
    struct list *node = prng_is_one_in(&fake.prng, 2) ? queue->next : queue->prev;
    list_remove(node);
    return container_of(node, struct blocking_task, node);
}

static void run_work(void *user)
{
    struct blocking_task *task = user;
    bool was_on_worker = fake_on_worker;
    fake_on_worker = false;
    task->run(task);
    fake_on_worker = was_on_worker;
}

static void run_task(struct blocking_pool *pool, struct blocking_task *task)
{
    if (fake.resolve == nullptr) {
        run_work(task);
    } else {
        struct fiber *fiber = fiber_new(run_work, task);
        if (fiber_resume(fiber)) {
            arp.pool = pool;
            arp.task = task;
            arp.fiber = fiber;
            return;
        }
    }
    list_append(&pool->completed, &task->node);
}

static void advance_pool(struct blocking_pool *pool)
{
    bool completes = list_is_empty(&pool->queued) || prng_is_one_in(&fake.prng, 2);
    if (completes && !list_is_empty(&pool->completed)) {
        struct blocking_task *task = pop_random_task(&pool->completed);
        pool->pending--;
        /* NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): container_of() */
        task->on_done(task);
    } else if (!list_is_empty(&pool->queued)) {
        run_task(pool, pop_random_task(&pool->queued));
    }
}

static void on_step(evutil_socket_t, short, void *user)
{
    for (size_t count = prng_next_below(&fake.prng, 4); count > 0; count--)
        advance_pool(user);
    schedule_step(user);
}

struct blocking_pool *blocking_pool_new(struct event_base *base)
{
    struct blocking_pool *pool = malloc(sizeof *pool);
    assert_non_null(pool);
    *pool = (struct blocking_pool){.step = evtimer_new(base, on_step, pool)};
    list_init(&pool->queued);
    list_init(&pool->completed);
    list_append(&all_pools, &pool->node);
    return pool;
}

void blocking_pool_free(struct blocking_pool *pool)
{
    if (pool == nullptr)
        return;
    if (arp.fiber != nullptr && arp.pool == pool)
        fake_arp_complete(false);
    while (has_tasks(pool))
        advance_pool(pool);
    event_free(pool->step);
    list_remove(&pool->node);
    free(pool);
}

bool blocking_pool_ensure_thread(struct blocking_pool *, struct error *)
{
    return true;
}

void blocking_pool_submit(struct blocking_pool *pool, struct blocking_task *task)
{
    pool->pending++;
    list_append(&pool->queued, &task->node);
    schedule_step(pool);
}

size_t blocking_pool_get_pending_count(const struct blocking_pool *pool)
{
    return pool->pending;
}

bool fake_pool_has_tasks(void)
{
    list_for_each (node, &all_pools)
        if (has_tasks(container_of(node, struct blocking_pool, node)))
            return true;
    return false;
}

static bool wait_for_arp(void)
{
    fake.resolve = nullptr;
    fiber_yield();
    return arp.resolved;
}

void fake_arp_block_next(void)
{
    assert_null(arp.fiber);
    fake.resolve = wait_for_arp;
}

bool fake_arp_is_blocked(void)
{
    return arp.fiber != nullptr;
}

void fake_arp_complete(bool resolved)
{
    assert_non_null(arp.fiber);
    arp.resolved = resolved;
    assert_false(fiber_resume(arp.fiber));
    arp.fiber = nullptr;
    list_append(&arp.pool->completed, &arp.task->node);
    schedule_step(arp.pool);
}
