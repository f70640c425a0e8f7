#include "rdma/rc/rc_send_buffer.h"

constexpr int BACKOFF_TICKS = 10; /* after a registration has failed */

static void set_staging(struct rc_send_buffer *buffer, const struct mr_slice *region)
{
    buffer->staging = *region;
    fifo_allocator_reset(&buffer->allocator, region->size);
}

void rc_send_buffer_init(struct rc_send_buffer *buffer, const struct rc_send_buffer_params *params)
{
    *buffer =
        (struct rc_send_buffer){.params = *params, .resources = rc_qp_get_resources(params->rc_qp)};
    set_staging(buffer, &buffer->resources->staging);
}

static bool is_previous_drained(const struct rc_send_buffer *buffer)
{
    return send_queue_count_completed(buffer->resources->pair->send_queue) >=
           buffer->switch_send_count;
}

static void release_previous(struct rc_send_buffer *buffer)
{
    if (buffer->previous == nullptr || !is_previous_drained(buffer))
        return;
    rc_qp_deregister_region(buffer->previous);
    buffer->previous = nullptr;
}

static void switch_region(struct rc_send_buffer *buffer, const struct mr_slice *extension)
{
    buffer->previous = buffer->extension;
    buffer->extension = extension;
    buffer->switch_send_count = send_queue_count_added(buffer->resources->pair->send_queue);
    if (!buffer->params.is_zero_copy)
        set_staging(buffer, extension != nullptr ? extension : &buffer->resources->staging);
    release_previous(buffer);
}

static void on_extension_registered(void *user, const struct mr_slice *region)
{
    struct rc_send_buffer *buffer = user;
    buffer->is_registering = false;
    if (region == nullptr) {
        buffer->backoff_ticks = BACKOFF_TICKS;
        return;
    }
    switch_region(buffer, region);
    buffer->params.on_resized(buffer->params.user);
}

static void register_extension(struct rc_send_buffer *buffer, size_t min_bytes,
                               size_t requested_bytes)
{
    struct mr_params mr_params = {
        .memory = buffer->params.is_zero_copy ? buffer->params.replay.memory : nullptr,
        .requested_bytes = requested_bytes,
        .min_bytes = min_bytes,
        .on_done = on_extension_registered,
        .user = buffer};
    buffer->is_registering = rc_qp_register_region(buffer->params.rc_qp, &mr_params);
}

void rc_send_buffer_resize(struct rc_send_buffer *buffer, size_t requested_bytes)
{
    size_t size = rc_send_buffer_get_size(buffer);
    size_t target_bytes =
        min(round_up_to_power_of_two(requested_bytes), buffer->params.replay.size);
    if (buffer->is_registering || buffer->backoff_ticks > 0 || !is_previous_drained(buffer))
        return;
    if (target_bytes > size && rc_qp_get_region_bytes(buffer->params.rc_qp, target_bytes) > size)
        register_extension(buffer, 2 * size, target_bytes);
    else if (buffer->extension == nullptr || requested_bytes > size / 4)
        return;
    else if (target_bytes > buffer->resources->staging.size &&
             rc_qp_get_region_bytes(buffer->params.rc_qp, target_bytes) == target_bytes)
        register_extension(buffer, target_bytes, target_bytes);
    else
        switch_region(buffer, nullptr);
}

void rc_send_buffer_on_tick(struct rc_send_buffer *buffer)
{
    buffer->backoff_ticks -= buffer->backoff_ticks > 0;
}

bool rc_send_buffer_find_zero_copy(const struct rc_send_buffer *buffer, const uint8_t *data,
                                   size_t len, struct mr_slice *out)
{
    const struct mr_slice *extension = buffer->extension;
    if (!buffer->params.is_zero_copy || extension == nullptr ||
        !mr_slice_contains(extension, data, len))
        return false;
    *out = mr_slice_get_range(extension, (size_t)(data - extension->memory), len);
    return true;
}

struct mr_slice rc_send_buffer_commit_staging(struct rc_send_buffer *buffer,
                                              const struct fifo_allocation *allocation, size_t len)
{
    fifo_allocator_commit(&buffer->allocator, allocation);
    return mr_slice_get_range(&buffer->staging, allocation->position, len);
}

void rc_send_buffer_handle_completion(struct rc_send_buffer *buffer, uint64_t staging_mark)
{
    fifo_allocator_release(&buffer->allocator, staging_mark);
    release_previous(buffer);
}
