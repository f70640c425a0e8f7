#include "server/worker/worker_reload.h"

#include "net/socket.h"
#include "server/worker/worker_config.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

/* A worker serves its streams between two batches, so a large reload adds little latency. */
constexpr size_t STEPS_PER_BATCH = 32;

/* The progress of one phase of a reload on one worker. */
struct worker_reload {
    struct worker *worker;
    const struct worker_config *config;
    size_t listener_index, route_index, service_index;
    bool failed;
};

/* The functions up to run_batches() run on the worker. Each *_batch() returns true until done. */

static void close_extra_sockets(const struct ingress_listener_settings *listener,
                                size_t first_index)
{
    for (size_t i = first_index; i < listener->extra_fd_count; i++)
        close(listener->extra_fds[i]);
}

/* The step for route 0 takes ownership of all sockets of `listener`. */
static bool prepare_route(struct worker *worker, const struct ingress_listener_settings *listener,
                          size_t route_index)
{
    bool prepared = ingress_prepare_route(worker->ingress, listener, route_index);
    if (route_index > 0)
        return prepared;
    size_t used_count = 0;
    while (prepared && used_count < listener->extra_fd_count)
        prepared = ingress_prepare_socket(worker->ingress, listener->extra_fds[used_count++]);
    close_extra_sockets(listener, used_count);
    return prepared;
}

static bool prepare_route_batch(void *argument)
{
    struct worker_reload *reload = argument;
    for (size_t i = 0; i < STEPS_PER_BATCH; i++) {
        if (reload->failed || reload->listener_index == reload->config->listener_count)
            return false;
        const struct ingress_listener_settings *listener =
            &reload->config->listeners[reload->listener_index];
        reload->failed = !prepare_route(reload->worker, listener, reload->route_index);
        if (reload->failed || ++reload->route_index == listener->route_count) {
            reload->listener_index++;
            reload->route_index = 0;
        }
    }
    return true;
}

static bool prepare_service_batch(void *argument)
{
    struct worker_reload *reload = argument;
    for (size_t i = 0; i < STEPS_PER_BATCH; i++) {
        if (reload->failed || reload->service_index == reload->config->service_count)
            return false;
        reload->failed = !egress_prepare_service(
            reload->worker->egress, &reload->config->services[reload->service_index++]);
    }
    return true;
}

static bool roll_back_batch(void *argument)
{
    struct worker *worker = ((struct worker_reload *)argument)->worker;
    for (size_t i = 0; i < STEPS_PER_BATCH; i++)
        if (!egress_rollback_step(worker->egress) && !ingress_rollback_step(worker->ingress))
            return false;
    return true;
}

static bool commit_service_batch(void *argument)
{
    for (size_t i = 0; i < STEPS_PER_BATCH; i++)
        if (!egress_commit_step(((struct worker_reload *)argument)->worker->egress))
            return false;
    return true;
}

static bool commit_route_batch(void *argument)
{
    for (size_t i = 0; i < STEPS_PER_BATCH; i++)
        if (!ingress_commit_step(((struct worker_reload *)argument)->worker->ingress))
            return false;
    return true;
}

static bool commit_options(void *argument)
{
    const struct worker_reload *reload = argument;
    worker_set_options(reload->worker, reload->config);
    return false;
}

static bool redirect_peers(void *argument)
{
    peer_manager_enter_replaced_state(((struct worker_reload *)argument)->worker->peer_manager);
    return false;
}

static void run_batches(struct worker_reload *reload, loop_job_fn *run_batch)
{
    while (loop_thread_call(reload->worker->thread, run_batch, reload))
        continue;
}

/* Takes ownership of the sockets in config->listeners. Returns false when out of memory. */
static bool prepare_worker(struct worker *worker, const struct worker_config *config)
{
    struct worker_reload reload = {.worker = worker, .config = config};
    run_batches(&reload, prepare_route_batch);
    run_batches(&reload, prepare_service_batch);
    for (size_t i = reload.listener_index; i < config->listener_count; i++) {
        if (config->listeners[i].fd >= 0)
            close(config->listeners[i].fd);
        close_extra_sockets(&config->listeners[i], 0);
    }
    return !reload.failed;
}

