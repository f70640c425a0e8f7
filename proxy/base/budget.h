/* base/budget.h: a lock-free counter of a limited resource that all threads share. */
#pragma once
#include "base/util.h"

#include <stdatomic.h>

struct budget {
    size_t limit; /* fixed before threads start */
    atomic_size_t used;
};

static inline size_t budget_get_used(const struct budget *budget)
{
    return atomic_load_explicit(&budget->used, memory_order_relaxed);
}

static inline size_t budget_get_available(const struct budget *budget)
{
    return budget->limit - budget_get_used(budget);
}

/* Acquires all of `amount`, or nothing and returns false if less than `headroom` would remain. */
[[nodiscard]] static inline bool budget_acquire_with_headroom(struct budget *budget, size_t amount,
                                                              size_t headroom)
{
    size_t used = budget_get_used(budget);
    do {
        size_t available = budget->limit - used;
        if (amount > available - min(available, headroom))
            return false;
    } while (!atomic_compare_exchange_weak(&budget->used, &used, used + amount));
    return true;
}

[[nodiscard]] static inline bool budget_acquire(struct budget *budget, size_t amount)
{
    return budget_acquire_with_headroom(budget, amount, 0);
}

static inline void budget_release(struct budget *budget, size_t amount)
{
    atomic_fetch_sub(&budget->used, amount);
}
