#include "base/queue.h"

#include <stdlib.h>
#include <string.h>

/* A new chunk holds at least this fraction of the queue, within these limits: many small pushes
 * then need few allocations, and little capacity is unused. */
constexpr size_t CHUNK_GROWTH_DIVISOR = 16;
constexpr size_t CHUNK_GROWTH_MAX_BYTES = KIB(4);
constexpr size_t CHUNK_MIN_BYTES = 256;

struct queue_chunk {
    struct queue_chunk *next;
    size_t start, end, capacity;
    uint8_t bytes[] COUNTED_BY(capacity);
};

static struct queue_chunk *chunk_new(const uint8_t *data, size_t len, size_t queued)
{
    size_t capacity =
        max(max(len, CHUNK_MIN_BYTES), min(queued / CHUNK_GROWTH_DIVISOR, CHUNK_GROWTH_MAX_BYTES));
    struct queue_chunk *chunk = malloc(sizeof *chunk + capacity);
    if (chunk == nullptr)
        return nullptr;
    *chunk = (struct queue_chunk){.end = len, .capacity = capacity};
    memcpy(chunk->bytes, data, len);
    return chunk;
}

bool queue_push(struct queue *queue, const void *data, size_t len)
{
    struct queue_chunk *last = queue->last;
    size_t tail_len = last == nullptr ? 0 : min(len, last->capacity - last->end);

    if (tail_len < len) {
        struct queue_chunk *chunk =
            chunk_new((const uint8_t *)data + tail_len, len - tail_len, queue->len);
        if (chunk == nullptr)
            return false;
        *(last == nullptr ? &queue->first : &last->next) = chunk;
        queue->last = chunk;
        queue->memory_bytes += sizeof *chunk + chunk->capacity;
    }
    if (last != nullptr && tail_len > 0) {
        memcpy(last->bytes + last->end, data, tail_len);
        last->end += tail_len;
    }
    queue->len += len;
    return true;
}

size_t queue_peek(const struct queue *queue, struct iovec *vectors, size_t count, size_t limit)
{
    size_t used = 0;
    for (struct queue_chunk *chunk = queue->first; chunk != nullptr && used < count && limit > 0;
         chunk = chunk->next) {
        size_t len = min(chunk->end - chunk->start, limit);
        vectors[used++] = (struct iovec){.iov_base = chunk->bytes + chunk->start, .iov_len = len};
        limit -= len;
    }
    return used;
}

size_t queue_pull(struct queue *queue, void *out, size_t len)
{
    size_t copied = 0;
    struct iovec front;
    while (queue_peek(queue, &front, 1, len - copied) == 1) {
        memcpy((uint8_t *)out + copied, front.iov_base, front.iov_len);
        copied += front.iov_len;
        queue_drop(queue, front.iov_len);
    }
    return copied;
}

size_t queue_drop(struct queue *queue, size_t len)
{
    size_t freed_bytes = 0;
    while (len > 0 && queue->first != nullptr) {
        struct queue_chunk *chunk = queue->first;
        size_t step = min(len, chunk->end - chunk->start);
        chunk->start += step;
        queue->len -= step;
        len -= step;
        if (chunk->start == chunk->end) {
            queue->first = chunk->next;
            queue->memory_bytes -= sizeof *chunk + chunk->capacity;
            freed_bytes += chunk->end;
            free(chunk);
        }
    }
    if (queue->first == nullptr)
        queue->last = nullptr;
    return freed_bytes;
}

void queue_clear(struct queue *queue)
{
    queue_drop(queue, queue->len);
}
