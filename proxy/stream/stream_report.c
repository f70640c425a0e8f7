#include "stream/stream_report.h"

#include "base/clock.h"

#include <inttypes.h>
#include <stdio.h>

constexpr int LOG_FIELDS_MAX = 20;

static const struct {
    const char *name, *description;
} wait_reasons[STREAM_WAIT_COUNT] = {
    [STREAM_WAIT_LINK_UP] = {"link_up", "a link: no peer is up"},
    [STREAM_WAIT_LINK_RESUME] = {"link_resume", "its link to resume"},
    [STREAM_WAIT_LINK_CAPACITY] = {"link_room", "capacity on the link"},
    [STREAM_WAIT_RETRY] = {"retry", "a retry: it was refused"},
    [STREAM_WAIT_RATE_LIMIT] = {"rate_limit", "this proxy's rate_limit"},
    [STREAM_WAIT_BACKEND_CONNECT] = {"backend_connect", "a connection to the backend"},
    [STREAM_WAIT_BACKEND_READ] = {"backend_read", "the backend to read"},
    [STREAM_WAIT_BACKEND_SEND] = {"backend_send", "the backend to respond: the client sent last"},
    [STREAM_WAIT_BACKEND_CLOSE] = {"backend_close", "the backend to close: the client sent EOF"},
    [STREAM_WAIT_CLIENT_READ] = {"client_read", "the client to read"},
    [STREAM_WAIT_CLIENT_SEND] = {"client_send", "the client to send: the backend sent last"},
    [STREAM_WAIT_CLIENT_CLOSE] = {"client_close", "the client to close: the backend sent EOF"},
    [STREAM_WAIT_BOTH_READ] = {"both_read", "the client or the backend to read: both only write"},
    [STREAM_WAIT_EITHER_SEND] = {"either_send", "a first byte from the client or the backend"},
};

const char *stream_wait_get_name(enum stream_wait wait)
{
    return wait_reasons[wait].name;
}

const char *stream_wait_get_description(enum stream_wait wait)
{
    return wait_reasons[wait].description;
}

/* The client or the backend of a stream, whether local or behind the peer. */
struct stream_side {
    bool blocked, eof, sent_last;
};

static enum stream_wait get_endpoint_wait(struct stream_side client, struct stream_side backend,
                                          bool is_call)
{
    if (client.blocked)
        return backend.blocked ? STREAM_WAIT_BOTH_READ : STREAM_WAIT_CLIENT_READ;
    if (backend.blocked)
        return STREAM_WAIT_BACKEND_READ;
    if (backend.eof)
        return STREAM_WAIT_CLIENT_CLOSE;
    if (client.eof) /* for a call, that is only the end of the request */
        return is_call ? STREAM_WAIT_BACKEND_SEND : STREAM_WAIT_BACKEND_CLOSE;
    if (backend.sent_last)
        return STREAM_WAIT_CLIENT_SEND;
    return client.sent_last || is_call ? STREAM_WAIT_BACKEND_SEND : STREAM_WAIT_EITHER_SEND;
}

static bool is_service_stream(const struct stream_info *info)
{
    return strcmp(info->account->kind, "service") == 0;
}

static enum stream_wait get_wait_reason(const struct stream_info *info,
                                        const struct stream_io_state *state)
{
    enum mux_block_reason block = mux_stream_get_block_reason(state->stream);
    bool is_call = state->protocol != nullptr;
    if (block == MUX_BLOCK_NO_LINK)
        return state->peer != nullptr ? STREAM_WAIT_RETRY : STREAM_WAIT_LINK_UP;
    if (block != MUX_BLOCK_DETACHED && state->peer != nullptr && state->peer->is_disconnected)
        return STREAM_WAIT_LINK_RESUME;
    /* A call stays retryable until its response, so `retry` does not imply a pending connect. */
    if (state->unconnected || (state->stream->retry != nullptr && !is_call))
        return STREAM_WAIT_BACKEND_CONNECT;
    if (state->throttled)
        return STREAM_WAIT_RATE_LIMIT;

    struct stream_side local = {.blocked = state->local_blocked || block == MUX_BLOCK_DETACHED,
                                .eof = state->local_eof,
                                .sent_last = info->last_sender == STREAM_SENDER_LOCAL};
    struct stream_side remote = {.blocked = state->remote_blocked || block == MUX_BLOCK_WINDOW,
                                 .eof = state->remote_eof,
                                 .sent_last = info->last_sender == STREAM_SENDER_REMOTE};
    if (block == MUX_BLOCK_SCHEDULER && !local.blocked)
        return STREAM_WAIT_LINK_CAPACITY;
    return is_service_stream(info) ? get_endpoint_wait(remote, local, is_call)
                                   : get_endpoint_wait(local, remote, is_call);
}

