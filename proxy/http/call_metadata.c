#include "http/call_metadata.h"

#include "base/block_cache.h"
#include "base/clock.h"
#include "http/session/grpc.h"

constexpr int HTTP_METHOD_MAX = 16;
constexpr int TRACE_LEN = 32;
constexpr int SHORT_TRACE_LEN = 16; /* B3's older form */
constexpr int TRACEPARENT_LEN = 55;
constexpr int TRACEPARENT_ID_OFFSET = 3;

constexpr int GRPC_DEADLINE_EXCEEDED = 4;
constexpr int GRPC_UNAVAILABLE = 14;
constexpr int HTTP_UNAVAILABLE = 503;
constexpr int HTTP_GATEWAY_TIMEOUT = 504;

/* Assumed, since such a request has no grpc-timeout. */
constexpr int NON_GRPC_TIMEOUT_MS = 1000;

/* A missed deadline shorter than this does not count against the backend. */
constexpr int COUNTED_DEADLINE_MIN_MS = 50;

constexpr int TIMEOUT_DIGITS_MAX = 8;

/* Returns the part of `text` before `delimiter`, limited to `max_len` bytes. */
static struct cursor truncate_at(struct cursor text, uint8_t delimiter, size_t max_len)
{
    size_t len = min(text.remaining, max_len);
    const uint8_t *found = memchr(text.next, delimiter, len);
    return cursor_from_bytes(text.next, found != nullptr ? (size_t)(found - text.next) : len);
}

/* An id of all zeros is invalid. */
static bool is_trace_id(struct cursor id)
{
    bool nonzero = false;
    for (size_t i = 0; i < id.remaining; i++) {
        if ((id.next[i] < '0' || id.next[i] > '9') && (id.next[i] < 'a' || id.next[i] > 'f'))
            return false;
        nonzero |= id.next[i] != '0';
    }
    return nonzero;
}

static struct cursor parse_trace_id(const struct h2_header_list *headers)
{
    struct cursor parent = h2_header_list_get_value(headers, H2_NAME_TRACEPARENT);
    if (parent.remaining >= TRACEPARENT_LEN && parent.next[TRACEPARENT_ID_OFFSET - 1] == '-') {
        struct cursor id = truncate_at(
            cursor_from_bytes(parent.next + TRACEPARENT_ID_OFFSET, TRACE_LEN + 1), '-', SIZE_MAX);
        if (id.remaining == TRACE_LEN && is_trace_id(id))
            return id;
    }
    if (!h2_header_list_has_name(headers, H2_NAME_B3))
        return cursor_from_bytes("", 0);
    struct cursor id =
        truncate_at(h2_header_list_get_value(headers, H2_NAME_B3), '-', TRACE_LEN + 1);
    bool fits = id.remaining == TRACE_LEN || id.remaining == SHORT_TRACE_LEN;
    return fits && is_trace_id(id) ? id : cursor_from_bytes("", 0);
}

/* Rounds up. Returns 0 if `value` is empty or malformed. */
static uint32_t parse_grpc_timeout_ms(struct cursor value)
{
    static const char units[] = {'n', 'u', 'm', 'S', 'M', 'H'};
    static const double unit_ms[] = {1e-6, 1e-3, 1, 1e3, 60e3, 3600e3};
    if (value.remaining < 2 || value.remaining > TIMEOUT_DIGITS_MAX + 1)
        return 0;
    const char *unit = memchr(units, value.next[value.remaining - 1], sizeof units);
    uint32_t amount = 0;
    for (size_t i = 0; i + 1 < value.remaining; i++) {
        if (value.next[i] < '0' || value.next[i] > '9')
            return 0;
        amount = amount * 10 + (uint32_t)(value.next[i] - '0');
    }
    if (unit == nullptr)
        return 0;
    return (uint32_t)min((uint64_t)(amount * unit_ms[unit - units]) + 1, UINT32_MAX);
}