static void commit_worker(struct worker *worker, const struct worker_config *config)
{
    struct worker_reload reload = {.worker = worker, .config = config};
    run_batches(&reload, commit_options);
    run_batches(&reload, commit_service_batch);
    run_batches(&reload, commit_route_batch);
}

static bool has_listener(const struct endpoint_map *listeners, const struct endpoint *endpoint)
{
    return endpoint_map_find(listeners, endpoint) != ENDPOINT_MAP_NONE;
}

/* Takes ownership of `next` and of the contents of `listeners`. */
static void replace_config(struct worker_pool *pool, struct config *next,
                           struct endpoint_map *listeners)
{
    for (size_t i = 0; pool->config != nullptr && i < pool->config->route_count; i++) {
        const struct endpoint *endpoint = &pool->config->routes[i].listen;
        if (!has_listener(listeners, endpoint))
            socket_registry_remove_group(&pool->sockets, SOCKET_ROLE_ROUTE, endpoint);
    }
    endpoint_map_deinit(&pool->route_by_endpoint);
    config_free(pool->config);
    pool->config = next;
    pool->route_by_endpoint = *listeners;
    *listeners = (struct endpoint_map){};
}

static bool check_listener_conflict(const struct worker_pool *pool, const struct endpoint *endpoint,
                                    struct error *err)
{
    size_t conflict = endpoint_map_find_overlap(&pool->route_by_endpoint, endpoint);
    if (conflict == ENDPOINT_MAP_NONE)
        return true;
    return error_set(err, 0,
                     "moving the listener from %s to %s needs a restart; `sidelane run --replace` "
                     "restarts without resetting streams",
                     endpoint_format(&pool->config->routes[conflict].listen).text,
                     endpoint_format(endpoint).text);
}

/* Leaves *group unchanged if the active configuration already has this listener. */
static bool open_listener_if_new(struct worker_pool *pool,
                                 const struct ingress_listener_settings *listener,
                                 const struct socket_group **group, struct error *err)
{
    if (has_listener(&pool->route_by_endpoint, listener->endpoint))
        return true;
    if (!check_listener_conflict(pool, listener->endpoint, err))
        return false;
    *group = socket_registry_open_group(&pool->sockets, SOCKET_ROLE_ROUTE, listener->endpoint,
                                        listener->mode, pool->count, err);
    return *group != nullptr;
}

static bool open_new_listeners(struct worker_pool *pool, const struct worker_config *next,
                               const struct socket_group **groups, struct error *err)
{
    size_t opened = 0;
    while (opened < next->listener_count &&
           open_listener_if_new(pool, &next->listeners[opened], &groups[opened], err))
        opened++;
    if (opened == next->listener_count)
        return true;
    for (size_t i = 0; i < opened; i++)
        for (size_t k = 0; groups[i] != nullptr && k < groups[i]->count; k++)
            close(groups[i]->fds[k]);
    return error_set(err, 0, "route %s: %s", next->listeners[opened].routes[0].config->name,
                     err->text);
}

static bool has_socket_mode(const struct worker_pool *pool, const struct endpoint *endpoint)
{
    size_t route = endpoint_map_find(&pool->route_by_endpoint, endpoint);
    return route != ENDPOINT_MAP_NONE && pool->config->routes[route].socket_mode != 0;
}

/* Applies socket_mode to the Unix sockets that are kept by a reload or are inherited. */
static void update_socket_modes(const struct worker_pool *pool, const struct worker_config *next)
{
    bool inherits = pool->config == nullptr && pool->process->peer.epoch > 0;
    for (size_t i = 0; (inherits || pool->config != nullptr) && i < next->listener_count; i++) {
        const struct ingress_listener_settings *listener = &next->listeners[i];
        if (!endpoint_is_file(listener->endpoint) ||
            (listener->mode == 0 && !inherits && !has_socket_mode(pool, listener->endpoint)))
            continue;
        struct error err;
        mode_t mode = listener->mode != 0 ? listener->mode : 0777 & ~pool->umask;
        if (!socket_set_file_mode(listener->endpoint, mode, &err))
            log_error("route %s: %s", listener->routes[0].config->name, err.text);
    }
}

/* An inherited group can have more sockets than this process has workers. */
static void distribute_sockets(struct ingress_listener_settings *listener,
                               const struct socket_group *group, unsigned worker,
                               unsigned worker_count)
{
    size_t first = group->count * worker / worker_count;
    listener->fd = group->fds[first];
    listener->extra_fds = &group->fds[first + 1];
    listener->extra_fd_count = group->count * (worker + 1) / worker_count - first - 1;
}

