#include "rdma/rc/rc_write_buffer.h"

#include <stdckdint.h>
#include <stdlib.h>

constexpr size_t RC_WRITE_BUFFER_MIN_BYTES = KIB(256);
constexpr size_t RC_WRITE_BUFFER_MAX_BYTES = MIB(64);

/* Leaves space for a replay log that is still growing, since a buffer cannot be resized. */
constexpr size_t MIN_REQUEST_BYTES = MIB(4);

constexpr size_t BUSY_BYTES = KIB(128); /* the demand per tick that justifies a buffer */
constexpr unsigned IDLE_TICKS = 20;     /* with less demand, until the buffer is released */
constexpr unsigned BACKOFF_TICKS = 50;  /* after a grant that is smaller than the request */

/* The receiver's side */

void rc_write_target_deinit(struct rc_write_target *target)
{
    free(target->private_copy);
    target->private_copy = nullptr;
}

static void release_target_buffer(struct rc_write_target *target)
{
    rc_qp_deregister_region(target->region);
    target->region = nullptr;
    target->unreturned_bytes = 0;
    rc_write_target_deinit(target);
}

static void on_target_registered(void *user, const struct mr_slice *region)
{
    struct rc_write_target *target = user;
    target->region = region;
    if (region != nullptr && target->is_encrypted) {
        target->private_copy = malloc(region->size / RC_WRITE_BUFFER_DIVISOR);
        if (target->private_copy == nullptr)
            release_target_buffer(target);
    }
    target->state = RC_WRITE_TARGET_GRANT_PENDING;
    target->on_grant_pending(target->user);
}

bool rc_write_target_handle_request(struct rc_write_target *target, size_t requested_bytes)
{
    if (!target->is_enabled || target->state != RC_WRITE_TARGET_NONE)
        return false;
    struct mr_params mr_params = {.requested_bytes =
                                      min(requested_bytes, RC_WRITE_BUFFER_MAX_BYTES),
                                  .min_bytes = RC_WRITE_BUFFER_MIN_BYTES,
                                  .allows_remote_write = true,
                                  .on_done = on_target_registered,
                                  .user = target};
    target->state = rc_qp_register_region(target->rc_qp, &mr_params)
                        ? RC_WRITE_TARGET_REGISTERING
                        : RC_WRITE_TARGET_GRANT_PENDING;
    return true;
}

/* RC preserves order, so every earlier write is complete. */
bool rc_write_target_handle_release(struct rc_write_target *target)
{
    if (target->state != RC_WRITE_TARGET_GRANTED)
        return false;
    release_target_buffer(target);
    target->state = RC_WRITE_TARGET_NONE;
    return true;
}

uint8_t *rc_write_target_read(struct rc_write_target *target, uint32_t position, size_t size)
{
    const struct mr_slice *region = target->region;
    size_t end = 0;
    if (target->state != RC_WRITE_TARGET_GRANTED || size > region->size / RC_WRITE_BUFFER_DIVISOR ||
        ckd_add(&end, position, size) || end > region->size)
        return nullptr;
    target->unreturned_bytes += size;
    /* The peer can still modify the buffer, and the cipher reads each byte twice. */
    if (target->private_copy != nullptr)
        return memcpy(target->private_copy, region->memory + position, size);
    return region->memory + position;
}

bool rc_write_target_has_pending_message(const struct rc_write_target *target)
{
    return target->state == RC_WRITE_TARGET_GRANT_PENDING ||
           (target->region != nullptr &&
            target->unreturned_bytes > target->region->size / RC_WRITE_BUFFER_DIVISOR);
}

bool rc_write_target_pop_grant(struct rc_write_target *target, struct rc_header *header)
{
    const struct mr_slice *region = target->region;
    if (target->state != RC_WRITE_TARGET_GRANT_PENDING)
        return false;
    *header = (struct rc_header){.type = RC_BUFFER_GRANT};
    target->state = region != nullptr ? RC_WRITE_TARGET_GRANTED : RC_WRITE_TARGET_NONE;
    if (region != nullptr) {
        header->len = (uint32_t)region->size;
        header->offset = (uintptr_t)region->memory;
        header->position = region->rkey;
    }
    return true;
}

/* The sender's side */

bool rc_remote_buffer_init(struct rc_remote_buffer *buffer, bool is_enabled, uint32_t remote_slots)
{
    *buffer = (struct rc_remote_buffer){.is_enabled = is_enabled,
                                        .mark_count = round_up_to_power_of_two(remote_slots)};
    buffer->marks = calloc(buffer->mark_count, sizeof *buffer->marks);
    fifo_allocator_reset(&buffer->allocator, RC_WRITE_BUFFER_MIN_BYTES);
    return buffer->marks != nullptr;
}

