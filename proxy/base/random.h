/* base/random.h: the kernel's random bytes, for ids, tokens and jitter. Any thread. */
#pragma once
#include "base/util.h"

/* Aborts if getrandom() fails, rather than return predictable bytes. */
void random_fill_bytes(void *out, size_t len);

/* Returns `value` plus or minus up to 25%, so that the retries of many peers do not synchronize. */
uint32_t random_add_jitter(uint32_t value);
