/* Replaces the monotonic clocks and time(), in libraries too, so that tests need not sleep. */
#pragma once
#include "event/loop.h"

/* From now on only these functions advance the time. Call it before creating an event base. */
void virtual_clock_start(void);

/* Advances the time without running the loop. */
void virtual_clock_advance(uint64_t duration_ms);

/* Runs `loop` until it is idle, and again after each millisecond of `duration_ms`. */
void virtual_clock_run(struct loop *loop, uint64_t duration_ms);

/* The same in steps of `step_ms`, for a test that covers minutes. */
void virtual_clock_run_in_steps(struct loop *loop, uint64_t duration_ms, uint64_t step_ms);
