/* rdma/common/pin_budget.h: size estimates and error messages for the process's budget of pinned
 * memory. Any thread may call these. */
#pragma once
#include "base/budget.h"
#include "base/error.h"

/* Providers pin their queues too, rounded up to a power of two of entries. Both functions return an
 * upper bound. `memory_bytes` is the size of the queue pair's memory region. */
size_t pin_estimate_qp_bytes(size_t send_depth, size_t recv_depth, size_t memory_bytes);
size_t pin_estimate_cq_bytes(size_t entry_count);

/* Reports that `size` bytes do not fit in `pin_budget`, with a hint. Returns false. */
bool pin_budget_set_exhausted_error(const struct budget *pin_budget, size_t size,
                                    struct error *err);

/* Reports that a call which pins memory failed with errno value `cause`, and adds a hint if
 * RLIMIT_MEMLOCK can be the reason. Returns false. */
bool pin_set_call_error(int cause, const char *message, struct error *err);

/* Returns the largest power of two that exceeds neither `requested_bytes` nor one link's share of
 * the available budget, or 0. */
size_t pin_budget_get_share(const struct budget *pin_budget, size_t requested_bytes);
