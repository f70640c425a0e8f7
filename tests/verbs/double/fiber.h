/* A cooperative thread: it runs only while the thread that resumed it waits, so tests stay
 * deterministic. */
#pragma once

struct fiber;

/* Creates a suspended fiber that will call `run(user)`. */
struct fiber *fiber_new(void (*run)(void *user), void *user);

/* Runs `fiber` until it yields. If it returns instead, frees it and returns false. */
bool fiber_resume(struct fiber *fiber);

/* Suspends the calling fiber. */
void fiber_yield(void);
