/* preload/intercept/wrap_fork.h: runs the library's fork handlers for every call that copies the
 * address space, including those that skip pthread_atfork(). */
#pragma once

/* Returns false if pthread_atfork() fails. */
[[nodiscard]] bool fork_register_handlers(void);

/* If the system call `number` creates a process with a copy of this one's memory, makes that call,
 * sets `*result` and errno as syscall() does, and returns true. */
bool fork_try_syscall(long number, const long arguments[static 6], long *result);
