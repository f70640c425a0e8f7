#include "event/loop.h"

#include "base/clock.h"

#include <event2/event.h>
#include <sched.h>

/* Tasks defer further tasks: a link's flush frees buffer space, so a connection reads, so the link
 * flushes again. Two passes complete the usual chain without polling the sockets in between. */
constexpr int TASK_PASSES = 2;

/* Between these yields only the pollers run, which needs no system call. */
constexpr int YIELDS_PER_ITERATION = 8;

void loop_init(struct loop *loop, struct event_base *base, uint64_t spin_ns)
{
    *loop = (struct loop){.base = base, .idle_policy.spin_ns = spin_ns};
    list_init(&loop->deferred_tasks);
    list_init(&loop->background_tasks);
    list_init(&loop->pollers);
}

static bool run_deferred_tasks(struct loop *loop)
{
    struct list batch;
    list_init(&batch);
    list_splice(&batch, &loop->deferred_tasks);

    bool has_tasks = !list_is_empty(&batch);
    for (struct list *node; (node = list_pop(&batch)) != nullptr;) {
        struct loop_task *task = container_of(node, struct loop_task, node);
        task->run(task);
    }
    return has_tasks;
}

static void run_background_tasks(struct loop *loop)
{
    if (list_is_empty(&loop->background_tasks))
        return;
    uint64_t until_ns = clock_now_ns() + LOOP_TASK_BUDGET_NS;
    for (int i = 0;
         i < LOOP_BACKGROUND_TASKS_PER_ITERATION && !list_is_empty(&loop->background_tasks); i++) {
        struct loop_task *task =
            container_of(list_pop(&loop->background_tasks), struct loop_task, node);
        task->run(task);
        if (clock_now_ns() >= until_ns)
            return;
    }
}

static bool has_work(const struct loop *loop)
{
    return loop->is_iteration_requested || !list_is_empty(&loop->deferred_tasks) ||
           !list_is_empty(&loop->background_tasks);
}

static bool should_keep_spinning(struct loop *loop, bool did_work)
{
    if (loop->idle_policy.spin_ns == 0)
        return false;
    uint64_t now_ns = clock_now_ns();
    if (did_work)
        loop->last_work_ns = now_ns;
    return now_ns - loop->last_work_ns < loop->idle_policy.spin_ns;
}

static void end_wait(struct loop *loop)
{
    if (!adaptive_poll_is_waiting(&loop->yield_state))
        return;
    adaptive_poll_end_wait(&loop->yield_state, true, clock_now_ns());
    loop->permitted_waits -= loop->permitted_waits > 0;
}

/* Returns false, without yielding, if the loop should sleep. */
static bool try_yield(struct loop *loop, bool did_work)
{
    struct adaptive_poll_settings settings = loop->idle_policy.yield;
    bool may_begin = did_work && (settings.is_forced || loop->permitted_waits > 0);
    if (settings.spin_ns == 0 || !(may_begin || adaptive_poll_is_waiting(&loop->yield_state)))
        return false;
    uint64_t start_ns = clock_now_ns();
    if (!adaptive_poll_should_yield(&loop->yield_state, settings, start_ns))
        return false;
    sched_yield();
    adaptive_poll_record_yield(&loop->yield_state, start_ns, clock_now_ns());
    return true;
}

/* Returns true if a poller found work or a deferred task ran. */
static bool run_pollers_and_tasks(struct loop *loop)
{
    bool did_work = loop->has_run_tasks;
    loop->has_run_tasks = false;
    loop->is_finishing = true;
    loop->is_iteration_requested = false;
    list_for_each_safe (node, &loop->pollers) {
        struct loop_poller *poller = container_of(node, struct loop_poller, node);
        did_work |= poller->poll(poller);
    }
    run_background_tasks(loop);
    for (int pass = 0; pass < TASK_PASSES; pass++)
        did_work |= run_deferred_tasks(loop);
    loop->inline_task_count = 0;
    loop->inline_task_ns = 0;
    loop->is_finishing = false;
    return did_work;
}

bool loop_finish_iteration(struct loop *loop)
{
    for (int yield_count = 1;; yield_count++) {
        bool did_work = run_pollers_and_tasks(loop);
        if (did_work)
            end_wait(loop);
        if (should_keep_spinning(loop, did_work) || has_work(loop))
            return false;
        if (!try_yield(loop, did_work))
            break;
        if (yield_count == YIELDS_PER_ITERATION)
            return false;
    }
    list_for_each (node, &loop->pollers) {
        struct loop_poller *poller = container_of(node, struct loop_poller, node);
        if (!poller->arm(poller))
            return false;
    }
    return !has_work(loop);
}

void loop_run_iteration(struct loop *loop)
{
    event_base_loop(loop->base,
                    loop_finish_iteration(loop) ? EVLOOP_ONCE : EVLOOP_ONCE | EVLOOP_NONBLOCK);
}

void loop_run_or_queue_task(struct loop *loop, struct loop_task *task)
{
    if (loop->inline_task_count == LOOP_INLINE_TASKS_PER_ITERATION ||
        loop->inline_task_ns >= LOOP_TASK_BUDGET_NS) {
        loop_queue_background_task(loop, task);
        return;
    }
    loop->inline_task_count++;
    loop_cancel_task(task);
    uint64_t before_ns = clock_now_ns();
    task->run(task);
    loop->inline_task_ns += clock_now_ns() - before_ns;
}

void loop_run_deferred_tasks(struct loop *loop)
{
    if (loop->is_finishing)
        return;
    loop->is_finishing = true;
    loop->has_run_tasks |= run_deferred_tasks(loop);
    loop->is_finishing = false;
}