void h2_call_metadata_record_request(struct h2_call_metadata *metadata,
                                     const struct h2_header_list *headers, bool grpc)
{
    struct cursor http_method = truncate_at(h2_header_list_get_value(headers, H2_NAME_METHOD), '\0',
                                            grpc ? 0 : HTTP_METHOD_MAX);
    /* Headers from a peer have not passed the validator, so they may contain NUL. */
    struct cursor path = truncate_at(truncate_at(h2_header_list_get_value(headers, H2_NAME_PATH),
                                                 '?', H2_CALL_METHOD_MAX - http_method.remaining),
                                     '\0', SIZE_MAX);
    struct cursor trace = parse_trace_id(headers);
    size_t size = http_method.remaining + 1 + path.remaining + 1 + trace.remaining + 1;
    metadata->grpc = grpc;
    metadata->timeout_ms =
        parse_grpc_timeout_ms(h2_header_list_get_value(headers, H2_NAME_GRPC_TIMEOUT));
    if (metadata->timeout_ms == 0 && !grpc)
        metadata->timeout_ms = NON_GRPC_TIMEOUT_MS;
    metadata->method = block_cache_malloc(size);
    if (metadata->method == nullptr)
        return;
    struct writer out = writer_from_buffer((uint8_t *)metadata->method, size);
    writer_put_bytes(&out, http_method.next, http_method.remaining);
    if (http_method.remaining > 0)
        writer_put_u8(&out, ' ');
    writer_put_bytes(&out, path.next, path.remaining);
    writer_put_u8(&out, '\0');
    metadata->trace_id = trace.remaining > 0 ? metadata->method + out.len : nullptr;
    writer_put_bytes(&out, trace.next, trace.remaining);
    writer_put_u8(&out, '\0');
}

static enum outcome outcome_from_status(int status, int code)
{
    if (status == HTTP_UNAVAILABLE || code == GRPC_UNAVAILABLE)
        return OUTCOME_UNAVAILABLE;
    if (status == HTTP_GATEWAY_TIMEOUT || code == GRPC_DEADLINE_EXCEEDED)
        return OUTCOME_DEADLINE;
    return OUTCOME_SUCCESS;
}

static void update_outcome(struct h2_call_metadata *metadata, const struct h2_header_list *headers,
                           int code)
{
    if (!metadata->response_started) {
        int status = h2_header_list_get_number(headers, H2_NAME_STATUS);
        metadata->response_started = !h2_status_is_informational(status);
        metadata->result = outcome_from_status(status, code);
    } else if (code == GRPC_UNAVAILABLE) {
        metadata->result = OUTCOME_UNAVAILABLE;
    } else if (code == GRPC_DEADLINE_EXCEEDED) { /* the normal end of many streaming calls */
        metadata->result = OUTCOME_NONE;
    }
}

void h2_call_metadata_record_response(struct h2_call_metadata *metadata, struct account *account,
                                      const struct h2_header_list *headers, bool end_stream)
{
    update_outcome(metadata, headers,
                   end_stream ? h2_header_list_get_number(headers, H2_NAME_GRPC_STATUS) : -1);
    if (end_stream)
        h2_grpc_count_status(account, headers);
    int status =
        h2_header_list_get_number(headers, metadata->grpc ? H2_NAME_GRPC_STATUS : H2_NAME_STATUS);
    if (status >= 0 && (metadata->grpc || !h2_status_is_informational(status)))
        metadata->status = status;
}

enum outcome h2_call_metadata_get_outcome(const struct h2_call_metadata *metadata,
                                          const struct stream_info *info)
{
    if (info->failed && info->reset_reason == MUX_BACKEND_DOWN)
        return OUTCOME_UNAVAILABLE;
    if (info->failed && info->reset_reason != MUX_LOCAL_RESET &&
        info->reset_reason != MUX_REMOTE_RESET)
        return OUTCOME_NONE;
    if (metadata->response_started && metadata->result != OUTCOME_DEADLINE)
        return metadata->result;

    /* The client's timer started earlier, so it cancels before the timeout has elapsed here. */
    uint64_t age_ms = (clock_now_us() - info->started_us) / 1000;
    bool near_deadline =
        metadata->timeout_ms > 0 && age_ms >= (uint64_t)metadata->timeout_ms * 3 / 4;
    return (metadata->response_started || near_deadline) && age_ms >= COUNTED_DEADLINE_MIN_MS
               ? OUTCOME_DEADLINE
               : OUTCOME_NONE;
}
