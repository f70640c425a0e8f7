#include "admin/counters.h"

#include "admin/snapshot.h"
#include "ring/ring.h"

#include <assert.h>

static const char *get_reload_result_name(size_t index)
{
    return index == SNAPSHOT_RELOAD_OK ? "ok" : "failed";
}

static const char *get_reset_reason_name(size_t index)
{
    return mux_reason_get_name((enum mux_reason)index);
}

static const char *get_ring_reason_name(size_t index)
{
    return ring_reason_get_name((enum ring_reason)index);
}

static const char *get_fault_name(size_t index)
{
    return outcome_get_fault_name((enum outcome)index);
}

static const char *get_transport_name(size_t index)
{
    return transport_kind_get_name((enum transport_kind)index);
}

static const char *get_grpc_code_name(size_t index)
{
    static const char *const names[ACCOUNT_GRPC_CODES] = {
        "OK",
        "CANCELLED",
        "UNKNOWN",
        "INVALID_ARGUMENT",
        "DEADLINE_EXCEEDED",
        "NOT_FOUND",
        "ALREADY_EXISTS",
        "PERMISSION_DENIED",
        "RESOURCE_EXHAUSTED",
        "FAILED_PRECONDITION",
        "ABORTED",
        "OUT_OF_RANGE",
        "UNIMPLEMENTED",
        "INTERNAL",
        "UNAVAILABLE",
        "DATA_LOSS",
        "UNAUTHENTICATED",
    };
    return names[index];
}

static uint64_t read_constant_one(const void *, size_t)
{
    return 1;
}

static uint64_t read_is_active_transport(const void *source, size_t index)
{
    const struct link_report *link = source;
    return link->has_transport && link->transport == index;
}

static uint64_t read_unrouted(const void *source, size_t)
{
    return account_stats_count_resets(&((const struct snapshot *)source)->unrouted);
}

static uint64_t read_unserved(const void *source, size_t)
{
    return account_stats_count_resets(&((const struct snapshot *)source)->unserved);
}

static uint64_t read_open_sum(const void *source)
{
    return ((const struct account_stats *)source)->open_sum_us;
}

static const struct counter_label by_result = {.name = "result",
                                               .count = SNAPSHOT_RELOAD_COUNT,
                                               .get_value_name = get_reload_result_name,
                                               .zeros = COUNTER_ZEROS_EVERYWHERE};
static const struct counter_label by_reason = {
    .name = "reason", .count = MUX_REASON_COUNT, .get_value_name = get_reset_reason_name};
static const struct counter_label by_ring_reason = {.name = "reason",
                                                    .count = RING_REASON_COUNT,
                                                    .get_value_name = get_ring_reason_name,
                                                    .zeros = COUNTER_ZEROS_NOWHERE};
static const struct counter_label by_fault = {
    .name = "kind", .count = OUTCOME_FAULT_COUNT, .get_value_name = get_fault_name};
static const struct counter_label by_transport = {
    .name = "transport", .count = TRANSPORT_KIND_COUNT, .get_value_name = get_transport_name};
static const struct counter_label by_grpc_code = {.name = "code",
                                                  .count = ACCOUNT_GRPC_CODES,
                                                  .get_value_name = get_grpc_code_name,
                                                  .zeros = COUNTER_ZEROS_NOWHERE};
static const struct counter_buckets open_buckets = {
    .count = ACCOUNT_OPEN_BUCKETS, .bounds = account_open_bounds_us, .read_sum = read_open_sum};

#define MEMBER(type, member) .offset = offsetof(type, member), .size = sizeof((type *)0)->member
#define PROCESS(member) .owners = COUNTER_OF_PROCESS, MEMBER(struct snapshot, member)
#define ROUTE(member) .owners = COUNTER_OF_ROUTE, MEMBER(struct account_stats, member)
#define ROUTE_AND_SERVICE(member)                                                                  \
    .owners = COUNTER_OF_ROUTE | COUNTER_OF_SERVICE, MEMBER(struct account_stats, member)
#define OUTLIER(member) .owners = COUNTER_OF_OUTLIER, MEMBER(struct outlier, member)
#define HEALTH(member) .owners = COUNTER_OF_HEALTH, MEMBER(struct snapshot_health, member)
#define LINK(member) .owners = COUNTER_OF_LINK, MEMBER(struct link_report, member)

