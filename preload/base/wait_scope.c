#include "base/wait_scope.h"

#include "base/lock.h"

#include <errno.h>

/* Unlike the handlers of pthread_cleanup_push(), glibc runs these on longjmp() as well as on
 * cancellation. musl's longjmp() neither runs nor unlinks them, so there a scope is unlinked while
 * a signal handler runs. */
#ifdef __GLIBC__
void _pthread_cleanup_push(struct _pthread_cleanup_buffer *buffer, void (*routine)(void *),
                           void *argument);
void _pthread_cleanup_pop(struct _pthread_cleanup_buffer *buffer, int execute);
constexpr bool LONGJMP_RUNS_CLEANUP = true;
#else
constexpr bool LONGJMP_RUNS_CLEANUP = false;
#endif

/* Only set if LONGJMP_RUNS_CLEANUP is false. */
[[gnu::tls_model("initial-exec")]] static thread_local struct wait_scope *volatile linked_scope;

static void abort_scope(void *argument)
{
    struct wait_scope *scope = argument;
    linked_scope = nullptr;
    signal_deferral.depth = scope->outer_deferral_depth + 1;
    /* The handler of a fault may have interrupted the holder of a lock. */
    if (!is_reentrant_call())
        scope->on_abort(scope->context);
    signal_deferral.depth--;
}

static void link_scope(struct wait_scope *scope)
{
    _pthread_cleanup_push(&scope->cleanup, abort_scope, scope);
    if (!LONGJMP_RUNS_CLEANUP)
        linked_scope = scope;
}

static void unlink_scope(struct wait_scope *scope)
{
    if (!LONGJMP_RUNS_CLEANUP)
        linked_scope = nullptr;
    _pthread_cleanup_pop(&scope->cleanup, 0);
}

void wait_scope_enter(struct wait_scope *scope, void (*on_abort)(void *context), void *context)
{
    scope->on_abort = on_abort;
    scope->context = context;
    scope->outer_deferral_depth = signal_deferral.depth - locks_held;
    signals_defer();
    link_scope(scope);
}

void wait_scope_leave(struct wait_scope *scope)
{
    unlink_scope(scope);
    signals_resume();
}

int wait_scope_sleep(struct wait_scope *scope, int (*sleep)(void *context), uint64_t deadline,
                     bool restartable)
{
    enum signal_interruption interruption =
        deadline != 0 ? signals_get_deferred_interruption() : INTERRUPTION_NONE;
    signals_resume();
    int result = -1;
    if (!signal_causes_eintr(interruption, restartable))
        result = sleep(scope->context);
    else
        errno = EINTR;
    signals_defer();
    return result;
}

struct wait_scope *wait_scope_suspend(void)
{
    struct wait_scope *scope = linked_scope;
    if (scope != nullptr)
        unlink_scope(scope);
    return scope;
}

void wait_scope_resume(struct wait_scope *scope)
{
    if (scope != nullptr)
        link_scope(scope);
}
