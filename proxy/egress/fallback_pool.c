#include "egress/fallback_pool.h"

#include "base/clock.h"
#include "base/string_util.h"
#include "egress/egress.h"
#include "mux/stream_pair.h"
#include "net/source_address.h"

#include <event2/event.h>
#include <stdlib.h>

#define SERVICE_NAME "fallback"
constexpr int SWEEP_INTERVAL_MS = 2000;

/* How long an unused target keeps its idle HTTP/2 connections and resolved addresses. */
constexpr int IDLE_TIMEOUT_MS = 30000;

/* Above TARGET_SOFT_LIMIT, the idle timeout is one sweep interval, and each open also checks some
 * targets, so that eviction keeps up with creation. */
constexpr size_t TARGET_SOFT_LIMIT = 256;
constexpr size_t CHECKS_PER_OPEN = 2;
constexpr size_t CHECKS_PER_SWEEP = 64;

/* One server, with one connect timeout. */
struct fallback_target {
    struct list node;
    struct hash_node endpoint_node;
    struct endpoint endpoint;
    uint32_t timeout_ms;
    struct egress *egress;       /* has only the service SERVICE_NAME */
    struct peer_info *peer_info; /* identifies the server in stream reports */
    size_t opening_count;        /* streams for which on_open() has yet to run */
    uint64_t last_used_ms;
};

struct fallback_pool {
    struct worker_context *context;
    struct h2_context *http2;
    struct resolver *resolver;
    struct stream_pair_set *pairs;
    struct loop_task flush_task;
    struct event *sweep_timer; /* pending while there is a target */
    struct list targets;       /* in the order of their next idle check */
    struct hash_table by_endpoint;
};

static void target_free(struct fallback_pool *pool, struct fallback_target *target)
{
    list_remove(&target->node);
    hash_table_remove(&pool->by_endpoint, &target->endpoint_node);
    egress_free(target->egress);
    peer_info_unref(target->peer_info);
    free(target);
}

static bool create_service(struct fallback_target *target)
{
    struct config_service config = {.name = SERVICE_NAME,
                                    .backends = {.items = &target->endpoint, .count = 1},
                                    .connect_timeout_us = target->timeout_ms * UINT64_C(1000)};
    struct service_settings settings = {.config = &config};
    bool prepared = egress_prepare_service(target->egress, &settings);
    while (prepared ? egress_commit_step(target->egress) : egress_rollback_step(target->egress))
        continue;
    return prepared;
}

static struct fallback_target *get_or_create_target(struct fallback_pool *pool,
                                                    const struct endpoint *endpoint,
                                                    uint32_t timeout_ms)
{
    uint64_t hash = endpoint_hash(HASH_SEED, endpoint);
    hash_for_each (node, &pool->by_endpoint, hash) {
        struct fallback_target *target = container_of(node, struct fallback_target, endpoint_node);
        if (endpoint_equal(&target->endpoint, endpoint) && target->timeout_ms == timeout_ms)
            return target;
    }
    struct fallback_target *target = malloc(sizeof *target);
    if (target == nullptr)
        return nullptr;
    *target = (struct fallback_target){
        .endpoint = *endpoint,
        .timeout_ms = timeout_ms,
        .egress = egress_new(pool->context, pool->http2, nullptr, pool->resolver),
        .peer_info = peer_info_new(SERVICE_NAME, endpoint_format(endpoint).text, "")};
    list_append(&pool->targets, &target->node);
    hash_table_insert(&pool->by_endpoint, &target->endpoint_node, hash);
    if (target->egress != nullptr && target->peer_info != nullptr && create_service(target)) {
        target->peer_info->is_fallback = true;
        return target;
    }
    target_free(pool, target);
    return nullptr;
}

static bool on_open(void *user, struct mux_open_params *open, struct mux_reset *refusal)
{
    struct fallback_target *target = user;
    target->opening_count--;
    string_copy(open->service, sizeof open->service, SERVICE_NAME);
    struct caller caller = {.is_remote = !client_is_on_localhost(&open->source)};
    return egress_open_stream(target->egress, nullptr, "", &caller, open, refusal);
}

