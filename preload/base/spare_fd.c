#include "base/spare_fd.h"

#include "base/memory.h"
#include "base/real.h"

#include <sched.h>
#include <signal.h>
#include <sys/wait.h>

constexpr int STACK_BYTES = 64 << 10;

struct spare_fd_task {
    int (*run)(void *argument);
    void *argument;
    int kept_fd;
};

static int run_task(void *argument)
{
    const struct spare_fd_task *task = argument;
    REAL(close)(task->kept_fd == 0 ? 1 : 0);
    return task->run(task->argument);
}

void spare_fd_run(int (*run)(void *argument), void *argument, int kept_fd)
{
    char *stack = scratch_acquire(STACK_BYTES);
    if (stack == nullptr)
        return;
    /* The task must not run the application's handlers. It has no exit signal, so the application's
     * wait() does not report it. */
    sigset_t all_signals;
    sigset_t saved_mask;
    sigfillset(&all_signals);
    pthread_sigmask(SIG_SETMASK, &all_signals, &saved_mask);
    struct spare_fd_task task = {.run = run, .argument = argument, .kept_fd = kept_fd};
    pid_t pid = REAL(clone)(run_task, stack + STACK_BYTES, CLONE_VM | CLONE_VFORK, &task);
    if (pid > 0)
        waitpid(pid, nullptr, (int)__WCLONE);
    pthread_sigmask(SIG_SETMASK, &saved_mask, nullptr);
    scratch_release(stack);
}
