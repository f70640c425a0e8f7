#include "http/from_link.h"

#include "base/block_cache.h"
#include "http/session/memory.h"

/* A backend that refuses a call grants it no more window, so a refused body is rarely larger. */
constexpr size_t RETRY_BUFFER_MAX = KIB(256);

static const struct mux_reset malformed_reset = {
    .reason = MUX_PROTOCOL_ERROR, .text = "the headers are malformed or out of order"};

void h2_from_link_deinit(struct h2_from_link *self)
{
    block_cache_free(self->request);
    block_cache_free(self->trailers);
    buffer_free(&self->partial_headers);
    block_cache_free_buffer(&self->retry_buffer);
    queue_clear(&self->data);
    throttle_free(self->throttle);
}

static void record_initial_headers(struct h2_from_link *self, bool end_stream)
{
    self->state = end_stream ? H2_FROM_LINK_ENDED_WITHOUT_BODY : H2_FROM_LINK_IN_BODY;
}

static const struct mux_reset *handle_request_headers(struct h2_from_link *self,
                                                      const struct h2_header_list *headers,
                                                      bool end_stream)
{
    self->request = h2_header_block_new(headers->bytes.next, headers->bytes.remaining);
    if (self->request == nullptr)
        return &mux_out_of_memory;
    self->request_info = (struct h2_request_info){.header_size = headers->size,
                                                  .grpc = h2_grpc_has_content_type(headers),
                                                  .has_invalid_binary_field =
                                                      h2_grpc_has_invalid_binary_field(headers)};
    h2_call_metadata_record_request(self->metadata, headers, self->request_info.grpc);
    record_initial_headers(self, end_stream);
    return nullptr;
}

static void handle_response_headers(struct h2_from_link *self, const struct h2_header_list *headers,
                                    bool end_stream)
{
    enum h2_response_kind kind = H2_RESPONSE_HEADERS_ONLY;
    if (!end_stream)
        kind = h2_status_is_informational(h2_header_list_get_number(headers, H2_NAME_STATUS))
                   ? H2_RESPONSE_INFORMATIONAL
                   : H2_RESPONSE_WITH_BODY;
    h2_stream_send_response(self->sink, kind, headers->bytes);
    if (kind != H2_RESPONSE_INFORMATIONAL)
        record_initial_headers(self, end_stream);
}

static bool is_retrying(const struct h2_from_link *self)
{
    return self->retry_offset < self->retry_buffer.len;
}

bool h2_from_link_has_pending_body(const struct h2_from_link *self)
{
    return self->data.len > 0 || is_retrying(self);
}

/* A gRPC request has no trailers: gRPC's C core hides them from the application, and grpc-go closes
 * the connection, with other clients' calls on it. So here they only end the request. */
static const struct mux_reset *handle_trailers(struct h2_from_link *self, struct cursor headers,
                                               bool end_stream)
{
    if (!end_stream)
        return &malformed_reset;
    bool is_sent = self->role == H2_ROLE_SERVER && self->data.len == 0
                       ? h2_stream_write_trailers(self->sink, headers)
                       : false;
    if (!is_sent && (self->role == H2_ROLE_SERVER || !self->metadata->grpc)) {
        self->trailers = h2_header_block_new(headers.next, headers.remaining);
        if (self->trailers == nullptr)
            return &mux_out_of_memory;
    }
    self->state = H2_FROM_LINK_ENDED;
    h2_stream_resume(self->sink);
    return nullptr;
}

const struct mux_reset *h2_from_link_handle_header_list(struct h2_from_link *self,
                                                        struct cursor headers, bool end_stream)
{
    struct h2_header_list list;
    if (!h2_header_list_parse(&list, headers))
        return &malformed_reset;
    const struct mux_reset *failure = nullptr;
    if (self->state != H2_FROM_LINK_WAIT_HEADERS)
        failure = handle_trailers(self, headers, end_stream);
    else if (self->role == H2_ROLE_SERVER)
        handle_response_headers(self, &list, end_stream);
    else
        failure = handle_request_headers(self, &list, end_stream);
    if (failure == nullptr && self->role == H2_ROLE_SERVER)
        h2_call_metadata_record_response(self->metadata, self->info->account, &list, end_stream);
    return failure;
}

const struct mux_reset *h2_from_link_handle_header_fragment(struct h2_from_link *self,
                                                            const uint8_t *data, size_t len,
                                                            bool end_headers, bool end_stream)
{
    struct buffer *partial_headers = &self->partial_headers;
    if (partial_headers->len + len > self->context->header_limit_bytes ||
        self->block_count == H2_BLOCKS_MAX)
        return &h2_headers_too_large;
    bool is_request = self->role == H2_ROLE_CLIENT && self->state == H2_FROM_LINK_WAIT_HEADERS;
    enum h2_memory_purpose purpose = is_request ? H2_MEMORY_REQUEST_HEADERS : H2_MEMORY_ESTABLISHED;
    if (self->role == H2_ROLE_SERVER)
        purpose = H2_MEMORY_RESPONSE_HEADERS;
    if (!h2_memory_can_hold_headers(self->context->memory, purpose, partial_headers->len + len))
        return is_request ? &h2_memory_refusal : &h2_memory_exhausted;

    /* `data` may be in memory that the peer can still modify, so it is copied before parsing. */
    uint8_t stack_copy[KIB(2)];
    bool fits_on_stack = end_headers && partial_headers->len == 0 && len <= sizeof stack_copy;
    if (fits_on_stack)
        memcpy(stack_copy, data, len);
    else
        buffer_append(partial_headers, data, len);
    if (partial_headers->failed)
        return &mux_out_of_memory;
    if (!end_headers)
        return nullptr;

    self->block_count++;
    struct cursor headers = fits_on_stack
                                ? cursor_from_bytes(stack_copy, len)
                                : cursor_from_bytes(partial_headers->data, partial_headers->len);
    const struct mux_reset *failure = h2_from_link_handle_header_list(self, headers, end_stream);
    buffer_free(partial_headers);
    return failure;
}