static void on_wake(void *user)
{
    struct fallback_pool *pool = user;
    loop_defer_task(pool->context->loop, &pool->flush_task);
}

static void run_flush_task(struct loop_task *task)
{
    stream_pair_set_flush(container_of(task, struct fallback_pool, flush_task)->pairs);
}

static void evict_idle_targets(struct fallback_pool *pool, size_t max_checks, uint64_t now_ms)
{
    size_t count = pool->by_endpoint.count;
    uint64_t idle_ms = count > TARGET_SOFT_LIMIT ? SWEEP_INTERVAL_MS : IDLE_TIMEOUT_MS;
    for (size_t i = min(max_checks, count); i > 0; i--) {
        struct fallback_target *target =
            container_of(list_pop(&pool->targets), struct fallback_target, node);
        if (target->opening_count > 0 ||
            egress_get_stats(target->egress, SERVICE_NAME)->streams > 0)
            target->last_used_ms = now_ms;
        if (now_ms - target->last_used_ms >= idle_ms)
            target_free(pool, target);
        else
            list_append(&pool->targets, &target->node);
    }
}

static void schedule_sweep(const struct fallback_pool *pool)
{
    struct timeval delay = timeval_from_ms(SWEEP_INTERVAL_MS);
    if (!list_is_empty(&pool->targets) && !evtimer_pending(pool->sweep_timer, nullptr))
        evtimer_add(pool->sweep_timer, &delay);
}

static void on_sweep_timer(evutil_socket_t, short, void *user)
{
    struct fallback_pool *pool = user;
    stream_pair_set_shrink_idle_windows(pool->pairs);
    evict_idle_targets(pool, CHECKS_PER_SWEEP, clock_now_ms());
    schedule_sweep(pool);
}

bool fallback_pool_open_stream(struct fallback_pool *pool, struct mux_stream *stream,
                               const struct mux_open_params *open, const struct endpoint *server,
                               uint32_t timeout_ms)
{
    struct fallback_target *target = get_or_create_target(pool, server, timeout_ms);
    if (target == nullptr)
        return false;
    target->last_used_ms = clock_now_ms();
    if (pool->by_endpoint.count > TARGET_SOFT_LIMIT)
        evict_idle_targets(pool, CHECKS_PER_OPEN, target->last_used_ms);
    schedule_sweep(pool);
    if (!stream_pair_open(pool->pairs, stream, open, target))
        return false;
    target->opening_count++;
    mux_stream_set_peer(stream, target->peer_info);
    return true;
}

struct fallback_pool *fallback_pool_new(struct worker_context *context, struct h2_context *http2,
                                        struct resolver *resolver, size_t max_window,
                                        struct budget *window_reserve, struct budget *window_budget)
{
    struct fallback_pool *pool = malloc(sizeof *pool);
    if (pool == nullptr)
        return nullptr;
    struct stream_pair_settings settings = {.on_wake = on_wake,
                                            .user = pool,
                                            .on_open = on_open,
                                            .max_window = max_window,
                                            .window_reserve = window_reserve,
                                            .window_budget = window_budget};
    *pool = (struct fallback_pool){
        .context = context,
        .http2 = http2,
        .resolver = resolver,
        .pairs = stream_pair_set_new(&settings),
        .sweep_timer = evtimer_new(context->loop->base, on_sweep_timer, pool),
    };
    list_init(&pool->targets);
    loop_task_init(&pool->flush_task, run_flush_task);
    if (pool->pairs != nullptr && pool->sweep_timer != nullptr)
        return pool;
    fallback_pool_free(pool);
    return nullptr;
}

void fallback_pool_free(struct fallback_pool *pool)
{
    if (pool == nullptr)
        return;
    stream_pair_set_free(pool->pairs, "the proxy is stopping");
    loop_cancel_task(&pool->flush_task);
    list_for_each_safe (node, &pool->targets)
        target_free(pool, container_of(node, struct fallback_target, node));
    if (pool->sweep_timer != nullptr)
        event_free(pool->sweep_timer);
    free(pool);
}
