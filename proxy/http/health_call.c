#include "http/health_call.h"

#include "http/session/stream.h"

#include <stdlib.h>

/* Each message has one field, which does not justify a protobuf library. */
constexpr int FIELD_1_STRING_TAG = 0x0a;
constexpr int FIELD_1_VARINT_TAG = 0x08;
constexpr int PREFIX_SIZE = 5;
constexpr int STATUS_SERVING = 1;
constexpr int STATUS_NOT_SERVING = 2;
constexpr int GRPC_NOT_FOUND = 5;
constexpr int GRPC_UNIMPLEMENTED = 12;

struct h2_health_call {
    struct h2_stream stream;
    h2_health_fn *on_result; /* nullptr once it has run */
    void *user;
    struct buffer request;
    size_t sent;
    uint8_t response[PREFIX_SIZE + 2];
    size_t received;
};

static struct h2_health_call *health_call_from_stream(struct h2_stream *stream)
{
    return container_of(stream, struct h2_health_call, stream);
}

static void report_result(struct h2_health_call *call, const char *failure_reason)
{
    h2_health_fn *on_result = call->on_result;
    call->on_result = nullptr;
    if (on_result != nullptr)
        on_result(call->user, failure_reason);
}

static const char *parse_serving_status(const struct h2_health_call *call)
{
    const uint8_t *message = call->response + PREFIX_SIZE;
    int status = call->response[0] == 0 && message[0] == FIELD_1_VARINT_TAG ? message[1] : 0;
    if (status == STATUS_SERVING)
        return nullptr;
    return status == STATUS_NOT_SERVING ? "the response is NOT_SERVING"
                                        : "the response is not SERVING";
}

static void report_grpc_status(struct h2_health_call *call, int code)
{
    struct error failure_reason;
    error_set(&failure_reason, 0, "the response has grpc-status %d", code);
    if (code == GRPC_NOT_FOUND)
        error_add_hint(&failure_reason, "the backend's health service does not know that service");
    else if (code == GRPC_UNIMPLEMENTED)
        error_add_hint(&failure_reason,
                       "the backend has no health service, so use health_check = tcp");
    if (code < 0)
        report_result(call, "the response has no grpc-status");
    else
        report_result(call, code == 0 ? parse_serving_status(call) : failure_reason.text);
}

static void on_headers(struct h2_stream *stream, const struct h2_header_list *headers,
                       const struct mux_reset *failure, bool end_stream)
{
    if (failure != nullptr)
        report_result(health_call_from_stream(stream),
                      "the response headers are malformed or too large");
    else if (end_stream)
        report_grpc_status(health_call_from_stream(stream),
                           h2_header_list_get_number(headers, H2_NAME_GRPC_STATUS));
}

static void on_data(struct h2_stream *stream, const uint8_t *data, size_t len, bool end_stream)
{
    struct h2_health_call *call = health_call_from_stream(stream);
    size_t copy_len = min(len, sizeof call->response - call->received);
    if (copy_len > 0)
        memcpy(call->response + call->received, data, copy_len);
    call->received += copy_len;
    if (end_stream)
        report_grpc_status(call, -1);
}

static struct h2_body_chunk read_body(struct h2_stream *stream, uint8_t *buffer, size_t capacity)
{
    struct h2_health_call *call = health_call_from_stream(stream);
    size_t len = min(capacity, call->request.len - call->sent);
    memcpy(buffer, call->request.data + call->sent, len);
    call->sent += len;
    return (struct h2_body_chunk){.len = len, .end_stream = call->sent == call->request.len};
}

static bool has_pending_body(struct h2_stream *stream)
{
    return health_call_from_stream(stream)->sent < health_call_from_stream(stream)->request.len;
}

static void on_closed(struct h2_stream *stream, uint32_t, bool)
{
    report_result(health_call_from_stream(stream), "the backend reset the call");
}

static void on_lost(struct h2_stream *stream, const struct error *err)
{
    report_result(health_call_from_stream(stream),
                  err != nullptr ? err->text : "the backend closed the connection");
}

/* `service` has at most 255 bytes, so its varint length has one or two. */
static void encode_request(struct buffer *out, const char *service)
{
    size_t len = strlen(service);
    size_t len_size = len < 0x80 ? 1 : 2;
    uint8_t prefix[PREFIX_SIZE + 3];
    struct writer writer = writer_from_buffer(prefix, sizeof prefix);
    writer_put_u8(&writer, 0);
    writer_put_u32(&writer, (uint32_t)(1 + len_size + len));
    writer_put_u8(&writer, FIELD_1_STRING_TAG);
    writer_put_u8(&writer, (uint8_t)(len_size == 1 ? len : len | 0x80));
    if (len_size == 2)
        writer_put_u8(&writer, (uint8_t)(len >> 7));
    buffer_append(out, prefix, writer.len);
    buffer_append(out, service, len);
}

static bool submit_request(struct h2_health_call *call, struct h2_session *session,
                           const char *authority)
{
    struct buffer headers = {};
    h2_headers_append_text(&headers, ":method", "POST");
    h2_headers_append_text(&headers, ":scheme", "http");
    h2_headers_append_text(&headers, ":path", "/grpc.health.v1.Health/Check");
    h2_headers_append_text(&headers, ":authority", authority);
    h2_headers_append_text(&headers, "content-type", "application/grpc");
    h2_headers_append_text(&headers, "te", "trailers");
    h2_headers_append_text(&headers, "user-agent", "sidelane/" SIDELANE_VERSION);
    bool submitted = false;
    if (!headers.failed && !call->request.failed)
        submitted = h2_stream_send_request(&call->stream, h2_session_get_streams(session),
                                           cursor_from_bytes(headers.data, headers.len), false);
    buffer_free(&headers);
    h2_stream_resume(&call->stream);
    return submitted;
}

struct h2_health_call *h2_health_call_new(struct h2_session *session, const char *authority,
                                          const char *service, h2_health_fn *on_result, void *user)
{
    static const struct h2_stream_events events = {
        .on_headers = on_headers,
        .on_data = on_data,
        .read_body = read_body,
        .has_pending_body = has_pending_body,
        .on_closed = on_closed,
        .on_lost = on_lost,
    };
    struct h2_health_call *call = malloc(sizeof *call);
    if (call == nullptr)
        return nullptr;
    *call = (struct h2_health_call){.on_result = on_result, .user = user};
    h2_stream_init(&call->stream, &events);
    encode_request(&call->request, service);
    if (submit_request(call, session, authority))
        return call;
    h2_health_call_free(call);
    return nullptr;
}

void h2_health_call_free(struct h2_health_call *call)
{
    if (call != nullptr)
        buffer_free(&call->request);
    free(call);
}
