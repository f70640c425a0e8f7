#include "support/virtual_clock.h"

#include <event2/event.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* The tasks of one iteration may make a socket ready for the next. */
constexpr int IDLE_ITERATIONS = 4;

constexpr int START_UNIX_TIME = 1700000000;

static _Atomic uint64_t now_ms; /* 0 until started */

/* Overrides the C library's function in the whole program. */
int clock_gettime(clockid_t clock_id, struct timespec *tp)
{
    if (now_ms == 0 || (clock_id != CLOCK_MONOTONIC && clock_id != CLOCK_MONOTONIC_COARSE))
        return (int)syscall(SYS_clock_gettime, clock_id, tp);
    *tp = (struct timespec){.tv_sec = (time_t)(now_ms / 1000),
                            .tv_nsec = (long)(now_ms % 1000) * 1000000};
    return 0;
}

/* Overrides it for OpenSSL's certificate checks too. */
time_t time(time_t *timer)
{
    struct timespec real;
    syscall(SYS_clock_gettime, CLOCK_REALTIME, &real);
    time_t seconds = now_ms == 0 ? real.tv_sec : START_UNIX_TIME + (time_t)(now_ms / 1000);
    if (timer != nullptr)
        *timer = seconds;
    return seconds;
}

void virtual_clock_start(void)
{
    if (now_ms == 0)
        now_ms = 1000000;
}

void virtual_clock_advance(uint64_t duration_ms)
{
    now_ms += duration_ms;
}

static void run_until_idle(struct loop *loop)
{
    for (int idle_count = 0; idle_count < IDLE_ITERATIONS;) {
        event_base_loop(loop->base, EVLOOP_ONCE | EVLOOP_NONBLOCK);
        bool had_tasks = !list_is_empty(&loop->deferred_tasks);
        idle_count = loop_finish_iteration(loop) && !had_tasks ? idle_count + 1 : 0;
    }
}

void virtual_clock_run_in_steps(struct loop *loop, uint64_t duration_ms, uint64_t step_ms)
{
    run_until_idle(loop);
    for (uint64_t elapsed_ms = 0; elapsed_ms < duration_ms; elapsed_ms += step_ms) {
        now_ms += step_ms;
        run_until_idle(loop);
    }
}

void virtual_clock_run(struct loop *loop, uint64_t duration_ms)
{
    virtual_clock_run_in_steps(loop, duration_ms, 1);
}
