#include "base/yield_spin.h"

#include "base/deadline.h"
#include "base/process.h"
#include "base/signal_deferral.h"

#include <sched.h>

[[gnu::tls_model("initial-exec")]] static thread_local struct adaptive_poll thread_state;

bool yield_spin_should_continue(uint64_t deadline, const sigset_t *mask)
{
    /* Only the kernel can apply `mask` atomically. A seccomp filter may forbid sched_yield(). */
    if (process.poll_settings.spin_ns == 0 || deadline == 0 || mask != nullptr || !process.active ||
        signal_deferral.signals != 0)
        return false;
    uint64_t now_ns = clock_read_ns(CLOCK_MONOTONIC);
    return adaptive_poll_should_yield(&thread_state, process.poll_settings, now_ns) &&
           now_ns < deadline;
}

void yield_spin_yield_cpu(void)
{
    uint64_t start_ns = clock_read_ns(CLOCK_MONOTONIC);
    sched_yield();
    adaptive_poll_record_yield(&thread_state, start_ns, clock_read_ns(CLOCK_MONOTONIC));
}

void yield_spin_end_wait(bool has_event)
{
    if (adaptive_poll_is_waiting(&thread_state))
        adaptive_poll_end_wait(&thread_state, has_event, clock_read_ns(CLOCK_MONOTONIC));
}
