#include "health/health_monitor.h"

#include "http/session/memory.h"

#include <errno.h>
#include <stdlib.h>

constexpr size_t HEADER_LIMIT_BYTES = KIB(64);

/* Offsets the first probes of successive services, so that their timers do not fire together. */
constexpr size_t STAGGER_MS = 1;

struct health_monitor {
    struct loop_thread *thread;

    /* Used only by `thread`. */
    struct budget zero_budget; /* limits HTTP/2 to its reserve */
    struct h2_context http2;
    struct resolver resolver;
    struct health_checker_context context;
    struct list checkers;
    struct hash_table by_name;

    /* Set by the main thread, and read only while that waits for `thread`. */
    health_state_find_fn *find_saved_state; /* or nullptr */
    void *saved_state_user;
};

static struct health_checker *find_checker(const struct health_monitor *monitor, const char *name)
{
    hash_for_each (node, &monitor->by_name, hash_string(HASH_SEED, name)) {
        struct health_checker *checker = container_of(node, struct health_checker, name_node);
        if (strcmp(checker->service, name) == 0)
            return checker;
    }
    return nullptr;
}

static void unlink_checker(struct health_monitor *monitor, struct health_checker *checker)
{
    list_remove(&checker->node);
    hash_table_remove(&monitor->by_name, &checker->name_node);
}

static void free_checkers(struct health_monitor *monitor, struct list *list, bool publish_healthy)
{
    list_for_each_safe (node, list) {
        struct health_checker *checker = container_of(node, struct health_checker, node);
        unlink_checker(monitor, checker);
        health_checker_free(checker, publish_healthy);
    }
}

static void restore_checker(const struct health_monitor *monitor, struct health_checker *checker)
{
    const struct health_state *state =
        monitor->find_saved_state(monitor->saved_state_user, checker->service);
    if (state != nullptr)
        health_checker_restore_state(checker, state);
}

static bool activate_checker(struct health_monitor *monitor, const struct config_service *service,
                             size_t index)
{
    struct health_checker *previous = find_checker(monitor, service->name);
    struct health_checker *checker = previous;
    if (previous == nullptr || !health_checker_matches_config(previous, service)) {
        size_t delay_ms = index * STAGGER_MS % config_us_to_ms(service->health_interval_us);
        checker = health_checker_new(&monitor->context, service, (uint32_t)delay_ms);
        if (checker == nullptr)
            return false;
    }
    if (previous != nullptr)
        unlink_checker(monitor, previous);
    if (previous != nullptr && checker != previous)
        health_checker_inherit_status(checker, previous);
    if (previous == nullptr && monitor->find_saved_state != nullptr)
        restore_checker(monitor, checker);
    list_append(&monitor->checkers, &checker->node);
    hash_table_insert(&monitor->by_name, &checker->name_node,
                      hash_string(HASH_SEED, service->name));
    return true;
}

struct health_apply_request {
    struct health_monitor *monitor;
    const struct config *config;
};

static bool apply_config(void *argument)
{
    const struct health_apply_request *request = argument;
    struct health_monitor *monitor = request->monitor;
    struct list obsolete;
    list_init(&obsolete);
    list_splice(&obsolete, &monitor->checkers);
    size_t index = 0;
    for (size_t i = 0; i < request->config->service_count; i++) {
        const struct config_service *service = &request->config->services[i];
        if (service->health_check.kind != CONFIG_CHECK_NONE &&
            !activate_checker(monitor, service, index++))
            log_error("service %s: out of memory, so its health check is disabled", service->name);
    }
    free_checkers(monitor, &obsolete, true);
    return true;
}

void health_monitor_apply_config(struct health_monitor *monitor, const struct config *config)
{
    struct health_apply_request request = {.monitor = monitor, .config = config};
    loop_thread_call(monitor->thread, apply_config, &request);
}

void health_monitor_begin_restore(struct health_monitor *monitor, health_state_find_fn *find_state,
                                  void *user)
{
    monitor->find_saved_state = find_state;
    monitor->saved_state_user = user;
}

static bool run_pending_updates(void *loop)
{
    loop_run_deferred_tasks(loop);
    return true;
}

void health_monitor_finish_restore(struct health_monitor *monitor)
{
    monitor->find_saved_state = nullptr;
    loop_thread_call(monitor->thread, run_pending_updates, loop_thread_get_loop(monitor->thread));
}

void health_monitor_save_state(const struct health_monitor *monitor, const char *service,
                               struct health_state *out)
{
    const struct health_checker *checker = find_checker(monitor, service);
    if (checker != nullptr)
        health_state_copy(out, &checker->state, sizeof(struct health_record));
}

struct loop_thread *health_monitor_get_thread(const struct health_monitor *monitor)
{
    return monitor->thread;
}

void health_monitor_for_each_result(const struct health_monitor *monitor, const char *service,
                                    health_result_fn *callback, void *user)
{
    const struct health_checker *checker = find_checker(monitor, service);
    if (checker != nullptr)
        health_checker_for_each_result(checker, callback, user);
}

static bool init_thread(void *argument)
{
    struct health_monitor *monitor = argument;
    monitor->http2.memory = h2_memory_new(&monitor->zero_budget, H2_MEMORY_RESERVE_BYTES);
    return monitor->http2.memory != nullptr;
}

struct health_monitor *health_monitor_start(uint32_t dns_refresh_ms, health_update_fn *on_update,
                                            void *user, struct error *err)
{
    error_set(err, ENOMEM, "cannot start the health checks");
    struct health_monitor *monitor = calloc(1, sizeof *monitor);
    if (monitor == nullptr)
        return nullptr;
    monitor->thread = loop_thread_start("sidelane-health", (struct loop_idle_policy){}, err);
    if (monitor->thread == nullptr) {
        free(monitor);
        return nullptr;
    }
    monitor->http2.loop = loop_thread_get_loop(monitor->thread);
    monitor->http2.header_limit_bytes = HEADER_LIMIT_BYTES;
    resolver_init(&monitor->resolver, monitor->http2.loop->base, dns_refresh_ms);
    monitor->context = (struct health_checker_context){.http2 = &monitor->http2,
                                                       .resolver = &monitor->resolver,
                                                       .on_update = on_update,
                                                       .user = user};
    list_init(&monitor->checkers);
    if (loop_thread_call(monitor->thread, init_thread, monitor))
        return monitor;
    health_monitor_stop(monitor);
    return nullptr;
}

static bool deinit_thread(void *argument)
{
    struct health_monitor *monitor = argument;
    free_checkers(monitor, &monitor->checkers, false);
    h2_memory_free(monitor->http2.memory);
    return true;
}

void health_monitor_stop(struct health_monitor *monitor)
{
    if (monitor == nullptr)
        return;
    loop_thread_stop(monitor->thread, deinit_thread, monitor);
    free(monitor);
}
