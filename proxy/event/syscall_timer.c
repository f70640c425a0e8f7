#include "event/syscall_timer.h"

#include <signal.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

constexpr long INTERVAL_NS = 2000000;

/* SIGURG is ignored by default, so a handler for it changes no other behaviour. */
constexpr int TIMER_SIGNAL = SIGURG;

/* glibc has this member, but does not define its documented name. */
#ifndef sigev_notify_thread_id
#define sigev_notify_thread_id _sigev_un._tid
#endif

struct syscall_timer {
    timer_t id;
};

static void on_signal(int)
{
}

struct syscall_timer *syscall_timer_new(void)
{
    struct sigaction action = {.sa_handler = on_signal};
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = TIMER_SIGNAL};
    event.sigev_notify_thread_id = gettid();
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, TIMER_SIGNAL);
    sigaction(TIMER_SIGNAL, &action, nullptr);
    pthread_sigmask(SIG_UNBLOCK, &set, nullptr);

    struct syscall_timer *timer = malloc(sizeof *timer);
    if (timer == nullptr || timer_create(CLOCK_MONOTONIC, &event, &timer->id) == 0)
        return timer;
    free(timer);
    return nullptr;
}

void syscall_timer_free(struct syscall_timer *timer)
{
    if (timer != nullptr)
        timer_delete(timer->id);
    free(timer);
}

static void set_timer(struct syscall_timer *timer, long delay_ns)
{
    struct itimerspec times = {.it_value.tv_nsec = delay_ns, .it_interval.tv_nsec = INTERVAL_NS};
    timer_settime(timer->id, 0, &times, nullptr);
}

void syscall_timer_start(struct syscall_timer *timer)
{
    set_timer(timer, INTERVAL_NS);
}

void syscall_timer_start_after(struct syscall_timer *timer, unsigned delay_ms)
{
    set_timer(timer, (long)delay_ms * 1000000);
}

void syscall_timer_stop(struct syscall_timer *timer)
{
    set_timer(timer, 0);
}
