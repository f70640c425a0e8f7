#include "admin/stream_page.h"

#include "admin/json.h"
#include "admin/table.h"
#include "base/clock.h"
#include "base/string_util.h"

#include <inttypes.h>
#include <stdlib.h>

constexpr int HTTP2_CANCEL = 8; /* forwarded by a peer that does not know MUX_OPERATOR */

struct mux_reset stream_page_make_reset(const char *cause)
{
    return (struct mux_reset){.reason = MUX_OPERATOR, .code = HTTP2_CANCEL, .text = cause};
}

void stream_page_init(struct stream_page *page, const struct stream_query *query,
                      const struct mux_reset *reset)
{
    *page = (struct stream_page){.query = query, .reset = reset, .now_us = clock_now_us()};
}

void stream_page_deinit(struct stream_page *page)
{
    for (size_t i = 0; i < page->count; i++)
        free(page->rows[i]);
}

/* Copies the strings of `report` into the row. Returns nullptr when out of memory. */
static struct stream_row *create_row(struct stream_report report, unsigned worker,
                                     pid_t replaced_process)
{
    const char **strings[] = {&report.name,         &report.peer,
                              &report.peer_address, &report.identity,
                              &report.fallback,     &report.method,
                              &report.trace_id,     &report.kind,
                              &report.protocol,     &report.local_transport,
                              &report.reset_reason, &report.socket_reason};
    size_t size = 0;
    for (size_t i = 0; i < COUNT_OF(strings); i++)
        size += *strings[i] != nullptr ? strlen(*strings[i]) + 1 : 0;
    struct stream_row *row = malloc(sizeof *row + size);
    if (row == nullptr)
        return nullptr;
    char *position = row->strings;
    for (size_t i = 0; i < COUNT_OF(strings); i++) {
        if (*strings[i] == nullptr)
            continue;
        const char *copy = position;
        position = stpcpy(position, *strings[i]) + 1;
        *strings[i] = copy;
    }
    row->report = report;
    row->worker = worker;
    row->replaced_process = replaced_process;
    return row;
}

void stream_page_insert(struct stream_page *page, const struct stream_report *report,
                        unsigned worker, pid_t replaced_process)
{
    size_t index = page->count;
    while (index > 0 &&
           stream_position_precedes(stream_position_from_report(report),
                                    stream_position_from_report(&page->rows[index - 1]->report)))
        index--;
    bool full = page->count == page->query->limit;
    page->has_more |= full;
    if (index == page->query->limit)
        return;
    struct stream_row *row = create_row(*report, worker, replaced_process);
    if (row == nullptr) {
        page->failed = true;
        return;
    }
    if (full)
        free(page->rows[--page->count]);
    for (size_t i = page->count++; i > index; i--)
        page->rows[i] = page->rows[i - 1];
    page->rows[index] = row;
}

static void visit_stream(struct stream_page *page, struct stream_info *info, unsigned worker)
{
    struct stream_report report;
    stream_report_init(&report, info);
    if (!stream_query_matches(page->query, &report, page->now_us))
        return;
    page->match_count++;
    page->wait_counts[report.wait]++;
    if (stream_position_precedes(page->query->after, stream_position_from_report(&report)))
        stream_page_insert(page, &report, worker, 0);
    if (page->reset != nullptr)
        info->ops->abort(info, page->reset);
}

bool stream_page_fill(struct stream_page *page, struct stream_registry *registry, unsigned worker)
{
    if (!page->is_iterating)
        stream_registry_rewind(registry, STREAM_ITERATOR_ADMIN);
    page->is_iterating = true;
    for (size_t i = 0; i < STREAM_PAGE_BATCH_SIZE && page->is_iterating; i++) {
        struct list *node = stream_registry_get_next(registry, STREAM_ITERATOR_ADMIN);
        struct stream_info *info =
            node != nullptr ? container_of(node, struct stream_info, node) : nullptr;
        page->is_iterating = info != nullptr && info->started_us <= page->now_us;
        if (page->is_iterating)
            visit_stream(page, info, worker);
    }
    return page->is_iterating;
}

