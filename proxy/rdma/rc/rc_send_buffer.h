/* rdma/rc/rc_send_buffer.h: the registered memory that an RC transport sends from. By default a
 * message is copied into the staging buffer. While the link is busy, an extension is registered:
 * the replay log itself if zero-copy is possible, and otherwise a larger staging buffer. */
#pragma once
#include "rdma/rc/fifo_allocator.h"
#include "rdma/rc/rc_qp.h"

struct rc_send_buffer_params {
    struct rc_qp *rc_qp; /* borrowed; it owns the extensions */
    struct replay_memory replay;
    bool is_zero_copy;
    void (*on_resized)(void *user); /* a new extension is in use */
    void *user;
};

struct rc_send_buffer {
    struct rc_send_buffer_params params;
    const struct rc_qp_resources *resources;
    const struct mr_slice *extension; /* or nullptr */
    struct mr_slice staging;          /* `resources->staging` or `extension` */
    struct fifo_allocator allocator;  /* for `staging` */

    /* A replaced extension stays registered until `switch_send_count` sends have completed. */
    const struct mr_slice *previous; /* or nullptr */
    uint64_t switch_send_count;
    bool is_registering;
    unsigned backoff_ticks;
};

void rc_send_buffer_init(struct rc_send_buffer *buffer, const struct rc_send_buffer_params *params);

/* Returns how many bytes can be in flight. */
static inline size_t rc_send_buffer_get_size(const struct rc_send_buffer *buffer)
{
    return buffer->extension != nullptr ? buffer->extension->size : buffer->resources->staging.size;
}

/* Starts to grow towards `requested_bytes`, or to shrink if that is at most 1/4 of the size. */
void rc_send_buffer_resize(struct rc_send_buffer *buffer, size_t requested_bytes);
void rc_send_buffer_on_tick(struct rc_send_buffer *buffer);

/* If `data` is in the registered part of the replay log, sets *out to it and returns true. */
bool rc_send_buffer_find_zero_copy(const struct rc_send_buffer *buffer, const uint8_t *data,
                                   size_t len, struct mr_slice *out);

/* Commits an `allocation` of `len` bytes from fifo_allocator_find(), and returns its memory. */
struct mr_slice rc_send_buffer_commit_staging(struct rc_send_buffer *buffer,
                                              const struct fifo_allocation *allocation, size_t len);

/* `staging_mark` is from send_queue_complete(). */
void rc_send_buffer_handle_completion(struct rc_send_buffer *buffer, uint64_t staging_mark);
