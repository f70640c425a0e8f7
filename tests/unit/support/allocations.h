/* Injects allocation failures, into the proxy's code and into libevent. */
#pragma once
#include "base/util.h"

/* Lets `count` allocations succeed, then fails one. */
void allocations_fail_after(size_t count);

/* Cancels the injection. Returns true if an allocation failed since allocations_fail_after(). */
bool allocations_restore(void);

/* While paused, allocations neither fail nor count; for those of the test itself. Pauses nest. */
void allocations_set_paused(bool paused);

/* Runs `scenario` with its first allocation failing, then its second, and so on, until a run has
 * no failure. Returns the number of runs that had one. LeakSanitizer reports what they leak. */
size_t allocations_fail_each(void (*scenario)(void *user), void *user);
