/* mux/replay_log.h: a bip buffer, in borrowed memory, of the bytes that a mux has written and the
 * peer has not acknowledged. After a transport fails, they are sent again over the next one.
 *
 * A reservation is always contiguous, so that one recv() can fill it. Writing wraps to index 0 when
 * too little is free at the end, and whenever the log is empty, so a link with little traffic
 * reuses the same cache lines. */
#pragma once
#include "base/util.h"

/* The offsets from `tail` to `head` are stored at [start, end), then at [0, wrapped_end). */
struct replay_log {
    uint8_t *memory;
    size_t capacity; /* may change at any time; bytes already stored beyond it do not move */
    size_t start, end, wrapped_end;
    uint64_t tail, head;
};

static inline size_t replay_log_get_used(const struct replay_log *replay)
{
    return (size_t)(replay->head - replay->tail);
}

/* Sets *buffer to free space and returns its length, which is at most `requested_bytes`. */
size_t replay_log_reserve(const struct replay_log *replay, size_t requested_bytes,
                          uint8_t **buffer);

/* Appends the first `len` bytes of `buffer`, which is the last reservation. */
void replay_log_commit(struct replay_log *replay, const uint8_t *buffer, size_t len);

/* Returns how many contiguous bytes are stored at *data, from `offset` (tail to head). */
size_t replay_log_peek(const struct replay_log *replay, uint64_t offset, const uint8_t **data);

/* Frees the bytes below `offset`. Must not be called while a reservation is open. */
void replay_log_release(struct replay_log *replay, uint64_t offset);
