#include "server/restart/restart_query.h"

#include "base/cleanup.h"
#include "server/restart/restart_ipc.h"

#include <stdlib.h>

/* A query blocks the admin port and the peer port for up to this long. */
constexpr int LIST_TIMEOUT_MS = 1000;
constexpr int COUNT_TIMEOUT_MS = 250;

/* Includes the NUL, so that decode_string() can return a pointer into the message. */
static void encode_string(struct writer *out, const char *text)
{
    size_t size = text != nullptr ? strlen(text) + 1 : 0;
    writer_put_u16(out, (uint16_t)size);
    writer_put_bytes(out, text, size);
}

static const char *decode_string(struct cursor *in)
{
    size_t size = cursor_read_u16(in);
    const uint8_t *text = cursor_read_bytes(in, size);
    if (text == nullptr || size == 0)
        return nullptr;
    in->failed |= text[size - 1] != '\0';
    return in->failed ? nullptr : (const char *)text;
}

static const char *decode_required_string(struct cursor *in)
{
    const char *text = decode_string(in);
    in->failed |= text == nullptr;
    return text != nullptr ? text : "";
}

static void encode_address(struct writer *out, const struct address *address)
{
    writer_put_bytes(out, &address->local, sizeof address->local);
    writer_put_u8(out, address->abstract_len);
}

static void decode_address(struct cursor *in, struct address *address)
{
    cursor_copy_bytes(in, &address->local, sizeof address->local);
    address->abstract_len = cursor_read_u8(in);
    in->failed |= address->abstract_len > sizeof address->local.sun_path;
}

/* Wait reasons are sent by name, since the enum can differ between releases. */
static enum stream_wait decode_wait_reason(struct cursor *in)
{
    const char *name = decode_required_string(in);
    for (enum stream_wait wait = 0; wait < STREAM_WAIT_COUNT; wait++)
        if (strcmp(name, stream_wait_get_name(wait)) == 0)
            return wait;
    return STREAM_WAIT_EITHER_SEND;
}

static void encode_row(struct writer *out, const struct stream_row *row)
{
    const struct stream_report *report = &row->report;
    const char *strings[] = {report->kind,         report->name,
                             report->protocol,     report->peer,
                             report->peer_address, report->identity,
                             report->fallback,     report->method,
                             report->trace_id,     report->local_transport,
                             report->reset_reason};
    writer_put_u32(out, row->worker);
    writer_put_u64(out, report->global_id);
    writer_put_u64(out, report->started_us);
    writer_put_u64(out, report->bytes_in);
    writer_put_u64(out, report->bytes_out);
    writer_put_u32(out, report->idle_s);
    writer_put_u16(out, report->source_port);
    writer_put_u32(out, (uint32_t)report->status);
    encode_address(out, &report->client);
    encode_address(out, &report->original_dst);
    encode_address(out, &report->backend);
    encode_string(out, stream_wait_get_name(report->wait));
    for (size_t i = 0; i < COUNT_OF(strings); i++)
        encode_string(out, strings[i]);
    encode_string(out, report->socket_reason);
    writer_put_u8(out, report->has_requested_rings);
}

static bool decode_row(struct cursor in, pid_t pid, struct stream_page *page)
{
    struct stream_report report = {};
    const char **required[] = {&report.kind, &report.name, &report.protocol};
    const char **optional[] = {
        &report.peer,   &report.peer_address, &report.identity,        &report.fallback,
        &report.method, &report.trace_id,     &report.local_transport, &report.reset_reason};
    unsigned worker = cursor_read_u32(&in);
    report.global_id = cursor_read_u64(&in);
    report.started_us = cursor_read_u64(&in);
    report.bytes_in = cursor_read_u64(&in);
    report.bytes_out = cursor_read_u64(&in);
    report.idle_s = cursor_read_u32(&in);
    report.source_port = cursor_read_u16(&in);
    report.status = (int32_t)cursor_read_u32(&in);
    decode_address(&in, &report.client);
    decode_address(&in, &report.original_dst);
    decode_address(&in, &report.backend);
    report.wait = decode_wait_reason(&in);
    for (size_t i = 0; i < COUNT_OF(required); i++)
        *required[i] = decode_required_string(&in);
    for (size_t i = 0; i < COUNT_OF(optional); i++)
        *optional[i] = decode_string(&in);
    if (in.remaining > 0) { /* a row from release 0.2.0 ends here */
        report.socket_reason = decode_string(&in);
        report.has_requested_rings = cursor_read_u8(&in) != 0;
    }
    if (!in.failed)
        stream_page_insert(page, &report, worker, pid);
    return !in.failed;
}

static void encode_totals(struct writer *out, const struct stream_page *page)
{
    writer_put_u8(out, page->has_more);
    writer_put_u8(out, STREAM_WAIT_COUNT);
    for (enum stream_wait wait = 0; wait < STREAM_WAIT_COUNT; wait++) {
        encode_string(out, stream_wait_get_name(wait));
        writer_put_u64(out, page->wait_counts[wait]);
    }
}

