#include "server/restart/state_transfer.h"

#include <stdlib.h>

/* A worker serves its streams between two batches. */
constexpr size_t SECTIONS_PER_BATCH = 32;

struct state_collection {
    struct worker_task task;
    const struct config *config; /* a reload waits for pending tasks */
    struct saved_state *state;
    size_t section_index;        /* on the current worker; routes precede services */
    state_collected_fn *on_done; /* nullptr once cancelled */
    void *user;
};

static void save_route(struct saved_state *state, struct worker *worker, const char *name)
{
    const struct route *route = ingress_find_route(worker->ingress, name);
    struct saved_section *section = saved_state_find_or_add_section(state, SAVED_ROUTE, name);
    if (route == nullptr || route->peers == nullptr || section == nullptr)
        return;
    peer_set_save_targets(route->peers, &section->targets);
    saved_targets_add_names(&section->targets, &route->account->outliers);
}

static void save_service(struct saved_state *state, struct worker *worker, const char *name)
{
    const struct backend_set *backends = egress_find_backends(worker->egress, name);
    struct saved_section *section = saved_state_find_or_add_section(state, SAVED_SERVICE, name);
    if (backends != nullptr && section != nullptr)
        backend_set_save_targets(backends, &section->targets);
}

static void save_peer_histories(struct saved_state *state, const struct worker *worker)
{
    list_for_each (node, &worker->peer_manager->sources.named) {
        const struct peer_source *source = container_of(node, struct peer_source, named_node);
        struct saved_section *section =
            saved_state_find_or_add_section(state, SAVED_HOST, source->endpoint.host);
        if (section != nullptr)
            host_history_save(&source->hosts, &section->history);
    }
}

static bool save_worker_batch(struct worker_task *task, struct worker *worker)
{
    struct state_collection *collection = container_of(task, struct state_collection, task);
    const struct config *config = collection->config;
    for (size_t i = 0; i < SECTIONS_PER_BATCH; i++) {
        size_t index = collection->section_index++;
        if (index < config->route_count) {
            save_route(collection->state, worker, config->routes[index].name);
        } else if (index < config->route_count + config->service_count) {
            save_service(collection->state, worker,
                         config->services[index - config->route_count].name);
        } else {
            save_peer_histories(collection->state, worker);
            collection->section_index = 0;
            return false;
        }
    }
    return true;
}

static void save_health(struct worker_task *task, const struct health_monitor *monitor)
{
    struct state_collection *collection = container_of(task, struct state_collection, task);
    list_for_each (node, &collection->state->sections) {
        struct saved_section *section = container_of(node, struct saved_section, node);
        if (section->kind == SAVED_SERVICE)
            health_monitor_save_state(monitor, section->name, &section->health);
    }
}

static void save_host(void *state, const char *name, const struct dns_result *result)
{
    struct saved_section *section = saved_state_find_or_add_section(state, SAVED_HOST, name);
    if (section != nullptr)
        buffer_append(&section->addresses, result->addresses,
                      result->count * sizeof(struct address));
}

static void finish_collection(struct worker_task *task)
{
    struct state_collection *collection = container_of(task, struct state_collection, task);
    if (collection->on_done != nullptr) {
        dns_for_each_result(save_host, collection->state);
        collection->on_done(collection->user, collection->state);
    }
    saved_state_free(collection->state);
    free(collection);
}

struct state_collection *state_collection_start(struct worker_pool *pool,
                                                state_collected_fn *on_done, void *user)
{
    struct saved_state *state = saved_state_new();
    struct state_collection *collection = state != nullptr ? malloc(sizeof *collection) : nullptr;
    if (collection == nullptr) {
        saved_state_free(state);
        return nullptr;
    }
    *collection = (struct state_collection){.task = {.run_batch = save_worker_batch,
                                                     .run_on_health_thread = save_health,
                                                     .on_done = finish_collection},
                                            .config = pool->config,
                                            .state = state,
                                            .on_done = on_done,
                                            .user = user};
    worker_pool_submit_task(pool, &collection->task);
    return collection;
}

void state_collection_cancel(struct state_collection *collection)
{
    if (collection != nullptr)
        collection->on_done = nullptr;
}

void state_restore_hosts(const struct saved_state *state)
{
    list_for_each (node, &state->sections) {
        const struct saved_section *section = container_of(node, struct saved_section, node);
        if (section->kind == SAVED_HOST && section->addresses.len > 0)
            dns_inherit_result(section->name, (const void *)section->addresses.data,
                               section->addresses.len / sizeof(struct address));
    }
}

struct restore_request {
    const struct saved_state *state;
    enum saved_kind kind;
    struct worker *worker;
};

static void restore_route(struct worker *worker, const struct saved_section *section)
{
    const struct route *route = ingress_find_route(worker->ingress, section->name);
    if (route != nullptr && route->peers != nullptr)
        peer_set_restore_targets(route->peers, &section->targets, &route->account->outliers);
}

static void restore_service(struct worker *worker, const struct saved_section *section)
{
    struct backend_set *backends = egress_find_backends(worker->egress, section->name);
    if (backends != nullptr)
        backend_set_restore_targets(backends, &section->targets);
}

static void restore_peer_histories(const struct saved_state *state, const struct worker *worker)
{
    list_for_each (node, &worker->peer_manager->sources.named) {
        struct peer_source *source = container_of(node, struct peer_source, named_node);
        const struct saved_section *section =
            saved_state_find_section(state, SAVED_HOST, source->endpoint.host);
        if (section != nullptr)
            host_history_restore(&source->hosts, &section->history);
    }
}

static bool restore_worker(void *argument)
{
    const struct restore_request *request = argument;
    if (request->kind == SAVED_ROUTE)
        restore_peer_histories(request->state, request->worker);
    list_for_each (node, &request->state->sections) {
        const struct saved_section *section = container_of(node, struct saved_section, node);
        if (section->kind != request->kind || saved_targets_is_empty(&section->targets))
            continue;
        if (section->kind == SAVED_ROUTE)
            restore_route(request->worker, section);
        else
            restore_service(request->worker, section);
    }
    return true;
}

static void restore_workers(const struct saved_state *state, enum saved_kind kind,
                            const struct worker_pool *pool)
{
    for (unsigned i = 0; i < pool->count; i++) {
        struct restore_request request = {.state = state, .kind = kind, .worker = pool->workers[i]};
        loop_thread_call(request.worker->thread, restore_worker, &request);
    }
}

static const struct health_state *find_health_state(void *state, const char *service)
{
    const struct saved_section *section = saved_state_find_section(state, SAVED_SERVICE, service);
    return section != nullptr ? &section->health : nullptr;
}

void state_restore_routes(struct saved_state *state, struct worker_pool *pool)
{
    restore_workers(state, SAVED_ROUTE, pool);
    if (pool->health != nullptr) /* the commit creates the checks */
        health_monitor_begin_restore(pool->health, find_health_state, state);
}

void state_restore_services(const struct saved_state *state, struct worker_pool *pool)
{
    restore_workers(state, SAVED_SERVICE, pool);
    if (pool->health != nullptr)
        health_monitor_finish_restore(pool->health);
    dns_refresh_inherited();
}
