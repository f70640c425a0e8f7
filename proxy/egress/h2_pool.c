#include "egress/h2_pool.h"

#include "base/clock.h"
#include "base/random.h"
#include "egress/h2_subpool.h"

#include <stdlib.h>

/* A backend may close the connection for large headers, so such a call gets its own connection. */
constexpr size_t SHARED_HEADERS_MAX = KIB(8);

/* How often a request is retried after REFUSED_STREAM. */
constexpr unsigned REFUSALS_MAX = 8;

struct h2_pool {
    struct list node;
    struct backend_set *backends;
    struct h2_subpool_config config;
    struct list subpools;
    struct hash_table subpools_by_key;
    uint64_t hash_seed; /* random, since clients choose their addresses */
    size_t call_count;
};

static void free_subpool(struct h2_pool *pool, struct h2_subpool *subpool)
{
    h2_subpool_deinit(subpool);
    hash_table_remove(&pool->subpools_by_key, &subpool->key_node);
    list_remove(&subpool->node);
    free(subpool);
}

static void free_pool(struct h2_pool *pool)
{
    list_remove(&pool->node);
    backend_set_unref(pool->backends);
    account_unref(pool->config.account);
    free(pool);
}

static void free_pool_if_done(struct h2_pool *pool)
{
    if (pool->config.retired && pool->call_count == 0 && list_is_empty(&pool->subpools))
        free_pool(pool);
}

static void on_subpool_empty(struct h2_subpool *subpool)
{
    struct h2_pool *pool = container_of(subpool->config, struct h2_pool, config);
    free_subpool(pool, subpool);
    free_pool_if_done(pool);
}

static bool is_same_key(const struct h2_subpool_key *a, const struct h2_subpool_key *b)
{
    return a->backend_id == b->backend_id && a->non_grpc == b->non_grpc &&
           ip_port_equal(&a->source, &b->source) && a->caller.is_remote == b->caller.is_remote &&
           ip_port_equal(&a->caller.arrival_ip, &b->caller.arrival_ip);
}

/* Returns nullptr when out of memory. */
static struct h2_subpool *get_or_create_subpool(const struct h2_pool_call *call,
                                                const struct backend *backend)
{
    struct h2_pool *pool = call->pool;
    struct h2_subpool_key key = {
        .backend_id = backend->id, .caller = call->caller, .non_grpc = call->non_grpc};
    if (pool->config.uses_proxy_protocol)
        key.source = call->source;
    uint64_t hash = hash_number(hash_number(pool->hash_seed, key.backend_id), key.source.port);
    hash = hash_bytes(hash, key.source.ip, key.source.ip_len);
    hash_for_each (node, &pool->subpools_by_key, hash) {
        struct h2_subpool *subpool = container_of(node, struct h2_subpool, key_node);
        if (is_same_key(&subpool->key, &key))
            return subpool;
    }

    struct h2_subpool *subpool = malloc(sizeof *subpool);
    if (subpool == nullptr)
        return nullptr;
    h2_subpool_init(subpool, &pool->config, &key, backend);
    hash_table_insert(&pool->subpools_by_key, &subpool->key_node, hash);
    list_append(&pool->subpools, &subpool->node);
    return subpool;
}

static void send_to_backend(struct h2_pool_call *call, const struct backend *backend)
{
    struct h2_subpool *subpool = get_or_create_subpool(call, backend);
    if (subpool != nullptr)
        h2_subpool_add_call(subpool, call);
    else
        h2_pool_call_refuse(call, mux_out_of_memory.reason, mux_out_of_memory.text);
}

static void select_backend(struct h2_pool_call *call, uint64_t now_ms)
{
    const struct backend *backend = nullptr;
    enum backend_selection_status status =
        backend_selection_pick_next(&call->selection, now_ms, &backend);
    if (status == BACKEND_SELECTED) {
        send_to_backend(call, backend);
    } else if (status == BACKEND_NONE) {
        struct error text;
        struct mux_reset rejection = backend_selection_make_refusal(&call->selection, &text);
        h2_pool_call_refuse(call, rejection.reason, rejection.text);
    }
}

static void resume_backend_selection(struct loop_task *task)
{
    select_backend(container_of(task, struct h2_pool_call, selection.resume), clock_now_ms());
}