static const struct counter counters[] = {
    {.owners = COUNTER_OF_PROCESS,
     .read = read_constant_one,
     .type = COUNTER_GAUGE,
     .metric = "build_info",
     .tag = {"version", SIDELANE_VERSION},
     .help = "Always 1; the label is the version."},
    {PROCESS(draining), .type = COUNTER_GAUGE, .unit = COUNTER_FLAG, .field = "draining",
     .metric = "draining", .help = "1 while peers may open no streams here."},
    {PROCESS(pinned_bytes), .type = COUNTER_GAUGE, .field = "pinned_bytes",
     .metric = "pinned_bytes", .help = "Memory pinned for RDMA."},
    {PROCESS(pinned_limit_bytes), .type = COUNTER_GAUGE, .field = "pinned_limit_bytes",
     .metric = "pinned_limit_bytes", .help = "The limit set by max_pinned."},
    {PROCESS(buffered_bytes), .type = COUNTER_GAUGE, .field = "buffered_bytes",
     .metric = "buffered_bytes",
     .help = "The part of max_buffered used by stream windows, rings and HTTP/2."},
    {PROCESS(handshake_failures), .field = "handshake_failures",
     .metric = "handshake_failures_total",
     .help = "Connections to the peer port that did not become a link, and dials that failed to "
             "authenticate."},
    {PROCESS(certificate_expiry), .type = COUNTER_GAUGE, .field = "certificate_expiry",
     .metric = "certificate_expiry_timestamp_seconds",
     .help = "When the active certificate, or its chain, expires; 0 without one."},
    {PROCESS(certificate_overdue), .type = COUNTER_GAUGE, .unit = COUNTER_FLAG,
     .field = "certificate_overdue", .metric = "certificate_overdue",
     .help = "1 if the certificate is overdue for renewal."},
    {.owners = COUNTER_OF_PROCESS,
     .read = read_unrouted,
     .metric = "unrouted_total",
     .help = "Connections and calls that matched no route."},
    {.owners = COUNTER_OF_PROCESS,
     .read = read_unserved,
     .metric = "unserved_total",
     .help = "Streams that named an unknown service."},
    {PROCESS(dropped_log_lines), .field = "dropped_log_lines", .metric = "dropped_log_lines_total",
     .help = "Log lines dropped because stderr was blocked."},
    {PROCESS(replaced_processes), .type = COUNTER_GAUGE, .field = "replaced_processes",
     .metric = "replaced_processes", .help = "Processes that have been replaced, and still run."},
    {PROCESS(replaced_streams), .type = COUNTER_GAUGE, .field = "replaced_streams",
     .metric = "replaced_streams", .help = "Open streams that replaced processes serve."},
    {PROCESS(reloads), .label = &by_result, .field = "reloads", .metric = "reloads_total",
     .help = "Reloads of the configuration, by result."},

    {ROUTE(retries), .field = "retries", .metric = "retries_total",
     .help = "Refused streams that were tried again."},
    {ROUTE(fallbacks), .field = "fallbacks", .metric = "fallbacks_total",
     .help = "Streams that were sent to the fallback, unencrypted."},
    {ROUTE(fallback_streams), .type = COUNTER_GAUGE, .field = "fallback_streams",
     .metric = "fallback_streams", .help = "Open streams that use the fallback, unencrypted."},
    {ROUTE_AND_SERVICE(streams), .type = COUNTER_GAUGE, .field = "streams", .column = "STREAMS",
     .metric = "streams", .help = "Open streams."},
    {ROUTE_AND_SERVICE(streams_total), .field = "streams_total", .column = "TOTAL",
     .metric = "streams_opened_total", .help = "Streams admitted."},
    {ROUTE_AND_SERVICE(bytes_in), .unit = COUNTER_BYTES, .field = "bytes_in", .column = "IN",
     .metric = "bytes_total", .tag = {"direction", "in"},
     .help = "Payload read from (in) and written to (out) local connections."},
    {ROUTE_AND_SERVICE(bytes_out), .unit = COUNTER_BYTES, .field = "bytes_out", .column = "OUT",
     .metric = "bytes_total", .tag = {"direction", "out"}},
    {ROUTE_AND_SERVICE(resets), .label = &by_reason, .field = "resets", .column = "RESETS",
     .metric = "resets_total", .help = "Streams that were reset or were refused, by reason."},
    {ROUTE_AND_SERVICE(ring_streams), .type = COUNTER_GAUGE, .field = "ring_streams",
     .column = "RINGS", .metric = "ring_streams", .help = "Local connections that are on rings."},
    {ROUTE_AND_SERVICE(ring_bytes), .unit = COUNTER_BYTES, .field = "ring_bytes",
     .column = "BY-RING", .metric = "ring_bytes_total",
     .help = "Bytes that rings have carried, in both directions."},
    {ROUTE_AND_SERVICE(socket_streams), .type = COUNTER_GAUGE, .label = &by_ring_reason,
     .field = "socket_streams", .metric = "socket_streams",
     .help = "Local connections that are on their sockets, by reason."},
    {ROUTE_AND_SERVICE(ring_exits), .label = &by_ring_reason, .field = "ring_exits",
     .metric = "ring_exits_total", .help = "Times that a connection left its rings, by reason."},
    {ROUTE_AND_SERVICE(open_buckets), .type = COUNTER_HISTOGRAM, .unit = COUNTER_MICROSECONDS,
     .buckets = &open_buckets, .metric = "open_seconds",
     .help = "Time from accepting a stream until its backend is connected."},
    {ROUTE_AND_SERVICE(grpc_codes), .label = &by_grpc_code, .metric = "grpc_calls_total",
     .help = "gRPC calls, by the status that ended them."},

    {OUTLIER(faults), .label = &by_fault, .field = "faults", .metric = "faults_total",
     .help = "Streams that it refused or failed, by kind."},
    {OUTLIER(ejections), .field = "ejections", .metric = "ejections_total",
     .help = "Times that a worker has ejected it."},
    {OUTLIER(ejected), .type = COUNTER_GAUGE, .unit = COUNTER_FLAG, .field = "ejected",
     .metric = "ejected", .help = "1 while a worker has it ejected or half-open."},
    {HEALTH(is_healthy), .type = COUNTER_GAUGE, .unit = COUNTER_FLAG, .field = "healthy",
     .metric = "healthy", .help = "0 while it fails its health check."},

    {LINK(has_transport), .type = COUNTER_GAUGE, .metric = "up",
     .help = "1 while a transport carries the link."},
    {.owners = COUNTER_OF_LINK,
     .read = read_is_active_transport,
     .type = COUNTER_GAUGE,
     .label = &by_transport,
     .metric = "transport",
     .help = "1 for the transport that this side sends on."},
    {LINK(stream_count), .type = COUNTER_GAUGE, .field = "streams", .column = "STREAMS",
     .metric = "streams", .help = "Open streams."},
    {LINK(unhealthy_service_count), .type = COUNTER_GAUGE, .field = "sick_services",
     .metric = "sick_services", .help = "Services for which the peer reports no healthy backend."},
    {LINK(rtt_us), .type = COUNTER_GAUGE, .unit = COUNTER_MICROSECONDS, .field = "rtt_us",
     .column = "RTT", .metric = "rtt_seconds",
     .help = "The last round trip of a heartbeat, queues included."},
    {LINK(counters.bytes_sent), .unit = COUNTER_BYTES, .field = "bytes_sent", .column = "SENT",
     .metric = "sent_bytes_total", .help = "Bytes passed to transports, replays included."},
    {LINK(counters.bytes_received), .unit = COUNTER_BYTES, .field = "bytes_received",
     .column = "RECEIVED", .metric = "received_bytes_total",
     .help = "Bytes that transports delivered."},
    {LINK(counters.failovers), .field = "failovers", .column = "FAILOVERS",
     .metric = "failovers_total", .help = "Times that the transport in use was lost."},
    {LINK(counters.returns), .field = "returns", .metric = "returns_total",
     .help = "Times that a preferred transport, or the only one, recovered."},
    {LINK(counters.resumes), .field = "resumes", .metric = "resumes_total",
     .help = "Times that the TCP connection was replaced."},
    {LINK(counters.transport.credit_stalls), .field = "credit_stalls",
     .metric = "credit_stalls_total",
     .help = "Waits for a stream's window or a transport's credit."},
    {LINK(counters.transport.qp_errors), .field = "qp_errors", .metric = "qp_errors_total",
     .help = "Queue pairs that failed."},
    {LINK(counters.transport.work_requests), .field = "work_requests",
     .metric = "work_requests_total", .help = "Work requests posted to RDMA send queues."},
    {LINK(counters.transport.bulk_bytes), .field = "bulk_bytes", .metric = "bulk_bytes_total",
     .help = "Bytes sent by one-sided RDMA writes."},
    {LINK(datagrams), .type = COUNTER_GAUGE, .metric = "datagrams",
     .help = "1 while it is on rdma without a connected queue pair."},
    {LINK(counters.transport.retransmits), .field = "resends", .metric = "resends_total",
     .help = "Datagrams that were retransmitted."},
    {LINK(counters.transport.dropped_packets), .field = "dropped_packets",
     .metric = "dropped_packets_total",
     .help = "Datagrams that were duplicate or malformed, or failed authentication."},
    {LINK(counters.transport.rekeys), .field = "rekeys", .metric = "rekeys_total",
     .help = "Changes of encryption key, in both directions."},
};

const struct counter *counter_get_next(enum counter_owner owner, const struct counter *previous)
{
    for (const struct counter *row = previous != nullptr ? previous + 1 : counters;
         row < counters + COUNT_OF(counters); row++)
        if ((row->owners & owner) != 0)
            return row;
    return nullptr;
}

uint64_t counter_read(const struct counter *counter, const void *source, size_t index)
{
    if (counter->read != nullptr)
        return counter->read(source, index);
    const void *member = (const char *)source + counter->offset;
    if (counter->size == sizeof(bool))
        return *(const bool *)member;
    if (counter->size == sizeof(uint32_t))
        return *(const uint32_t *)member;
    assert(index < counter->size / sizeof(uint64_t));
    return ((const uint64_t *)member)[index];
}

uint64_t counter_sum(const struct counter *counter, const void *source)
{
    size_t count = counter->label != nullptr ? counter->label->count : 1;
    uint64_t sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += counter_read(counter, source, i);
    return sum;
}
