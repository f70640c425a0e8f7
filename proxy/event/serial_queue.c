#include "event/serial_queue.h"

static void start_next_task(struct serial_queue *queue)
{
    if (queue->current != nullptr)
        return;
    /* NOLINTNEXTLINE(clang-analyzer-core.NullPointerArithm): the list is not empty */
    queue->current = container_of(list_pop(&queue->waiting), struct blocking_task, node);
    blocking_pool_submit(queue->pool, &queue->runner);
}

static void run_current_task(struct blocking_task *runner)
{
    struct blocking_task *task = container_of(runner, struct serial_queue, runner)->current;
    task->run(task);
}

static void on_current_task_done(struct blocking_task *runner)
{
    struct serial_queue *queue = container_of(runner, struct serial_queue, runner);
    struct blocking_task *task = queue->current;
    if (list_is_empty(&queue->waiting)) { /* on_done may free `queue` */
        queue->current = nullptr;
        task->on_done(task);
        return;
    }
    task->on_done(task);
    queue->current = nullptr;
    start_next_task(queue);
}

void serial_queue_init(struct serial_queue *queue, struct blocking_pool *pool)
{
    *queue = (struct serial_queue){
        .pool = pool, .runner = {.run = run_current_task, .on_done = on_current_task_done}};
    list_init(&queue->waiting);
}

void serial_queue_submit(struct serial_queue *queue, struct blocking_task *task)
{
    list_append(&queue->waiting, &task->node);
    start_next_task(queue);
}
