#include "admin/snapshot.h"

#include "admin/counters.h"
#include "admin/json.h"
#include "admin/table.h"
#include "base/string_util.h"
#include "ring/ring.h"

#include <inttypes.h>
#include <stdlib.h>

/* Appends the endpoints in the syntax of the configuration file. */
static void print_endpoints(const struct snapshot_account *account, struct buffer *out)
{
    for (size_t i = 0; i < account->endpoint_count; i++)
        buffer_printf(out, "%s%s", i > 0 ? ", " : "", endpoint_format(&account->endpoints[i]).text);
}

static void free_accounts(struct snapshot_account *accounts, size_t count)
{
    for (size_t i = 0; accounts != nullptr && i < count; i++) {
        outlier_stats_deinit(&accounts[i].outliers);
        buffer_free(&accounts[i].health_results);
        free(accounts[i].route.capture);
        free(accounts[i].route.peer);
        free(accounts[i].route.fallback);
    }
    free(accounts);
}

void snapshot_deinit(struct snapshot *snapshot)
{
    free(snapshot->links);
    free_accounts(snapshot->routes, snapshot->route_count);
    free_accounts(snapshot->services, snapshot->service_count);
}

/* JSON */

static void add_nonempty_string(struct buffer *out, const char *name, const char *value)
{
    json_add_string(out, name, value[0] != '\0' ? value : nullptr);
}

static void add_labelled_counter(const struct counter *counter, const void *source,
                                 struct buffer *out)
{
    const struct counter_label *label = counter->label;
    json_open(out, counter->field, '{');
    for (size_t i = 0; i < label->count; i++) {
        uint64_t value = counter_read(counter, source, i);
        if (value > 0 || label->zeros == COUNTER_ZEROS_EVERYWHERE)
            json_add_number(out, label->get_value_name(i), value);
    }
    buffer_printf(out, "}");
}

static void add_counters(enum counter_owner owner, const void *source, struct buffer *out)
{
    counter_for_each (counter, owner) {
        if (counter->field == nullptr)
            continue;
        if (counter->label != nullptr)
            add_labelled_counter(counter, source, out);
        else if (counter->unit == COUNTER_FLAG)
            json_add_bool(out, counter->field, counter_read(counter, source, 0) != 0);
        else
            json_add_number(out, counter->field, counter_read(counter, source, 0));
    }
}

static void add_link(const struct link_report *link, struct buffer *out)
{
    json_open(out, nullptr, '{');
    json_add_string(out, "peer", link->peer[0] != '\0' ? link->peer : link->address);
    json_add_string(out, "address", link->address);
    json_add_string(out, "direction", link->is_initiator ? "out" : "in");
    json_add_number(out, "worker", link->worker);
    json_add_string(out, "state", link_state_get_name(link->state));
    json_add_string(out, "transport",
                    link->has_transport ? transport_kind_get_name(link->transport) : nullptr);
    json_add_string(out, "fabric", link->device.fabric);
    add_nonempty_string(out, "device", link->device.device);
    json_add_string(out, "queue_pair", link_report_get_queue_pair_name(link));
    json_add_bool(out, "encrypted", link->encrypted);
    add_nonempty_string(out, "identity", link->identity.names);
    add_nonempty_string(out, "reason", link->reason);
    add_counters(COUNTER_OF_LINK, link, out);
    buffer_printf(out, "}");
}

static void add_outliers(const struct outlier_stats *outliers, bool is_route, struct buffer *out)
{
    json_open(out, "suspects", '[');
    for (size_t i = 0; i < outliers->count; i++) {
        const struct outlier *outlier = &outliers->entries[i];
        json_open(out, nullptr, '{');
        if (is_route)
            json_add_string(out, "peer", outlier->name);
        json_add_string(out, is_route ? "address" : "backend",
                        address_format(&outlier->address).text);
        add_counters(COUNTER_OF_OUTLIER, outlier, out);
        buffer_printf(out, "}");
    }
    buffer_printf(out, "]");
}

