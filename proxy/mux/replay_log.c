#include "mux/replay_log.h"

#include <assert.h>

static size_t get_distance(size_t from, size_t to)
{
    return to > from ? to - from : 0;
}

size_t replay_log_reserve(const struct replay_log *replay, size_t requested_bytes, uint8_t **buffer)
{
    size_t after = get_distance(replay->end, replay->capacity);
    size_t before = get_distance(replay->wrapped_end, min(replay->start, replay->capacity));
    bool wrap = replay->wrapped_end > 0 || (after < requested_bytes && before > after);
    *buffer = replay->memory + (wrap ? replay->wrapped_end : replay->end);
    return min(requested_bytes, wrap ? before : after);
}

void replay_log_commit(struct replay_log *replay, const uint8_t *buffer, size_t len)
{
    if (buffer == replay->memory + replay->end)
        replay->end += len;
    else
        replay->wrapped_end += len;
    replay->head += len;
}

size_t replay_log_peek(const struct replay_log *replay, uint64_t offset, const uint8_t **data)
{
    assert(offset >= replay->tail && offset <= replay->head);
    size_t skip = (size_t)(offset - replay->tail);
    size_t first_len = replay->end - replay->start;
    if (skip < first_len) {
        *data = replay->memory + replay->start + skip;
        return first_len - skip;
    }
    *data = replay->memory + (skip - first_len);
    return replay->wrapped_end - (skip - first_len);
}

void replay_log_release(struct replay_log *replay, uint64_t offset)
{
    assert(offset <= replay->head);
    if (offset <= replay->tail)
        return;
    replay->start += (size_t)(offset - replay->tail);
    replay->tail = offset;
    if (replay->start >= replay->end) {
        replay->start -= replay->end;
        replay->end = replay->wrapped_end;
        replay->wrapped_end = 0;
    }
    if (replay->start == replay->end) {
        replay->start = 0;
        replay->end = 0;
    }
}