static struct stream_position_text format_next_position(const struct stream_page *page)
{
    return stream_position_format(
        stream_position_from_report(&page->rows[page->count - 1]->report));
}

static bool is_known(const struct address *address)
{
    return address->any.sa_family != AF_UNSPEC;
}

static void add_address(struct buffer *out, const char *name, const struct address *address)
{
    struct address_text formatted = address_format(address);
    json_add_string(out, name, is_known(address) ? formatted.text : nullptr);
}

static void add_optional_number(struct buffer *out, const char *name, bool known, int value)
{
    if (known)
        json_add_number(out, name, (uint64_t)value);
    else
        json_add_string(out, name, nullptr);
}

static void print_object(const struct stream_row *row, uint64_t now_us, struct buffer *out)
{
    const struct stream_report *report = &row->report;
    bool is_route = strcmp(report->kind, "route") == 0;
    json_open(out, nullptr, '{');
    json_add_string(out, "id", stream_format_global_id(report->global_id).text);
    json_add_string(out, "route", is_route ? report->name : nullptr);
    json_add_string(out, "service", is_route ? nullptr : report->name);
    json_add_string(out, "protocol", report->protocol);
    json_add_number(out, "worker", row->worker);
    add_optional_number(out, "replaced_process", row->replaced_process != 0, row->replaced_process);
    add_address(out, "client", &report->client);
    add_address(out, "dialled", &report->original_dst);
    json_add_string(out, "peer", report->peer);
    json_add_string(out, "peer_address", report->peer_address);
    json_add_string(out, "identity", report->identity);
    json_add_string(out, "fallback", report->fallback);
    add_address(out, "backend", &report->backend);
    add_optional_number(out, "source_port", report->source_port != 0, report->source_port);
    json_add_string(out, "carrier", report->local_transport);
    json_add_string(out, "carrier_text", report->socket_reason);
    json_add_number(out, "age_ms", (now_us - report->started_us) / 1000);
    json_add_number(out, "quiet_s", report->idle_s);
    json_add_number(out, "bytes_in", report->bytes_in);
    json_add_number(out, "bytes_out", report->bytes_out);
    json_add_string(out, "method", report->method);
    add_optional_number(out, "status", report->status >= 0, report->status);
    json_add_string(out, "trace_id", report->trace_id);
    json_add_string(out, "reset", report->reset_reason);
    json_add_string(out, "waits_for", stream_wait_get_name(report->wait));
    json_add_string(out, "waits_for_text", stream_wait_get_description(report->wait));
    buffer_printf(out, "}");
}

void stream_page_print_json(const struct stream_page *page, struct buffer *out)
{
    json_open(out, nullptr, '{');
    json_open(out, "streams", '[');
    for (size_t i = 0; i < page->count; i++)
        print_object(page->rows[i], page->now_us, out);
    buffer_printf(out, "]");
    json_add_number(out, "total", page->match_count);
    json_add_bool(out, "incomplete", page->incomplete);
    json_open(out, "waits_for", '{');
    for (enum stream_wait wait = 0; wait < STREAM_WAIT_COUNT; wait++)
        if (page->wait_counts[wait] > 0)
            json_add_number(out, stream_wait_get_name(wait), page->wait_counts[wait]);
    buffer_printf(out, "}");
    if (page->has_more)
        json_add_string(out, "next", format_next_position(page).text);
    else
        json_add_string(out, "next", nullptr);
    buffer_printf(out, "}\n");
}

static void append_text_cell(struct buffer *rows, const char *text)
{
    table_append_cell(rows, text != nullptr && text[0] != '\0' ? text : "-");
}

