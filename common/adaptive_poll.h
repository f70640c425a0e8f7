/* common/adaptive_poll.h: decides whether a thread that has no work polls shared memory, with
 * sched_yield() between the checks, or sleeps. Proxy and library use the same rule.
 *
 * A wakeup costs both sides several microseconds, so polling gains if work arrives soon. It loses
 * if none arrives, or if a yield gives a whole time slice to a CPU-bound thread, which a woken
 * thread would have preempted. The rule backs off from each of these separately.
 *
 * A wait begins with the first adaptive_poll_should_yield(), and ends with
 * adaptive_poll_end_wait(). All times are CLOCK_MONOTONIC. */
#pragma once
#include <stdint.h>

constexpr uint64_t ADAPTIVE_POLL_SPIN_NS = 50'000;

/* No yield is faster, so their count ends a poll even if the clock is coarse or frozen. */
constexpr uint64_t ADAPTIVE_POLL_YIELD_MIN_NS = 50;

/* A yield that takes this long has run another thread, so its time is not this thread's. */
constexpr uint64_t ADAPTIVE_POLL_SWITCH_NS = 1500;
constexpr uint64_t ADAPTIVE_POLL_SWITCHES_MAX = 32;

/* After a poll that found nothing, the thread sleeps in 1, 3, and up to this many waits. Only short
 * waits that end with work count, so an idle thread never polls again. */
constexpr uint64_t ADAPTIVE_POLL_SKIPS_MAX = 7;
constexpr uint64_t ADAPTIVE_POLL_SHORT_WAIT_NS = 500'000;

/* Each successful poll earns credit for the wakeups that it avoids, and each slow yield costs its
 * duration. A deficit pauses polling for a multiple of it, which bounds the loss. */
constexpr uint64_t ADAPTIVE_POLL_SUCCESS_CREDIT_NS = 20'000;
constexpr uint64_t ADAPTIVE_POLL_SLOW_YIELD_NS = 2'000'000;
constexpr uint64_t ADAPTIVE_POLL_CREDIT_MAX_NS = 10'000'000;
constexpr uint64_t ADAPTIVE_POLL_PAUSE_FACTOR = 256;
constexpr uint64_t ADAPTIVE_POLL_PAUSE_MAX_NS = 1'000'000'000;

struct adaptive_poll_settings {
    uint64_t spin_ns; /* the CPU time that one wait may poll for; 0 disables polling */
    bool is_forced;   /* every wait polls, and only slow yields pause that */
};

/* The state of one thread. Initialize it to zero. */
struct adaptive_poll {
    enum : uint8_t {
        ADAPTIVE_POLL_WORKING,
        ADAPTIVE_POLL_POLLING,
        ADAPTIVE_POLL_SLEEPING
    } phase;
    uint64_t wait_start_ns, yield_count;
    uint64_t switched_ns, switch_count; /* this wait's yields that ran another thread */
    uint64_t skip_interval, remaining_skips;
    uint64_t credit_ns, paused_until_ns;
};

static inline uint64_t adaptive_poll_clamp(uint64_t value, uint64_t limit)
{
    return value < limit ? value : limit;
}

/* Polling trades CPU time for latency, so under a CPU quota it would only throttle the process. */
static inline struct adaptive_poll_settings adaptive_poll_make_settings(uint64_t spin_ns,
                                                                        bool has_cpu_quota)
{
    return (struct adaptive_poll_settings){.spin_ns = has_cpu_quota ? 0 : spin_ns};
}

static inline bool adaptive_poll_is_exhausted(const struct adaptive_poll *state,
                                              struct adaptive_poll_settings settings,
                                              uint64_t now_ns)
{
    uint64_t elapsed_ns = now_ns - state->wait_start_ns;
    if (state->yield_count > settings.spin_ns / ADAPTIVE_POLL_YIELD_MIN_NS)
        return true;
    if (settings.is_forced)
        return elapsed_ns >= settings.spin_ns;
    return elapsed_ns - state->switched_ns >= settings.spin_ns ||
           state->switch_count >= ADAPTIVE_POLL_SWITCHES_MAX;
}

static inline void adaptive_poll_record_failure(struct adaptive_poll *state)
{
    state->skip_interval =
        adaptive_poll_clamp(2 * state->skip_interval + 1, ADAPTIVE_POLL_SKIPS_MAX);
    state->remaining_skips = state->skip_interval;
}

/* Call it after each check that found no work. If it returns true, call sched_yield() and
 * adaptive_poll_record_yield(), and check again. Otherwise sleep. */
static inline bool adaptive_poll_should_yield(struct adaptive_poll *state,
                                              struct adaptive_poll_settings settings,
                                              uint64_t now_ns)
{
    if (state->phase == ADAPTIVE_POLL_WORKING) {
        bool should_poll = settings.is_forced || state->remaining_skips == 0;
        state->phase = should_poll ? ADAPTIVE_POLL_POLLING : ADAPTIVE_POLL_SLEEPING;
        state->wait_start_ns = now_ns;
        state->yield_count = state->switched_ns = state->switch_count = 0;
    }
    if (now_ns < state->paused_until_ns)
        state->phase = ADAPTIVE_POLL_SLEEPING;
    if (state->phase == ADAPTIVE_POLL_POLLING &&
        adaptive_poll_is_exhausted(state, settings, now_ns)) {
        adaptive_poll_record_failure(state);
        state->phase = ADAPTIVE_POLL_SLEEPING;
    }
    return state->phase == ADAPTIVE_POLL_POLLING;
}

static inline void adaptive_poll_record_yield(struct adaptive_poll *state, uint64_t start_ns,
                                              uint64_t end_ns)
{
    uint64_t duration_ns = end_ns - start_ns;
    state->yield_count++;
    if (duration_ns < ADAPTIVE_POLL_SWITCH_NS)
        return;
    state->switched_ns += duration_ns;
    state->switch_count++;
    if (duration_ns < ADAPTIVE_POLL_SLOW_YIELD_NS)
        return;
    uint64_t covered_ns = adaptive_poll_clamp(duration_ns, state->credit_ns);
    state->credit_ns -= covered_ns;
    state->paused_until_ns =
        end_ns + adaptive_poll_clamp(ADAPTIVE_POLL_PAUSE_FACTOR * (duration_ns - covered_ns),
                                     ADAPTIVE_POLL_PAUSE_MAX_NS);
}

static inline bool adaptive_poll_is_waiting(const struct adaptive_poll *state)
{
    return state->phase != ADAPTIVE_POLL_WORKING;
}

/* `has_work` is false after a timeout or a signal. Does nothing unless a wait has begun. */
static inline void adaptive_poll_end_wait(struct adaptive_poll *state, bool has_work,
                                          uint64_t now_ns)
{
    if (state->phase == ADAPTIVE_POLL_POLLING && has_work) {
        state->skip_interval /= 2;
        state->credit_ns = adaptive_poll_clamp(state->credit_ns + ADAPTIVE_POLL_SUCCESS_CREDIT_NS,
                                               ADAPTIVE_POLL_CREDIT_MAX_NS);
    } else if (state->phase == ADAPTIVE_POLL_POLLING) {
        adaptive_poll_record_failure(state);
    } else if (state->phase == ADAPTIVE_POLL_SLEEPING && has_work && state->remaining_skips > 0 &&
               now_ns - state->wait_start_ns < ADAPTIVE_POLL_SHORT_WAIT_NS) {
        state->remaining_skips--;
    }
    state->phase = ADAPTIVE_POLL_WORKING;
}