static void fail_over_call(struct h2_pool_call *call, const struct h2_subpool *subpool)
{
    const struct backend *next = nullptr;
    backend_selection_record_outcome(&call->selection, subpool->failure.outcome);
    h2_subpool_remove_call(call);
    bool has_next_backend = false;
    if (subpool->failure.reason == MUX_BACKEND_DOWN)
        has_next_backend = backend_selection_pick_next(&call->selection, clock_now_ms(), &next) ==
                           BACKEND_SELECTED;
    if (has_next_backend)
        send_to_backend(call, next);
    else
        h2_pool_call_refuse(call, subpool->failure.reason, subpool->failure.cause.text);
}

static void on_unassigned(struct h2_call *h2_call)
{
    struct h2_pool_call *call = h2_call_get_user_data(h2_call);
    h2_subpool_remove_call(call);
    if (call->attempt_count > REFUSALS_MAX) {
        backend_selection_record_outcome(&call->selection, OUTCOME_REFUSED);
        h2_pool_call_refuse(call, MUX_BACKEND_DOWN, "the backend refuses the call");
        return;
    }
    struct h2_request_info request = h2_call_get_request_info(h2_call);
    call->non_grpc = !request.grpc;
    call->needs_exclusive =
        request.header_size > SHARED_HEADERS_MAX || request.has_invalid_binary_field;
    uint64_t now_ms =
        call->attempt_count == 0 ? h2_call_get_info(h2_call)->started_us / 1000 : clock_now_ms();
    backend_selection_init(&call->selection, call->pool->backends, now_ms,
                           resume_backend_selection);
    select_backend(call, now_ms);
}

static void on_done(struct h2_call *h2_call)
{
    struct h2_pool_call *call = h2_call_get_user_data(h2_call);
    if (call->subpool != nullptr)
        backend_selection_record_outcome(&call->selection, h2_call_get_outcome(h2_call));
    backend_selection_deinit(&call->selection);
    h2_subpool_remove_call(call);
    call->pool->call_count--;
    free_pool_if_done(call->pool);
}

bool h2_pool_open_call(struct h2_pool *pool, struct mux *mux, const struct caller *caller,
                       const struct mux_open_params *open, struct mux_reset *rejection)
{
    static const struct h2_call_events events = {.on_unassigned = on_unassigned,
                                                 .on_done = on_done};
    struct h2_call *h2_call = h2_call_new(pool->config.http2, H2_ROLE_CLIENT, pool->config.account,
                                          &events, sizeof(struct h2_pool_call), rejection);
    if (h2_call == nullptr)
        return false;
    struct h2_pool_call *call = h2_call_get_user_data(h2_call);
    *call = (struct h2_pool_call){.call = h2_call,
                                  .pool = pool,
                                  .caller = *caller,
                                  .source = open->source,
                                  .destination = open->destination};
    list_init(&call->node);
    backend_selection_init(&call->selection, pool->backends, 0, resume_backend_selection);
    pool->call_count++;
    h2_call_set_client(h2_call, &open->source);
    mux_stream_attach_incoming(h2_call_get_stream(h2_call), mux, open);
    return true;
}

struct h2_pool *h2_pool_new(struct backend_set *backends, struct account *account,
                            struct h2_context *http2, struct ring_conn_set *rings,
                            struct list *pools)
{
    struct h2_pool *pool = malloc(sizeof *pool);
    if (pool == nullptr)
        return nullptr;
    *pool = (struct h2_pool){
        .backends = backend_set_ref(backends),
        .config = {.account = account_ref(account),
                   .http2 = http2,
                   .rings = rings,
                   .uses_proxy_protocol = backend_set_uses_proxy_protocol(backends),
                   .on_call_failed = fail_over_call,
                   .on_empty = on_subpool_empty}};
    random_fill_bytes(&pool->hash_seed, sizeof pool->hash_seed);
    list_init(&pool->subpools);
    list_append(pools, &pool->node);
    return pool;
}

void h2_pool_retire(struct h2_pool *pool)
{
    pool->config.retired = true;
    list_for_each (node, &pool->subpools)
        h2_subpool_schedule_maintenance(container_of(node, struct h2_subpool, node));
    free_pool_if_done(pool);
}

void h2_pool_free_all(struct list *pools)
{
    for (struct list *next; (next = list_pop(pools)) != nullptr;) {
        struct h2_pool *pool = container_of(next, struct h2_pool, node);
        list_for_each_safe (node, &pool->subpools)
            free_subpool(pool, container_of(node, struct h2_subpool, node));
        free_pool(pool);
    }
}