static void append_address_cell(struct buffer *rows, const struct address *address)
{
    struct address_text formatted = address_format(address);
    append_text_cell(rows, is_known(address) ? formatted.text : nullptr);
}

static void append_duration_cell(struct buffer *rows, uint64_t seconds)
{
    if (seconds < 60)
        buffer_printf(rows, "%" PRIu64 "s\t", seconds);
    else if (seconds < 3600)
        buffer_printf(rows, "%" PRIu64 "m%02" PRIu64 "s\t", seconds / 60, seconds % 60);
    else
        buffer_printf(rows, "%" PRIu64 "h%02" PRIu64 "m\t", seconds / 3600, seconds / 60 % 60);
}

static void append_size_cell(struct buffer *rows, uint64_t bytes)
{
    table_append_size(rows, bytes);
    buffer_printf(rows, "\t");
}

static void print_row(const struct stream_row *row, uint64_t now_us, struct buffer *rows)
{
    const struct stream_report *report = &row->report;
    table_append_cell(rows, stream_format_global_id(report->global_id).text);
    buffer_printf(rows, "%s ", report->kind);
    string_append_printable(rows, report->name);
    if (row->replaced_process != 0)
        buffer_printf(rows, " (in process %d)", (int)row->replaced_process);
    buffer_printf(rows, "\t");
    append_address_cell(rows, &report->client);
    if (report->fallback != nullptr) {
        table_append_cell(rows, "(fallback)");
        table_append_cell(rows, report->fallback);
    } else {
        append_text_cell(rows, report->peer);
        append_address_cell(rows, &report->backend);
    }
    if (report->source_port != 0)
        buffer_printf(rows, ":%u\t", report->source_port);
    else
        append_text_cell(rows, nullptr);
    append_text_cell(rows, report->local_transport);
    append_duration_cell(rows, (now_us - report->started_us) / 1000000);
    append_duration_cell(rows, report->idle_s);
    append_size_cell(rows, report->bytes_in);
    append_size_cell(rows, report->bytes_out);
    append_text_cell(rows, report->method);
    buffer_printf(rows, "%s%s\t\n", stream_wait_get_description(report->wait),
                  report->reset_reason != nullptr ? " (a reset follows)" : "");
}

/* Omits connections that never requested rings, which are the norm without the library. */
static void print_socket_reason(const struct stream_report *report, struct buffer *out)
{
    if (report->socket_reason != nullptr && report->has_requested_rings)
        buffer_printf(out, "  %s is on its socket: %s\n",
                      stream_format_global_id(report->global_id).text, report->socket_reason);
}

void stream_page_print_table(const struct stream_page *page, struct buffer *out)
{
    buffer_printf(out, "%zu stream%s", page->match_count, page->match_count == 1 ? "" : "s");
    const char *separator = ", waiting for: ";
    for (enum stream_wait wait = 0; wait < STREAM_WAIT_COUNT; wait++) {
        if (page->wait_counts[wait] == 0)
            continue;
        buffer_printf(out, "%s%zu %s", separator, page->wait_counts[wait],
                      stream_wait_get_name(wait));
        separator = ", ";
    }
    buffer_printf(out, "\n");
    if (page->incomplete)
        buffer_printf(out, "A replaced process does not respond, so its streams are missing\n");
    if (page->count == 0)
        return;

    struct buffer rows = {};
    buffer_printf(&rows, "ID\tOF\tCLIENT\tPEER\tBACKEND\tFROM\tON\tAGE\tQUIET\tIN\tOUT\tMETHOD\t"
                         "WAITS FOR\t\n");
    for (size_t i = 0; i < page->count; i++)
        print_row(page->rows[i], page->now_us, &rows);
    table_append_aligned(&rows, out);
    for (size_t i = 0; i < page->count; i++)
        print_socket_reason(&page->rows[i]->report, out);
    if (page->has_more)
        buffer_printf(out, "\nMore follow with --after %s\n", format_next_position(page).text);
}