static bool decode_totals(struct cursor in, struct stream_page *page)
{
    bool has_more = cursor_read_u8(&in) != 0;
    page->has_more |= has_more && page->count > 0;
    for (unsigned remaining = cursor_read_u8(&in); remaining > 0; remaining--) {
        enum stream_wait wait = decode_wait_reason(&in);
        uint64_t count = cursor_read_u64(&in);
        page->wait_counts[wait] += count;
        page->match_count += count;
    }
    return !in.failed;
}

bool restart_query_streams(int ipc_fd, pid_t pid, struct stream_page *page)
{
    uint8_t buffer[RESTART_MESSAGE_MAX - 1];
    struct writer body = writer_from_buffer(buffer, sizeof buffer);
    writer_put_u64(&body, page->now_us);
    encode_string(&body, page->query->text);
    encode_string(&body, page->reset != nullptr ? page->reset->text : nullptr);
    bool ok = restart_message_send(ipc_fd, RESTART_LIST, &body, -1);
    while (ok) {
        struct restart_message message;
        if (!restart_message_receive(ipc_fd, LIST_TIMEOUT_MS, &message))
            return false;
        restart_message_deinit(&message);
        if (message.type == RESTART_LIST_END)
            return decode_totals(message.body, page);
        if (message.type == RESTART_STREAM)
            ok = decode_row(message.body, pid, page);
    }
    return false;
}

static bool send_page(int ipc_fd, const struct stream_page *page)
{
    uint8_t buffer[RESTART_MESSAGE_MAX - 1];
    for (size_t i = 0; i < page->count; i++) {
        struct writer row = writer_from_buffer(buffer, sizeof buffer);
        encode_row(&row, page->rows[i]);
        if (!restart_message_send(ipc_fd, RESTART_STREAM, &row, -1))
            return false;
    }
    struct writer totals = writer_from_buffer(buffer, sizeof buffer);
    encode_totals(&totals, page);
    return restart_message_send(ipc_fd, RESTART_LIST_END, &totals, -1);
}

struct restart_list_reply {
    int ipc_fd;
    struct stream_query query;
    struct mux_reset reset;
    struct stream_page page;
    size_t request_len;
    uint8_t request[] COUNTED_BY(
        request_len); /* a copy, since `query` and `reset` borrow its strings */
};

static void on_streams_collected(void *user)
{
    struct restart_list_reply *reply = user;
    if (!reply->page.failed)
        send_page(reply->ipc_fd, &reply->page);
    stream_page_deinit(&reply->page);
    close(reply->ipc_fd);
    free(reply);
}

static bool start_list_reply(struct restart_list_reply *reply, struct cursor request,
                             struct worker_pool *workers)
{
    uint64_t now_us = cursor_read_u64(&request);
    const char *text = decode_string(&request);
    const char *cause = decode_string(&request);
    struct error ignored;
    if (request.failed || !stream_query_parse(text, &reply->query, &ignored))
        return false;
    reply->reset = stream_page_make_reset(cause);
    stream_page_init(&reply->page, &reply->query, cause != nullptr ? &reply->reset : nullptr);
    reply->page.now_us = now_us;
    return worker_pool_collect_streams(workers, &reply->page, on_streams_collected, reply,
                                       &ignored);
}

void restart_respond_with_streams(int ipc_fd, struct cursor request, struct worker_pool *workers)
{
    size_t len = request.remaining;
    struct restart_list_reply *reply = malloc(sizeof *reply + len);
    if (reply != nullptr) {
        reply->ipc_fd = ipc_fd;
        reply->request_len = len;
        cursor_copy_bytes(&request, reply->request, len);
        if (start_list_reply(reply, cursor_from_bytes(reply->request, len), workers))
            return;
    }
    close(ipc_fd);
    free(reply);
}

bool restart_query_stream_count(int ipc_fd, uint64_t *streams)
{
    struct restart_message message;
    if (!restart_message_send(ipc_fd, RESTART_COUNT, nullptr, -1))
        return false;
    if (!restart_message_receive(ipc_fd, COUNT_TIMEOUT_MS, &message))
        return false;
    restart_message_deinit(&message);
    uint64_t count = cursor_read_u64(&message.body);
    if (message.type != RESTART_COUNT_REPLY || message.body.failed)
        return false;
    *streams = count;
    return true;
}

bool restart_respond_with_stream_count(int ipc_fd, const struct worker_pool *workers)
{
    uint8_t buffer[sizeof(uint64_t)];
    struct writer body = writer_from_buffer(buffer, sizeof buffer);
    writer_put_u64(&body, budget_get_used(&workers->process->streams));
    return restart_message_send(ipc_fd, RESTART_COUNT_REPLY, &body, -1);
}