static void add_health_results(const struct snapshot_account *service, struct buffer *out)
{
    json_open(out, "checks", '[');
    for (size_t i = 0; i < snapshot_get_health_count(service); i++) {
        const struct snapshot_health *result = snapshot_get_health(service, i);
        json_open(out, nullptr, '{');
        json_add_string(out, "backend", address_format(&result->address).text);
        add_counters(COUNTER_OF_HEALTH, result, out);
        add_nonempty_string(out, "reason", result->failure_reason);
        buffer_printf(out, "}");
    }
    buffer_printf(out, "]");
}

static void add_route_settings(const struct snapshot_route *route, struct buffer *out)
{
    json_add_string(out, "service", route->service);
    json_add_string(out, "protocol", route->protocol);
    json_add_string(out, "configured_protocol", route->configured_protocol);
    json_add_string(out, "capture", route->capture);
    json_add_string(out, "peer", route->peer);
    if (route->peer_port != 0)
        json_add_number(out, "peer_port", route->peer_port);
    else
        json_add_string(out, "peer_port", nullptr);
    json_add_string(out, "fallback", route->fallback);
}

static void add_socket_reasons(const struct account_stats *stats, struct buffer *out)
{
    json_open(out, "socket_streams_text", '{');
    for (enum ring_reason reason = 0; reason < RING_REASON_COUNT; reason++)
        if (stats->socket_streams[reason] > 0)
            json_add_string(out, ring_reason_get_name(reason),
                            ring_reason_get_description(reason, RING_CAUSE_UNSPECIFIED));
    buffer_printf(out, "}");
}

static void add_account(const struct snapshot_account *account, struct buffer *out)
{
    bool is_route = account->route.service != nullptr;
    json_open(out, nullptr, '{');
    json_add_string(out, "name", account->name);
    struct buffer endpoints = {};
    print_endpoints(account, &endpoints);
    json_add_string(out, is_route ? "listen" : "backend", buffer_get_string(&endpoints));
    out->failed |= endpoints.failed;
    buffer_free(&endpoints);
    if (is_route)
        add_route_settings(&account->route, out);
    add_counters(is_route ? COUNTER_OF_ROUTE : COUNTER_OF_SERVICE, &account->stats, out);
    add_socket_reasons(&account->stats, out);
    add_outliers(&account->outliers, is_route, out);
    if (!is_route)
        add_health_results(account, out);
    buffer_printf(out, "}");
}

static void add_accounts(const char *name, const struct snapshot_account *accounts, size_t count,
                         struct buffer *out)
{
    json_open(out, name, '[');
    for (size_t i = 0; i < count; i++)
        add_account(&accounts[i], out);
    buffer_printf(out, "]");
}

void snapshot_print_json(const struct snapshot *snapshot, struct buffer *out)
{
    json_open(out, nullptr, '{');
    json_add_string(out, "name", snapshot->name);
    json_add_string(out, "version", SIDELANE_VERSION);
    add_counters(COUNTER_OF_PROCESS, snapshot, out);
    json_open(out, "links", '[');
    for (size_t i = 0; i < snapshot->link_count; i++)
        add_link(&snapshot->links[i], out);
    buffer_printf(out, "]");
    add_accounts("routes", snapshot->routes, snapshot->route_count, out);
    add_accounts("services", snapshot->services, snapshot->service_count, out);
    buffer_printf(out, "}\n");
}

/* Table */

static void append_value(struct buffer *out, enum counter_unit unit, uint64_t value)
{
    if (unit == COUNTER_BYTES)
        table_append_size(out, value);
    else if (unit == COUNTER_MICROSECONDS && value == 0)
        buffer_printf(out, "-");
    else if (unit == COUNTER_MICROSECONDS)
        buffer_printf(out, "%.2fms", (double)value / 1000);
    else
        buffer_printf(out, "%" PRIu64, value);
}

