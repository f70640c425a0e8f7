/* event/syscall_timer.h: a periodic signal that makes a blocked system call fail with EINTR. It
 * interrupts only the thread that created it. */
#pragma once

struct syscall_timer;

/* Returns nullptr and sets errno on failure. */
struct syscall_timer *syscall_timer_new(void);

/* Accepts nullptr. */
void syscall_timer_free(struct syscall_timer *timer);

/* Interrupts the thread every 2 ms until syscall_timer_stop(). */
void syscall_timer_start(struct syscall_timer *timer);

/* The same, with the first interruption after `delay_ms`, which must be below 1000. */
void syscall_timer_start_after(struct syscall_timer *timer, unsigned delay_ms);

void syscall_timer_stop(struct syscall_timer *timer);
