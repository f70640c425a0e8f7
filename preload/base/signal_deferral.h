/* preload/base/signal_deferral.h: postpones the application's signal handlers while the library's
 * state is inconsistent, because a handler may leave by siglongjmp(). It costs no system call
 * unless a signal arrives. All functions apply to the calling thread, and preserve errno. */
#pragma once
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>

struct signal_deferral {
    unsigned depth;
    uint64_t signals; /* bit N - 1 is set if signal N is blocked and pending until `depth` is 0 */
};

[[gnu::tls_model(
    "initial-exec")]] extern thread_local volatile struct signal_deferral signal_deferral;

/* Private: the out-of-line part of signals_resume(). */
void signals_deliver_deferred(void);

/* Calls may nest. The caller must not wait for traffic until signals_resume(). */
static inline void signals_defer(void)
{
    signal_deferral.depth++;
    atomic_signal_fence(memory_order_seq_cst);
}

/* The outermost call runs the deferred handlers, so it may not return. */
static inline void signals_resume(void)
{
    atomic_signal_fence(memory_order_seq_cst);
    if (--signal_deferral.depth == 0 && signal_deferral.signals != 0)
        signals_deliver_deferred();
}

/* Call it from `handler`, which the kernel has invoked with the other arguments. Returns true if
 * the signal is deferred, and the kernel will invoke `handler` again. */
bool signal_try_defer(void (*handler)(int, siginfo_t *, void *), int number, siginfo_t *info,
                      void *context);

/* The effect of a signal on a blocking call. Of several signals, the highest value applies. */
enum signal_interruption {
    INTERRUPTION_NONE,
    INTERRUPTION_RESTARTABLE, /* the handler has SA_RESTART */
    INTERRUPTION_EINTR
};

enum signal_interruption signals_get_deferred_interruption(void);

static inline bool signal_causes_eintr(enum signal_interruption interruption, bool restartable)
{
    return interruption == INTERRUPTION_EINTR ||
           (interruption == INTERRUPTION_RESTARTABLE && !restartable);
}