static void fill_peer_fields(struct stream_report *report, const struct peer_info *peer)
{
    if (peer->is_fallback) {
        report->fallback = peer->address;
        return;
    }
    report->peer = peer->name;
    report->peer_address = peer->address;
    report->identity = peer->identity[0] != '\0' ? peer->identity : nullptr;
}

void stream_report_init(struct stream_report *report, const struct stream_info *info)
{
    struct stream_io_state state = {.status = -1};
    info->ops->get_io_state(info, &state);
    *report = (struct stream_report){
        .global_id = state.stream->global_id,
        .started_us = info->started_us,
        .bytes_in = info->bytes_in,
        .bytes_out = info->bytes_out,
        .idle_s = clock_coarse_s() - info->last_activity_s,
        .kind = info->account->kind,
        .name = info->account->name,
        .protocol = state.protocol != nullptr ? state.protocol : "tcp",
        .method = state.method,
        .trace_id = state.trace_id,
        .reset_reason = info->failed ? mux_reason_get_name(info->reset_reason) : nullptr,
        .client = address_from_ip(info->client.ip, info->client.ip_len, info->client.port),
        .source_port = info->source_port,
        .status = state.status,
        .wait = get_wait_reason(info, &state),
    };
    if (state.peer != nullptr)
        fill_peer_fields(report, state.peer);
    if (state.conn != nullptr) {
        struct local_conn_info conn_info = local_conn_get_info(state.conn);
        report->local_transport = conn_info.uses_rings ? "ring" : "socket";
        report->socket_reason = conn_info.socket_reason;
        report->has_requested_rings = conn_info.has_requested_rings;
    }
    if (info->address != nullptr)
        *(is_service_stream(info) ? &report->backend : &report->original_dst) =
            info->address->address;
}

struct stream_id_text stream_format_global_id(uint64_t global_id)
{
    struct stream_id_text out;
    snprintf(out.text, sizeof out.text, "%016" PRIx64, global_id);
    return out;
}

struct stream_log_record {
    struct log_field fields[LOG_FIELDS_MAX];
    size_t count;
};

static void add_text(struct stream_log_record *record, const char *key, const char *text)
{
    if (text != nullptr)
        record->fields[record->count++] = (struct log_field){.key = key, .text = text};
}

static void add_number(struct stream_log_record *record, const char *key, uint64_t number)
{
    record->fields[record->count++] = (struct log_field){.key = key, .number = number};
}

/* `buffer` must outlive `record`. */
static void add_address(struct stream_log_record *record, const char *key,
                        const struct address *address, struct address_text *buffer)
{
    if (address->any.sa_family == AF_UNSPEC)
        return;
    *buffer = address_format(address);
    add_text(record, key, buffer->text);
}

void stream_report_log_close(const struct stream_info *info)
{
    if (!info->account->context->log_streams)
        return;
    struct stream_report report;
    stream_report_init(&report, info);
    struct stream_id_text global_id = stream_format_global_id(report.global_id);
    struct address_text address_texts[3];
    struct stream_log_record record = {};
    add_text(&record, report.kind, report.name);
    add_text(&record, "end", report.reset_reason != nullptr ? report.reset_reason : "clean");
    add_number(&record, "bytes_in", report.bytes_in);
    add_number(&record, "bytes_out", report.bytes_out);
    add_number(&record, "duration_us", clock_now_us() - report.started_us);
    add_text(&record, "id", global_id.text);
    add_text(&record, "protocol", report.protocol);
    add_address(&record, "client", &report.client, &address_texts[0]);
    add_address(&record, "dialled", &report.original_dst, &address_texts[1]);
    add_text(&record, "peer", report.peer);
    add_text(&record, "peer_address", report.peer_address);
    add_text(&record, "identity", report.identity);
    add_text(&record, "fallback", report.fallback);
    add_address(&record, "backend", &report.backend, &address_texts[2]);
    if (report.source_port != 0)
        add_number(&record, "source_port", report.source_port);
    add_text(&record, "method", report.method);
    if (report.status >= 0)
        add_number(&record, "status", (uint64_t)report.status);
    add_text(&record, "trace_id", report.trace_id);
    log_fields("stream ended", record.fields, record.count);
}
