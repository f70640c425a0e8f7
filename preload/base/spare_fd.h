/* preload/base/spare_fd.h: runs a function that needs a descriptor in a process that has none left.
 * Async-signal-safe. */
#pragma once

/* Runs `run(argument)` in a task that shares this process's memory, but has a copy of its
 * descriptor table in which one entry other than `kept_fd` is closed. Blocks until it has returned.
 * Does not call `run` if the task cannot be created. Requires a call guard. */
void spare_fd_run(int (*run)(void *argument), void *argument, int kept_fd);
