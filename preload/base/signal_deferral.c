#include "base/signal_deferral.h"

#include "base/real.h"

#include <errno.h>
#include <pthread.h>
#include <sys/param.h>
#include <sys/syscall.h>
#include <ucontext.h>

[[gnu::tls_model("initial-exec")]] thread_local volatile struct signal_deferral signal_deferral;

static bool is_deferred(int number)
{
    return (signal_deferral.signals >> (number - 1) & 1) != 0;
}

/* Queues the signal for this thread again, so that the kernel later delivers it with its original
 * `info` and with the stack, mask and context that the application requested. */
static bool requeue_signal(void (*handler)(int, siginfo_t *, void *), int number, siginfo_t *info)
{
    sigset_t blocked;
    sigset_t previous;
    sigemptyset(&blocked);
    sigaddset(&blocked, number);
    pthread_sigmask(SIG_BLOCK, &blocked, &previous); /* for SA_NODEFER */
    if (REAL(syscall)(SYS_rt_tgsigqueueinfo, getpid(), REAL(syscall)(SYS_gettid), number, info) !=
        0) {
        pthread_sigmask(SIG_SETMASK, &previous, nullptr);
        return false;
    }
    struct sigaction action;
    if (REAL(sigaction)(number, nullptr, &action) == 0 && action.sa_handler == SIG_DFL &&
        ((unsigned)action.sa_flags & SA_RESETHAND) != 0) {
        action.sa_sigaction = handler;
        REAL(sigaction)(number, &action, nullptr);
    }
    return true;
}

bool signal_try_defer(void (*handler)(int, siginfo_t *, void *), int number, siginfo_t *info,
                      void *context)
{
    /* With depth 0 and deferred signals, signals_deliver_deferred() is about to run. */
    if ((signal_deferral.depth == 0 && signal_deferral.signals == 0) || info == nullptr ||
        context == nullptr)
        return false;
    sigset_t *return_mask = &((ucontext_t *)context)->uc_sigmask;
    /* A deferred signal arrives again only if `return_mask` had no effect, as under Valgrind. */
    if (is_deferred(number) || sigismember(return_mask, number) == 1)
        return false;
    int saved_errno = errno;
    bool is_queued = requeue_signal(handler, number, info);
    errno = saved_errno;
    if (is_queued) {
        sigaddset(return_mask, number);
        __atomic_fetch_or(&signal_deferral.signals, UINT64_C(1) << (number - 1), __ATOMIC_RELAXED);
    }
    return is_queued;
}

void signals_deliver_deferred(void)
{
    int saved_errno = errno;
    sigset_t all;
    sigset_t mask;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, &mask);
    for (int number = 1; number < NSIG; number++)
        if (is_deferred(number))
            sigdelset(&mask, number);
    signal_deferral.signals = 0;
    pthread_sigmask(SIG_SETMASK, &mask, nullptr);
    errno = saved_errno;
}

static enum signal_interruption get_interruption(int number)
{
    struct sigaction action;
    int saved_errno = errno;
    int status = REAL(sigaction)(number, nullptr, &action);
    errno = saved_errno;
    if (status != 0 || action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN)
        return INTERRUPTION_NONE;
    return (action.sa_flags & SA_RESTART) != 0 ? INTERRUPTION_RESTARTABLE : INTERRUPTION_EINTR;
}

enum signal_interruption signals_get_deferred_interruption(void)
{
    enum signal_interruption result = INTERRUPTION_NONE;
    for (int number = 1; signal_deferral.signals != 0 && number < NSIG; number++) {
        enum signal_interruption interruption =
            is_deferred(number) ? get_interruption(number) : INTERRUPTION_NONE;
        result = MAX(result, interruption);
    }
    return result;
}