/* Takes ownership of the sockets in `groups`. */
static bool prepare_workers(const struct worker_pool *pool, struct worker_config *next,
                            const struct socket_group *const *groups, struct error *err)
{
    bool prepared = true;
    for (unsigned worker = 0; worker < pool->count; worker++) {
        for (size_t i = 0; i < next->listener_count; i++)
            if (groups[i] != nullptr)
                distribute_sockets(&next->listeners[i], groups[i], worker, pool->count);
        prepared &= prepare_worker(pool->workers[worker], next);
    }
    return prepared || error_set(err, ENOMEM, "cannot apply the configuration");
}

static void on_health_update(void *user, const struct health_update *update)
{
    const struct worker_pool *pool = user;
    for (unsigned i = 0; i < pool->count; i++)
        worker_apply_health_update(pool->workers[i], update);
}

static bool prepare_config(struct worker_pool *pool, struct worker_config *next,
                           const struct commit_hook *hook, struct error *err)
{
    if (pool->health == nullptr && next->has_health_checks) {
        pool->health =
            health_monitor_start(pool->process->peer.dns_refresh_ms, on_health_update, pool, err);
        if (pool->health == nullptr)
            return false;
    }
    const struct socket_group **groups =
        calloc(next->listener_count + 1, sizeof(const struct socket_group *));
    if (groups == nullptr)
        return error_set(err, ENOMEM, "cannot apply the configuration");
    bool prepared = open_new_listeners(pool, next, groups, err);
    if (prepared) {
        prepared = prepare_workers(pool, next, groups, err);
        if (prepared && hook != nullptr)
            prepared = hook->before_commit(hook->user, err);
        for (unsigned i = 0; !prepared && i < pool->count; i++)
            run_batches(&(struct worker_reload){.worker = pool->workers[i]}, roll_back_batch);
    }
    free(groups);
    return prepared;
}

static void commit_config(struct worker_pool *pool, struct config *config,
                          struct worker_config *next)
{
    log_configure(config->proxy.log_level, config->proxy.log_format);
    socket_registry_commit(&pool->sockets);
    update_socket_modes(pool, next);
    /* Before the workers accept, so that every new connection can find its control socket. */
    if (!pool->is_replaced) {
        if (!ring_captures_set_rules(pool->process->captures, next->captures, next->capture_count))
            log_error("out of memory: keeping the previous capture rules");
        ring_control_listeners_apply(pool->ring_control, next->control_sockets,
                                     next->control_socket_count);
    }
    for (unsigned worker = 0; worker < pool->count; worker++)
        commit_worker(pool->workers[worker], next);
    if (pool->health != nullptr)
        health_monitor_apply_config(pool->health, config);
    replace_config(pool, config, &next->route_by_endpoint);
}

bool worker_pool_apply_config(struct worker_pool *pool, struct config *config,
                              const struct commit_hook *hook, struct error *err)
{
    /* A pending snapshot borrows from the active configuration. */
    worker_pool_finish_tasks(pool);
    struct worker_config worker_config;
    bool prepared = worker_config_init(&worker_config, config);
    if (pool->is_replaced)
        worker_config.listener_count = 0;
    if (prepared)
        prepared = prepare_config(pool, &worker_config, hook, err);
    else
        error_set(err, ENOMEM, "cannot apply the configuration");
    if (prepared) {
        commit_config(pool, config, &worker_config);
    } else {
        socket_registry_roll_back(&pool->sockets);
        config_free(config);
    }
    worker_config_deinit(&worker_config);
    return prepared;
}

void worker_pool_enter_replaced_state(struct worker_pool *pool)
{
    pool->is_replaced = true;
    socket_registry_clear_keeping_files(&pool->sockets);
    ring_control_listeners_close(pool->ring_control, RING_CONTROL_SELECT_CAPTURE);
    for (unsigned i = 0; i < pool->count; i++) {
        struct worker_reload reload = {.worker = pool->workers[i]};
        run_batches(&reload, commit_route_batch); /* no route is prepared, so this removes all */
        run_batches(&reload, redirect_peers);
    }
}