static size_t read_retry_buffer(struct h2_from_link *self, uint8_t *buffer, size_t capacity)
{
    size_t len = min(capacity, self->retry_buffer.len - self->retry_offset);
    memcpy(buffer, self->retry_buffer.data + self->retry_offset, len);
    self->retry_offset += len;
    return len;
}

static void limit_retry_copy(struct h2_from_link *self)
{
    bool has_memory = h2_from_link_get_memory_usage(self) <= H2_CALL_HEADER_BYTES ||
                      h2_memory_has_space(self->context->memory, H2_MEMORY_BULK, 0);
    if (!has_memory || self->retry_buffer.failed || self->retry_buffer.len > RETRY_BUFFER_MAX)
        h2_from_link_drop_retry_copy(self);
}

static void append_retry_buffer(struct h2_from_link *self, const uint8_t *data, size_t len)
{
    block_cache_append_to_buffer(&self->retry_buffer, data, len);
    self->retry_offset = self->retry_buffer.len;
    limit_retry_copy(self);
}

static void record_sent_data(struct h2_from_link *self, const uint8_t *data, size_t len)
{
    stream_info_add_bytes_out(self->info, len);
    mux_stream_mark_consumed(self->source, len);
    /* A call stays unaccepted, and so retryable on another peer, until it needs more window. */
    if (self->role == H2_ROLE_CLIENT && mux_window_needs_grant(&self->source->window))
        mux_stream_accept(self->source);
    if (self->request != nullptr)
        append_retry_buffer(self, data, len);
}

const struct mux_reset *h2_from_link_handle_data(struct h2_from_link *self, const uint8_t *data,
                                                 size_t len, bool end_stream)
{
    if (self->state == H2_FROM_LINK_WAIT_HEADERS)
        return &malformed_reset;
    size_t sent_len = 0;
    if (!h2_from_link_has_pending_body(self) && self->info->account->rate_limit == nullptr)
        sent_len = h2_stream_write_body(self->sink, data, len, end_stream);
    if (sent_len > 0)
        record_sent_data(self, data, sent_len);
    if (sent_len < len && !queue_push(&self->data, data + sent_len, len - sent_len))
        return &mux_out_of_memory;
    if (self->role == H2_ROLE_SERVER && self->sink->validator.grpc)
        h2_grpc_parser_advance(&self->grpc_parser, data, len);
    if (end_stream)
        self->state = H2_FROM_LINK_ENDED;
    if (sent_len < len || end_stream)
        h2_stream_resume(self->sink);
    return nullptr;
}

static void on_throttle_resume(void *user)
{
    struct h2_from_link *self = user;
    h2_stream_resume(self->sink);
}

static size_t read_queue(struct h2_from_link *self, uint8_t *buffer, size_t capacity)
{
    size_t allowed = throttle_reserve(&self->throttle, self->info->account, RATE_OUT,
                                      min(capacity, self->data.len), on_throttle_resume, self);
    size_t len = queue_pull(&self->data, buffer, allowed);
    throttle_consume(self->throttle, len);
    record_sent_data(self, buffer, len);
    return len;
}

struct h2_body_chunk h2_from_link_read_body(struct h2_from_link *self, uint8_t *buffer,
                                            size_t capacity)
{
    size_t len = is_retrying(self) ? read_retry_buffer(self, buffer, capacity)
                                   : read_queue(self, buffer, capacity);
    bool end_stream = h2_from_link_has_ended(self) && !h2_from_link_has_pending_body(self);
    return (struct h2_body_chunk){.len = len, .end_stream = end_stream, .trailers = self->trailers};
}

void h2_from_link_drop_data(struct h2_from_link *self)
{
    mux_stream_mark_consumed(self->source, self->data.len);
    queue_clear(&self->data);
}

bool h2_from_link_send_request(struct h2_from_link *self, struct h2_streams *streams)
{
    self->retry_offset = 0;
    if (!h2_stream_send_request(self->sink, streams, h2_header_block_get_cursor(self->request),
                                self->state == H2_FROM_LINK_ENDED_WITHOUT_BODY))
        return false;
    if (h2_from_link_has_pending_body(self) || self->state == H2_FROM_LINK_ENDED)
        h2_stream_resume(self->sink);
    return true;
}

void h2_from_link_drop_retry_copy(struct h2_from_link *self)
{
    block_cache_free(self->request);
    self->request = nullptr;
    if (!is_retrying(self)) {
        block_cache_free_buffer(&self->retry_buffer);
        self->retry_offset = 0;
    }
}

size_t h2_from_link_get_memory_usage(const struct h2_from_link *self)
{
    return self->partial_headers.capacity + self->retry_buffer.capacity +
           (self->request != nullptr ? self->request->len : 0) +
           (self->trailers != nullptr ? self->trailers->len : 0);
}
