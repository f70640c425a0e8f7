#include "intercept/wrap_fork.h"

#include "base/process.h"
#include "base/real.h"
#include "scan/coverage.h"
#include "socket/descriptor.h"
#include "socket/tracked_socket.h"

#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>

#ifndef SYS_clone3
#define SYS_clone3 435
#endif

#if !defined(__GLIBC__) || __GLIBC_MINOR__ < 34
pid_t _Fork(void);
#endif

static void on_fork_prepare(void)
{
    SCOPED_CALL_GUARD;
    /* Otherwise a server that forks for each connection would scan in every child. */
    if (tracked_sockets_get_fd_limit() > 0)
        coverage_start_scanning();
    tracked_sockets_prepare_fork();
}

/* Rings and notifiers remain the parent's, so the child drops its copies. */
static void on_fork_child(void)
{
    SCOPED_CALL_GUARD;
    if (process.active) /* otherwise a seccomp filter may forbid getpid() */
        process.pid = getpid();
    mappings_reset_after_fork();
    tracked_sockets_reset_after_fork();
    epoll_sets_reset_after_fork();
    app_notifiers_reset_after_fork();
}

bool fork_register_handlers(void)
{
    return pthread_atfork(on_fork_prepare, nullptr, on_fork_child) == 0;
}

/* Returns whether the child of a clone with `flags` must call on_fork_child(). */
static bool prepare_clone(uint64_t flags)
{
    if ((flags & CLONE_VM) != 0)
        return false;
    /* With CLONE_FILES, each process could close the other's descriptors unnoticed. With
     * CLONE_SETTLS, the child cannot run the handler. */
    if ((flags & (CLONE_FILES | CLONE_SETTLS)) != 0) {
        descriptors_disable_tracking();
        return false;
    }
    on_fork_prepare();
    return true;
}

WRAP(pid_t, _Fork, void)
{
    on_fork_prepare();
    pid_t pid = REAL(_Fork)();
    if (pid == 0)
        on_fork_child();
    return pid;
}

struct clone_task {
    int (*run)(void *argument);
    void *argument;
};

static int run_clone_task(void *argument)
{
    const struct clone_task *task = argument;
    on_fork_child();
    return task->run(task->argument);
}

/* The last three parameters are optional, which the ABI passes like any other argument. */
WRAP(int, clone, int (*run)(void *), void *stack, int flags, void *argument, pid_t *parent_tid,
     void *tls, pid_t *child_tid)
{
    if (run == nullptr || !prepare_clone((unsigned)flags))
        return REAL(clone)(run, stack, flags, argument, parent_tid, tls, child_tid);
    /* `stack` may overlap this frame, so the task is not on it. Each child has its own copy. */
    [[gnu::tls_model("initial-exec")]] static thread_local struct clone_task task;
    task = (struct clone_task){.run = run, .argument = argument};
    return REAL(clone)(run_clone_task, stack, flags, &task, parent_tid, tls, child_tid);
}

bool fork_try_syscall(long number, const long arguments[static 6], long *result)
{
    uint64_t flags = CLONE_VM;
    if (number == SYS_clone)
        flags = (uint64_t)arguments[0];
    else if (number == SYS_clone3 && arguments[0] != 0 && (size_t)arguments[1] >= sizeof flags)
        flags = *(const uint64_t *)arguments[0]; // NOLINT(*-no-int-to-ptr): clone_args.flags
#ifdef SYS_fork
    else if (number == SYS_fork)
        flags = 0;
#endif
    if (!prepare_clone(flags))
        return false;
    *result = REAL(syscall)(number, arguments[0], arguments[1], arguments[2], arguments[3],
                            arguments[4], arguments[5]);
    if (*result == 0)
        on_fork_child();
    return true;
}

WRAP(int, unshare, int flags)
{
    if ((flags & CLONE_FILES) != 0)
        descriptors_prepare_unshare();
    return REAL(unshare)(flags);
}
