#include "server/worker/worker_report.h"

#include "base/clock.h"
#include "base/string_util.h"

#include <errno.h>
#include <stdlib.h>

/* Bounds the memory that requests can hold while a worker is not responding. */
constexpr size_t QUEUED_TASKS_MAX = 256;
constexpr size_t ACCOUNTS_PER_BATCH = 512;

struct report_task {
    struct worker_task task;
    report_done_fn *on_done;
    void *user;
    struct stream_page *page;  /* either this, */
    struct snapshot *snapshot; /* or this and the following fields */
    struct buffer links;       /* of struct link_report */
    size_t account_index;      /* on the current worker; routes precede services */
};

static struct report_task *report_from_task(struct worker_task *task)
{
    return container_of(task, struct report_task, task);
}

static void on_task_done(struct worker_task *task)
{
    struct report_task *report = report_from_task(task);
    if (report->snapshot != nullptr) {
        report->snapshot->links = (void *)report->links.data;
        report->snapshot->link_count = report->links.len / sizeof(struct link_report);
        report->snapshot->failed |= report->links.failed;
    }
    report->on_done(report->user);
    free(report);
}

static struct report_task *create_task(const struct worker_pool *pool, report_done_fn *on_done,
                                       void *user, struct error *err)
{
    if (pool->queued_task_count >= QUEUED_TASKS_MAX) {
        error_set(err, 0, "%zu requests are already waiting for the workers", QUEUED_TASKS_MAX);
        return nullptr;
    }
    struct report_task *report = malloc(sizeof *report);
    if (report == nullptr)
        error_set(err, ENOMEM, "cannot query the workers");
    else
        *report =
            (struct report_task){.task.on_done = on_task_done, .on_done = on_done, .user = user};
    return report;
}

/* Returns the cost in accounts, since each outlier costs about as much as an account. */
static size_t add_account(struct snapshot_account *sum, const struct account_stats *stats)
{
    if (stats == nullptr)
        return 1;
    const struct outlier_stats *outliers = account_get_outliers_from_stats(stats);
    account_stats_add(&sum->stats, stats);
    if (outliers->count > 0)
        outlier_stats_merge(&sum->outliers, outliers, clock_now_ms());
    return 1 + outliers->count;
}

static bool fill_snapshot_batch(struct worker_task *task, struct worker *worker)
{
    struct report_task *report = report_from_task(task);
    struct snapshot *snapshot = report->snapshot;
    if (report->account_index == 0) {
        peer_manager_append_reports(worker->peer_manager, &report->links);
        account_stats_add(&snapshot->unrouted, ingress_get_stats(worker->ingress, nullptr));
        account_stats_add(&snapshot->unserved, egress_get_stats(worker->egress, nullptr));
    }
    for (size_t cost = 0; cost < ACCOUNTS_PER_BATCH;) {
        size_t index = report->account_index++;
        if (index < snapshot->route_count) {
            struct snapshot_account *route = &snapshot->routes[index];
            cost += add_account(route, ingress_get_stats(worker->ingress, route->name));
        } else if (index < snapshot->route_count + snapshot->service_count) {
            struct snapshot_account *service = &snapshot->services[index - snapshot->route_count];
            cost += add_account(service, egress_get_stats(worker->egress, service->name));
        } else {
            report->account_index = 0;
            return false;
        }
    }
    return true;
}

static void append_health_result(void *results, const struct health_result *result)
{
    struct snapshot_health health = {.address = *result->address,
                                     .is_healthy = result->failure_reason == nullptr};
    if (!health.is_healthy)
        string_copy(health.failure_reason, sizeof health.failure_reason, result->failure_reason);
    buffer_append(results, &health, sizeof health);
}

static void fill_snapshot_health(struct worker_task *task, const struct health_monitor *monitor)
{
    struct snapshot *snapshot = report_from_task(task)->snapshot;
    for (size_t i = 0; i < snapshot->service_count; i++)
        health_monitor_for_each_result(monitor, snapshot->services[i].name, append_health_result,
                                       &snapshot->services[i].health_results);
}

/* Returns an allocated string, or nullptr if `key` is unset. Sets *failed when out of memory. */
static char *format_route_value(const struct config_route *route, const char *key, bool *failed)
{
    struct buffer value = {};
    config_print_route_value(route, key, &value);
    bool is_set = value.len > 0;
    char *text = is_set ? strdup(buffer_get_string(&value)) : nullptr;
    *failed |= value.failed || (is_set && text == nullptr);
    buffer_free(&value);
    return text;
}

static struct snapshot_route describe_route(const struct config_route *route, bool *failed)
{
    struct snapshot_route out = {.service = route->service,
                                 .protocol =
                                     route->protocol == MUX_PROTOCOL_HTTP2 ? "http2" : "tcp",
                                 .configured_protocol = route->protocol_name,
                                 .peer_port = route->peer_port};
    out.capture = format_route_value(route, "capture", failed);
    out.peer = format_route_value(route, "peer", failed);
    out.fallback = format_route_value(route, "fallback", failed);
    return out;
}

static bool init_snapshot(const struct worker_pool *pool, struct snapshot *out)
{
    const struct config *config = pool->config;
    out->name = config->proxy.name;
    out->pinned_bytes = budget_get_used(&pool->process->pinned);
    out->pinned_limit_bytes = pool->process->pinned.limit;
    out->buffered_bytes = budget_get_used(&pool->process->windows);
    out->handshake_failures = pool->process->handshake_failures;
    out->routes = calloc(config->route_count + 1, sizeof *out->routes);
    out->services = calloc(config->service_count + 1, sizeof *out->services);
    if (out->routes == nullptr || out->services == nullptr)
        return false;
    out->route_count = config->route_count;
    out->service_count = config->service_count;
    for (size_t i = 0; i < config->route_count; i++) {
        const struct config_route *route = &config->routes[i];
        out->routes[i] = (struct snapshot_account){.name = route->name,
                                                   .endpoints = &route->listen,
                                                   .endpoint_count = 1,
                                                   .route = describe_route(route, &out->failed)};
    }
    for (size_t i = 0; i < config->service_count; i++)
        out->services[i] =
            (struct snapshot_account){.name = config->services[i].name,
                                      .endpoints = config->services[i].backends.items,
                                      .endpoint_count = config->services[i].backends.count};
    return true;
}

bool worker_pool_collect_snapshot(struct worker_pool *pool, struct snapshot *out,
                                  report_done_fn *on_done, void *user, struct error *err)
{
    if (!init_snapshot(pool, out))
        return error_set(err, ENOMEM, "cannot query the workers");
    struct report_task *report = create_task(pool, on_done, user, err);
    if (report == nullptr)
        return false;
    report->snapshot = out;
    report->task.run_batch = fill_snapshot_batch;
    report->task.run_on_health_thread = fill_snapshot_health;
    /* Allocate on this thread, since a block of this size would fragment a worker's arena. */
    buffer_reserve(&report->links,
                   (budget_get_used(&pool->process->links) + 1) * sizeof *out->links);
    worker_pool_submit_task(pool, &report->task);
    return true;
}

static bool fill_page_batch(struct worker_task *task, struct worker *worker)
{
    return stream_page_fill(report_from_task(task)->page, &worker->context.registry, worker->index);
}

bool worker_pool_collect_streams(struct worker_pool *pool, struct stream_page *page,
                                 report_done_fn *on_done, void *user, struct error *err)
{
    struct report_task *report = create_task(pool, on_done, user, err);
    if (report == nullptr)
        return false;
    report->page = page;
    report->task.run_batch = fill_page_batch;
    worker_pool_submit_task(pool, &report->task);
    return true;
}
