/* preload/base/wait_scope.h: the part of a call that waits for traffic. Within it, signal handlers
 * run only in wait_scope_sleep(). If one leaves by siglongjmp(), or the thread is cancelled, a
 * callback releases what the wait holds. All functions preserve errno unless noted otherwise. */
#pragma once
#include <pthread.h>
#include <stdint.h>

/* Lives on the stack of the waiting thread. Its members are private. */
struct wait_scope {
#ifdef __GLIBC__
    struct _pthread_cleanup_buffer cleanup;
#else
    struct __ptcb cleanup;
#endif
    void (*on_abort)(void *context);
    void *context;
    unsigned outer_deferral_depth;
};

/* `on_abort` runs in place of wait_scope_leave() if the call never returns. It may take locks. */
void wait_scope_enter(struct wait_scope *scope, void (*on_abort)(void *context), void *context);
void wait_scope_leave(struct wait_scope *scope);

/* Every sleep on rings goes through this function. It returns the result and errno of `sleep`,
 * which blocks in the kernel until `deadline`, and gets the scope's context. If a signal arrived
 * earlier in the scope, it fails with EINTR instead, unless the wait is `restartable` and the
 * handler has SA_RESTART. The caller must hold no lock. */
int wait_scope_sleep(struct wait_scope *scope, int (*sleep)(void *context), uint64_t deadline,
                     bool restartable);

/* Call them before and after a signal handler of the application, with the result of the first. */
struct wait_scope *wait_scope_suspend(void);
void wait_scope_resume(struct wait_scope *scope);
