/* event/serial_queue.h: runs blocking tasks one at a time, in submission order. Call only from the
 * loop's thread. */
#pragma once
#include "event/blocking_pool.h"

struct serial_queue {
    struct blocking_pool *pool;
    struct blocking_task runner;   /* submitted to `pool` on behalf of `current` */
    struct blocking_task *current; /* or nullptr */
    struct list waiting;
};

void serial_queue_init(struct serial_queue *queue, struct blocking_pool *pool);

/* `task` starts after the previous task's on_done. The last on_done may free `queue`. */
void serial_queue_submit(struct serial_queue *queue, struct blocking_task *task);
