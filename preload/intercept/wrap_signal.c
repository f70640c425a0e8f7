/* preload/intercept/wrap_signal.c: installs the application's signal handlers behind trampolines,
 * which defer them while the library's state is inconsistent. Queries report the application's own
 * handlers. */
#include "base/process.h"
#include "base/real.h"
#include "base/signal_deferral.h"
#include "base/wait_scope.h"

union signal_handler {
    void (*plain)(int number);
    void (*with_info)(int number, siginfo_t *info, void *context);
};

/* There is a table and a trampoline for each signature, so that the kernel's action, which changes
 * atomically, also selects the signature. */
static void (*_Atomic plain_handlers[NSIG])(int);
static void (*_Atomic info_handlers[NSIG])(int, siginfo_t *, void *);

static void on_plain_signal(int number, siginfo_t *info, void *context);
static void on_info_signal(int number, siginfo_t *info, void *context);

static void dispatch_signal(bool has_info, int number, siginfo_t *info, void *context)
{
    /* A fault recurs until its handler runs. A seccomp filter may forbid the calls that defer. */
    if (number != SIGSEGV && number != SIGBUS && process.active &&
        signal_try_defer(has_info ? on_info_signal : on_plain_signal, number, info, context))
        return;
    /* If the handler does not return, the interrupted code never ends its deferral. */
    struct signal_deferral interrupted = signal_deferral;
    struct wait_scope *scope = wait_scope_suspend();
    signal_deferral = (struct signal_deferral){};
    if (has_info)
        info_handlers[number](number, info, context);
    else
        plain_handlers[number](number);
    signal_deferral = interrupted;
    wait_scope_resume(scope);
}

static void on_plain_signal(int number, siginfo_t *info, void *context)
{
    dispatch_signal(false, number, info, context);
}

static void on_info_signal(int number, siginfo_t *info, void *context)
{
    dispatch_signal(true, number, info, context);
}

static bool needs_trampoline(int number, const struct sigaction *action)
{
    /* An instruction raises these, and none of the library's does. */
    if (number == SIGILL || number == SIGFPE || number == SIGTRAP || number == SIGSYS)
        return false;
    return action->sa_handler != SIG_DFL && action->sa_handler != SIG_IGN &&
           action->sa_sigaction != on_plain_signal && action->sa_sigaction != on_info_signal &&
           !process_is_vfork_child();
}

/* Stores the handler of `action`, and replaces it with a trampoline. */
static void insert_trampoline(int number, struct sigaction *action)
{
    if ((action->sa_flags & SA_SIGINFO) != 0) {
        info_handlers[number] = action->sa_sigaction;
        action->sa_sigaction = on_info_signal;
    } else {
        plain_handlers[number] = action->sa_handler;
        action->sa_sigaction = on_plain_signal;
        action->sa_flags |= SA_SIGINFO;
    }
}

WRAP(int, sigaction, int number, const struct sigaction *action, struct sigaction *previous)
{
    if (number <= 0 || number >= NSIG)
        return REAL(sigaction)(number, action, previous);
    auto previous_plain = atomic_load(&plain_handlers[number]);
    auto previous_with_info = atomic_load(&info_handlers[number]);
    struct sigaction wrapped;
    if (action != nullptr && needs_trampoline(number, action)) {
        wrapped = *action;
        insert_trampoline(number, &wrapped);
        action = &wrapped;
    }
    int status = REAL(sigaction)(number, action, previous);
    if (status != 0 || previous == nullptr)
        return status;
    if (previous->sa_sigaction == on_info_signal) {
        previous->sa_sigaction = previous_with_info;
    } else if (previous->sa_sigaction == on_plain_signal) {
        previous->sa_handler = previous_plain;
        previous->sa_flags &= ~SA_SIGINFO;
    }
    return 0;
}

/* The C library's `install` calls sigaction() internally, with flags that only it knows. So the
 * trampoline is inserted afterwards. */
static sighandler_t install_handler(typeof(&signal) install, int number, sighandler_t handler)
{
    union signal_handler previous = {.plain = install(number, handler)};
    if (previous.plain == SIG_ERR)
        return SIG_ERR;
    if (previous.with_info == on_plain_signal)
        previous.plain = plain_handlers[number];
    else if (previous.with_info == on_info_signal)
        previous.with_info = info_handlers[number];
    struct sigaction action;
    if (REAL(sigaction)(number, nullptr, &action) == 0 && needs_trampoline(number, &action)) {
        insert_trampoline(number, &action);
        REAL(sigaction)(number, &action, nullptr);
    }
    return previous.plain;
}

WRAP(sighandler_t, signal, int number, sighandler_t handler)
{
    return install_handler(REAL(signal), number, handler);
}
WRAP_ALIAS(bsd_signal, signal);

/* What signal() compiles to in a strict ISO C or POSIX mode. */
WRAP(sighandler_t, __sysv_signal, int number, sighandler_t handler)
{
    return install_handler(REAL(__sysv_signal), number, handler);
}
WRAP_ALIAS(sysv_signal, __sysv_signal);

WRAP(sighandler_t, sigset, int number, sighandler_t handler)
{
    /* Avoids REAL(), since the declaration of sigset() is deprecated. */
    return install_handler((typeof(&signal))real_get(REAL_sigset), number, handler);
}
