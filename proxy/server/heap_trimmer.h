/* server/heap_trimmer.h: returns freed memory to the kernel after a burst. Without malloc_trim(),
 * glibc retains all free memory below the highest block in use. Main thread only. */
#pragma once
#include "base/util.h"

/* Zero-initialize. */
struct heap_trimmer {
    size_t min_unaccounted_bytes; /* resident beyond the budgets; the minimum since the last trim */
    uint64_t trimmed_at_ms;
};

/* Call once, before any other thread starts. */
void heap_trimmer_configure_malloc(void);

/* Call about twice a second. `in_use_bytes` is the memory that the budgets account for. */
void heap_trimmer_poll(struct heap_trimmer *trimmer, size_t in_use_bytes);
