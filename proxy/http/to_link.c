#include "http/to_link.h"

#include "base/block_cache.h"

void h2_to_link_clear(struct h2_to_link *self)
{
    while (self->initial_headers != nullptr) {
        struct h2_header_block *block = self->initial_headers;
        self->initial_headers = block->next;
        block_cache_free(block);
    }
    block_cache_free(self->trailers);
    self->trailers = nullptr;
    self->queued_header_bytes = 0;
    queue_clear(&self->data);
    throttle_free(self->throttle);
    self->throttle = nullptr;
}

static void send_or_schedule(struct h2_to_link *self, bool end_stream)
{
    if (end_stream)
        self->state = H2_TO_LINK_ENDING;
    mux_stream_send_now(self->sink);
}

const struct mux_reset *h2_to_link_handle_header_list(struct h2_to_link *self,
                                                      struct cursor headers, bool end_stream)
{
    if (self->block_count == H2_BLOCKS_MAX)
        return &h2_headers_too_large;
    struct h2_header_block *block = h2_header_block_new(headers.next, headers.remaining);
    if (block == nullptr)
        return &mux_out_of_memory;
    self->block_count++;
    self->queued_header_bytes += block->len;

    /* A header list with END_STREAM is sent after the data, even if it is the only list. */
    struct h2_header_block **tail = end_stream ? &self->trailers : &self->initial_headers;
    while (*tail != nullptr)
        tail = &(*tail)->next;
    *tail = block;
    send_or_schedule(self, end_stream);
    return nullptr;
}

const struct mux_reset *h2_to_link_handle_data(struct h2_to_link *self, const uint8_t *data,
                                               size_t len, bool end_stream)
{
    self->new_data = cursor_from_bytes(data, len);
    send_or_schedule(self, end_stream);
    struct cursor unsent = self->new_data;
    self->new_data = (struct cursor){};
    if (unsent.remaining > 0 && !queue_push(&self->data, unsent.next, unsent.remaining))
        return &mux_out_of_memory;
    return nullptr;
}

static void fill_headers(struct h2_to_link *self, struct h2_header_block **first,
                         struct mux_payload_request *request)
{
    struct h2_header_block *block = *first;
    request->is_headers = true;
    request->len = min(block->len - self->block_offset, request->capacity);
    memcpy(request->buffer, block->bytes + self->block_offset, request->len);
    self->block_offset += request->len;
    request->block_end = self->block_offset == block->len;
    if (request->block_end) {
        self->block_offset = 0;
        self->queued_header_bytes -= block->len;
        self->forwarded_header_bytes += block->len;
        *first = block->next;
        block_cache_free(block);
    }
}

static void on_throttle_resume(void *user)
{
    struct h2_to_link *self = user;
    mux_stream_schedule(self->sink);
}

static size_t get_data_len(const struct h2_to_link *self)
{
    return self->data.len + self->new_data.remaining;
}

/* Returns false if the rate limit blocks the data. */
static bool fill_data(struct h2_to_link *self, struct mux_payload_request *request)
{
    size_t requested = min(get_data_len(self), request->data_capacity);
    size_t allowed = throttle_reserve(&self->throttle, self->info->account, RATE_IN, requested,
                                      on_throttle_resume, self);
    size_t pulled_len = self->data.len > 0 ? queue_pull(&self->data, request->buffer, allowed) : 0;
    if (allowed > pulled_len)
        cursor_copy_bytes(&self->new_data, request->buffer + pulled_len, allowed - pulled_len);
    request->len = allowed;
    throttle_consume(self->throttle, request->len);
    stream_info_add_bytes_in(self->info, request->len);
    if (self->state == H2_TO_LINK_OPEN)
        h2_stream_consume(self->source, request->len);
    return allowed > 0 || requested == 0;
}

static bool has_pending_data(const struct h2_to_link *self)
{
    return self->initial_headers != nullptr || get_data_len(self) > 0 || self->trailers != nullptr;
}

void h2_to_link_fill_payload(struct h2_to_link *self, struct mux_payload_request *request)
{
    bool is_unthrottled = true;
    bool has_initial_headers = self->initial_headers != nullptr;
    if (has_initial_headers)
        fill_headers(self, &self->initial_headers, request);
    else if (get_data_len(self) > 0)
        is_unthrottled = fill_data(self, request);
    else if (self->trailers != nullptr)
        fill_headers(self, &self->trailers, request);

    /* END_STREAM on an empty DATA frame is forwarded as such: gRPC servers wait for that frame. */
    if (has_pending_data(self) || (has_initial_headers && self->state == H2_TO_LINK_ENDING)) {
        request->has_more = is_unthrottled;
    } else if (self->state == H2_TO_LINK_ENDING) {
        request->fin = true;
        self->state = H2_TO_LINK_ENDED;
    }
}

bool h2_to_link_is_empty(const struct h2_to_link *self)
{
    return !has_pending_data(self) && self->state != H2_TO_LINK_ENDING;
}

size_t h2_to_link_get_header_bytes(const struct h2_to_link *self)
{
    return self->queued_header_bytes +
           (self->sink->retry != nullptr ? self->forwarded_header_bytes : 0);
}

size_t h2_to_link_get_data_bytes(const struct h2_to_link *self)
{
    if (self->state != H2_TO_LINK_OPEN)
        return self->data.memory_bytes;
    return max(self->data.memory_bytes, h2_stream_window_get_reserved_bytes(&self->source->window));
}
