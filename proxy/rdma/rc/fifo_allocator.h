/* rdma/rc/fifo_allocator.h: allocates contiguous ranges of a ring, which are freed in FIFO order.
 */
#pragma once
#include "base/util.h"

#include <assert.h>

/* Zero-initialize it, then call fifo_allocator_reset(). `head` and `tail` never decrease, so
 * releasing a stale mark has no effect. */
struct fifo_allocator {
    uint64_t head, tail;
    size_t size;
};

/* Empties `allocator`, and restarts it at position 0 with `size` bytes. */
static inline void fifo_allocator_reset(struct fifo_allocator *allocator, size_t size)
{
    assert(size > 0);
    allocator->head = allocator->tail = (allocator->head + size - 1) / size * size;
    allocator->size = size;
}

struct fifo_allocation {
    size_t position;
    uint64_t head; /* the allocator's head after this allocation: its mark */
};

/* Finds space for `len` bytes without allocating it. Returns false if they do not fit. */
static inline bool fifo_allocator_find(const struct fifo_allocator *allocator, size_t len,
                                       struct fifo_allocation *out)
{
    size_t index = (size_t)(allocator->head % allocator->size);
    size_t skip = index + len > allocator->size ? allocator->size - index : 0;
    *out = (struct fifo_allocation){.position = skip > 0 ? 0 : index,
                                    .head = allocator->head + skip + len};
    return out->head - allocator->tail <= allocator->size;
}

static inline void fifo_allocator_commit(struct fifo_allocator *allocator,
                                         const struct fifo_allocation *allocation)
{
    allocator->head = allocation->head;
}

/* Frees all allocations up to `mark`. An empty allocator restarts at position 0, so that a lightly
 * loaded link reuses the same cache lines. */
static inline void fifo_allocator_release(struct fifo_allocator *allocator, uint64_t mark)
{
    allocator->tail = max(allocator->tail, mark);
    if (allocator->tail == allocator->head)
        fifo_allocator_reset(allocator, allocator->size);
}