/* `leading_columns` is the tab-separated headings that precede the counters. */
static void append_heading_row(struct buffer *rows, const char *leading_columns,
                               enum counter_owner owner)
{
    buffer_printf(rows, "%s\t", leading_columns);
    counter_for_each (counter, owner)
        if (counter->column != nullptr)
            table_append_cell(rows, counter->column);
    buffer_printf(rows, "\n");
}

static void append_counter_cells(struct buffer *rows, enum counter_owner owner, const void *source)
{
    counter_for_each (counter, owner) {
        if (counter->column == nullptr)
            continue;
        append_value(rows, counter->unit, counter_sum(counter, source));
        buffer_printf(rows, "\t");
    }
    buffer_printf(rows, "\n");
}

static void append_link_row(const struct link_report *link, struct buffer *rows)
{
    table_append_cell(rows, link->peer[0] != '\0' ? link->peer : "-");
    table_append_cell(rows, link->is_initiator ? "out" : "in");
    table_append_cell(rows, link->address);
    buffer_printf(rows, "%u\t", link->worker);
    table_append_cell(rows, link_state_get_name(link->state));
    buffer_printf(rows, "%s%s%s\t",
                  link->has_transport ? transport_kind_get_name(link->transport) : "-",
                  link->datagrams ? "/datagram" : "", link->encrypted ? "+aes" : "");
    append_counter_cells(rows, COUNTER_OF_LINK, link);
}

static void print_links(const struct snapshot *snapshot, struct buffer *out)
{
    struct buffer rows = {};
    append_heading_row(&rows, "PEER\tDIR\tADDRESS\tWORKER\tSTATE\tTRANSPORT", COUNTER_OF_LINK);
    for (size_t i = 0; i < snapshot->link_count; i++)
        append_link_row(&snapshot->links[i], &rows);
    table_append_aligned(&rows, out);

    for (size_t i = 0; i < snapshot->link_count; i++) {
        const struct link_report *link = &snapshot->links[i];
        if (link->reason[0] == '\0')
            continue;
        buffer_printf(out, "  %s, worker %u: ", link->address, link->worker);
        string_append_printable(out, link->reason);
        buffer_printf(out, "\n");
    }
}

/* These keys get a line and not columns, since their lists may be long. */
static void print_route_settings(const char *name, const struct snapshot_route *route,
                                 struct buffer *out)
{
    struct buffer line = {};
    buffer_printf(&line, "  %s: ", name);
    if (route->capture != nullptr)
        buffer_printf(&line, "capture %s; ", route->capture);
    if (route->peer != nullptr)
        buffer_printf(&line, "peer %s", route->peer);
    else
        buffer_printf(&line, "peer_port %" PRIu64, route->peer_port);
    if (route->fallback != nullptr)
        buffer_printf(&line, "; fallback %s", route->fallback);
    string_append_printable(out, buffer_get_string(&line));
    buffer_printf(out, "\n");
    out->failed |= line.failed;
    buffer_free(&line);
}

static void print_fallback_streams(const struct snapshot_account *account, struct buffer *out)
{
    if (account->stats.fallback_streams == 0)
        return;
    buffer_printf(out, "  ");
    string_append_printable(out, account->name);
    buffer_printf(out, ", open streams on the fallback, unencrypted: %" PRIu64 "\n",
                  account->stats.fallback_streams);
}

/* Prints why streams do not use rings, unless no application has ever requested rings. */
static void print_socket_reasons(const struct snapshot_account *account, struct buffer *out)
{
    const uint64_t *counts = account->stats.socket_streams;
    uint64_t total = 0;
    for (size_t reason = 0; reason < RING_REASON_COUNT; reason++)
        total += counts[reason];
    bool requested_rings = account->stats.ring_bytes > 0 ||
                           total > counts[RING_NOT_REQUESTED] + counts[RING_UNIX_SOCKET];
    if (total == 0 || !requested_rings)
        return;
    buffer_printf(out, "  ");
    string_append_printable(out, account->name);
    buffer_printf(out, ", not on rings:\n");
    for (enum ring_reason reason = 0; reason < RING_REASON_COUNT; reason++) {
        if (counts[reason] == 0)
            continue;
        buffer_printf(out, "    %" PRIu64 " %s: %s\n", counts[reason], ring_reason_get_name(reason),
                      ring_reason_get_description(reason, RING_CAUSE_UNSPECIFIED));
    }
}

