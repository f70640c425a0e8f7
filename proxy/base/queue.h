/* base/queue.h: a FIFO byte queue that owns no memory while empty.
 * A zeroed queue is empty; the owner calls queue_clear(). */
#pragma once
#include "base/util.h"

#include <sys/uio.h>

struct queue_chunk;

struct queue {
    struct queue_chunk *first, *last;
    size_t len;
    size_t memory_bytes; /* allocated for all chunks */
};

/* Returns false when out of memory; `queue` is then unchanged. */
[[nodiscard]] bool queue_push(struct queue *queue, const void *data, size_t len);

/* Points up to `count` `vectors` at the first `limit` bytes. Returns the number of vectors used. */
size_t queue_peek(const struct queue *queue, struct iovec *vectors, size_t count, size_t limit);

/* Moves up to `len` bytes to `out`. Returns the number moved. */
size_t queue_pull(struct queue *queue, void *out, size_t len);

/* Returns the number of bytes, dropped now or earlier, whose memory this call has freed. The bytes
 * of one queue_push() are freed together. */
size_t queue_drop(struct queue *queue, size_t len);
void queue_clear(struct queue *queue);
