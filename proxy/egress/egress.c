#include "egress/egress.h"

#include "base/hash.h"
#include "egress/h2_pool.h"
#include "egress/pending_connect.h"

#include <stdlib.h>

struct egress_service {
    struct list node;
    struct hash_node name_node; /* while it is active */
    struct account *account;
    struct backend_set *backends;
    struct h2_pool *pool; /* created for the first HTTP/2 call */
    char *allow;
    bool treats_callers_as_local;
    /* Applied to `account` when the service is activated. */
    struct rate_limit *rate;
    struct stream_limit *limit;
    uint32_t idle_timeout_ms;
};

struct egress {
    struct worker_context *context;
    struct h2_context *http2;
    struct ring_conn_set *rings;
    struct resolver *resolver;
    struct account *unserved;
    /* A reload fills `prepared`, and a commit moves each service from there to `committed`. */
    struct list services, prepared, committed;
    struct hash_table services_by_name;
    struct list pools, pending_connects;
    struct error refusal;
};

static struct egress_service *service_from_node(struct list *node)
{
    return container_of(node, struct egress_service, node);
}

static struct egress_service *find_service(const struct egress *egress, const char *name)
{
    hash_for_each (node, &egress->services_by_name, hash_string(HASH_SEED, name)) {
        struct egress_service *service = container_of(node, struct egress_service, name_node);
        if (strcmp(service->account->name, name) == 0)
            return service;
    }
    return nullptr;
}

static bool open_http2_call(struct egress *egress, struct egress_service *service, struct mux *mux,
                            const struct caller *caller, const struct mux_open_params *open,
                            struct mux_reset *refusal)
{
    if (service->pool == nullptr)
        service->pool = h2_pool_new(service->backends, service->account, egress->http2,
                                    egress->rings, &egress->pools);
    if (service->pool != nullptr)
        return h2_pool_open_call(service->pool, mux, caller, open, refusal);
    *refusal = mux_out_of_memory;
    account_record_reset(service->account, refusal);
    return false;
}

bool egress_open_stream(struct egress *egress, struct mux *mux, const char *identity,
                        const struct caller *caller, const struct mux_open_params *open,
                        struct mux_reset *refusal)
{
    static const struct caller local_caller = {};
    struct egress_service *service = find_service(egress, open->service);
    if (service != nullptr && service->treats_callers_as_local)
        caller = &local_caller;
    *refusal = (struct mux_reset){MUX_UNKNOWN_SERVICE, .text = egress->refusal.text};
    if (service == nullptr) {
        error_set(&egress->refusal, 0, "unknown service '%s'", open->service);
    } else if (service->allow != nullptr && !identity_matches(identity, service->allow)) {
        refusal->reason = MUX_DENIED;
        error_set(&egress->refusal, 0, "service '%s' does not allow the identity '%s'%s",
                  open->service, identity,
                  identity[0] == '\0' ? ": the certificate has no valid DNS or URI name" : "");
    } else if (open->protocol == MUX_PROTOCOL_COUNT) {
        error_set(&egress->refusal, 0, "%s", EGRESS_UNKNOWN_PROTOCOL);
    } else if (open->protocol == MUX_PROTOCOL_TCP) {
        return pending_connect_start(service->backends, service->account, egress->rings,
                                     &egress->pending_connects, mux, caller, open, refusal);
    } else {
        return open_http2_call(egress, service, mux, caller, open, refusal);
    }
    bool is_service_query = open->protocol == MUX_PROTOCOL_COUNT && open->global_id == 0;
    if (!is_service_query)
        account_record_reset(service != nullptr ? service->account : egress->unserved, refusal);
    return false;
}

static void service_free(struct egress_service *service)
{
    list_remove(&service->node);
    if (service->pool != nullptr)
        h2_pool_retire(service->pool);
    backend_set_unref(service->backends);
    account_unref(service->account);
    rate_limit_unref(service->rate);
    stream_limit_unref(service->limit);
    free(service->allow);
    free(service);
}

static void remove_service(struct egress *egress, struct egress_service *service)
{
    hash_table_remove(&egress->services_by_name, &service->name_node);
    service_free(service);
}

