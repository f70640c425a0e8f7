/* event/loop.h: an event loop that adds pollers and task queues to libevent. Call only from the
 * loop's thread.
 *
 * One iteration runs libevent's callbacks, the pollers, some background tasks, and the deferred
 * tasks, in that order. */
#pragma once
#include "base/list.h"
#include "common/adaptive_poll.h"

constexpr int LOOP_BACKGROUND_TASKS_PER_ITERATION = 8;
constexpr int LOOP_INLINE_TASKS_PER_ITERATION = 64;
constexpr int LOOP_PERMITTED_WAITS = 8;

/* The time limit per iteration for either kind of task: one connect() can take milliseconds. */
constexpr uint64_t LOOP_TASK_BUDGET_NS = 2000000;

struct event_base;

/* What an idle loop does before it sleeps. Zeroed, it sleeps immediately. */
struct loop_idle_policy {
    uint64_t spin_ns; /* how long it spins after its last work; UINT64_MAX never sleeps */
    /* How it polls with sched_yield() instead. Unless forced, see loop_permit_yielding(). */
    struct adaptive_poll_settings yield;
};

struct loop {
    struct event_base *base; /* borrowed */
    struct loop_idle_policy idle_policy;
    struct adaptive_poll yield_state;
    unsigned permitted_waits; /* see loop_permit_yielding() */
    uint64_t last_work_ns;
    struct list deferred_tasks, background_tasks, pollers;
    unsigned inline_task_count;  /* run by loop_run_or_queue_task() in this iteration */
    uint64_t inline_task_ns;     /* their total run time */
    bool is_iteration_requested; /* see loop_request_iteration() */
    bool has_run_tasks;          /* a callback has run deferred tasks in this iteration */
    bool is_finishing;           /* pollers or tasks are running */
};

/* Work for the end of the iteration, so that one system call or doorbell serves many events. */
struct loop_task {
    struct list node;
    void (*run)(struct loop_task *task);
};

/* A source of input that can be checked without a system call. */
struct loop_poller {
    struct list node;
    /* Runs in every iteration, and returns true if it found work. It may remove only itself. */
    bool (*poll)(struct loop_poller *poller);
    /* Runs before the loop sleeps, to request a wakeup through a descriptor. Returns false if work
     * has arrived since poll(); the loop then does not sleep. */
    bool (*arm)(struct loop_poller *poller);
};

void loop_init(struct loop *loop, struct event_base *base, uint64_t spin_ns);

/* Runs the pollers and tasks. Returns true if the loop may now sleep. */
bool loop_finish_iteration(struct loop *loop);

/* Calls loop_finish_iteration(), sleeps if allowed, and runs libevent's callbacks. */
void loop_run_iteration(struct loop *loop);

/* Runs the deferred tasks now, unless called from a poller or task. Call it only as the last step
 * of a callback, since a task may free any object. */
void loop_run_deferred_tasks(struct loop *loop);

static inline void loop_task_init(struct loop_task *task, void (*run)(struct loop_task *))
{
    list_init(&task->node);
    task->run = run;
}

/* Queues `task` unless it is queued. It may free or defer itself; a task that keeps deferring
 * itself cannot starve the sockets. */
static inline void loop_defer_task(struct loop *loop, struct loop_task *task)
{
    if (list_is_empty(&task->node))
        list_append(&loop->deferred_tasks, &task->node);
}

/* Like loop_defer_task(), for tasks of which thousands may be queued at once. Only a few run per
 * iteration. Each should take about 0.2 ms at most, and queue itself again if it has more work. */
static inline void loop_queue_background_task(struct loop *loop, struct loop_task *task)
{
    if (list_is_empty(&task->node))
        list_append(&loop->background_tasks, &task->node);
}

/* For such tasks when latency matters: runs `task` inline while this iteration's limits allow, and
 * otherwise queues it as a background task. */
void loop_run_or_queue_task(struct loop *loop, struct loop_task *task);

/* For a poller: makes the loop check its descriptors, without sleeping, before the next poll. */
static inline void loop_request_iteration(struct loop *loop)
{
    loop->is_iteration_requested = true;
}

/* For a poller that has found work from a source that polls too: lets the next few waits poll.
 * Other traffic gains nothing from that. */
static inline void loop_permit_yielding(struct loop *loop)
{
    loop->permitted_waits = LOOP_PERMITTED_WAITS;
}

/* Returns whether the current iteration is one of the many that an idle loop makes as it polls. */
static inline bool loop_is_spinning(const struct loop *loop)
{
    return loop->idle_policy.spin_ns != 0 || loop->yield_state.phase == ADAPTIVE_POLL_POLLING;
}

static inline void loop_cancel_task(struct loop_task *task)
{
    list_remove(&task->node);
}

/* Undo with list_remove(&poller->node). */
static inline void loop_add_poller(struct loop *loop, struct loop_poller *poller)
{
    list_append(&loop->pollers, &poller->node);
}
