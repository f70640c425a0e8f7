#include "peer/health_publisher.h"

#include "base/string_util.h"

#include <stdlib.h>

/* Each notification costs a system call on its link. */
constexpr int NOTIFICATIONS_PER_BATCH = 64;

struct published_service {
    struct list node;
    struct hash_node name_node;
    char name[];
};

void health_publisher_init(struct health_publisher *publisher)
{
    *publisher = (struct health_publisher){};
    list_init(&publisher->unhealthy);
    list_init(&publisher->notified);
    list_init(&publisher->pending);
}

void health_publisher_deinit(struct health_publisher *publisher)
{
    hash_table_clear(&publisher->unhealthy_by_name);
    for (struct list *node; (node = list_pop(&publisher->unhealthy)) != nullptr;)
        free(container_of(node, struct published_service, node));
}

void health_publisher_subscribe(struct health_publisher *publisher,
                                struct health_subscriber *subscriber, struct mux *mux)
{
    subscriber->mux = mux;
    list_append(&publisher->notified, &subscriber->node);
    list_for_each (node, &publisher->unhealthy)
        mux_send_health(mux, container_of(node, struct published_service, node)->name, true);
}

static struct published_service *find_unhealthy(const struct health_publisher *publisher,
                                                const char *name)
{
    hash_for_each (node, &publisher->unhealthy_by_name, hash_string(HASH_SEED, name)) {
        struct published_service *service = container_of(node, struct published_service, name_node);
        if (strcmp(service->name, name) == 0)
            return service;
    }
    return nullptr;
}

static bool add_unhealthy(struct health_publisher *publisher, const char *name)
{
    size_t size = strlen(name) + 1;
    struct published_service *service = malloc(sizeof *service + size);
    if (service == nullptr)
        return false;
    memcpy(service->name, name, size);
    list_append(&publisher->unhealthy, &service->node);
    hash_table_insert(&publisher->unhealthy_by_name, &service->name_node,
                      hash_string(HASH_SEED, name));
    return true;
}

void health_publisher_set_status(struct health_publisher *publisher, const char *service,
                                 bool is_unhealthy)
{
    struct published_service *existing = find_unhealthy(publisher, service);
    if ((existing != nullptr) == is_unhealthy)
        return;
    if (existing != nullptr) {
        list_remove(&existing->node);
        hash_table_remove(&publisher->unhealthy_by_name, &existing->name_node);
        free(existing);
    } else if (!add_unhealthy(publisher, service)) {
        return;
    }
    string_copy(publisher->latest_service, sizeof publisher->latest_service, service);
    publisher->latest_is_unhealthy = is_unhealthy;
    list_splice(&publisher->pending, &publisher->notified);
}

bool health_publisher_notify_batch(struct health_publisher *publisher)
{
    for (size_t i = 0; i < NOTIFICATIONS_PER_BATCH && !list_is_empty(&publisher->pending); i++) {
        struct list *node = list_pop(&publisher->pending);
        list_append(&publisher->notified, node);
        mux_send_health(container_of(node, struct health_subscriber, node)->mux,
                        publisher->latest_service, publisher->latest_is_unhealthy);
    }
    return !list_is_empty(&publisher->pending);
}
