/* A deterministic replacement for event/blocking_pool.c. A task and its on_done callback each run
 * in a random iteration of the owner's loop. fake_on_worker is false while the task runs. */
#pragma once
#include "event/blocking_pool.h"

/* Returns whether any pool has a task or callback that is ready to run. */
bool fake_pool_has_tasks(void);

/* Makes the next ARP resolution on RoCE block in a fiber until fake_arp_complete() supplies its
 * result. */
void fake_arp_block_next(void);
bool fake_arp_is_blocked(void);
void fake_arp_complete(bool resolved);
