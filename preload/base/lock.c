#include "base/lock.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <time.h>

constexpr int MAX_YIELDS = 16;
constexpr int RETRY_SLEEP_NS = 50000;

[[gnu::tls_model("initial-exec")]] thread_local volatile unsigned locks_held;
static atomic_uint pin_count;

/* A lock is held for nanoseconds, unless its holder is preempted or waits for a reply from the
 * proxy. Polling in those cases, instead of using a futex, lets spinlock_release() be a single
 * store. */
static void back_off(unsigned attempt)
{
    SCOPED_CALL_GUARD;
    if (attempt < MAX_YIELDS)
        sched_yield();
    else
        nanosleep(&(struct timespec){.tv_nsec = RETRY_SLEEP_NS}, nullptr);
}

void spinlock_acquire_contended(struct spinlock *lock)
{
    for (unsigned attempt = 0; atomic_exchange(&lock->held, true); attempt++)
        back_off(attempt);
}

void mappings_pin(void)
{
    signals_defer();
    locks_held++;
    pin_count++;
}

void mappings_unpin(void)
{
    pin_count--;
    locks_held--;
    signals_resume();
}

void mappings_wait_until_unpinned(void)
{
    for (unsigned attempt = 0; pin_count > 0; attempt++)
        back_off(attempt);
}

void mappings_reset_after_fork(void)
{
    pin_count = 0;
}

struct call_guard call_guard_enter(void)
{
    signals_defer();
    struct call_guard guard = {.saved_errno = errno};
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &guard.cancel_state);
    return guard;
}

void call_guard_leave(const struct call_guard *guard)
{
    pthread_setcancelstate(guard->cancel_state, nullptr);
    errno = guard->saved_errno;
    signals_resume();
}