bool egress_prepare_service(struct egress *egress, const struct service_settings *settings)
{
    const struct config_service *config = settings->config;
    struct egress_service *service = malloc(sizeof *service);
    if (service == nullptr)
        return false;
    const struct egress_service *previous = find_service(egress, config->name);
    *service = (struct egress_service){
        .account = previous != nullptr ? account_ref(previous->account)
                                       : account_new(egress->context, "service", config->name),
        .allow = config->allow != nullptr ? strdup(config->allow) : nullptr,
        .treats_callers_as_local = config->source_address == CONFIG_SOURCE_LOOPBACK,
        .rate = rate_limit_ref(settings->rate),
        .limit = stream_limit_ref(settings->limit),
        .idle_timeout_ms = config_us_to_ms(config->idle_timeout_us),
    };
    list_append(&egress->prepared, &service->node);
    if (service->account == nullptr || (config->allow != nullptr && service->allow == nullptr))
        return false;
    service->backends = previous != nullptr && backend_set_has_settings(previous->backends, config)
                            ? backend_set_ref(previous->backends)
                            : backend_set_new(egress->resolver, service->account, config);
    return service->backends != nullptr;
}

bool egress_rollback_step(struct egress *egress)
{
    struct list *node = list_pop(&egress->prepared);
    if (node != nullptr)
        service_free(service_from_node(node));
    return node != nullptr;
}

static void replace_service(struct egress *egress, struct egress_service *service,
                            struct egress_service *previous)
{
    if (previous->backends == service->backends) {
        service->pool = previous->pool;
        previous->pool = nullptr;
    } else {
        backend_set_inherit_health(service->backends, previous->backends);
    }
    remove_service(egress, previous);
}

static void activate_service(struct egress *egress, struct egress_service *service)
{
    struct account *account = service->account;
    struct egress_service *previous = find_service(egress, account->name);
    if (previous != nullptr)
        replace_service(egress, service, previous);
    account_set_rate(account, service->rate);
    account_set_limit(account, service->limit);
    account->idle_timeout_ms = service->idle_timeout_ms;
    list_append(&egress->committed, &service->node);
    hash_table_insert(&egress->services_by_name, &service->name_node,
                      hash_string(HASH_SEED, account->name));
}

bool egress_commit_step(struct egress *egress)
{
    struct list *node = list_pop(&egress->prepared);
    if (node != nullptr) {
        activate_service(egress, service_from_node(node));
        return true;
    }
    node = list_pop(&egress->services);
    if (node != nullptr) {
        remove_service(egress, service_from_node(node));
        return true;
    }
    list_splice(&egress->services, &egress->committed);
    return false;
}

struct backend_set *egress_find_backends(const struct egress *egress, const char *name)
{
    const struct egress_service *service = find_service(egress, name);
    return service != nullptr ? service->backends : nullptr;
}

struct egress *egress_new(struct worker_context *context, struct h2_context *http2,
                          struct ring_conn_set *rings, struct resolver *resolver)
{
    struct egress *egress = malloc(sizeof *egress);
    if (egress == nullptr)
        return nullptr;
    *egress = (struct egress){.context = context,
                              .http2 = http2,
                              .rings = rings,
                              .resolver = resolver,
                              .unserved = account_new(context, "egress", "")};
    struct list *lists[] = {&egress->services, &egress->prepared, &egress->committed,
                            &egress->pools, &egress->pending_connects};
    for (size_t i = 0; i < COUNT_OF(lists); i++)
        list_init(lists[i]);
    if (egress->unserved != nullptr)
        return egress;
    free(egress);
    return nullptr;
}

void egress_free(struct egress *egress)
{
    if (egress == nullptr)
        return;
    pending_connect_abort_all(&egress->pending_connects);
    for (struct list *node; (node = list_pop(&egress->services)) != nullptr;)
        remove_service(egress, service_from_node(node));
    h2_pool_free_all(&egress->pools);
    account_unref(egress->unserved);
    free(egress);
}

const struct account_stats *egress_get_stats(const struct egress *egress, const char *name)
{
    if (name == nullptr)
        return &egress->unserved->stats;
    const struct egress_service *service = find_service(egress, name);
    return service != nullptr ? &service->account->stats : nullptr;
}
