/* preload/base/lock.h: protects the library's state from concurrent threads, signal handlers and
 * thread cancellation.
 *
 * The lock order is tracked socket, attach request, epoll set, notifier. No lock is held while
 * waiting for traffic or at a cancellation point, so scoped cleanups need no stack unwinding. The
 * application's signal handlers are deferred under a lock or a call guard, except those for faults
 * and those that were installed by a raw system call. */
#pragma once
#include "base/signal_deferral.h"

#include <stdatomic.h>

/* A zeroed lock is unlocked. */
struct spinlock {
    atomic_bool held;
};

[[gnu::tls_model("initial-exec")]] extern thread_local volatile unsigned locks_held;

/* On entry to a wrapper, returns whether the caller is a signal handler that interrupted this
 * thread while it held a lock. Such a call must not acquire any lock. */
static inline bool is_reentrant_call(void)
{
    return locks_held > 0;
}

void spinlock_acquire_contended(struct spinlock *lock);

static inline struct spinlock *spinlock_acquire(struct spinlock *lock)
{
    signals_defer();
    locks_held++;
    atomic_signal_fence(memory_order_seq_cst);
    if (atomic_exchange_explicit(&lock->held, true, memory_order_acquire))
        spinlock_acquire_contended(lock);
    return lock;
}

static inline void spinlock_release(struct spinlock *lock)
{
    atomic_store_explicit(&lock->held, false, memory_order_release);
    atomic_signal_fence(memory_order_seq_cst);
    locks_held--;
    signals_resume();
}

static inline void spinlock_release_at_scope_exit(struct spinlock *const *lock)
{
    spinlock_release(*lock);
}

/* Holds `lock` until the end of the enclosing block. */
#define SCOPED_LOCK(lock)                                                                          \
    [[gnu::cleanup(spinlock_release_at_scope_exit),                                                \
      maybe_unused]] struct spinlock *const scoped_lock = spinlock_acquire(lock)

/* No shared mapping is unmapped between these two calls, so one may be accessed without a lock. */
void mappings_pin(void);
void mappings_unpin(void);

/* Call it between clearing the last pointer to a mapping and unmapping it. */
void mappings_wait_until_unpinned(void);

void mappings_reset_after_fork(void);

struct call_guard {
    int saved_errno, cancel_state;
};

struct call_guard call_guard_enter(void);
void call_guard_leave(const struct call_guard *guard);

/* Hides the library's own system calls from the application: it disables thread cancellation and
 * defers signal handlers until the end of the enclosing block, and then restores errno. Guards may
 * nest. */
#define SCOPED_CALL_GUARD                                                                          \
    [[gnu::cleanup(call_guard_leave), maybe_unused]] const struct call_guard call_guard =          \
        call_guard_enter()