static void print_endpoint_status(const struct snapshot_account *account, const char *name,
                                  const struct address *address, const char *status,
                                  const char *reason, struct buffer *out)
{
    struct buffer line = {};
    buffer_printf(&line, "  %s: %s%s%s %s%s", account->name, name, name[0] != '\0' ? " " : "",
                  address_format(address).text, status, reason);
    string_append_printable(out, buffer_get_string(&line));
    buffer_printf(out, "\n");
    out->failed |= line.failed;
    buffer_free(&line);
}

static void print_unhealthy_endpoints(const struct snapshot_account *account, struct buffer *out)
{
    for (size_t i = 0; i < account->outliers.count; i++) {
        const struct outlier *outlier = &account->outliers.entries[i];
        if (outlier->ejected)
            print_endpoint_status(account, outlier->name, &outlier->address, "is ejected", "", out);
    }
    for (size_t i = 0; i < snapshot_get_health_count(account); i++) {
        const struct snapshot_health *result = snapshot_get_health(account, i);
        if (!result->is_healthy)
            print_endpoint_status(account, "", &result->address,
                                  "fails its health check: ", result->failure_reason, out);
    }
}

static void append_endpoints_cell(struct buffer *rows, const struct snapshot_account *account)
{
    struct buffer endpoints = {};
    print_endpoints(account, &endpoints);
    table_append_cell(rows, buffer_get_string(&endpoints));
    rows->failed |= endpoints.failed;
    buffer_free(&endpoints);
}

static void print_accounts(enum counter_owner owner, const char *heading,
                           const struct snapshot_account *accounts, size_t count,
                           struct buffer *out)
{
    struct buffer rows = {};
    if (count == 0)
        return;
    append_heading_row(&rows, heading, owner);
    for (const struct snapshot_account *account = accounts; account < accounts + count; account++) {
        table_append_cell(&rows, account->name);
        append_endpoints_cell(&rows, account);
        if (account->route.service != nullptr) {
            table_append_cell(&rows, account->route.service);
            table_append_cell(&rows, account->route.configured_protocol);
        }
        append_counter_cells(&rows, owner, &account->stats);
    }
    table_append_aligned(&rows, out);
    for (size_t i = 0; i < count; i++) {
        if (accounts[i].route.service != nullptr)
            print_route_settings(accounts[i].name, &accounts[i].route, out);
        print_fallback_streams(&accounts[i], out);
        print_socket_reasons(&accounts[i], out);
        print_unhealthy_endpoints(&accounts[i], out);
    }
}

void snapshot_print_table(const struct snapshot *snapshot, struct buffer *out)
{
    string_append_printable(out, snapshot->name);
    buffer_printf(out, ": sidelane %s, %s, ", SIDELANE_VERSION,
                  snapshot->draining ? "draining" : "ready");
    table_append_size(out, snapshot->pinned_bytes);
    buffer_printf(out, " pinned of ");
    table_append_size(out, snapshot->pinned_limit_bytes);
    buffer_printf(out, "\n");
    if (snapshot->replaced_processes > 0)
        buffer_printf(
            out, "replaced processes that still run: %" PRIu64 "; their streams: %" PRIu64 "\n",
            snapshot->replaced_processes, snapshot->replaced_streams);
    print_links(snapshot, out);
    print_accounts(COUNTER_OF_ROUTE, "ROUTE\tLISTEN\tSERVICE\tPROTOCOL", snapshot->routes,
                   snapshot->route_count, out);
    print_accounts(COUNTER_OF_SERVICE, "SERVICE\tBACKEND", snapshot->services,
                   snapshot->service_count, out);
}
