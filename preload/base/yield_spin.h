/* preload/base/yield_spin.h: lets a thread poll its rings before it sleeps, by the rule of
 * common/adaptive_poll.h. Call it within a wait_scope, which defers signal handlers without a
 * system call. All functions preserve errno. */
#pragma once
#include <signal.h>
#include <stdint.h>

/* Call it after a check that found no event. If it returns true, call yield_spin_yield_cpu() and
 * check again. Otherwise go on to wait_scope_sleep(), which reports an expired `deadline`, or a
 * signal that has arrived. `mask` is the application's signal mask for the wait, or nullptr. */
bool yield_spin_should_continue(uint64_t deadline, const sigset_t *mask);

/* The caller must hold no lock. */
void yield_spin_yield_cpu(void);

/* Call it before the wait returns. `has_event` is false after a timeout or a signal. */
void yield_spin_end_wait(bool has_event);