void rc_remote_buffer_deinit(struct rc_remote_buffer *buffer)
{
    free(buffer->marks);
    buffer->marks = nullptr;
}

static size_t get_request_bytes(size_t window_bytes)
{
    return min(max(2 * window_bytes, MIN_REQUEST_BYTES), RC_WRITE_BUFFER_MAX_BYTES);
}

static void schedule_request(struct rc_remote_buffer *buffer, size_t window_bytes)
{
    if (!buffer->is_enabled || buffer->state != RC_REMOTE_BUFFER_NONE || buffer->backoff_ticks > 0)
        return;
    buffer->state = RC_REMOTE_BUFFER_REQUEST_PENDING;
    buffer->requested_bytes = get_request_bytes(window_bytes);
    buffer->idle_ticks = 0;
}

void rc_remote_buffer_record_demand(struct rc_remote_buffer *buffer, size_t len, bool is_stalled,
                                    size_t window_bytes)
{
    buffer->demand_bytes += len;
    if (is_stalled || buffer->demand_bytes >= BUSY_BYTES)
        schedule_request(buffer, window_bytes);
}

void rc_remote_buffer_on_tick(struct rc_remote_buffer *buffer, size_t window_bytes)
{
    bool is_busy = buffer->demand_bytes >= BUSY_BYTES;
    buffer->demand_bytes = 0;
    buffer->idle_ticks = is_busy ? 0 : min(buffer->idle_ticks + 1, IDLE_TICKS);
    buffer->backoff_ticks -= buffer->backoff_ticks > 0;

    bool is_too_small = is_busy && buffer->backoff_ticks == 0 &&
                        get_request_bytes(window_bytes) > buffer->requested_bytes;
    bool is_granted =
        buffer->state == RC_REMOTE_BUFFER_READY || buffer->state == RC_REMOTE_BUFFER_PROBE_PENDING;
    if (is_granted && (is_too_small || buffer->idle_ticks == IDLE_TICKS))
        buffer->state = RC_REMOTE_BUFFER_RELEASE_PENDING;
}

void rc_remote_buffer_pop_message(struct rc_remote_buffer *buffer, struct rc_header *header)
{
    if (buffer->state == RC_REMOTE_BUFFER_REQUEST_PENDING) {
        *header =
            (struct rc_header){.type = RC_BUFFER_REQUEST, .len = (uint32_t)buffer->requested_bytes};
        buffer->state = RC_REMOTE_BUFFER_AWAITING_GRANT;
    } else if (buffer->state == RC_REMOTE_BUFFER_RELEASE_PENDING) {
        *header = (struct rc_header){.type = RC_BUFFER_RELEASE};
        buffer->state = RC_REMOTE_BUFFER_NONE;
    }
}

bool rc_remote_buffer_handle_grant(struct rc_remote_buffer *buffer, const struct rc_header *grant)
{
    if (buffer->state != RC_REMOTE_BUFFER_AWAITING_GRANT ||
        (grant->len > 0 && grant->len < RC_WRITE_BUFFER_MIN_BYTES))
        return false;
    buffer->backoff_ticks = grant->len < buffer->requested_bytes ? BACKOFF_TICKS : 0;
    buffer->state = RC_REMOTE_BUFFER_NONE;
    if (grant->len == 0)
        return true;
    buffer->state = RC_REMOTE_BUFFER_PROBE_PENDING;
    buffer->address = grant->offset;
    buffer->rkey = grant->position;
    fifo_allocator_reset(&buffer->allocator, grant->len);
    return true;
}

void rc_remote_buffer_commit(struct rc_remote_buffer *buffer,
                             const struct fifo_allocation *allocation)
{
    fifo_allocator_commit(&buffer->allocator, allocation);
    buffer->state = RC_REMOTE_BUFFER_READY;
}

void rc_remote_buffer_record_slot(struct rc_remote_buffer *buffer, uint32_t used)
{
    buffer->marks[used & (buffer->mark_count - 1)] = buffer->allocator.head;
}

void rc_remote_buffer_handle_credit_return(struct rc_remote_buffer *buffer, uint32_t returned)
{
    fifo_allocator_release(&buffer->allocator, buffer->marks[returned & (buffer->mark_count - 1)]);
}
