/* base/block_cache.h: a per-thread cache of small heap blocks, for what each call allocates.
 * glibc's own keeps only seven blocks of a size, far fewer than a worker has calls in flight.
 *
 * The blocks come from malloc(), so free() and realloc() also accept them. A thread keeps at most
 * 512 KiB, and never releases them: use this only in threads that last as long as the process. */
#pragma once
#include "base/buffer.h"

/* These behave as the C library's functions. */
void *block_cache_malloc(size_t size);
void *block_cache_realloc(void *block, size_t size);
void block_cache_free(void *block);

/* As buffer_append() and buffer_free(). */
void block_cache_append_to_buffer(struct buffer *buffer, const void *data, size_t len);
void block_cache_free_buffer(struct buffer *buffer);
